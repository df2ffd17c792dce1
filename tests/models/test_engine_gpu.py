"""With real CUDA graphs, the Engine agrees with itself run eagerly, and with the CPU."""

import pytest
import torch

from graphcomp import GraphcompError
from tests.models import checkpoints
from tests.models.checkpoints import all_pages_are_free, token_ids

pytestmark = pytest.mark.gpu

PROMPTS = checkpoints.prompts(1, 5, 64, 90, 17)
PLAIN = {"max_new_tokens": 16, "ignore_eos": True}
SAMPLED = {**PLAIN, "temperature": 0.9, "seed": 5}


@pytest.mark.parametrize("mode", ["full", "piecewise"])
@pytest.mark.parametrize(("family", "settings"), [("Llama", {}), ("Qwen3", {"attention_bias": True})])
def test_float32_tokens_equal_the_cpus(family, settings, mode, load, tmp_path):
    checkpoints.write(tmp_path, family, **settings)
    cpu, eager = load(tmp_path), load(tmp_path, device="cuda")
    engine = load(tmp_path, device="cuda", compiler="inductor", mode=mode, prefill_chunk=48, strict=True)
    stop = {**PLAIN, "stop": list(range(0, 256, 8))}  # requests leave the batch at different steps

    for request in (PLAIN, SAMPLED, {**SAMPLED, "top_k": 20, "top_p": 0.8, "logprobs": True}, stop):
        expected = token_ids(cpu.generate(PROMPTS, **request))
        assert token_ids(eager.generate(PROMPTS, **request)) == expected
        for _ in range(3):  # uncaptured, capturing, replaying
            assert token_ids(engine.generate(PROMPTS, **request)) == expected
        tokens = list(engine.stream(PROMPTS, **request))
        assert [[token.token_id for token in tokens if token.index == i] for i in range(5)] == expected

    assert engine.score(PROMPTS[3]) == pytest.approx(cpu.score(PROMPTS[3]), abs=1e-3)
    assert engine.stats()["body"].traces <= 1
    assert all(part.replays for part in engine.stats().values())
    assert all_pages_are_free(engine)


@pytest.mark.parametrize("mode", ["full", "piecewise"])
@pytest.mark.parametrize("batch", [1, 5])
def test_bfloat16_decodes_about_as_accurately_as_eager(batch, mode, load, tmp_path):
    checkpoints.write(tmp_path, dtype=torch.bfloat16)
    exact, prompts = load(tmp_path), PROMPTS[-batch:]

    def error(engine):
        """Engines may pick different tokens, so each is compared with float32 on its own."""
        assert engine.dtype == torch.bfloat16
        completions = engine.generate(prompts, max_new_tokens=200, ignore_eos=True, logprobs=True)
        scores = [
            exact.score(p + each.token_ids)[-200:] for p, each in zip(prompts, completions, strict=True)
        ]
        return (torch.tensor([each.logprobs for each in completions]) - torch.tensor(scores)).abs().mean()

    compiled = load(tmp_path, device="cuda", compiler="inductor", mode=mode, strict=True)

    assert error(compiled) < 1.5 * error(load(tmp_path, device="cuda"))


def test_after_warmup_a_full_cache_makes_requests_wait(load):
    engine = load(device="cuda", compiler="inductor", mode="auto", cache_tokens=128, strict=True)
    engine.warmup()

    assert token_ids(engine.generate(PROMPTS, **SAMPLED)) == token_ids(load().generate(PROMPTS, **SAMPLED))
    assert all_pages_are_free(engine)


def test_the_torch_backend_runs_between_graphs(load):
    engine = load(device="cuda", attention="torch", compiler="eager", mode="auto")

    assert token_ids(engine.generate(PROMPTS, **PLAIN)) == token_ids(load().generate(PROMPTS, **PLAIN))
    assert engine.stats()["decode"].replays


def test_a_cache_larger_than_the_gpu_is_refused(load):
    with pytest.raises(GraphcompError, match="Too little memory on cuda"):
        load(device="cuda", cache_tokens=2**36)
