"""The HTTP endpoints.

The status line waits for the first token, so whatever goes wrong before then gets a status of its own.
"""

import asyncio
import hmac
import json
import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from graphcomp._errors import GraphcompError
from graphcomp.models._server.formats import Call, Chat, Completions, Generate, Json, Served
from graphcomp.models._server.link import Job, Link, Refusal

MAX_BODY = 16 * 2**20

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_STATUS_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def build(link: Link, served: Served, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())

    def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")

    def generating(kind: type[Call]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            authorise(request)
            body = await _body(request)
            link.check_room(1)  # a full server does not tokenise
            # In a thread, so that tokenising a long prompt does not hold up the streams.
            return Answer(link, await asyncio.to_thread(kind, body, served))

        return endpoint

    async def health(request: Request) -> Response:
        link.check()
        return _json({"status": "ok"})

    async def models(request: Request) -> Response:
        authorise(request)
        model = {"id": served.name, "object": "model", "created": started, "owned_by": "graphcomp"}
        return _json({"object": "list", "data": [model | {"max_model_len": served.reader.max_length}]})

    async def stats(request: Request) -> Response:
        authorise(request)
        return _json(await link.stats())

    app.add_route("/health", health)
    app.add_route("/stats", stats)
    app.add_route("/v1/models", models)
    app.add_route("/v1/completions", generating(Completions), ["POST"])
    app.add_route("/v1/chat/completions", generating(Chat), ["POST"])
    app.add_route("/generate", generating(Generate), ["POST"])
    for kind in (GraphcompError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return app


class Answer(Response):
    """Runs a call for as long as its client stays."""

    def __init__(self, link: Link, call: Call) -> None:
        super().__init__()
        self._link, self._call = link, call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._link.job(self._call.prompts, self._call.settings) as job:
            watching = asyncio.create_task(_fail_on_disconnect(job, receive))
            try:
                if self._call.stream:
                    await self._stream(job, send)
                else:
                    async for _ in job.progress():
                        pass
                    await _json(self._call.reply(job.outputs))(scope, receive, send)
            finally:
                watching.cancel()

    async def _stream(self, job: Job, send: Send) -> None:
        begun = False
        try:
            async for grown in job.progress():
                if not begun:
                    begun = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                if events := b"".join(_event(self._call.event(output, text)) for output, text in grown):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            last = self._call.last_event(job.outputs)
        except Refusal as error:
            if not begun:
                raise
            last = _error(error.status, str(error))
        await send({"type": "http.response.body", "body": _event(last) + b"data: [DONE]\n\n"})


async def _fail_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(Refusal(400, "The client disconnected."))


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
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return _json(_error(error.status_code, message), error.status_code, dict(error.headers or {}))
    status = error.status if isinstance(error, Refusal) else 400
    return _json(_error(status, str(error)), status, _STATUS_HEADERS.get(status))


def _error(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message[:1000], "type": kind, "param": None, "code": status}}


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Escaped to ASCII, since a refusal can quote text that is not valid Unicode.
    return Response(json.dumps(value), status, headers, "application/json")


def _event(value: Json | None) -> bytes:
    return b"data: %b\n\n" % json.dumps(value).encode() if value else b""
