"""Check a chat's messages and tools, and write them into the model's chat template."""

import json
from typing import Any, NamedTuple

from graphcomp._errors import GraphcompError
from graphcomp.models._options import whole
from graphcomp.models._server.fields import Json, RequestFields, Served, listed, load

_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
_MAX_TOOLS = 1024
_MAX_VARIABLES = 256


class Conversation(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    variables: Json

    @classmethod
    def take(cls, fields: RequestFields, served: Served) -> "Conversation":
        messages, tools = fields.need("messages"), listed("tools", fields.take("tools", []), dict)
        if not isinstance(messages, list) or not messages:
            raise GraphcompError(f"messages must be a list of at least one message, got {messages!r:.60}.")
        whole("The number of messages", len(messages), 1, served.reader.max_length)
        whole("The number of tools", len(tools), 0, _MAX_TOOLS)
        for index, tool in enumerate(tools):
            _check_tool(tool, f"tools[{index}]")
        if (choice := fields.take("tool_choice", "auto")) not in ("none", "auto"):
            raise GraphcompError(f'tool_choice is supported only as "none" or "auto", got {choice!r:.60}.')
        variables = _typed("chat_template_kwargs", fields.take("chat_template_kwargs", {}), dict)
        whole("The number of chat_template_kwargs", len(variables), 0, _MAX_VARIABLES)
        checked = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        return cls(checked, tools if choice == "auto" else [], variables)

    def text(self) -> str:
        """Roughly what the prompt will hold, to judge its size by before the template runs."""
        calls = [message["tool_calls"] for message in self.messages if "tool_calls" in message]
        data = [json.dumps(each, ensure_ascii=False) for each in (self.tools, self.variables, calls) if each]
        return "".join([*(message["content"] for message in self.messages), *data])

    def prompt(self, served: Served) -> str:
        prompt = served.reader.tokenizer.chat(self.messages, self.tools or None, self.variables)
        if prompt is None:
            raise GraphcompError(f"{served.name} has no chat template. Use /v1/completions.")
        return prompt


def _message(value: object, name: str) -> Json:
    fields = RequestFields(value, name)
    role = fields.need("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise GraphcompError(f"{name}: role must be one of {', '.join(_ROLES)}, got {role!r:.60}.")
    message: Json = {"role": _ROLES[role]}
    for key in ("name", *{"tool": ["tool_call_id"], "assistant": ["reasoning_content"]}.get(role, [])):
        if text := _typed(f"{name}: {key}", fields.take(key, ""), str):
            message[key] = text
    if role == "assistant" and (calls := listed(f"{name}: tool_calls", fields.take("tool_calls", []), dict)):
        message["tool_calls"] = [_call(call, f"{name}.tool_calls[{at}]") for at, call in enumerate(calls)]
    content = fields.take("content", "") if role == "assistant" else fields.need("content")
    fields.finish()
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise GraphcompError(f"{name}: content must be a string or text parts, got {content!r:.60}.")
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _call(value: Json, name: str) -> Json:
    """Clients send the arguments as JSON text, and templates expect an object."""
    fields = RequestFields(value, name)
    fields.take("index")  # left in by clients that piece a stream together
    call = {"id": _typed(f"{name}: id", fields.need("id"), str), "type": "function"}
    function, called = _function(fields, name)
    text = _typed(f"{name}: arguments", function.take("arguments", ""), str) or "{}"
    function.finish()
    arguments = _typed(
        f"{name}: arguments", load(text.encode(errors="surrogatepass"), f"{name}: arguments"), dict
    )
    return call | {"function": {"name": called, "arguments": arguments}}


def _check_tool(value: Json, name: str) -> None:
    function, _ = _function(RequestFields(value, name), name)
    _typed(f"{name}: description", function.take("description", ""), str)
    _typed(f"{name}: parameters", function.take("parameters", {}), dict)
    function.finish()


def _function(fields: RequestFields, name: str) -> tuple[RequestFields, str]:
    """The last that is taken from a tool or a call: its function, and that function's name."""
    if (kind := fields.take("type", "function")) != "function":
        raise GraphcompError(f'{name}: type is supported only as "function", got {kind!r:.60}.')
    function = RequestFields(fields.need("function"), f"{name}.function")
    fields.finish()
    return function, _typed(f"{name}: name", function.need("name"), str)


def _typed(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise GraphcompError(
            f"{name} must be a {'string' if kind is str else 'JSON object'}, got {value!r:.60}."
        )
    return value
