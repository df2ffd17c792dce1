"""The commands run architectures that the Engine lacks through `graphcomp.hf`."""

import json

import pytest
import torch

from graphcomp.models._text import Tokenizer
from tests.cli.conftest import run  # noqa: F401
from tests.models import checkpoints

FLAGS = ["--raw", "--device", "cpu", "--compiler", "none", "--max-new-tokens", 12]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # The first 94 tokens are the printable ASCII characters, so its text is readable.
    sizes = {"vocab_size": 94, "eos_token_id": None}
    return checkpoints.write_tokenizer(checkpoints.write(tmp_path_factory.mktemp("neox"), "GPTNeoX", **sizes))


def test_generate_prints_the_stock_text_up_to_a_stop(run, folder):  # noqa: F811
    tokenizer = Tokenizer(folder)
    tokens = checkpoints.reference(folder).generate(torch.tensor([tokenizer.encode("hi")]), max_new_tokens=12)
    text = tokenizer.decode(tokens[0, 2:].tolist())
    stop = text[6:8]

    assert run("generate", folder, "hi", *FLAGS).out == text + "\n"
    assert run("generate", folder, "hi", *FLAGS, "--stop", stop).out == text.partition(stop)[0] + "\n"
    samples = [run("generate", folder, "hi", *FLAGS, "--temperature", 2, "--seed", s).out for s in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_mixture_falls_back_only_for_what_the_engine_lacks(activation, run, tmp_path):  # noqa: F811
    settings = {"vocab_size": 94, "eos_token_id": None, "num_local_experts": 3, "hidden_act": activation}
    folder = checkpoints.write_tokenizer(checkpoints.write(tmp_path / "model", "Mixtral", **settings))
    tokenizer = Tokenizer(folder)
    tokens, _ = checkpoints.greedy(checkpoints.reference(folder), tokenizer.encode("hi"), 12)

    result, quantised = (
        run("generate", folder, "hi", *FLAGS, *more) for more in ([], ["--quantize", "w8a8"])
    )

    assert result.out == tokenizer.decode(tokens) + "\n"
    assert ("with transformers" in result.err) == ("'gelu' is not" in quantised.err) == (activation == "gelu")
    assert bool(quantised.status) == (activation == "gelu")


def test_bench_latency_times_generate(run, folder, tmp_path):  # noqa: F811
    sizes = ["--input-len", 4, "--output-len", 3, "--runs", 1]

    result = run("bench", "latency", folder, "--dummy-weights", "--device", "cpu", "--mode", "eager", *sizes)

    assert not result.status
    assert {"first_token_latency", "generate_step_latency"} < set(
        json.loads((tmp_path / "result.jsonl").read_text())
    )


def test_the_engine_s_own_options_are_refused(run, folder):  # noqa: F811
    result = run("generate", folder, "hi", *FLAGS, "--cache-tokens", 64)

    assert result.status and "cache_tokens needs the Engine" in result.err
