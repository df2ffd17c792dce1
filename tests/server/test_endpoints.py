import json
from collections import Counter

import openai
import pytest
import tokenizers
import transformers
from openai.types import ErrorObject
from prometheus_client.parser import text_string_to_metric_families

from graphcomp.models import Engine
from graphcomp.models._server.app import MAX_BODY
from graphcomp.models._server.fields import MAX_OBJECTS, MAX_VALUES
from tests.models import checkpoints
from tests.server import servers

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hi"}]
SEEDED = {"temperature": 1, "seed": 1}


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def test_the_model_is_listed_and_healthy(server, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert server.ask("/health") == (200, {"status": "ok"})


def test_the_model_can_be_retrieved_by_a_name_with_a_slash(solo, tiny):
    with servers.around(solo, tiny, name="us/tiny") as server, server.client() as client:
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


def test_sampling_settings_equal_the_engines_in_a_shared_batch(server, solo):
    cases = [
        {},
        {"presence_penalty": -2, "frequency_penalty": -2},
        {"repetition_penalty": 0.5, "min_p": 0.3},
        {"logit_bias": {checkpoints.EOS: 100}, "min_new_tokens": 3},
    ]
    sent = [
        server.send("/generate", {"text": "hi", "sampling_params": {"max_new_tokens": 12, **SEEDED, **case}})
        for case in cases
    ]
    results = [json.load(each.getresponse())["output_ids"] for each in sent]

    assert results == [
        solo.generate("hi", max_new_tokens=12, **SEEDED, **case)[0].token_ids for case in cases
    ]
    assert len(set(map(tuple, results))) == len(cases)


def test_min_tokens_puts_off_a_stop_string(server, solo):
    [token] = solo._tokenizer.encode("a")

    _, reply = server.ask(
        COMPLETIONS, {"prompt": "hi", "logit_bias": {token: 100}, "stop": "a", "min_tokens": 3}
    )

    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("aaa", "stop")


def test_a_checkpoints_defaults_fill_in_what_openais_api_leaves_open(solo, copy):
    defaults = {"top_k": 3, "repetition_penalty": 0.5}
    (copy / "generation_config.json").write_text(json.dumps(defaults | {"temperature": 0.01, "top_p": 0.01}))
    with servers.around(solo, copy) as server:
        replies = [
            server.ask(COMPLETIONS, {"prompt": "hi", "seed": 1, **own})[1]["choices"][0]["text"]
            for own in ({}, {"top_k": -1, "repetition_penalty": 1})
        ]

    assert replies == [
        solo.generate("hi", max_new_tokens=16, **SEEDED, **each)[0].text for each in (defaults, {})
    ]
    assert replies[0] != replies[1]


def test_with_a_draft_a_checkpoints_penalty_holds(copy, solo):
    (copy / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    engine = Engine.from_pretrained(copy, device="cpu", draft="lookup", **checkpoints.EAGER)

    with servers.around(engine, copy) as server:
        (choice,) = server.ask(COMPLETIONS, {"prompt": "hi", "seed": 1})[1]["choices"]

    assert choice["text"] == solo.generate("hi", max_new_tokens=16, **SEEDED, repetition_penalty=1.5)[0].text


def test_n_gives_each_prompt_several_choices_and_counts_it_once(client, solo):
    expected = [
        solo.generate(prompt, max_new_tokens=5, temperature=1, seed=seed)[0]
        for prompt in ("a", "bc")
        for seed in (1, 2)
    ]

    reply = client.completions.create(model="tiny", prompt=["a", "bc"], n=2, max_tokens=5, **SEEDED)
    chunks = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        n=2,
        max_tokens=5,
        stream=True,
        stream_options={"continuous_usage_stats": True},
        **SEEDED,
    )
    seen = [
        (each.choices[0].index, each.choices[0].delta.role, each.usage.completion_tokens) for each in chunks
    ]

    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(e.text for e in expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 20)
    assert sorted(index for index, role, _ in seen if role) == [0, 1]
    assert {index: count for index, _, count in seen} == {0: 5, 1: 5}


@pytest.mark.parametrize("max_tokens", [1, 4])
def test_the_choices_for_a_prompt_read_its_full_pages_once(max_tokens, server, engine, solo):
    prompts, rows = checkpoints.prompts(140, 70), []
    request = {"prompt": prompts, "n": 3, "max_tokens": max_tokens, "ignore_eos": True, **SEEDED}
    settings = {"max_new_tokens": max_tokens, "ignore_eos": True, "temperature": 1}
    expected = [
        solo.generate([each], **settings, seed=seed)[0].text for each in prompts for seed in (1, 2, 3)
    ]

    with engine.model.body.register_forward_hook(lambda _, inputs, hidden: rows.append(len(hidden))):
        _, reply = server.ask(COMPLETIONS, request)

    assert [choice["text"] for choice in reply["choices"]] == expected
    assert sum(rows) == 140 + 70 + 2 * (140 % 64 + 70 % 64) + 6 * (max_tokens - 1)
    servers.until(server.is_idle)


def test_tokenize_and_detokenize_undo_each_other(server):
    _, plain = server.ask("/tokenize", {"prompt": "é<end>" * 200})
    _, chat = server.ask("/tokenize", {"messages": HELLO})

    assert (plain["count"], plain["max_model_len"]) == (600, 512)
    assert server.ask("/detokenize", {"tokens": plain["tokens"]}) == (200, {"prompt": "é<end>" * 200})
    assert server.ask("/detokenize", {"tokens": chat["tokens"]}) == (200, {"prompt": "<user>hi<reply>"})


def test_metrics_count_a_request(server):
    def scrape():
        text = server.send("/metrics").getresponse().read().decode()
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        return Counter({(each.name, *each.labels.values()): each.value for each in samples})

    before = scrape()
    server.ask(COMPLETIONS, {"prompt": "abc", "n": 2, "max_tokens": 2, "ignore_eos": True})
    added = scrape() - before

    assert before["graphcomp_pages",] > 0
    assert (added["graphcomp_prompt_tokens_total",], added["graphcomp_completion_tokens_total",]) == (3, 4)
    assert added["graphcomp_choices_total", "length"] == 2
    assert added["graphcomp_time_to_first_token_seconds_count",] == 1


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
        (COMPLETIONS, {"prompt": "a", "max_tokens": -1}, 400, "max_tokens must be"),
        (COMPLETIONS, {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        (COMPLETIONS, {"prompt": "a", "stream": "yes"}, 400, "stream must be"),
        (COMPLETIONS, {"prompt": "a", "stop": [1]}, 400, "stop must be"),
        (COMPLETIONS, {"prompt": "a", "stop_token_ids": [264], "stream": True}, 400, "A stop token"),
        (COMPLETIONS, {"prompt": "a", "n": 129}, 400, "n must be"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 2}, 400, "The number of prompts"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, 400, "best_of"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, 400, "logprobs must be"),
        (COMPLETIONS, {"prompt": "a", "min_tokens": 17}, 400, "min_tokens must be"),
        (COMPLETIONS, {"prompt": "x" * 510, "min_tokens": 3}, 400, "beside min_tokens of 3"),
        (COMPLETIONS, {"prompt": "a", "presence_penalty": 3}, 400, "presence_penalty must be"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias must map"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"1": 101}}, 400, "A value of logit_bias"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"264": 1}}, 400, "A token of logit_bias"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix is supported only as"),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, 404, "Ask for 'tiny'"),
        (COMPLETIONS, {"prompt": ["x" * 600, "x" * 700]}, 400, "Prompt 1 is too long"),
        (COMPLETIONS, {"prompt": ["x" * 600, ""]}, 400, "Prompt 1 is empty"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, 'only as "none" or "auto"'),
        (CHAT, {"messages": HELLO * 513}, 400, "The number of messages"),
        (CHAT, {"messages": []}, 400, "messages must be"),
        (CHAT, {"messages": [{"role": "function", "content": "a"}]}, 400, "messages[0]: role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text parts"),
        (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools[0] needs"),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, 400, "no place for tools"),
        (CHAT, {"messages": HELLO, "tools": [{"function": {"name": "f", "strict": True}}]}, 400, "strict"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}, 400, "response_format"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, 400, "cannot set"),
        (CHAT, {"messages": HELLO, "top_logprobs": 1}, 400, "top_logprobs needs logprobs"),
        (CHAT, {"messages": HELLO, "max_tokens": 0}, 400, "max_tokens must be"),
        ("/tokenize", {"prompt": [1]}, 400, "prompt must be a string"),
        ("/detokenize", {"tokens": [-1]}, 400, "vocabulary"),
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
    posted = [(COMPLETIONS, {"prompt": "a"}), ("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": []})]
    with servers.around(solo, tiny, api_key="secret") as server:
        for path, body in [*((path, None) for path in readable), *posted]:
            for wrong in ("", "secret", "Basic secret", "Bearer secre", "Bearer secrets", "Bearer é"):
                assert server.ask(path, body, {"authorization": wrong})[0] == 401
            assert server.ask(path, body)[0] == 401
            assert server.ask(path, body, {"authorization": "bearer secret"})[0] == 200
        assert server.ask("/metrics")[0] == 401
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
