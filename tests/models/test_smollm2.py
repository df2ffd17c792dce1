"""The real SmolLM2 gives transformers' tokens for a ragged batch, in every mode."""

import pytest
import torch
import transformers

from graphcomp.models import Engine
from tests.models import checkpoints
from tests.models.checkpoints import SMOLLM2

pytestmark = pytest.mark.hub

PROMPTS = ["The", "The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n" * 2]
NEW_TOKENS = 8


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    output = checkpoints.reference(SMOLLM2).generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    new = output[:, inputs.input_ids.shape[1] :].tolist()
    # A row that ends early is filled with more end tokens.
    end = tokenizer.eos_token_id
    new = [ids[: ids.index(end) + 1] if end in ids else ids for ids in new]
    return [(ids, tokenizer.decode(ids, skip_special_tokens=True)) for ids in new]


@pytest.mark.parametrize(
    ("compiler", "mode"),
    [*(("inductor", mode) for mode in ("auto", "full", "piecewise", "none")), (None, "none"), (None, "full")],
)
def test_greedy_tokens_equal_transformers(compiler, mode, expected, tmp_path):
    engine = Engine.from_pretrained(
        SMOLLM2, device="cpu", compiler=compiler, mode=mode, prefill_chunk=32, strict=True, cache_dir=tmp_path
    )

    completions = engine.generate(PROMPTS, max_new_tokens=NEW_TOKENS)

    assert engine.dtype == torch.float32
    assert [(completion.token_ids, completion.text) for completion in completions] == expected
    stats = engine.stats()
    if compiler:
        assert stats["body"].traces == 1
        assert 1 <= stats["body"].compiled <= 3
    assert (stats["decode"].replays > 0) == (mode in ("full", "piecewise"))
