"""Log-probabilities and echoed prompts, against transformers' and in the shapes of the openai package."""

import itertools

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from graphcomp.models import Engine
from tests.models import checkpoints

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def engine(tiny):
    """A prompt takes several steps, and would find its blocks in the cache."""
    return Engine.from_pretrained(
        tiny, device="cpu", prefix_cache=True, prefill_chunk=50, **checkpoints.EAGER
    )


@pytest.fixture(scope="module")
def stock(tiny):
    """The log-probabilities of the token after each of these, `[tokens, vocabulary]`."""
    model = checkpoints.reference(tiny)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_an_echoed_prompt_is_scored_as_by_transformers(max_tokens, server, stock):
    prompts = checkpoints.prompts(140, 1, 51)
    _, earlier = server.ask("/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": 3}})
    written = [each["output_ids"][:max_tokens] for each in earlier]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}

    _, reply = server.ask(COMPLETIONS, request)

    assert reply["usage"]["completion_tokens"] == 3 * max_tokens
    for prompt, new, choice in zip(prompts, written, reply["choices"], strict=True):
        ids, logprobs = prompt + new, choice["logprobs"]
        expected = stock(ids)[:-1]
        assert choice["finish_reason"] == "length"
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(
            expected[range(len(expected)), ids[1:]].tolist(), abs=1e-3
        )
        highest = [max(each.values()) for each in logprobs["top_logprobs"][1:]]
        assert highest == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


def test_a_completions_tokens_have_their_text_and_place_streamed_or_not(server, engine):
    [token] = engine._tokenizer.encode("z")
    request = {"prompt": "aé<end>b", "max_tokens": 2, "logit_bias": {token: 100}, "logprobs": 0}

    [plain] = Completion.model_validate(server.ask(COMPLETIONS, request)[1]).choices
    [echoed] = server.ask(COMPLETIONS, request | {"echo": True})[1]["choices"]
    pieces = [event["choices"][0] for event in server.stream(COMPLETIONS, request | {"echo": True})]

    assert (plain.text, plain.logprobs.tokens, plain.logprobs.text_offset) == ("zz", ["z", "z"], [8, 9])
    assert plain.logprobs.top_logprobs == [{"z": each} for each in plain.logprobs.token_logprobs]
    assert echoed["text"] == "".join(piece["text"] for piece in pieces) == "aé<end>bzz"
    assert echoed["logprobs"]["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "<end>", "b", "z", "z"]
    assert echoed["logprobs"]["text_offset"] == [0, 1, 1, 2, 7, 8, 9]
    for name, column in echoed["logprobs"].items():
        assert list(itertools.chain(*(piece["logprobs"][name] for piece in pieces))) == column


def test_openais_stream_helper_pieces_several_choices_together(server):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "seed": 1}
    request |= {"n": 3, "logprobs": True, "top_logprobs": 1}

    with server.client() as client, client.chat.completions.stream(**request) as stream:
        pieced = stream.until_done().current_completion_snapshot
        whole = client.chat.completions.create(**request)

    for ours, theirs in zip(pieced.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert [e.token for e in ours.logprobs.content] == [e.token for e in theirs.logprobs.content]


def test_a_chat_has_the_likeliest_tokens_streamed_or_not(server, engine, solo, stock):
    prompt = engine._tokenizer.encode("<user>hi<reply>")
    [expected] = solo.generate([prompt], max_new_tokens=4, temperature=0.7, seed=1, logprobs=True)
    request = {
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 4,
        "temperature": 0.7,
        "seed": 1,
    }
    request |= {"logprobs": True, "top_logprobs": 5}

    content = ChatCompletion.model_validate(server.ask(CHAT, request)[1]).choices[0].logprobs.content
    chunks = map(ChatCompletionChunk.model_validate, server.stream(CHAT, request))

    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == content
    assert b"".join(bytes(each.bytes) for each in content).decode(errors="replace") == expected.text
    assert [each.logprob for each in content] == pytest.approx(expected.logprobs, abs=1e-3)
    rows = stock(prompt + expected.token_ids)[len(prompt) - 1 : -1]
    for each, values, ids in zip(content, *rows.topk(5), strict=True):
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)
        assert bytes(each.top_logprobs[0].bytes) == engine._tokenizer.spell(ids[0].item(), ())
