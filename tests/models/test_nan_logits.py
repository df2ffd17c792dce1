"""Logits that are no distribution fail their own request, by name, and no other."""

import pytest
import torch

from graphcomp import GraphcompError
from graphcomp.models._engine.settings import Settings
from tests.models.checkpoints import VOCABULARY, prompts, token_ids

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BAD = VOCABULARY - 1
SHARED, TAIL = prompts(128, 5)
SHORT = {"max_new_tokens": 4, "ignore_eos": True}


def spoil(engine, token=BAD):
    """Reading `token` gives NaN from then on."""
    engine.model.body.embedding.weight[token] = torch.nan
    return engine


def serve(engine, *texts, **settings):
    """As requests of different callers. Each must be reported when it ends."""
    scheduler, requests = engine._scheduler, engine._requests(texts, Settings.parse(**SHORT | settings))
    scheduler.submit(*requests)
    ended = []
    while scheduler.busy:
        ended += [request for request in scheduler.step() if request.done]
    assert len(ended) == len(set(ended)) == len(requests)
    assert scheduler.pages.free_pages == scheduler.runner.cache.blocks
    return requests


def test_a_float16_overflow_is_named_with_its_fix(load):
    engine = load(dtype="float16")
    engine.model.body.layers[0].down.weight.mul_(3e4)

    for call in (
        engine.generate,
        lambda texts: list(engine.stream(texts)),
        lambda texts: engine.score(*texts),
    ):
        with pytest.raises(GraphcompError, match=r"NaN .* float16 has overflowed.*'bfloat16'"):
            call([TAIL])


@pytest.mark.parametrize("logit", [torch.inf, -torch.inf])
def test_infinite_logits_are_refused_too(engine, logit):
    engine.model.head.register_forward_hook(lambda module, args, logits: logits + logit)

    with pytest.raises(GraphcompError, match=r"Prompt 0 failed.*infinite.*hook"):
        engine.generate([TAIL])


@pytest.mark.parametrize("drafted", [False, True])
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.8, "top_k": 9, "seed": 1, "logprobs": True}])
def test_a_request_ends_where_its_logits_turn_nan_and_its_neighbour_goes_on(load, tiny, drafted, settings):
    options = {"draft": str(tiny), "draft_steps": 1, "draft_width": 1} if drafted else {}
    graphs = {"mode": "full"} if DEVICE == "cuda" else {}
    engine = load(device=DEVICE, max_batch=4, **options, **graphs)
    first, second = token_ids(engine.generate([TAIL, SHARED[:5]], **SHORT, **settings))

    late, early, sound = serve(spoil(spoil(engine), first[2]), TAIL, [BAD], SHARED[:5], **settings)

    assert "NaN" in str(late.error) and "NaN" in str(early.error) and sound.error is None
    assert (late.token_ids, early.token_ids, sound.token_ids) == (first[:3], [], second)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(("chunk", "drafted"), [(1024, False), (133, False), (133, True)])
def test_requests_that_share_a_prefix_with_a_failing_one_are_served(
    engine, load, tiny, chunk, drafted, count
):
    options = {"draft": str(tiny), "draft_steps": 1, "draft_width": 1} if drafted else {}
    sharing = spoil(load(prefix_cache=True, prefill_chunk=chunk, **options))
    [expected] = token_ids(engine.generate([SHARED + TAIL], max_new_tokens=count, ignore_eos=True))

    # Attention spreads its NaN back to the shared blocks.
    failing = [*SHARED, BAD, *TAIL[1:]]
    bad, beside, again = serve(sharing, failing, SHARED + TAIL, failing, max_new_tokens=count)
    [later] = serve(sharing, SHARED + TAIL, max_new_tokens=count)

    assert "NaN" in str(bad.error) and "NaN" in str(again.error)
    assert beside.token_ids == later.token_ids == expected


def test_nan_that_a_cancelled_request_left_in_the_prefix_cache_fails_nobody(engine, load):
    sharing = spoil(load(prefix_cache=True))
    [request] = sharing._requests([[*SHARED, BAD]], Settings.parse(**SHORT))
    sharing._scheduler.submit(request)
    sharing._scheduler.step()
    sharing._scheduler.cancel(request)

    assert sharing.generate([SHARED + TAIL], **SHORT) == engine.generate([SHARED + TAIL], **SHORT)
