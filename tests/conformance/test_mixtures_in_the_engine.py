"""The sweep's tiny mixtures of experts, saved and then loaded by the Engine."""

import pytest

from graphcomp.models import Engine
from tests.conformance import tiny
from tests.models.checkpoints import greedy, prompts, token_ids

MIXTURES = [
    "qwen3_moe",
    "mixtral",
    "gpt_oss",
    "deepseek_v3",
    "glm4_moe",
    "llama4_text",
    "gemma4_text+experts",
]


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_gives_stocks_tokens_as_requests_join_and_leave(family, tmp_path):
    stock = next(tiny.candidates(family))()
    stock.save_pretrained(tmp_path)
    options = {"max_batch": 3, "prefill_chunk": 8, "max_length": 32, "compiler": None, "mode": "none"}
    engine = Engine.from_pretrained(tmp_path, device="cpu", dtype="float32", **options)
    requests = prompts(21, 1, 6, 22, 2)

    completions = engine.generate(requests, max_new_tokens=4, ignore_eos=True)

    assert token_ids(completions) == [greedy(stock, request, 4)[0] for request in requests]
