"""The examples run as they are, and use public names only."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
BENCHMARKS = EXAMPLES.with_name("benchmarks")

pytestmark = pytest.mark.usefixtures("empty_cache")


def run(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_a_model_with_a_split_op_traces_once_and_replays(capsys):
    assert re.search(r"traces: 1, .* replays: [1-9]", run("split_op.py", capsys))


@pytest.mark.slow
def test_a_runner_from_public_names_replays_one_graph_a_step(capsys):
    batched, alone, stats = run("own_decoder.py", capsys).splitlines()

    assert batched.split(":")[1].strip() == alone.split(":")[1].strip()
    assert re.fullmatch(r"graphs: 2, replays: [1-9]\d*", stats)


def test_another_library_s_op_works_unchanged_in_piecewise_graphs(capsys):
    assert re.search(r"^Equal to eager\. traces: 1, replays: [1-9]", run("their_runner.py", capsys))


@pytest.mark.slow
def test_a_plain_runner_s_attention_is_fused_and_gives_eager_s_tokens(capsys):
    eager, compiled, fused = run("static_cache.py", capsys).splitlines()

    assert eager.split(":")[1].strip() == compiled.split(":")[1].strip()
    assert "'cache write + attention': 2" in fused


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_uses_no_private_name(path):
    assert not re.findall(r"\._[a-z]\w*|import _\w+", path.read_text())


@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda path: path.stem)
def test_a_benchmark_imports(script, monkeypatch):
    """They use private names, and no other test would notice that one has moved."""
    monkeypatch.syspath_prepend(BENCHMARKS)

    assert runpy.run_path(str(script))["__doc__"]
