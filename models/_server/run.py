"""Start the Engine's process and the front end, and stop both, however the caller ends."""

import asyncio
import contextlib
import multiprocessing
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn

from graphcomp._errors import GraphcompError
from graphcomp.models._server import app, sampling, worker
from graphcomp.models._server.fields import Served
from graphcomp.models._server.link import EngineClient
from graphcomp.models._server.logprobs import Spellings
from graphcomp.models._server.metrics import Metrics
from graphcomp.models._text import Tokenizer

DRAIN_SECONDS = 60
_PARTING_SECONDS = 2  # after the drain, for clients to read their errors


@dataclass(frozen=True)
class Running:
    url: str
    engine_ended: asyncio.Future[None]


def bind(host: str, port: int) -> socket.socket:
    """Claim the address before the slow start. It refuses connections until the server is ready."""
    listener = None
    try:
        # With the protocol given, asyncio sends small writes at once instead of waiting to merge them.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


@contextlib.contextmanager
def engine_process(folder: Path, options: Mapping[str, Any]) -> Iterator[socket.socket]:
    """A connection to an Engine that has begun to load. The options are `Engine.from_pretrained`'s."""
    ours, theirs = socket.socketpair()
    process = multiprocessing.get_context("spawn").Process(target=worker.main, args=(theirs, folder, options))
    with theirs:
        process.start()
    try:
        yield ours
    finally:
        ours.close()
        process.kill()
        process.join()


@contextlib.asynccontextmanager
async def front_end(
    listener: socket.socket,
    connection: socket.socket,
    folder: Path,
    *,
    name: str,
    max_requests: int,
    api_key: str | None = None,
) -> AsyncIterator[Running]:
    """Serve from when the Engine is warm. Leaving the block waits for the requests in progress."""
    tokenizer, defaults, metrics = Tokenizer(folder), sampling.checkpoint_defaults(folder), Metrics()
    if tokenizer.exists:
        tokenizer.encode("")  # the first use is slow, and is not safe in several threads
    link = EngineClient(tokenizer, max_requests)
    transport, _ = await asyncio.get_running_loop().create_connection(lambda: link, sock=connection)
    with contextlib.closing(transport):
        reader = await link.ready
        served = Served(name, reader, max_requests, defaults, Spellings(tokenizer, reader.vocab_size))
        deadline = app.Deadline()
        config = uvicorn.Config(
            app.build(link, served, api_key, deadline, metrics),
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=DRAIN_SECONDS + 2 * _PARTING_SECONDS,
            timeout_keep_alive=75,  # longer than clients keep a connection, so none closes as it is reused
        )
        host, port = listener.getsockname()[:2]
        try:
            listener.listen(config.backlog)
        except OSError as error:
            raise _cannot_listen(host, port, error) from None
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield Running(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", link.closed)
        finally:
            server.should_exit = True
            deadline.set(DRAIN_SECONDS)
            await asyncio.wait([serving], timeout=DRAIN_SECONDS + _PARTING_SECONDS)
            # These clients read nothing. uvicorn's own timeout would log a traceback for each.
            for client in list(server.server_state.connections):
                client.transport.abort()
            await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the caller."""
        yield


def _cannot_listen(host: str, port: int, error: Exception) -> GraphcompError:
    return GraphcompError(f"Cannot listen on {host!r}, port {port} ({error}). Change --host or --port.")
