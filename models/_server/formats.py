"""What `/generate` and `/v1/completions` read and write, and what every generating endpoint shares."""

import abc
import dataclasses
import math
import time
import uuid
from collections import deque
from operator import length_hint
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.settings import TOP_LOGPROBS, Settings
from graphcomp.models._options import flag, whole
from graphcomp.models._server import sampling
from graphcomp.models._server.fields import Json, RequestFields, Served, load
from graphcomp.models._server.link import PromptOutput
from graphcomp.models._server.logprobs import CompletionLogprobs

_MAX_N = 128
_MAX_PROMPT_LOGPROBS = 2**22  # in one reply
_TURN_SECONDS = 0.01  # how long a batch is tokenised before other requests get a turn


class ApiCall(abc.ABC):
    """One request. Making it checks the body. `prompts` holds token ids once `tokenise` has finished."""

    prompts: list
    settings: Settings
    continues = True  # whether the answer goes on from the prompt's text, or is a text of its own
    special_tokens = False  # whether the text that `event` gets is to have them
    _least = 1  # new tokens that a client may ask for

    def __init__(self, body: bytes, served: Served) -> None:
        fields = RequestFields(load(body), "The request")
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

    def first_events(self, outputs: list[PromptOutput]) -> list[Json]:
        return []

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

    def _accept(self, prompts: list, fields: RequestFields, limit: str, defaults: Json) -> None:
        """Keep the prompts, and take the sampling settings, which are all that `fields` has left."""
        reader, asked = self._served.reader, fields.take(limit)
        if asked is not None:
            defaults = defaults | {"max_new_tokens": whole(limit, asked, self._least, reader.max_length - 1)}
        self.settings = sampling.take(fields, defaults)
        self.n = whole("n", fields.take("n", 1), 1, _MAX_N)
        if (best_of := fields.take("best_of", 1)) not in (1, self.n):
            raise GraphcompError(f"best_of is supported only as 1 or n, got {best_of!r:.60}.")
        fields.finish()
        if self.settings.stop_strings:
            reader.tokenizer.load()
        count = len(prompts) * self.n
        whole("The number of prompts in one request, times n,", count, 1, self._served.max_requests)
        self.prompts = prompts
        # A limit that the client set is met in full or refused. The default gives way to a long prompt.
        name, room = (limit, asked) if asked else ("min_tokens", self.settings.min_new_tokens)
        self._room, self._beside = room or 1, f", beside {name} of {room:,}," if room else ""
        # Those likeliest to be refused are read first: the empty ones, then the longest.
        sizes = [length_hint(prompt) or math.inf for prompt in prompts]
        self._unread = deque(sorted(range(len(prompts)), key=sizes.__getitem__, reverse=True))


class Generate(ApiCall):
    """`/generate`. Its events carry all the text so far."""

    def _parse(self, fields: RequestFields) -> None:
        text, input_ids = fields.take("text"), fields.take("input_ids")
        if (text is None) == (input_ids is None):
            raise GraphcompError("The request needs exactly one of the fields 'text' and 'input_ids'.")
        params = RequestFields(fields.take("sampling_params", {}), "sampling_params")
        fields.finish()
        given = input_ids if text is None else text
        self._accept(
            given if _is_batch(given) else [given], params, "max_new_tokens", {"max_new_tokens": 128}
        )
        self._batched = _is_batch(given) or self.n > 1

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


