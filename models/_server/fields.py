"""Read a request's JSON.

A field is honoured, or has a value that changes nothing, or is refused by name. `null` counts as absent.
"""

import json
from dataclasses import dataclass
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.prompts import PromptReader
from graphcomp.models._server.link import Refusal
from graphcomp.models._server.logprobs import Spellings

Json = dict[str, Any]

# The most strings, lists and objects in a request, and the most values of any kind. Python's parser holds
# the interpreter until it is done, so a wider body would stall every other client.
MAX_OBJECTS, MAX_VALUES = 2**18, 2**22
# A parser that calls Python functions is slower, but lets other threads run between numbers.
_YIELDING: Json = {"parse_int": lambda digits: int(digits), "parse_float": lambda digits: float(digits)}

# These label a request, or advise OpenAI on how to run it. No value changes the answer.
_IGNORED = frozenset(
    "user safety_identifier metadata store service_tier prediction parallel_tool_calls include_obfuscation "
    "prompt_cache_key prompt_cache_options prompt_cache_retention".split()
)
# Clients send these by default. An endpoint that lacks one accepts the values that ask for nothing.
_IDLE: dict[str, tuple] = {
    **dict.fromkeys(["echo", "logprobs", "return_logprob", "continue_final_message"], (False,)),
    **dict.fromkeys(["tools", "functions", "tool_calls", "annotations"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "logprob_start_len": (-1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "strict": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}


@dataclass(frozen=True)
class Served:
    name: str
    reader: PromptReader
    max_requests: int
    defaults: Json  # the checkpoint's sampling settings
    spellings: Spellings

    def check_name(self, name: object) -> None:
        if name != self.name:
            raise Refusal(
                404, f"There is no model {name!r:.200} here. Ask for {self.name!r}.", "model_not_found"
            )


class RequestFields:
    """A JSON object from a client. `finish` refuses whatever was not taken from it."""

    def __init__(self, value: object, name: str) -> None:
        if not isinstance(value, dict):
            raise GraphcompError(f"{name} must be a JSON object, got {value!r:.60}.")
        self._name = name
        self._left = {key: item for key, item in value.items() if item is not None}

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def need(self, key: str) -> Any:
        if key not in self._left:
            raise GraphcompError(f"{self._name} needs the field {key!r}.")
        return self.take(key)

    def spelling(self, *keys: str) -> str:
        """Which of several names for one field the client used."""
        used = [key for key in keys if key in self._left] or keys[:1]
        if len(used) > 1:
            raise GraphcompError(f"{self._name} has both {' and '.join(used)}. Leave one out.")
        return used[0]

    def finish(self) -> None:
        for key, value in self._left.items():
            if key in _IGNORED:
                continue
            if key not in _IDLE:
                raise GraphcompError(f"{self._name} has the unsupported field {key!r:.60}. Leave it out.")
            idle = _IDLE[key]
            # `logprobs: 0` asks for something, though it equals False.
            if value not in idle or isinstance(value, bool) != isinstance(idle[0], bool):
                allowed = " or ".join(map(json.dumps, idle))
                raise GraphcompError(
                    f"{self._name}: {key} is supported only as {allowed}, got {value!r:.60}."
                )


def load(body: bytes, name: str = "The request") -> object:
    try:
        text = body.decode("utf-8-sig")
        # With the escapes gone, every second piece between quotes lies outside the strings.
        pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_OBJECTS + 2)
        syntax = "".join(pieces[::2])
        objects = len(pieces) // 2 + syntax.count("[") + syntax.count("{")
        if objects <= MAX_OBJECTS and syntax.count(",") < MAX_VALUES:
            return json.loads(text, **_YIELDING if len(syntax) > 2**20 else {})
    except (ValueError, RecursionError) as error:
        raise GraphcompError(f"{name} is not valid JSON: {error}") from None
    raise Refusal(
        413,
        f"{name} has more than {MAX_OBJECTS:,} strings, lists and objects, or more than "
        f"{MAX_VALUES:,} values. Split it up.",
    )


def listed(name: str, value: object, kind: type) -> list:
    items = value if isinstance(value, list) else [value]
    if not all(type(item) is kind for item in items):
        raise GraphcompError(f"{name} must be a list of {kind.__name__}, got {value!r:.60}.")
    return items
