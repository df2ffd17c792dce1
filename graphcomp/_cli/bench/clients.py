"""Talk to any server that speaks `/generate` or `/v1/completions`, and time what it sends.

A request that fails is a result, not an exception: its `Exchange` has an `error`.
"""

import contextlib
import itertools
import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from graphcomp._cli.serve import allow_many_connections
from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require

_SILENCE_SECONDS = 3600  # a request can queue for long behind the others


@dataclass
class Exchange:
    """One request. Times are in seconds since it was sent."""

    text: str = ""
    arrivals: list[float] = field(default_factory=list)  # of the events that added text
    latency: float = 0.0
    tokens: int | None = None  # as the server counts them, if it says
    error: str | None = None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    def take(self, event: dict[str, Any], seconds: float) -> None:
        if event.get("error"):
            raise GraphcompError(f"The server sent the error {json.dumps(event['error']):.300}")
        if "choices" in event or "usage" in event:
            text = self.text + (event["choices"][0]["text"] or "" if event.get("choices") else "")
        else:
            text = event["text"]
        if text != self.text:
            self.text = text
            self.arrivals.append(seconds)
        self.tokens = (event.get("usage") or event.get("meta_info") or {}).get(
            "completion_tokens", self.tokens
        )


class Refused(GraphcompError):
    """The server is sound, but will not take a request of this size."""


class Client:
    def __init__(self, session: Any, base_url: str) -> None:
        self._session = session
        self._aiohttp = require("aiohttp", "serve")
        self.base_url = base_url

    async def fetch(self, path: str, body: object = None) -> Any:
        """The JSON reply to a POST of `body`, or to a GET."""
        async with self._request(path, body) as response:
            return json.loads(await response.read())

    async def generate(self, path: str, body: dict[str, Any]) -> Exchange:
        exchange, start = Exchange(), time.perf_counter()
        try:
            async with contextlib.aclosing(self.events(path, body)) as events:
                async for event in events:
                    exchange.take(event, time.perf_counter() - start)
        except GraphcompError as error:
            exchange.error = str(error)
        except (LookupError, TypeError, AttributeError) as error:
            exchange.error = f"The reply does not have the format of {path} ({error!r:.200})."
        exchange.latency = time.perf_counter() - start
        return exchange

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """The events of a stream. A whole reply counts as one."""
        if not body.get("stream"):
            yield await self.fetch(path, body)
            return
        rest, done = b"", False
        async with self._request(path, body) as response:
            # Not by aiohttp's lines, which have a limit that cumulative text can pass.
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if not (done := data == b"[DONE]"):
                        yield json.loads(data)
        if not done:
            raise GraphcompError("The stream ended without [DONE].")

    @contextlib.asynccontextmanager
    async def _request(self, path: str, body: object) -> AsyncIterator[Any]:
        url, method = self.base_url + path, "GET" if body is None else "POST"
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    reason = await response.text(errors="replace")
                    kind = Refused if response.status in (400, 413, 429) else GraphcompError
                    raise kind(f"{url} answered {response.status}: {reason:.400}")
                yield response
        except (self._aiohttp.ClientError, OSError, ValueError) as error:
            raise GraphcompError(f"No usable reply from {url}: {type(error).__name__}: {error}") from None


@contextlib.asynccontextmanager
async def connect(base_url: str) -> AsyncIterator[Client]:
    """A client that sends $OPENAI_API_KEY as its bearer token. The URL may end in /v1, as OpenAI's do."""
    if not base_url.lower().startswith(("http://", "https://")):
        raise GraphcompError(f"--base-url must begin with http:// or https://, got {base_url!r}.")
    aiohttp = require("aiohttp", "serve")
    allow_many_connections()
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        yield Client(session, base_url.rstrip("/").removesuffix("/v1"))
