"""`graphcomp serve`: the address goes to standard output once the model is warm, and all else to stderr."""

import asyncio
import contextlib
import gc
import os
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphcomp._cli import common
from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require

if TYPE_CHECKING:
    from graphcomp.models._server.run import Running

MAX_REQUESTS = 4096
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@common.engine_flags()
def serve(
    model: common.Model,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 30000,
    api_key: Annotated[
        str | None, typer.Option(help="The bearer token that clients must send. Default: $GRAPHCOMP_API_KEY.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most prompts running or waiting. More get 429.")
    ] = MAX_REQUESTS,
    **options: Any,
) -> None:
    """Serve a model over HTTP, with OpenAI's completion endpoints."""
    api_key = os.environ.get("GRAPHCOMP_API_KEY") if api_key is None else api_key
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise GraphcompError("The API key must be printable ASCII without spaces, and not empty.")
    server = launched(
        fetch(model, options), served_model_name or model, options, host, port, max_requests, api_key
    )
    asyncio.run(_until_stopped(server))


def fetch(model: str, options: dict[str, Any]) -> Path:
    """Call it outside an event loop, where Ctrl-C could not interrupt a download."""
    for module in ("fastapi", "uvicorn"):
        require(module, "serve")
    return common.fetch(model, **options)


@contextlib.asynccontextmanager
async def launched(
    folder: Path,
    name: str,
    options: dict[str, Any],
    host: str = "127.0.0.1",
    port: int = 0,
    max_requests: int = MAX_REQUESTS,
    api_key: str | None = None,
) -> AsyncIterator["Running"]:
    """A warm server, whose front end runs in this event loop."""
    from graphcomp.models._server import run

    allow_many_connections()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(run.bind(host, port))
        with common.progress(f"Loading {name} and warming up"):
            connection = stack.enter_context(run.engine_process(folder, options))
            front_end = run.front_end(
                listener, connection, folder, name=name, max_requests=max_requests, api_key=api_key
            )
            server = await stack.enter_async_context(front_end)
        yield server


def allow_many_connections() -> None:
    """Each takes a file descriptor, and a process often starts with a limit of 1,024."""
    with contextlib.suppress(ImportError, ValueError):  # not every system has the limit, or lets it rise
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _until_stopped(launch: contextlib.AbstractAsyncContextManager["Running"]) -> None:
    loop = asyncio.get_running_loop()
    signalled = loop.create_future()

    def drain(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(signalled.set_result, None)

    async with launch as server:
        gc.freeze()  # a full collection would stall every stream
        for number in _SIGNALS:
            signal.signal(number, drain)
        print(f"Ready at {server.url}", flush=True)
        await asyncio.wait([signalled, server.engine_ended], return_when=asyncio.FIRST_COMPLETED)
        if server.engine_ended.done():
            raise GraphcompError("The Engine's process has ended, so the server stops too.")
        common.messages.print("Finishing the requests in progress. Press Ctrl-C again to stop at once.")
