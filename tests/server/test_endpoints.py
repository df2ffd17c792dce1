import json

import openai
import pytest
import tokenizers
import transformers
from openai.types import ErrorObject

from graphcomp.models import Engine
from graphcomp.models._server.app import MAX_BODY
from graphcomp.models._server.formats import MAX_OBJECTS, MAX_VALUES
from tests.models import checkpoints
from tests.server import servers

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_model_is_listed_and_healthy(server, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert server.ask("/health") == (200, {"status": "ok"})


def test_the_model_can_be_retrieved_by_a_name_with_a_slash(solo, tiny):
    with (
        servers.around(solo, tiny, name="us/tiny") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        assert client.models.retrieve("us/tiny") == client.models.list().data[0]
        with pytest.raises(openai.NotFoundError) as refusal:
            client.models.retrieve("tiny")

    assert refusal.value.code == "model_not_found"


def test_completions_equal_the_engines(client, solo):
    prompts, settings = ["one", "twenty-two"], {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    expected = solo.generate(prompts, max_new_tokens=16, top_k=50, **settings)
    request = {"model": "tiny", "prompt": prompts, "extra_body": {"top_k": 50}, **settings}

    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})

    for index, each in enumerate(expected):
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert whole.choices[index].text == "".join(piece.text for piece in pieces) == each.text
        assert whole.choices[index].finish_reason == pieces[-1].finish_reason == each.finish_reason
        assert not any(piece.finish_reason for piece in pieces[:-1])
    assert last.usage == whole.usage
    assert all("usage" in chunk.model_fields_set and chunk.usage is None for chunk in chunks)
    assert whole.usage.prompt_tokens == 13
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_chat_goes_through_the_template(client, solo):
    [expected] = solo.generate(["<system>be brief<user>a\nb<reply>"], max_new_tokens=12)
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": "be brief"}, {"role": "user", "content": parts}]
    request = {"model": "tiny", "messages": messages, "temperature": 0}

    message = client.chat.completions.create(**request, max_tokens=12).choices[0].message
    stream = client.chat.completions.create(**request, max_completion_tokens=12, stream=True)
    deltas = [chunk.choices[0].delta for chunk in stream]

    assert (message.role, message.content) == ("assistant", expected.text)
    assert "".join(delta.content for delta in deltas) == expected.text
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)


def test_generate_takes_a_batch_and_streams_cumulative_text(server, solo):
    prompts = checkpoints.prompts(5, 70)
    expected = solo.generate(prompts, max_new_tokens=9, ignore_eos=True)
    sampling = {"sampling_params": {"max_new_tokens": 9, "ignore_eos": True}}

    _, results = server.ask("/generate", {"input_ids": prompts, **sampling})
    events = server.stream("/generate", {"input_ids": prompts[0], **sampling})

    assert [(each["text"], each["output_ids"]) for each in results] == [
        (e.text, e.token_ids) for e in expected
    ]
    assert all(expected[0].text.startswith(event["text"]) for event in events)
    assert events[-1]["text"] == expected[0].text
    assert not any(event["meta_info"]["finish_reason"] for event in events[:-1])
    info = {"prompt_tokens": 5, "completion_tokens": 9, "finish_reason": {"type": "length"}}
    assert events[-1]["meta_info"] == {"id": events[0]["meta_info"]["id"], **info}


@pytest.mark.parametrize("field", ["stop", "stop_token_ids"])
def test_a_stop_ends_a_request_where_the_engine_would(field, server, solo):
    [free] = solo.generate(["hi"], max_new_tokens=30)
    stop = (
        [next(each for each in free.text[5:] if each.isascii())] if field == "stop" else free.token_ids[6:7]
    )
    [expected] = solo.generate(["hi"], max_new_tokens=400, stop=stop)

    _, result = server.ask(
        "/generate", {"text": "hi", "sampling_params": {"max_new_tokens": 400, field: stop}}
    )

    assert (result["text"], result["output_ids"]) == (expected.text, expected.token_ids)
    assert result["meta_info"]["finish_reason"] == {"type": "stop"}


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"n": 1, "best_of": 1, "logprobs": None, "echo": False, "presence_penalty": 0.0, "top_k": -1}

    assert server.ask(COMPLETIONS, {"prompt": "hi", "max_tokens": 1, "user": "me", **idle})[0] == 200


