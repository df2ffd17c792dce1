"""In bfloat16, decoding is about as close to float32 as stock is, however long it goes on."""

from copy import deepcopy

import pytest
import torch

from tests.conformance import tiny
from tests.hf.families import DEVICE, prompts, twins
from tests.hf.test_hf_recurrent import hybrid

COMPILER = "inductor" if DEVICE == "cuda" else None  # the fused kernels, where they are quick


def errors(stock, steps):
    """Ours and stock's at each step, on text that ours samples."""
    ours, stock = twins(stock.to(DEVICE, torch.bfloat16), compiler=COMPILER, strict=True)
    lengths = {"eos_token_id": None, "max_new_tokens": steps}
    torch.manual_seed(0)
    logits = []  # a processor sees them without a cache being returned, which latent attention refuses

    def keep(ids, scores):
        logits.append(scores[0].clone())
        return scores

    ids = ours.generate(prompts(8)["input_ids"] % 50, do_sample=True, logits_processor=[keep], **lengths)
    with torch.no_grad():
        rounded, exact = (m(ids[:, :-1]).logits[0, -steps:] for m in (stock, deepcopy(stock).float()))
    return [(each - exact).norm(dim=1) for each in (torch.stack(logits), rounded)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_mixture_is_as_accurate_as_stock(family):
    ours, stock = errors(next(tiny.candidates(family))(), 32)

    assert ours.median() <= 1.25 * stock.median()  # at some steps, either one's rounding tips a router


@pytest.mark.slow
def test_a_recurrent_state_is_as_accurate_as_stock_after_2000_tokens():
    ours, stock = errors(hybrid(max_position_embeddings=4096), 2100)

    assert ours.mean() <= 1.25 * stock.mean()
    assert ours[2000:].mean() <= 1.25 * stock[2000:].mean()
