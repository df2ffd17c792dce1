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
    ("compiler", "modes"), [("inductor", ("auto", "full", "piecewise", "none")), (None, ("none", "full"))]
)
def test_greedy_tokens_equal_transformers(compiler, modes, expected, empty_cache):
    traces = compiled = 0
    for mode in modes:
        options = {"compiler": compiler, "mode": mode, "prefill_chunk": 32, "strict": True}
        engine = Engine.from_pretrained(SMOLLM2, device="cpu", **options)

        completions = engine.generate(PROMPTS, max_new_tokens=NEW_TOKENS)

        assert engine.dtype == torch.float32
        assert [(completion.token_ids, completion.text) for completion in completions] == expected
        stats = engine.stats()
        assert (stats["decode"].replays > 0) == (mode in ("full", "piecewise"))
        traces, compiled = traces + stats["body"].traces, compiled + stats["body"].compiled
    if compiler:  # the modes share their code
        assert traces == 1
        assert 1 <= compiled <= 3