def test_a_chat_may_carry_what_openais_clients_add(client):
    request = {"model": "tiny", "max_tokens": 4, "temperature": 0}
    earlier = {"role": "assistant", "content": "a"}
    plain = client.chat.completions.create(messages=[*HELLO, earlier, *HELLO], **request)

    dressed = client.chat.completions.create(
        messages=[HELLO[0] | {"name": "me"}, earlier | {"annotations": [], "tool_calls": []}, *HELLO],
        safety_identifier="me",
        prompt_cache_key="me",
        metadata={"run": "1"},
        store=True,
        service_tier="auto",
        modalities=["text"],
        tools=[],
        tool_choice="auto",
        parallel_tool_calls=False,
        top_logprobs=0,
        stream_options={"include_obfuscation": False},
        **request,
    )

    assert dressed.choices == plain.choices


def test_a_top_p_of_zero_is_greedy_and_a_seed_may_be_negative(client):
    def text(**settings):
        return client.completions.create(model="tiny", prompt="hi", **settings).choices[0].text

    assert text(top_p=0) == text(temperature=0)
    assert text(seed=-1) == text(seed=-1) != text(seed=1)


def test_a_message_cannot_spell_a_special_token(server):
    _, reply = server.ask(CHAT, {"messages": [{"role": "user", "content": "<end>"}], "max_tokens": 1})

    assert reply["usage"]["prompt_tokens"] == len("<user><end><reply>")  # a token for each byte


def test_a_completion_keeps_its_first_space_and_a_chats_reply_has_none(copy):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"▁w{i}": i for i in range(264)}, "▁w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(copy)
    engine, greedy = Engine.from_pretrained(copy, device="cpu", **checkpoints.EAGER), {"temperature": 0}
    [expected] = engine.generate("w1 w2", max_new_tokens=16)

    with servers.around(engine, copy) as server:
        [completion] = server.ask(COMPLETIONS, {"prompt": "w1 w2", **greedy})[1]["choices"]
        [chat] = server.ask(CHAT, {"messages": HELLO, "max_tokens": 2, **greedy})[1]["choices"]

    assert completion["text"] == expected.text
    assert completion["text"].startswith(" w")
    assert chat["message"]["content"].startswith("w")


