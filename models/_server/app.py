"""The HTTP endpoints.

The status line waits for the first token, so whatever goes wrong before then gets a status of its own.
"""

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import FastAPI, Request, Response
from pydantic_core import PydanticSerializationError, to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from graphcomp._errors import GraphcompError
from graphcomp.models._server import tokenizing
from graphcomp.models._server.chat import Chat
from graphcomp.models._server.fields import Json, Served
from graphcomp.models._server.formats import ApiCall, Completions, Generate
from graphcomp.models._server.link import EngineClient, Refusal
from graphcomp.models._server.metrics import Metrics

MAX_BODY = 16 * 2**20

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_STATUS_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Deadline:
    """The moment at which a server that is shutting down gives up on the requests in progress."""

    def __init__(self) -> None:
        self._when: float | None = None
        self._timeouts: set[asyncio.Timeout] = set()

    def set(self, seconds: float) -> None:
        self._when = asyncio.get_running_loop().time() + seconds
        for timeout in self._timeouts:
            if timeout.when() is None:
                timeout.reschedule(self._when)

    @contextlib.asynccontextmanager
    async def applied(self) -> AsyncIterator[asyncio.Timeout]:
        """Interrupt the block at that moment, whatever it is waiting for."""
        timeout = asyncio.timeout_at(self._when)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                yield timeout
        except TimeoutError:
            raise Refusal(503, "The server shut down before the request was done. Send it again.") from None
        finally:
            self._timeouts.discard(timeout)


def build(
    link: EngineClient, served: Served, api_key: str | None, deadline: Deadline, metrics: Metrics
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "graphcomp",
        "max_model_len": served.reader.max_length,
    }

    def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")

    def generating(kind: type[ApiCall]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            authorise(request)
            async with deadline.applied():
                body = await _body(request)
            return Answer(link, deadline, metrics, lambda: kind(body, served))

        return endpoint

    def converting(convert: Callable[[bytes, Served], Json]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            authorise(request)
            async with deadline.applied():
                return _json(await asyncio.to_thread(convert, await _body(request), served))

        return endpoint

    async def health(request: Request) -> Response:
        link.check()
        return _json({"status": "ok"})

    async def models(request: Request) -> Response:
        authorise(request)
        return _json({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        authorise(request)
        served.check_name(request.path_params["name"])
        return _json(card)

    async def stats(request: Request) -> Response:
        authorise(request)
        return _json(await link.stats())

    async def scrape(request: Request) -> Response:
        authorise(request)
        body, media_type = metrics.page(await link.stats())
        return Response(body, media_type=media_type)

    app.add_route("/health", health)
    app.add_route("/metrics", scrape)
    app.add_route("/tokenize", converting(tokenizing.tokenize), ["POST"])
    app.add_route("/detokenize", converting(tokenizing.detokenize), ["POST"])
    app.add_route("/stats", stats)
    app.add_route("/v1/models", models)
    app.add_route("/v1/models/{name:path}", model)
    app.add_route("/v1/completions", generating(Completions), ["POST"])
    app.add_route("/v1/chat/completions", generating(Chat), ["POST"])
    app.add_route("/generate", generating(Generate), ["POST"])
    for kind in (GraphcompError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


class Answer(Response):
    """Runs a call for as long as its client stays."""

    def __init__(
        self, link: EngineClient, deadline: Deadline, metrics: Metrics, parse: Callable[[], ApiCall]
    ) -> None:
        super().__init__()
        self._link, self._deadline, self._parse = link, deadline, parse
        self._metrics, self._arrival = metrics, time.monotonic()
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._deadline.applied() as timeout:
                watching = asyncio.create_task(_expire_on_disconnect(timeout, receive))
                try:
                    last = await self._run(await self._prepare(), send)
                finally:
                    watching.cancel()
        except Refusal as error:
            if not self._is_streaming:
                raise
            last = _error(error)
        if self._is_streaming:
            await send({"type": "http.response.body", "body": _event(last) + b"data: [DONE]\n\n"})
        else:
            await _json(last)(scope, receive, send)

    async def _prepare(self) -> ApiCall:
        """In threads, so that the streams go on, and in turns, so that it stops when the client leaves."""
        self._link.check_room(1)
        call, is_read = await asyncio.to_thread(self._first_turn)
        while not is_read:
            is_read = await asyncio.to_thread(call.tokenise)
        return call

    def _first_turn(self) -> tuple[ApiCall, bool]:
        """Most calls need no other, and each turn waits for all the streams to be served."""
        call = self._parse()
        self._link.check_room(len(call.prompts) * call.n)  # a full server does not tokenise
        return call, call.tokenise()

    async def _run(self, call: ApiCall, send: Send) -> object:
        """Returns the whole reply or, having sent the others, a stream's last event."""
        has_begun = False
        with (
            self._link.job(
                call.prompts,
                call.settings,
                n=call.n,
                continues=call.continues,
                special_tokens=call.special_tokens,
            ) as job,
            self._metrics.counting(job.outputs, call.n, self._arrival),
        ):
            async for grown in job.progress():
                if not has_begun:
                    self._metrics.first_token(self._arrival)
                    has_begun = True
                if not call.stream:
                    continue
                events = b"".join(_event(call.event(output, text)) for output, text in grown)
                if not self._is_streaming:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    self._is_streaming = True
                    events = b"".join(map(_event, call.first_events(job.outputs))) + events
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        if call.stream:
            return call.last_event(job.outputs)
        if call.settings.logprobs:  # there may be very many to spell
            return await asyncio.to_thread(call.reply, job.outputs)
        return call.reply(job.outputs)


async def _expire_on_disconnect(timeout: asyncio.Timeout, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not timeout.expired():
        timeout.reschedule(0)


async def _body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                break
    if max(declared, len(body)) > MAX_BODY:
        raise Refusal(413, f"The request is larger than the limit of {MAX_BODY >> 20} MiB. Split it up.")
    return bytes(body)


async def _refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, Refusal):
        refusal, headers = error, _STATUS_HEADERS.get(error.status)
    elif isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        headers = dict(error.headers or {})
    elif isinstance(error, GraphcompError | ClientDisconnect):
        refusal = Refusal(400, str(error))
    else:
        refusal = Refusal(500, f"The server failed with {error!r}.")
    return _json(_error(refusal), refusal.status, headers)


def _error(refusal: Refusal) -> Json:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return {"error": {"message": str(refusal)[:1000], "type": kind, "param": None, "code": refusal.code}}


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % _encode(value) if value else b""


def _encode(value: object) -> bytes:
    """In ASCII, since some clients take Unicode's line separators for the end of an event."""
    try:
        return to_json(value, ensure_ascii=True)  # for floats, many times as fast as `json`
    except PydanticSerializationError:  # a refusal can quote text that is not valid Unicode
        return json.dumps(value).encode()
