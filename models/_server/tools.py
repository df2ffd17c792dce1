"""Find the tool calls in a reply as it grows.

Text passes through until a call begins. The rest is held until the reply ends, and then comes out as calls
if all of them are whole and well formed, and otherwise as the text that it was.
"""

import functools
import json
import uuid
from typing import Any

from graphcomp.models._server.fields import Json
from graphcomp.models._text import Tokenizer

# The calls of a model that has no response template. It writes the form that its chat template shows.
_JSON_CALLS = {  # <tool_call>{"name": ..., "arguments": {...}}</tool_call>
    "open_pattern": r"\s{0,4}<tool_call>",
    "close": "</tool_call>",
    "content": "json",
}
_XML_CALLS = {  # <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
    "open_pattern": r"\s{0,4}<tool_call>\s{0,4}<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s{0,4}</tool_call>",
    "content": "xml-inline",
    # A value stands on lines of its own, and may be indented code.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


class CallReader:
    """Its input has special tokens, which may delimit a call. Its output has none."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, tools: list[Json], *, parallel: bool) -> None:
        calls = _XML_CALLS if "<function=" in tokenizer.chat_template(tools) else _JSON_CALLS
        fields = {"content": {"content": "text"}, "tool_calls": calls | {"repeats": True}}
        # An anchor is required, though this template never sees a prompt.
        self._parser = tokenizer.response_parser(
            prompt, list(map(_without_references, tools)), {"start_anchor": "assistant", "fields": fields}
        )
        self._special = tokenizer.special
        self._reads_last_token = tokenizer.has_response_template
        self._names, self._parallel = {tool["function"]["name"] for tool in tools}, parallel
        self._unsent = ""  # all that follows the last text that was passed on
        self._held: list[Json] = []  # the parser's events, from the first call on
        self._has_failed = False

    def read(self, text: str, finish_reason: str | None, last_token: int | None = None) -> Json:
        """The fields of the message that `text` adds to."""
        if finish_reason == "stop" and last_token in self._special and self._reads_last_token:
            text += self._special[last_token]  # which is no part of the text, but may close a call
        self._unsent += text
        message: Json = {}
        if not self._has_failed:
            try:
                # By lines, so that a bad call does not take the events before it along.
                for line in text.splitlines(keepends=True):
                    self._sort(self._parser.feed(line), message)
                if finish_reason:
                    self._finish(finish_reason, message)
            except Exception:  # the parser raises whatever a template's steps do
                self._has_failed = True
        if self._has_failed:
            self._write(message, "content", self._unsent)
            self._unsent = ""
        return message

    def _sort(self, events: list[Json], message: Json) -> None:
        for event in events:
            if self._held or event["field"] == "tool_calls":
                self._held.append(event)
            elif event["type"] == "region_chunk":
                self._unsent = self._unsent.split(event["text"], 1)[-1]
                self._write(message, event["field"], event["text"])

    def _finish(self, finish_reason: str, message: Json) -> None:
        is_open = self._held and self._held[-1]["field"] == "tool_calls" and "value" not in self._held[-1]
        if is_open and finish_reason == "length":
            raise ValueError("The call was cut off, though what there is of it may parse.")
        self._sort(self._parser.finalize()[1], message)
        values = [each["value"] for each in self._held if each["field"] == "tool_calls" and "value" in each]
        calls = [self._call(each) for value in values for each in (value if type(value) is list else [value])]
        if self._held and not calls:
            raise ValueError("There is no call.")
        later = [each for each in self._held if each["field"] != "tool_calls" and "text" in each]
        if self._plain("".join(each["text"] for each in later)).strip():
            for each in later:
                self._write(message, each["field"], each["text"])
        if calls:
            message["tool_calls"] = calls if self._parallel else calls[:1]

    def _call(self, value: Any) -> Json:
        function = value.get("function", value)
        name, arguments = function["name"], function.get("arguments", {})
        is_plain = function.keys() <= {"name", "arguments", "id", "type"}  # no arguments under another name
        if name not in self._names or not isinstance(arguments, dict) or not is_plain:
            raise ValueError("This is no call of one of the tools.")
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        # Mistral's templates take only ids of nine letters and digits.
        return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}

    def _write(self, message: Json, field: str, text: str) -> None:
        if text := self._plain(text):
            key = "content" if field == "content" else "reasoning_content"
            message[key] = message.get(key, "") + text

    def _plain(self, text: str) -> str:
        for token in self._special.values():
            text = text.replace(token, "")
        return text


def _without_references(tool: Json) -> Json:
    """The parser types a value by its schema, but follows no `$ref`, as pydantic writes for nested models."""
    function = tool["function"]

    def followed(schema: Json) -> Json:
        path = schema.get("$ref", "").split("/")[1:]
        return functools.reduce(dict.__getitem__, path, function["parameters"]) if path else schema

    try:
        properties = {
            name: schema | {"anyOf": [followed(each) for each in schema.get("anyOf", [schema])]}
            for name, schema in function["parameters"]["properties"].items()
        }
    except (AttributeError, KeyError, TypeError):  # it has no parameters, or a schema of another form
        return tool
    return tool | {"function": function | {"parameters": {"properties": properties}}}
