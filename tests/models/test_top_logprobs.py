"""The likeliest tokens and a prompt's scores, which the server asks of the Engine."""

import pytest
import torch

from graphcomp.models._engine.settings import Settings
from tests.models import checkpoints
from tests.models.test_penalties import GRAPHS


@pytest.mark.parametrize("drafts", [False, True])
def test_requests_that_ask_for_different_things_share_a_step(drafts, load, tiny):
    engine = load(**GRAPHS, prefill_chunk=16, **{"draft": tiny} if drafts else {})
    model, prompts = checkpoints.reference(tiny), checkpoints.prompts(3, 20, 7)
    asked = [{}, {"logprobs": True, "top_logprobs": 20, "prompt_logprobs": True}, {"logprobs": True}]
    requests = [
        engine._request(prompt, Settings(max_new_tokens=6, ignore_eos=True, **each), "")
        for prompt, each in zip(prompts, asked, strict=True)
    ]

    engine._complete(requests)

    assert [each.token_ids for each in requests] == [checkpoints.greedy(model, p, 6)[0] for p in prompts]
    assert [(len(each.logprobs), len(each.likeliest)) for each in requests] == [(0, 0), (6, 6), (6, 0)]
    scored = requests[1]
    expected = model(torch.tensor([scored.prompt + scored.token_ids[:-1]])).logits[0].log_softmax(-1).topk(20)
    highest = [row for part in scored.scores for row in part[1].tolist()] + [
        row for row, _ in scored.likeliest
    ]
    torch.testing.assert_close(torch.tensor(highest), expected.values, atol=1e-3, rtol=0)
    assert [ids[0] for _, ids in scored.likeliest] == scored.token_ids
