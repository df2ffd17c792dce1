"""Penalties, biases and minimum lengths mean what the manual says, in any batch."""

import math
from collections import Counter

import pytest
import torch

from graphcomp import GraphcompError
from graphcomp.models._engine.settings import Settings
from tests.models import checkpoints
from tests.models.checkpoints import EOS, VOCABULARY, token_ids

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHS = {"device": DEVICE, "mode": "full", "capture_sizes": (4, 16), "strict": True}
PROMPT, OTHER = checkpoints.prompts(40, 5)
FEW = [*PROMPT[:3], 7, 8, 9]


def by_hand(model, prompt, count, settings):
    """Greedy tokens and their log-probabilities, with one token's penalty at a time."""
    tokens, logprobs = [], []
    for _ in range(count):
        logits = model(torch.tensor([prompt + tokens])).logits[0, -1].detach()
        scores, times = {}, Counter(tokens)
        for token in settings.get("allowed_token_ids", range(VOCABULARY)):
            score = logits[token].item() + settings.get("logit_bias", {}).get(token, 0)
            if token in prompt + tokens:
                score *= settings.get("repetition_penalty", 1) ** (1 if score < 0 else -1)
            score -= settings.get("presence_penalty", 0) * (times[token] > 0)
            scores[token] = score - settings.get("frequency_penalty", 0) * times[token]
        tokens.append(max(scores, key=scores.get))
        logprobs.append(logits.log_softmax(0)[tokens[-1]].item())
    return tokens, logprobs


def slots_of(engine):
    return engine._scheduler.runner._sampler.slots


def test_each_setting_has_its_meaning_and_leaves_log_probabilities_alone(load, tiny):
    engine, model, seen = load(**GRAPHS), checkpoints.reference(tiny), set()
    for settings in (
        {},
        {"repetition_penalty": 3.0},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 2.0},
        {"logit_bias": {7: 3.0, 8: -math.inf, 200: 50}, "repetition_penalty": 2.0, "frequency_penalty": 0.5},
    ):
        settings["allowed_token_ids"] = FEW
        [result] = engine.generate([PROMPT], max_new_tokens=12, logprobs=True, **settings)

        tokens, logprobs = by_hand(model, PROMPT, 12, settings)
        assert result.token_ids == tokens and result.logprobs == pytest.approx(logprobs, abs=1e-3)
        seen.add(tuple(tokens))
    assert len(seen) == 5


@pytest.mark.parametrize(("end", "stop"), [(EOS, None), (9, [9])])
def test_a_request_can_end_only_after_min_new_tokens(engine, end, stop):
    for least in (0, 1, 4):
        [result] = engine.generate([OTHER], min_new_tokens=least, logit_bias={end: 100}, stop=stop)
        assert result.token_ids.index(end) == least and result.finish_reason == "stop"


def test_requests_that_share_a_batch_keep_their_own_results_while_the_slots_grow(load):
    solo, engine = load(device=DEVICE), load(**GRAPHS, max_batch=16, prefill_chunk=16)
    scheduler, requests = engine._scheduler, []
    kinds = [
        {"repetition_penalty": 2.0, "top_k": 20, "top_p": 0.9},
        {"frequency_penalty": 1.0, "allowed_token_ids": FEW, "temperature": 0},
        {"presence_penalty": -1.0, "min_p": 0.1, "logit_bias": {3: 2.0}},
        {"top_p": 0.8},
    ]
    asked = [
        {"max_new_tokens": 22 - seed, "temperature": 0.9, "seed": seed, "ignore_eos": True} | kinds[seed % 4]
        for seed in range(13)
    ]
    for settings in asked:
        requests += engine._requests([OTHER], Settings.parse(**settings))
        scheduler.submit(requests[-1])
        for _ in range(4 if len(requests) == 1 else 1):
            scheduler.step()
    replays = engine.stats()["decode"].replays
    while scheduler.busy:
        scheduler.step()

    assert token_ids(requests) == [solo.generate([OTHER], **each)[0].token_ids for each in asked]
    assert engine.stats()["decode"].replays > replays and not engine.stats()["decode"].fallbacks
    assert len(slots_of(engine).state.counts) == 16 and not slots_of(engine).taken


def test_a_slot_is_made_on_first_need_and_freed_however_its_request_ends(load):
    engine, settings = load(prefix_cache=True), {"max_new_tokens": 4, "repetition_penalty": 2.0}
    engine.generate([OTHER], max_new_tokens=2, temperature=1.0, min_p=0.1)
    assert not slots_of(engine).state.counts.numel()

    next(stream := engine.stream([OTHER], **settings))
    assert slots_of(engine).taken
    stream.close()
    assert not slots_of(engine).taken

    # The second request borrows the first one's NaN, and is started again.
    [shared], bad = checkpoints.prompts(128), VOCABULARY - 1
    expected = token_ids(load().generate([shared + OTHER], **settings))
    engine.model.body.embedding.weight[bad] = torch.nan
    failing, restarted = engine._requests([[*shared, bad], shared + OTHER], Settings.parse(**settings))
    engine._scheduler.submit(failing, restarted)
    while engine._scheduler.busy:
        engine._scheduler.step()
    assert failing.error and token_ids([restarted]) == expected and not slots_of(engine).taken


def test_a_drafter_follows_min_p_and_penalties(engine, load, tiny):
    drafted = load(draft=str(tiny), draft_steps=1, draft_width=2)
    settings = {"max_new_tokens": 6, "temperature": 3.0, "seed": 1}

    filtered = drafted.generate([OTHER], **settings, min_p=0.7)
    assert filtered == engine.generate([OTHER], **settings, min_p=0.7) != engine.generate([OTHER], **settings)
    settings |= {"presence_penalty": 1, "logit_bias": {1: 6}}
    assert drafted.generate([OTHER], **settings) == engine.generate([OTHER], **settings)


def test_a_bad_setting_is_refused_by_name(engine):
    for name, values in {
        "min_p": [-0.1, 1.5, math.nan, "0.1"],
        "repetition_penalty": [0, math.inf, None, True],
        "presence_penalty": [2.5],
        "frequency_penalty": [-2.5],
        "min_new_tokens": [-1, 129, 1.5],
        "logit_bias": [[1], {"1": 1}, {1: math.inf}, {1: math.nan}, {VOCABULARY: 1}, {-1: 1}],
        "allowed_token_ids": [[], 5, "12", [VOCABULARY], range(2**40)],
    }.items():
        for value in values:
            with pytest.raises(GraphcompError, match=name):
                engine.generate([OTHER], **{name: value})
    with pytest.raises(GraphcompError, match="leave no token"):
        engine.generate([OTHER], allowed_token_ids=[1, EOS], logit_bias={1: -math.inf}, min_new_tokens=1)
