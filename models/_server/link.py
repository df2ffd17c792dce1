"""The front end's client of the Engine's process: submit prompts, collect their tokens, and decode them.

Tokens queue up until the HTTP handler asks for them, so a slow client gets fewer, larger chunks and holds
nobody up. Every `Generation` ends, with its last token or with a `Refusal`.
"""

import asyncio
import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.prompts import PromptReader
from graphcomp.models._engine.request import FinishReason
from graphcomp.models._engine.settings import Settings
from graphcomp.models._server import wire
from graphcomp.models._text import Tokenizer, Transcript

ENGINE_GONE = "The Engine's process has ended."
_CODES = {
    401: "invalid_api_key",
    404: "unknown_url",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "server_error",
    503: "service_unavailable",
}


class Refusal(GraphcompError):
    """Why a request gets no answer, or not all of it, with the HTTP status that says so."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code or _CODES.get(status, "invalid_request")


class PromptOutput:
    """The continuation of one prompt. `count`, `text` and `finish_reason` are as of the last `advance`."""

    def __init__(self, key: int, index: int, prompt_tokens: int, transcript: Transcript) -> None:
        self.key, self.index, self.prompt_tokens = key, index, prompt_tokens
        self.token_ids: list[int] = []
        # If asked for: of the prompt from its second token, and of these. Whoever writes them takes them.
        self.scores: list[wire.Score] = []
        self.is_wanted = True  # False if the client asked for no tokens
        self.ending: FinishReason | None = None  # the Engine's, which knows nothing of stop strings
        self.count = 0
        self.finish_reason: FinishReason | None = None
        self._transcript = transcript

    @property
    def text(self) -> str:
        return self._transcript.text

    def advance(self) -> str:
        """Read the tokens that have come, and return the text that they add."""
        if not self.is_wanted:
            self.finish_reason = "length"
            return ""
        transcript, before, last = self._transcript, len(self.text), len(self.token_ids)
        transcript.read(self.token_ids, last - (self.ending == "stop"), final=self.ending is not None)
        if transcript.stopped:  # the tokens that came after it do not count
            self.count, self.finish_reason = transcript.count, "stop"
        else:
            self.count, self.finish_reason = last, self.ending
        return transcript.text[before:]


class Generation:
    """The prompts of one HTTP request."""

    def __init__(self, link: "EngineClient", outputs: list[PromptOutput]) -> None:
        self.outputs = outputs
        self._link = link
        self._changed: dict[PromptOutput, None] = {}
        self._error: Refusal | None = None
        self._news = asyncio.Event()

    def receive(self, output: PromptOutput, token_ids: list[int], ending: FinishReason | None) -> None:
        output.token_ids += token_ids
        output.ending = ending
        self._changed[output] = None
        self._news.set()

    def fail(self, error: Refusal) -> None:
        self._error = self._error or error
        self._news.set()

    async def progress(self) -> AsyncIterator[list[tuple[PromptOutput, str]]]:
        """Each time there is news: the outputs that have grown, each with its new text."""
        unfinished = len(self.outputs)
        while unfinished:
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
            grown = [(output, output.advance()) for output in self._changed]
            self._changed.clear()
            if finished := [output for output, _ in grown if output.finish_reason]:
                self._link.cancel(finished)  # those that a stop string ended are still running
                unfinished -= len(finished)
            yield grown


class EngineClient(asyncio.Protocol):
    def __init__(self, tokenizer: Tokenizer, max_requests: int) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[PromptReader] = loop.create_future()
        self.closed: asyncio.Future[None] = loop.create_future()
        self._tokenizer = tokenizer
        self._max_requests = max_requests
        self._received = bytearray()
        self._keys = itertools.count()
        self._live: dict[int, tuple[Generation, PromptOutput]] = {}
        self._asking: deque[asyncio.Future[dict[str, int]]] = deque()

    @contextlib.contextmanager
    def job(
        self, prompts: list[list[int]], settings: Settings, *, n: int, continues: bool, special_tokens: bool
    ) -> Iterator[Generation]:
        """Start each prompt `n` times, and cancel what is left of them on the way out.

        With `continues`, each text goes on from its prompt's, and so may begin with a space.
        """
        self.check_room(len(prompts) * n)
        outputs: list[PromptOutput] = []
        for prompt in prompts:
            for _ in range(n):
                transcript = Transcript(
                    self._tokenizer,
                    settings.stop_strings,
                    prompt if continues else (),
                    min_tokens=settings.min_new_tokens,
                    special_tokens=special_tokens,
                )
                output = PromptOutput(next(self._keys), len(outputs), len(prompt), transcript)
                output.is_wanted = settings.max_new_tokens > 0
                outputs.append(output)
        job = Generation(self, outputs)
        self._live |= {output.key: (job, output) for output in outputs}
        # A prompt's scores come with its first token, so one is made even if none is wanted.
        sent = dataclasses.replace(settings, stop_strings=(), max_new_tokens=settings.max_new_tokens or 1)
        keys = [output.key for output in outputs]
        choices = [(keys[n * index : n * (index + 1)], prompt) for index, prompt in enumerate(prompts)]
        self._transport.write(wire.pack("submit", choices, sent))
        try:
            yield job
        finally:
            self.cancel(outputs)

    def cancel(self, outputs: list[PromptOutput]) -> None:
        if keys := [output.key for output in outputs if self._live.pop(output.key, None)]:
            self._transport.write(wire.pack("cancel", keys))

    async def stats(self) -> dict[str, int]:
        self.check()
        self._asking.append(answer := asyncio.get_running_loop().create_future())
        self._transport.write(wire.pack("stats"))
        return await asyncio.shield(answer)

    def check(self) -> None:
        if self.closed.done():
            raise Refusal(503, ENGINE_GONE)

    def check_room(self, count: int) -> None:
        self.check()
        if len(self._live) + count > self._max_requests:
            raise Refusal(
                429,
                f"The queue is full: {len(self._live):,} prompts are running or waiting, and "
                f"--max-requests is {self._max_requests:,}. Try again later.",
            )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        for message in wire.unpack(self._received):
            match message:
                case "tokens", news:
                    for key, token_ids, ending in news:
                        if found := self._live.pop(key, None) if ending else self._live.get(key):
                            found[0].receive(found[1], token_ids, ending)
                case "scores", news:
                    for key, scores in news:
                        if found := self._live.get(key):
                            found[1].scores += scores
                case "failed", keys, status, why:
                    self._fail(keys, status, why)
                case "stats", values:
                    self._asking.popleft().set_result(values)
                case "ready", *limits if not self.ready.cancelled():
                    self.ready.set_result(PromptReader(self._tokenizer, *limits))
                case "unusable", why if not self.ready.cancelled():
                    self.ready.set_exception(GraphcompError(why))

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(list(self._live), 503, ENGINE_GONE)
        awaited: list[asyncio.Future[Any]] = [self.ready, *self._asking]
        for answer in awaited:
            if not answer.done():
                answer.set_exception(Refusal(503, ENGINE_GONE))
        self.closed.set_result(None)

    def _fail(self, keys: list[int], status: int, why: str) -> None:
        for key in keys:
            if found := self._live.pop(key, None):
                found[0].fail(Refusal(status, why))
