"""Mixture-of-experts Engines replay whole steps as CUDA graphs, and agree with eager."""

from unittest import mock

import pytest
import torch

from tests.models import checkpoints
from tests.models.checkpoints import token_ids

pytestmark = pytest.mark.gpu

PROMPTS = checkpoints.prompts(1, 5, 64, 90, 17)  # five requests, so that steps are padded
PLAIN = {"max_new_tokens": 16, "ignore_eos": True}
FAMILIES = {
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128},
    "Qwen3Moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
}


def assert_whole_steps_replayed(engine):
    """Once they are recorded, steps call no Python of the experts."""
    from graphcomp.custom_ops._moe import run

    for _ in range(2):  # uncaptured, capturing
        engine.generate(PROMPTS[:3], max_new_tokens=8, ignore_eos=True)
    with mock.patch.object(run, "experts", side_effect=AssertionError("The experts ran outside a graph.")):
        engine.generate(PROMPTS[:3], max_new_tokens=24, ignore_eos=True)
    assert engine.stats()["body"].traces <= 1
    assert engine.stats()["decode"].replays
    assert not any(part.fallbacks for part in engine.stats().values())


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_tokens_equal_the_cpus(family, load, tmp_path):
    checkpoints.write(tmp_path, family, **FAMILIES[family])
    cpu, eager = load(tmp_path), load(tmp_path, device="cuda")
    engine = load(tmp_path, device="cuda", compiler="inductor", mode="full", prefill_chunk=48, strict=True)

    for request in (PLAIN, {**PLAIN, "stop": list(range(0, 256, 8))}):  # which shrinks the batch
        expected = token_ids(cpu.generate(PROMPTS, **request))
        assert token_ids(eager.generate(PROMPTS, **request)) == expected
        for _ in range(3):  # uncaptured, capturing, replaying
            assert token_ids(engine.generate(PROMPTS, **request)) == expected
    assert_whole_steps_replayed(engine)


@pytest.mark.parametrize("quantize", [None, "w4a8"])
def test_bfloat16_graphs_decode_about_as_accurately_as_eager(quantize, load, tmp_path):
    checkpoints.write(tmp_path, "Qwen3Moe", dtype=torch.bfloat16, **FAMILIES["Qwen3Moe"])
    exact = load(tmp_path, quantize=quantize)

    def error(engine):
        """Engines may pick different tokens, so each is compared with float32 on its own."""
        completions = engine.generate(PROMPTS, max_new_tokens=100, ignore_eos=True, logprobs=True)
        pairs = zip(PROMPTS, completions, strict=True)
        scores = [exact.score(prompt + each.token_ids)[-100:] for prompt, each in pairs]
        return (torch.tensor([each.logprobs for each in completions]) - torch.tensor(scores)).abs().mean()

    engine = load(tmp_path, device="cuda", quantize=quantize, compiler="inductor", mode="full", strict=True)

    assert error(engine) < 1.5 * error(load(tmp_path, device="cuda", quantize=quantize))
    assert_whole_steps_replayed(engine)
