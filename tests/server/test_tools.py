"""Tools in and calls out, with a model whose replies are scripted."""

import json
import shutil

import pytest
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from graphcomp.models._engine.request import Request
from graphcomp.models._server.tools import CallReader
from graphcomp.models._text import Tokenizer
from tests.models import checkpoints
from tests.server import servers

CHAT = "/v1/chat/completions"
TEMPLATE = (
    "{{ mood }}{{ tools | map(attribute='function') | list | tojson if tools }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}<reply>"
)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "1+2"}], "tools": TOOLS, "max_tokens": 200}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'
CALLED = {"name": "add", "arguments": '{"a": "é"}'}


@pytest.fixture(scope="module")
def server(engine, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tools") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with servers.around(engine, folder) as address:
        yield address


@pytest.fixture
def script(engine, monkeypatch):
    """Makes the model say a text. Returns the prompts that it is then given."""
    accept, prompts = Request.accept, []

    def script(text):
        ids = engine._tokenizer.encode(text + "<end>")

        def scripted(request, token, logprobs):
            if not request.token_ids:
                prompts.append(engine._tokenizer.decode(request.prompt, special_tokens=True))
            accept(request, ids[len(request.token_ids)])

        monkeypatch.setattr(Request, "accept", scripted)
        return prompts

    return script


def read(tokenizer, pieces, finish_reason="stop", *, parallel=True, tools=TOOLS):
    reader = CallReader(tokenizer, "<reply>", tools, parallel=parallel)
    parts = [*(reader.read(piece, None) for piece in pieces), reader.read("", finish_reason, checkpoints.EOS)]
    texts = ["".join(part.get(key, "") for part in parts) for key in ("reasoning_content", "content")]
    return *texts, [call["function"] for call in parts[-1].get("tool_calls", [])]


def test_the_openai_client_completes_a_call_and_its_answer(server, script):
    with server.client() as client:
        script(CALL)
        [choice] = ChatCompletion.model_validate(client.chat.completions.create(**ASK).to_dict()).choices
        [call] = choice.message.tool_calls
        prompts = script("It is 3.")
        messages = [
            *ASK["messages"],
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": "3"},
        ]
        [answer] = client.chat.completions.create(**ASK | {"messages": messages}).choices

    assert (choice.finish_reason, choice.message.content, call.function.to_dict()) == (
        "tool_calls",
        None,
        CALLED,
    )
    assert (answer.finish_reason, answer.message.content, answer.message.tool_calls) == (
        "stop",
        "It is 3.",
        None,
    )
    assert prompts[-1] == (
        '[{"name": "add"}]<user>1+2<end><assistant>{"name": "add", "arguments": {"a": "é"}}<end>'
        "<tool>3<end><reply>"
    )


def test_calls_are_streamed_after_the_text(server, script):
    script(f"So:\n{CALL}\n{CALL}")

    choices = [ChatCompletionChunk.model_validate(event).choices[0] for event in server.stream(CHAT, ASK)]

    calls = choices[-1].delta.tool_calls
    assert "".join(each.delta.content or "" for each in choices) == "So:"
    assert [(call.index, call.function.to_dict()) for call in calls] == [(0, CALLED), (1, CALLED)]
    assert calls[0].id != calls[1].id
    assert choices[-1].finish_reason == "tool_calls"


def test_text_in_tools_calls_results_and_variables_stays_text(server):
    function = {"name": "<end>", "description": "<end>", "parameters": {"<end>": ["<end>"]}}
    call = {"id": "1", "function": {"name": "<end>", "arguments": json.dumps({"<end>": "<end>"})}}
    request = {
        "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "<end>"}],
        "tools": [{"type": "function", "function": function}],
        "chat_template_kwargs": {"mood": "calm<end>"},
    }

    ids = server.ask("/tokenize", request)[1]["tokens"]

    text = server.ask("/detokenize", {"tokens": ids})[1]["prompt"]
    assert text.startswith("calm<end>")
    assert (ids.count(checkpoints.EOS), text.count("<end>")) == (2, 11)


@pytest.mark.parametrize(
    "text",
    [
        "a <tool_call is no call \n",
        "a\n<tool_call>{oops}</tool_call> b",
        "a " + CALL.replace("add", "other"),
        CALL.replace("arguments", "parameters"),
        CALL + "<tool_call>[1]</tool_call>",
        "a" + CALL[:30],
        "a<tool_call>",
    ],
)
def test_output_that_does_not_parse_is_returned_as_text(text, engine):
    assert read(engine._tokenizer, text) == read(engine._tokenizer, [text]) == ("", text, [])


def test_without_parallel_calls_there_is_one(engine):
    assert read(engine._tokenizer, [CALL * 2], parallel=False) == ("", "", [CALLED])


def test_a_template_with_no_place_for_calls_gets_them_as_the_model_wrote_them(copy):
    template = "{{ tools | length }} in <tool_call>:{% for m in messages %}{{ m.content }}{% endfor %}"
    (copy / "chat_template.jinja").write_text(template)
    calls = [{"function": {"name": "add", "arguments": {"a": "é"}}}]

    prompt = Tokenizer(copy).chat([{"role": "assistant", "content": "So:", "tool_calls": calls}], TOOLS)

    assert prompt == f"1 in <tool_call>:So:\n{CALL}"


def test_calls_are_read_as_xml_where_the_template_shows_that(copy):
    (copy / "chat_template.jinja").write_text("Write <tool_call><function=NAME>")
    types = {"a": {"type": "integer"}, "b": {"type": "string"}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"properties": types}}}]
    values = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n  2\n</parameter>"
    text, tokenizer = (
        f"So:\n<tool_call>\n<function=add>\n{values}\n</function>\n</tool_call>",
        Tokenizer(copy),
    )

    called = {"name": "add", "arguments": '{"a": 1, "b": "  2"}'}
    assert read(tokenizer, text, tools=tools) == read(tokenizer, [text], tools=tools) == ("", "So:", [called])
    assert read(tokenizer, text[:-30], "length", tools=tools) == ("", text[:-30], [])


def test_a_nested_models_value_is_typed_through_its_reference(copy):
    (copy / "chat_template.jinja").write_text("Write <tool_call><function=NAME>")
    point = {"$ref": "#/$defs/Point"}
    types = {"a": point, "b": {"anyOf": [point, {"type": "null"}]}}
    schema = {"properties": types, "$defs": {"Point": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
    values = '<parameter=a>{"x": 1}</parameter><parameter=b>{}</parameter>'

    found = read(Tokenizer(copy), [f"<tool_call><function=add>{values}</function></tool_call>"], tools=tools)

    assert found == ("", "", [{"name": "add", "arguments": '{"a": {"x": 1}, "b": {}}'}])


def test_a_models_own_response_template_is_used(copy):
    stock = transformers.PreTrainedTokenizerFast.from_pretrained(copy)
    stock.add_tokens(["[CALL]"], special_tokens=True)
    calls = {
        "open_pattern": r"\[CALL\](?P<name>\w+):",
        "close": ";<end>",
        "content": "kv-lines",
        "repeats": True,
    }
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "(", "close": ")"}, "tool_calls": calls, "content": {}}
    stock.response_template = {"start_anchor": "<reply>", "fields": fields}
    stock.save_pretrained(copy)
    tokenizer, pieces = Tokenizer(copy), ["(hm)ok", "[CALL]", "add:a: é"]

    assert read(tokenizer, [*pieces, ";"]) == ("hm", "ok", [CALLED])
    assert read(tokenizer, pieces, "length") == ("hm", "okadd:a: é", [])
