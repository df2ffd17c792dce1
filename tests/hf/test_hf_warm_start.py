"""A transformers model's traces are stored, whatever wrappers transformers has put around its code."""

import graphcomp
from graphcomp._guards.describe import BY_IDENTITY
from tests.hf.families import assert_same_tokens, build, prompts, twins


def test_the_body_and_the_head_come_from_the_cache_and_name_no_address(empty_cache):
    stock = build("qwen3", num_hidden_layers=1)
    for traces in (2, 0):
        ours, _ = twins(stock)
        assert_same_tokens(ours, stock, **prompts(3), max_new_tokens=2)
        assert graphcomp.stats(ours).traces == traces
    assert not any(BY_IDENTITY.encode() in entry.read_bytes() for entry in empty_cache.glob("*.entry"))