class OpenAiCall(ApiCall):
    """What the `/v1` endpoints share. Their events carry the new text."""

    _prefix: str
    _reply_object: str
    _event_object: str

    def _parse(self, fields: RequestFields) -> None:
        self._served.check_name(model := fields.take("model", self._served.name))
        options = RequestFields(fields.take("stream_options", {}), "stream_options")
        self._include_usage, self._continuous_usage = (
            flag(name, options.take(name, False)) for name in ("include_usage", "continuous_usage_stats")
        )
        options.finish()
        self._head = {"id": f"{self._prefix}-{self._id}", "created": int(time.time()), "model": model}
        if self._include_usage:
            self._head["usage"] = None  # until the last event
        self._defaults = self._served.defaults | {"temperature": 1.0}
        self._parse_prompts(fields)

    @abc.abstractmethod
    def _parse_prompts(self, fields: RequestFields) -> None: ...

    @abc.abstractmethod
    def _choice(self, output: PromptOutput, text: str) -> Json | None:
        """What is new in `output` since the last call. `None` if nothing is, and it has not finished."""

    def event(self, output: PromptOutput, text: str) -> Json | None:
        choice = self._choice(output, text)
        return choice and self._chunk(output, choice)

    def _chunk(self, output: PromptOutput, choice: Json) -> Json:
        event = {**self._head, "object": self._event_object, "choices": [choice]}
        return event | {"usage": _usage([output], 1)} if self._continuous_usage else event

    def last_event(self, outputs: list[PromptOutput]) -> Json | None:
        event = {**self._head, "object": self._event_object, "choices": [], "usage": _usage(outputs, self.n)}
        return event if self._include_usage else None

    def reply(self, outputs: list[PromptOutput]) -> Json:
        choices, usage = [self._choice(output, output.text) for output in outputs], _usage(outputs, self.n)
        return {**self._head, "object": self._reply_object, "choices": choices, "usage": usage}

    def _ask_for_logprobs(self, name: str, top: object, *, of_prompt: bool = False) -> None:
        top = whole(name, top, 0, TOP_LOGPROBS)
        self.settings = dataclasses.replace(
            self.settings, logprobs=True, top_logprobs=top, prompt_logprobs=of_prompt
        )


class Completions(OpenAiCall):
    """`/v1/completions`."""

    _prefix, _reply_object, _event_object = "cmpl", "text_completion", "text_completion"
    _least = 0

    def _parse_prompts(self, fields: RequestFields) -> None:
        prompt, top = fields.need("prompt"), fields.take("logprobs", False)
        self._echo = flag("echo", fields.take("echo", False))
        self._given: list[Any] = prompt if _is_batch(prompt) else [prompt]
        self._accept(list(self._given), fields, "max_tokens", self._defaults | {"max_new_tokens": 16})
        if top is not False:
            self._ask_for_logprobs("logprobs", top, of_prompt=self._echo)
        self._begun: dict[int, CompletionLogprobs | None] = {}

    def tokenise(self) -> bool:
        if (is_done := super().tokenise()) and self.settings.prompt_logprobs:
            count = sum(map(len, self.prompts)) * self.n * (1 + self.settings.top_logprobs)
            whole("The number of prompts' log-probabilities in one reply", count, 0, _MAX_PROMPT_LOGPROBS)
        return is_done

    def _choice(self, output: PromptOutput, text: str) -> Json | None:
        if (self._echo or self.settings.logprobs) and output.index not in self._begun:
            text = self._begin(output.index) + text
        writer = self._begun.get(output.index)
        if not (text or output.finish_reason or writer):
            return None
        ending = {"logprobs": writer and writer.take(output), "finish_reason": output.finish_reason}
        return {"index": output.index, "text": text, **ending}

    def _begin(self, index: int) -> str:
        """Returns the text that comes before the choice's own."""
        tokenizer, spellings = self._served.reader.tokenizer, self._served.spellings
        given, ids = self._given[index // self.n], self.prompts[index // self.n]
        text = given if isinstance(given, str) else tokenizer.decode(ids, special_tokens=True)
        writer = CompletionLogprobs(spellings, ids, text, echo=self._echo) if self.settings.logprobs else None
        self._begun[index] = writer
        return text if self._echo else ""


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


def _usage(outputs: list[PromptOutput], n: int) -> Json:
    read, written = sum(each.prompt_tokens for each in outputs[::n]), sum(each.count for each in outputs)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
