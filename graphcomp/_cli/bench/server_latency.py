"""`graphcomp bench server-latency`: time whole batches through a server's `/generate`."""

import asyncio
import contextlib
import random
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from graphcomp._cli import common, serve
from graphcomp._cli.bench import clients, measure, sweep
from graphcomp._errors import GraphcompError

_WARM_UP = sweep.Case(16, 1024, 16)
_TOKEN_IDS = range(256)  # every model has these


@common.engine_flags()
def server_latency(
    model: Annotated[str | None, typer.Argument(help="The model to start a server with.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Use this running server instead.")] = None,
    batch_size: sweep.BatchSizes = None,
    input_len: sweep.InputLens = None,
    output_len: sweep.OutputLens = None,
    skip_warmup: Annotated[bool, typer.Option("--skip-warmup", help="Send no untimed batch first.")] = False,
    run_name: sweep.RunName = "default",
    result_filename: sweep.ResultFile = Path("result.jsonl"),
    **options: Any,
) -> None:
    """Time batches of random prompts through a server, from request to reply."""
    if bool(model) == bool(base_url):
        raise GraphcompError(
            "Give either a MODEL to start a server with, or the --base-url of a running one."
        )
    if base_url and options:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in options)
        raise GraphcompError(f"{flags} cannot change the server at --base-url. Pass them to that server.")
    measure.append(result_filename)
    launch = serve.launched(serve.fetch(model, options), model, options) if model else None

    async def time_cases() -> list[dict[str, Any]]:
        async with contextlib.AsyncExitStack() as stack:
            url = (await stack.enter_async_context(launch)).url if launch else base_url
            client = await stack.enter_async_context(clients.connect(str(url)))
            if not skip_warmup:
                await _time(client, "Warming up with", _WARM_UP)
            rows = []
            for case in sweep.cases(batch_size, input_len, output_len):
                if result := await _time(client, "Timing", case):
                    rows.append({"run_name": run_name, **case._asdict(), **result})
                    measure.append(result_filename, rows[-1])
            return rows

    if not (rows := asyncio.run(time_cases())):
        raise GraphcompError("The server refused every case.")
    common.results.print(_table(rows))


async def _time(client: clients.Client, activity: str, case: sweep.Case) -> dict[str, float] | None:
    """The latency and throughputs of one batch, or `None` if the server refuses it."""
    batch_size, input_len, output_len = case
    body = {
        # Unseeded, so that a server's prefix cache holds nothing from an earlier run.
        "input_ids": [random.choices(_TOKEN_IDS, k=input_len) for _ in range(batch_size)],
        "sampling_params": {"temperature": 0.0, "max_new_tokens": output_len, "ignore_eos": True},
        "stream": False,
    }
    try:
        with common.progress(f"{activity} {case}"):
            start = time.perf_counter()
            await client.fetch("/generate", body)
            latency = time.perf_counter() - start
    except clients.Refused as error:
        common.messages.print(f"Skipping {case}: {error}", soft_wrap=True)
        return None
    return {
        "latency": latency,
        "output_throughput": batch_size * output_len / latency,
        "overall_throughput": batch_size * (input_len + output_len) / latency,
    }


def _table(rows: list[dict[str, Any]]) -> Table:
    table = common.table([], ["batch", "in", "out", "latency, ms", "output tokens/s", "all tokens/s"])
    for row in rows:
        table.add_row(
            *(str(row[size]) for size in sweep.Case._fields),
            f"{1e3 * row['latency']:,.2f}",
            *(f"{row[rate]:,.1f}" for rate in ("output_throughput", "overall_throughput")),
        )
    return table
