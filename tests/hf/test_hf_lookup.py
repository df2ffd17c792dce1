"""`prompt_lookup_num_tokens` runs on our rounds, and gives the tokens of decoding without it."""

import pytest
import torch
from families import DEVICE, MIXED, build, cache_of, prompts, twins

import graphcomp
from graphcomp.hf import _runner
from graphcomp.models._engine.speculation import lookup

FEW = {"vocab_size": 4}  # so that even random weights repeat themselves
IDS = prompts(55)["input_ids"] % 3 + 1
LOOKUP = {"prompt_lookup_num_tokens": 3}


@pytest.fixture(scope="module")
def models():
    return twins(build(**FEW), strict=True, mode="full")


def check(ours, stock, ids=IDS, **settings):
    settings = {"max_new_tokens": 24} | settings
    tokens = ours.generate(ids, **LOOKUP, **settings)
    assert tokens.tolist() == stock.generate(ids, **settings).tolist()
    return tokens


def test_tokens_are_the_models_own_and_take_fewer_passes(models):
    for _ in range(2):  # to record the graphs
        check(*models)
    before = graphcomp.stats(models[0])

    check(*models)

    after = graphcomp.stats(models[0])
    assert 0 < after.replays - before.replays < 20
    assert after.graphs == before.graphs and after.stock_loops == before.stock_loops


def test_a_call_ends_inside_a_round_and_its_cache_goes_on(models):
    for length in (1, 2, 14, 15, 16):
        check(*models, max_new_tokens=length)
    mask = (torch.arange(IDS.shape[1], device=DEVICE) >= 5).long()[None]
    check(*models, attention_mask=mask, eos_token_id=int(check(*models, attention_mask=mask)[0, -1]))

    stops = [lambda ids, scores: ids.new_full((1,), ids.shape[1] >= 70).bool()]
    settings = {"max_new_tokens": 24, "stopping_criteria": stops, "return_dict_in_generate": True}
    ours, stock = models[0].generate(IDS, **LOOKUP, **settings), models[1].generate(IDS, **settings)
    assert ours.sequences.tolist() == stock.sequences.tolist()
    torch.testing.assert_close(
        *(cache_of(each).layers[1].keys for each in (ours, stock)), rtol=1e-4, atol=1e-4
    )


def test_a_sample_depends_on_torchs_seed_and_not_on_the_drafts(models):
    def sample(seed, tokens):
        torch.manual_seed(seed)
        settings = {"do_sample": True, "top_k": 2, "max_new_tokens": 24, "prompt_lookup_num_tokens": tokens}
        return models[0].generate(IDS, **settings).tolist()

    assert sample(0, 3) == sample(0, 100) != sample(1, 3)


def test_the_cache_may_move_between_rounds(monkeypatch):
    monkeypatch.setattr(_runner, "_FIRST_PAGES", 1)
    ours, stock = twins(build("gemma2", **FEW, **MIXED | {"sliding_window": 12}), strict=True, mode="full")
    check(ours, stock, IDS[:, :40])  # which outgrows the page

    cache = cache_of(stock.generate(IDS[:, :9], max_new_tokens=1, return_dict_in_generate=True))
    looks = [lambda ids, scores: ids.new_full((1,), ids.shape[1] % 7 == 0 and not cache.layers).bool()]
    tokens = ours.generate(IDS, **LOOKUP, past_key_values=cache, stopping_criteria=looks, max_new_tokens=24)
    assert tokens.tolist() == stock.generate(IDS, max_new_tokens=24).tolist()
    assert not graphcomp.stats(ours).stock_loops


def test_penalties_follow_the_rounds_and_a_cache_that_moves(monkeypatch):
    monkeypatch.setattr(_runner, "_FIRST_PAGES", 1)
    monkeypatch.setattr(lookup, "WORTH_A_ROUND", 0)
    ours, stock = twins(build(vocab_size=32), strict=True, mode="full")
    ending = {"eos_token_id": 5, "sequence_bias": [[[5], 99.0]], "min_new_tokens": 20}

    check(ours, stock, IDS[:, :45], repetition_penalty=1.5)
    assert check(ours, stock, **ending).shape[1] == 76
    assert not graphcomp.stats(ours).stock_loops


def test_what_a_round_cannot_do_is_counted_with_its_reason(models):
    check(*models, no_repeat_ngram_size=9, max_new_tokens=4)
    check(*models, position_ids=torch.arange(IDS.shape[1], device=DEVICE)[None] + 3, max_new_tokens=4)
    with pytest.raises(ValueError, match="batch_size = 1"):
        models[0].generate(IDS.repeat(2, 1), **LOOKUP, max_new_tokens=4)

    reasons = " ".join(graphcomp.stats(models[0]).stock_loops)
    assert "a logits processor" in reasons and "positions of its own" in reasons


def test_a_recurrent_model_stays_compiled_and_drafts_nothing():
    ours, stock = twins(build("lfm2", **FEW, layer_types=["conv", "full_attention"]), mode="full")

    check(ours, stock, max_new_tokens=5)

    stats = graphcomp.stats(ours)
    assert stats.replays and not stats.fallbacks and "cannot take a round" in " ".join(stats.stock_loops)
