"""What each generating endpoint reads and writes.

A field is honoured, or has a value that changes nothing, or is refused by name. `null` counts as absent.
"""

import abc
import json
import math
import time
import uuid
from collections import deque
from dataclasses import dataclass
from operator import length_hint
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.prompts import PromptReader
from graphcomp.models._engine.settings import Settings
from graphcomp.models._options import flag, whole
from graphcomp.models._server.link import PromptOutput, Refusal

Json = dict[str, Any]

# The most strings, lists and objects in a request, and the most values of any kind. Python's parser holds
# the interpreter until it is done, so a wider body would stall every other client.
MAX_OBJECTS, MAX_VALUES = 2**18, 2**22
# A parser that calls Python functions is slower, but lets other threads run between numbers.
_YIELDING: Json = {"parse_int": lambda digits: int(digits), "parse_float": lambda digits: float(digits)}
_TURN_SECONDS = 0.01  # how long a batch is tokenised before other requests get a turn

# These label a request, or advise OpenAI on how to run it. No value changes the answer.
_IGNORED = frozenset(
    "user safety_identifier metadata store service_tier prediction parallel_tool_calls include_obfuscation "
    "prompt_cache_key prompt_cache_options prompt_cache_retention".split()
)
# Clients send these by default. Each is accepted at the values that ask for nothing.
_IDLE: dict[str, tuple] = {
    **dict.fromkeys(["n", "best_of", "repetition_penalty"], (1,)),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"], (0,)),
    **dict.fromkeys(["echo", "logprobs", "return_logprob"], (False,)),
    **dict.fromkeys(["tools", "functions", "tool_calls", "annotations"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "logit_bias": ({},),
    "logprob_start_len": (-1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "verbosity": ("medium",),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Served:
    name: str
    reader: PromptReader
    max_requests: int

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
                raise GraphcompError(f"{key} is supported only as {allowed}, got {value!r:.60}.")


class ApiCall(abc.ABC):
    """One request. Making it checks the body. `prompts` holds token ids once `tokenise` has finished."""

    prompts: list
    settings: Settings
    continues = True  # whether the answer goes on from the prompt's text, or is a text of its own

    def __init__(self, body: bytes, served: Served) -> None:
        fields = RequestFields(_load(body), "The request")
        self._served = served
        self._id = uuid.uuid4().hex
        self.stream = flag("stream", fields.take("stream", False))
        self._parse(fields)

    @abc.abstractmethod
    def _parse(self, fields: RequestFields) -> None: ...

    @abc.abstractmethod
    def event(self, output: PromptOutput, text: str) -> Json | None:
        """What a stream says when `output` has grown by `text`."""

    @abc.abstractmethod
    def reply(self, outputs: list[PromptOutput]) -> Json | list[Json]:
        """The whole answer to a request that does not stream."""

    def last_event(self, outputs: list[PromptOutput]) -> Json | None:
        return None

    def tokenise(self) -> bool:
        """Read prompts for a moment. Returns whether all are now read."""
        reader, end = self._served.reader, time.monotonic() + _TURN_SECONDS
        while self._unread:
            index = self._unread.popleft()
            name = f"Prompt {index}{self._beside}"
            self.prompts[index] = reader.read(
                self.prompts[index], name, room=self._room, special_tokens=self.continues
            )
            if time.monotonic() > end:
                break
        return not self._unread

    def _accept(
        self, prompts: list, fields: RequestFields, limit: str, default: int, temperature: float
    ) -> None:
        """Keep the prompts, and take the sampling settings, which are all that `fields` has left."""
        reader, asked = self._served.reader, fields.take(limit)
        stop, stop_ids = fields.take("stop", []), fields.take("stop_token_ids", [])
        top_k, top_p, seed = fields.take("top_k"), fields.take("top_p", 1.0), fields.take("seed")
        if top_p == 0:  # only the likeliest token is left
            top_k, top_p = 1, 1.0
        self.settings = Settings.parse(
            max_new_tokens=default if asked is None else whole(limit, asked, 1, reader.max_length - 1),
            temperature=fields.take("temperature", temperature),
            top_k=None if top_k in (-1, 0) else top_k,
            top_p=top_p,
            seed=None if seed is None else whole("seed", seed, -(2**63), 2**63 - 1) % 2**63,
            stop=_listed("stop", stop, str) + _listed("stop_token_ids", stop_ids, int),
            ignore_eos=fields.take("ignore_eos", False),
        )
        fields.finish()
        if self.settings.stop_strings:
            reader.tokenizer.load()
        whole("The number of prompts in one request", len(prompts), 1, self._served.max_requests)
        self.prompts = prompts
        # A limit that the client set is met in full or refused. The default gives way to a long prompt.
        self._room, self._beside = asked or 1, f", beside {limit} of {asked:,}," if asked else ""
        # Those likeliest to be refused are read first: the empty ones, then the longest.
        sizes = [length_hint(prompt) or math.inf for prompt in prompts]
        self._unread = deque(sorted(range(len(prompts)), key=sizes.__getitem__, reverse=True))


class Generate(ApiCall):
    """`/generate`. Its events carry all the text so far."""

    def _parse(self, fields: RequestFields) -> None:
        text, input_ids = fields.take("text"), fields.take("input_ids")
        if (text is None) == (input_ids is None):
            raise GraphcompError("The request needs exactly one of the fields 'text' and 'input_ids'.")
        sampling = RequestFields(fields.take("sampling_params", {}), "sampling_params")
        fields.finish()
        given = input_ids if text is None else text
        self._batched = _is_batch(given)
        self._accept(given if self._batched else [given], sampling, "max_new_tokens", 128, 0.0)

    def event(self, output: PromptOutput, text: str) -> Json:
        info = {
            "id": f"{self._id}-{output.index}",
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": output.count,
            "finish_reason": {"type": output.finish_reason} if output.finish_reason else None,
        }
        event: Json = {"text": output.text, "meta_info": info}
        if self._batched:
            event["index"] = output.index
        if output.finish_reason:
            event["output_ids"] = output.token_ids[: output.count]
        return event

    def reply(self, outputs: list[PromptOutput]) -> Json | list[Json]:
        results = [self.event(output, output.text) for output in outputs]
        return results if self._batched else results[0]


class Completions(ApiCall):
    """`/v1/completions`. Its events carry the new text."""

    _prefix, _reply_object, _event_object = "cmpl", "text_completion", "text_completion"

    def _parse(self, fields: RequestFields) -> None:
        self._served.check_name(model := fields.take("model", self._served.name))
        options = RequestFields(fields.take("stream_options", {}), "stream_options")
        self._include_usage = flag("include_usage", options.take("include_usage", False))
        options.finish()
        self._head = {"id": f"{self._prefix}-{self._id}", "created": int(time.time()), "model": model}
        if self._include_usage:
            self._head["usage"] = None  # until the last event
        self._parse_prompts(fields)

    def _parse_prompts(self, fields: RequestFields) -> None:
        prompt = fields.need("prompt")
        self._accept(prompt if _is_batch(prompt) else [prompt], fields, "max_tokens", 16, 1.0)

    def event(self, output: PromptOutput, text: str) -> Json | None:
        if not text and not output.finish_reason:
            return None
        return {**self._head, "object": self._event_object, "choices": [self._choice(output, text)]}

    def last_event(self, outputs: list[PromptOutput]) -> Json | None:
        event = {**self._head, "object": self._event_object, "choices": [], "usage": _usage(outputs)}
        return event if self._include_usage else None

    def reply(self, outputs: list[PromptOutput]) -> Json:
        choices = [self._choice(output, output.text) for output in outputs]
        return {**self._head, "object": self._reply_object, "choices": choices, "usage": _usage(outputs)}

    def _choice(self, output: PromptOutput, text: str) -> Json:
        ending = {"logprobs": None, "finish_reason": output.finish_reason}
        return {"index": output.index, **self._content(text), **ending}

    def _content(self, text: str) -> Json:
        return {"text": text}


class Chat(Completions):
    """`/v1/chat/completions`."""

    _prefix, _reply_object, _event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _begun = continues = False

    def _parse_prompts(self, fields: RequestFields) -> None:
        messages = fields.need("messages")
        if not isinstance(messages, list) or not messages:
            raise GraphcompError(f"messages must be a list of at least one message, got {messages!r:.60}.")
        whole("The number of messages", len(messages), 1, self._served.reader.max_length)
        plain = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        self._served.reader.check_size("".join(message["content"] for message in plain), "The chat")
        if (prompt := self._served.reader.tokenizer.chat(plain)) is None:
            raise GraphcompError(f"{self._served.name} has no chat template. Use /v1/completions.")
        limit = fields.spelling("max_completion_tokens", "max_tokens")
        # A request holds pages for all that it may write, so the default is not the model's whole length.
        self._accept([prompt], fields, limit, 1024, 1.0)

    def _content(self, text: str) -> Json:
        message = {"content": text} if self._begun else {"role": "assistant", "content": text}
        self._begun = True
        return {"delta" if self.stream else "message": message}


def _load(body: bytes) -> object:
    try:
        text = body.decode("utf-8-sig")
        # With the escapes gone, every second piece between quotes lies outside the strings.
        pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_OBJECTS + 2)
        syntax = "".join(pieces[::2])
        objects = len(pieces) // 2 + syntax.count("[") + syntax.count("{")
        if objects <= MAX_OBJECTS and syntax.count(",") < MAX_VALUES:
            return json.loads(text, **_YIELDING if len(syntax) > 2**20 else {})
    except (ValueError, RecursionError) as error:
        raise GraphcompError(f"The request is not valid JSON: {error}") from None
    raise Refusal(
        413,
        f"The request has more than {MAX_OBJECTS:,} strings, lists and objects, or more than "
        f"{MAX_VALUES:,} values. Split it up.",
    )


def _message(value: object, name: str) -> dict[str, str]:
    fields = RequestFields(value, name)
    role, content = fields.need("role"), fields.need("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise GraphcompError(f"{name}: role must be one of {', '.join(_ROLES)}, got {role!r:.60}.")
    author = fields.take("name")
    if not isinstance(author, str | None):
        raise GraphcompError(f"{name}: name must be a string, got {author!r:.60}.")
    fields.finish()
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise GraphcompError(f"{name}: content must be a string or text parts, got {content!r:.60}.")
    message = {"role": _ROLES[role], "content": "\n".join(part["text"] for part in parts)}
    return message | {"name": author} if author else message


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def _listed(name: str, value: object, kind: type) -> list:
    items = value if isinstance(value, list) else [value]
    if not all(type(item) is kind for item in items):
        raise GraphcompError(f"{name} must be a list of {kind.__name__}, got {value!r:.60}.")
    return items


def _usage(outputs: list[PromptOutput]) -> Json:
    read, written = sum(each.prompt_tokens for each in outputs), sum(each.count for each in outputs)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
