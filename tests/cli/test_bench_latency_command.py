import json
import re
import sys
from pathlib import Path

import pytest
import torch

from graphcomp._cli.bench import latency, measure
from graphcomp.models._loading.config import read_config

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


@pytest.fixture
def bench(run, tiny, monkeypatch):
    for name in latency.MODES.keys() - {"eager"}:  # Inductor is slow, and not what is tested here
        monkeypatch.setitem(latency.MODES, name, {**latency.MODES[name], "compiler": "eager"})
    return lambda flags: run("bench", "latency", tiny, "--device", "cpu", *flags.split())


def test_every_case_and_mode_adds_a_line(bench):
    Path("result.jsonl").write_text('{"earlier": true}\n')

    result = bench(
        "--dummy-weights --batch-size 1 3 --input-len 9 600 --output-len 1 --output-len 4 "
        "--mode eager piecewise --run-name mine --runs 1 --plot steps.png"
    )

    earlier, *rows = map(json.loads, Path("result.jsonl").read_text().splitlines())
    assert (result.status, earlier) == (0, {"earlier": True})
    assert [(row["mode"], row["batch_size"], row["input_len"], row["output_len"]) for row in rows] == [
        (mode, batch, 9, output) for mode in ("eager", "piecewise") for batch in (1, 3) for output in (1, 4)
    ]
    for row in rows:
        tokens = row["batch_size"] * (9 + row["output_len"])
        assert (row["version"], row["run_name"]) == (1, "mine")
        assert row["overall_throughput"] == pytest.approx(tokens / row["total_latency"])
        assert ("median_decode_latency" in row) == ("floor_share" in row) == (row["output_len"] > 1)
    assert "Skipping batch 1, 600 in" in result.err
    assert "piecewise" in result.out
    assert Path("steps.png").read_bytes().startswith(b"\x89PNG")


def test_the_correctness_test_shows_logits_that_do_not_depend_on_the_cut(bench):
    def logits(cut):
        result = bench(f"--correctness-test --mode eager full --cut-len {cut} --output-len 3")
        lines = "".join(line for line in result.out.splitlines() if "extend," in line)
        return [float(value) for value in re.findall(r"-?\d+\.\d+", lines)]

    assert len(logits(4)) == 16
    assert logits(4) == pytest.approx(logits(9), abs=1e-3)
    assert not Path("result.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 0", "--batch-size"),
        ("--mode fastest", "fastest"),
        ("--result-filename absent/result.jsonl", "Cannot write results"),
        ("--plot steps.doc", "steps.doc"),
        ("--mode eager --batch-size 64 --input-len 100 --cache-tokens 256", "No case fits"),
    ],
)
def test_bad_input_gets_a_message_and_a_failing_status(flags, message, bench):
    result = bench(flags)

    assert result.status
    assert message in result.err


def test_a_plot_names_its_extra(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    assert "pip install 'graphcomp[plot]'" in bench("--plot steps.png").err


def test_the_floor_counts_the_weights_and_the_cache():
    config = read_config(SHAPES / "llama-3.2-1b")
    weights = 2 * 1_235_814_400  # the published parameter count; the embedding is read as the head

    assert measure.step_bytes(config, torch.bfloat16, 8, 192) == weights + 8 * 192 * 16 * 2 * 8 * 64 * 2