def test_the_default_length_gives_way_to_a_long_prompt(server):
    _, result = server.ask(COMPLETIONS, {"prompt": "x" * 510, "ignore_eos": True})

    assert result["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (COMPLETIONS, b"{", 400, "not valid JSON"),
        (COMPLETIONS, b"\xff\xfe\xfd", 400, "not valid JSON"),
        (COMPLETIONS, b"[" * 100_000, 400, "not valid JSON"),
        (COMPLETIONS, b"[]", 400, "must be a JSON object"),
        (COMPLETIONS, {}, 400, "needs the field 'prompt'"),
        (COMPLETIONS, {"prompt": ""}, 400, "is empty"),
        (COMPLETIONS, {"prompt": []}, 400, "is empty"),
        (COMPLETIONS, {"prompt": 5}, 400, "a string or a list of token ids"),
        (COMPLETIONS, {"prompt": [264]}, 400, "vocabulary"),
        (COMPLETIONS, {"prompt": "a\ud800"}, 400, "not valid Unicode"),
        (COMPLETIONS, {"prompt": "x" * 512}, 400, "too long: it has 512 tokens"),
        (COMPLETIONS, {"prompt": "x" * 50_000}, 400, "too long: it has 50,000 characters"),
        (COMPLETIONS, {"prompt": "x" * 10**6}, 400, "too long: it has 1,000,000 characters"),
        (COMPLETIONS, {"prompt": "x" * 500, "max_tokens": 13}, 400, "beside max_tokens of 13, is too long"),
        (COMPLETIONS, {"prompt": ["a"] * 17}, 400, "The number of prompts"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens must be"),
        (COMPLETIONS, {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        (COMPLETIONS, {"prompt": "a", "stream": "yes"}, 400, "stream must be"),
        (COMPLETIONS, {"prompt": "a", "stop": [1]}, 400, "stop must be"),
        (COMPLETIONS, {"prompt": "a", "stop_token_ids": [264], "stream": True}, 400, "A stop token"),
        (COMPLETIONS, {"prompt": "a", "n": 2}, 400, "n is supported only as 1"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 0}, 400, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix is supported only as"),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, "Ask for 'tiny'"),
        (COMPLETIONS, {"prompt": ["x" * 600, "x" * 700]}, 400, "Prompt 1 is too long"),
        (COMPLETIONS, {"prompt": ["x" * 600, ""]}, 400, "Prompt 1 is empty"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, 'only as "none" or "auto"'),
        (CHAT, {"messages": HELLO * 513}, 400, "The number of messages"),
        (CHAT, {"messages": []}, 400, "messages must be"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0]: role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text parts"),
        (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools"),
        (CHAT, {"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, 400, "both"),
        ("/generate", {"text": "a", "input_ids": [1]}, 400, "exactly one"),
        ("/generate", {"text": "a", "sampling_params": {"regex": "a"}}, 400, "unsupported field 'regex'"),
        ("/generate", None, 405, "GET /generate"),
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(path, body, status, message, server):
    answered, reply = server.ask(path, body)

    assert answered == status
    assert message in ErrorObject.model_validate(reply["error"]).message


def test_an_oversized_body_is_refused_whether_or_not_its_size_is_declared(server):
    declared = server.ask(COMPLETIONS, b"", {"content-length": str(MAX_BODY + 1)})
    chunked = server.ask(COMPLETIONS, iter([b" " * MAX_BODY, b"{}"]))

    assert declared == chunked
    assert declared[0] == 413
    assert "16 MiB" in json.dumps(declared[1])


def test_a_wide_body_is_refused_but_brackets_in_text_do_not_count(server):
    for wide in (b"[]," * MAX_OBJECTS, b'"",' * MAX_OBJECTS, b"1," * MAX_VALUES):
        assert server.ask(COMPLETIONS, b'{"prompt": [%b 1]}' % wide)[0] == 413

    _, reply = server.ask(COMPLETIONS, b'{"prompt": [%b 1]}' % (b"123, 1.5, " * 150_000))
    assert "300,001 tokens" in reply["error"]["message"]

    text = {"user": "\\", "metadata": {"code": '"[{,' * MAX_OBJECTS}}
    assert server.ask(COMPLETIONS, text | {"prompt": "a", "max_tokens": 1})[0] == 200


def test_a_key_guards_everything_but_health(solo, tiny):
    readable = ["/v1/models", "/v1/models/tiny", "/stats"]
    with servers.around(solo, tiny, api_key="secret") as server:
        for path, body in [*((path, None) for path in readable), (COMPLETIONS, {"prompt": "a"})]:
            for wrong in ("", "secret", "Basic secret", "Bearer secre", "Bearer secrets", "Bearer é"):
                assert server.ask(path, body, {"authorization": wrong})[0] == 401
            assert server.ask(path, body)[0] == 401
            assert server.ask(path, body, {"authorization": "bearer secret"})[0] == 200
        assert server.ask("/health")[0] == 200


def test_a_model_without_a_template_or_a_tokenizer_says_so(copy):
    engine = Engine.from_pretrained(copy, device="cpu", **checkpoints.EAGER)
    (copy / "chat_template.jinja").unlink()
    with servers.around(engine, copy) as server:
        assert "no chat template" in server.ask(CHAT, {"messages": HELLO})[1]["error"]["message"]

    (copy / "tokenizer.json").unlink()
    with servers.around(engine, copy) as server:
        assert "tokenizer.json" in server.ask("/generate", {"text": "a"})[1]["error"]["message"]
        _, result = server.ask("/generate", {"input_ids": [1], "sampling_params": {"max_new_tokens": 3}})
    assert result["output_ids"] == engine.generate([[1]], max_new_tokens=3)[0].token_ids
