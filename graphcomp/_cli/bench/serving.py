"""`graphcomp bench serving`: send a server a stream of requests, and report the delays that clients see."""

import asyncio
import contextlib
import functools
import json
import math
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from graphcomp._cli import common
from graphcomp._cli.bench import clients, measure, workloads
from graphcomp._cli.bench.clients import Client, Exchange
from graphcomp._cli.bench.workloads import Sample
from graphcomp._errors import GraphcompError
from graphcomp.models._loading.files import locate
from graphcomp.models._text import Tokenizer

Backend = Literal["sglang", "sglang-native", "sglang-oai", "vllm", "lmdeploy"]

_NATIVE = ("sglang", "sglang-native")
_PORTS = {"vllm": 8000, "lmdeploy": 23333}
_STATISTICS: dict[str, Callable[[list[float]], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "std": np.std,
    "p99": lambda values: np.percentile(values, 99),
}
_DELAYS = {
    "e2e_latency": "whole request",
    "ttft": "to the first token",
    "tpot": "for each later token",
    "itl": "between events",
}
_server, _prompts = functools.partial(common.option, "Server"), functools.partial(common.option, "Prompts")


def serving(
    backend: Annotated[Backend, _server("The first two use /generate, the rest /v1/completions.")] = "sglang",
    base_url: Annotated[str | None, _server("In place of --host and --port.")] = None,
    host: Annotated[str, _server("Where the server runs.")] = "127.0.0.1",
    port: Annotated[int | None, _server("Default: 30000; 8000 for vllm, 23333 for lmdeploy.")] = None,
    model: Annotated[str | None, _server("Default: the first of /v1/models.")] = None,
    tokenizer: Annotated[str | None, _prompts("A hub name or a folder. Default: the model's.")] = None,
    dataset_name: Annotated[
        Literal["sharegpt", "random"] | None, _prompts("Default: sharegpt with --dataset-path, else random.")
    ] = None,
    dataset_path: Annotated[Path | None, _prompts("A JSON file in ShareGPT's format.")] = None,
    num_prompts: Annotated[int, _prompts("Requests to send.", min=1, max=10**6)] = 1000,
    sharegpt_output_len: Annotated[int | None, _prompts("Default: each reply's length.", min=1)] = None,
    random_input_len: Annotated[int, _prompts("The most tokens in a prompt.", min=1, max=2**22)] = 1024,
    random_output_len: Annotated[int, _prompts("The most tokens to generate.", min=1)] = 1024,
    random_range_ratio: Annotated[float, _prompts("The shortest length over the longest.")] = 0.0,
    request_rate: Annotated[float, typer.Option(help="Poisson arrivals a second.")] = math.inf,
    max_concurrency: Annotated[int | None, typer.Option(min=1, help="The most requests in flight.")] = None,
    seed: Annotated[int, typer.Option(help="For the prompts and their arrival times.")] = 1,
    output_file: Annotated[Path, typer.Option(help="A JSON line is added to it.")] = Path("result.jsonl"),
    disable_stream: Annotated[bool, typer.Option("--disable-stream", help="Ask for whole replies.")] = False,
    disable_ignore_eos: Annotated[
        bool, typer.Option("--disable-ignore-eos", help="Let the model end its replies.")
    ] = False,
    extra_request_body: Annotated[str, typer.Option(help="A JSON object to merge into each request.")] = "{}",
) -> None:
    """Measure a running server's throughput and delays under load."""
    dataset = dataset_name or ("sharegpt" if dataset_path else "random")
    if dataset == "sharegpt" and not dataset_path:
        raise GraphcompError("--dataset-name sharegpt needs its JSON file. Pass it with --dataset-path.")
    if dataset == "random" and dataset_path:
        common.messages.print("Random prompts do not use --dataset-path.")
    if not request_rate > 0:
        raise GraphcompError(f"--request-rate must be above 0, got {request_rate}.")
    if not 0 <= random_range_ratio <= 1:
        raise GraphcompError(f"--random-range-ratio must be from 0 to 1, got {random_range_ratio}.")
    extra = _json_object(extra_request_body)
    measure.append(output_file)

    address = f"[{host}]" if ":" in host else host
    url = base_url or f"http://{address}:{_PORTS.get(backend, 30000) if port is None else port}"
    name = model or asyncio.run(_first_model(url))
    draw = random.Random(seed)
    with common.progress("Making the prompts"):
        speller = _tokenizer(tokenizer or name)
        if dataset == "sharegpt" and dataset_path:
            samples = workloads.sharegpt_samples(
                speller, draw, num_prompts, dataset_path, sharegpt_output_len
            )
        else:
            lengths = random_input_len, random_output_len, random_range_ratio
            samples = workloads.random_samples(speller, draw, num_prompts, *lengths)
    if len(samples) < num_prompts:
        common.messages.print(f"{dataset_path} has only {len(samples):,} usable conversations.")

    path = "/generate" if backend in _NATIVE else "/v1/completions"
    flags = {"stream": not disable_stream, "ignore_eos": not disable_ignore_eos}
    bodies = [_merged(request_body(path, name, sample, **flags), extra) for sample in samples]
    pauses = [draw.expovariate(request_rate) for _ in samples]
    exchanges, duration = asyncio.run(_trial_and_run(url, path, bodies, pauses, max_concurrency))

    for error, count in Counter(each.error for each in exchanges if each.error).most_common(5):
        common.messages.print(f"{count:,} failed: {error}", soft_wrap=True)
    if all(each.error for each in exchanges):
        raise GraphcompError("Every request failed, so there is nothing to report.")
    row: dict[str, Any] = {"backend": backend, "dataset_name": dataset, "max_concurrency": max_concurrency}
    row |= {"request_rate": request_rate if math.isfinite(request_rate) else None}
    row |= summarise(samples, exchanges, duration, speller)
    measure.append(output_file, row)
    common.results.print(*_tables(row))


def request_body(path: str, model: str, sample: Sample, *, stream: bool, ignore_eos: bool) -> dict[str, Any]:
    shared = {"temperature": 0.0, "ignore_eos": ignore_eos}
    if path == "/generate":
        sampling = {**shared, "max_new_tokens": sample.output_len}
        return {"text": sample.prompt, "sampling_params": sampling, "stream": stream}
    sampling = {**shared, "best_of": 1, "max_tokens": sample.output_len}
    usage = {"stream_options": {"include_usage": True}} if stream else {}  # a reply may end early
    return {"model": model, "prompt": sample.prompt, **sampling, "stream": stream, **usage}


async def send_all(
    client: Client, path: str, bodies: list[dict[str, Any]], pauses: list[float], limit: int | None
) -> tuple[list[Exchange], float]:
    """Send each request and then pause. A request's clock starts when the limit lets it go."""
    gate = asyncio.Semaphore(limit) if limit else contextlib.nullcontext()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=common.messages, refresh_per_second=2) as progress:
        bar = progress.add_task("Requests", total=len(bodies))

        async def send(body: dict[str, Any]) -> Exchange:
            async with gate:
                exchange = await client.generate(path, body)
            progress.advance(bar)
            return exchange

        tasks = []
        start = due = time.perf_counter()
        for body, pause in zip(bodies, pauses, strict=True):
            # By the schedule, so lateness does not add up. Even a sleep of 0 would wait for every stream.
            if (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            tasks.append(asyncio.create_task(send(body)))
            due += pause
        return await asyncio.gather(*tasks), time.perf_counter() - start


def summarise(
    samples: list[Sample], exchanges: list[Exchange], duration: float, tokenizer: Tokenizer
) -> dict[str, Any]:
    """The result fields. Failed requests count only in `failed` and `duration`."""
    good = [(sample, each) for sample, each in zip(samples, exchanges, strict=True) if not each.error]
    spoke = [(sample, each) for sample, each in good if each.arrivals]
    delays = {
        "e2e_latency": [each.latency for _, each in good],
        "ttft": [each.arrivals[0] for _, each in spoke],
        "tpot": [
            (each.latency - each.arrivals[0]) / (sample.output_len - 1)
            for sample, each in spoke
            if sample.output_len > 1
        ],
        "itl": [gap for _, each in spoke for gap in each.gaps],
    }
    read = sum(sample.input_len for sample, _ in good)
    written = sum(sample.output_len if each.tokens is None else each.tokens for sample, each in good)
    return {
        "duration": duration,
        "completed": len(good),
        "failed": len(samples) - len(good),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "total_output_tokens_retokenized": sum(
            len(tokenizer.encode(each.text, special_tokens=False)) for _, each in good
        ),
        "request_throughput": len(good) / duration,
        "input_throughput": read / duration,
        "output_throughput": written / duration,
        **{
            f"{statistic}_{name}_ms": 1e3 * float(function(values)) if values else None
            for name, values in delays.items()
            for statistic, function in _STATISTICS.items()
        },
        "concurrency": sum(delays["e2e_latency"]) / duration,
    }


async def _trial_and_run(
    url: str, path: str, bodies: list[dict[str, Any]], pauses: list[float], limit: int | None
) -> tuple[list[Exchange], float]:
    async with clients.connect(url) as client:
        with common.progress("Sending one trial request"):
            if error := (await client.generate(path, bodies[0])).error:
                raise GraphcompError(f"The trial request failed. {error}")
        return await send_all(client, path, bodies, pauses, limit)


async def _first_model(url: str) -> str:
    async with clients.connect(url) as client:
        match await client.fetch("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
    raise GraphcompError(f"{url} lists no model. Name one with --model.")


def _tokenizer(name: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer(locate(name, weights=False))
        tokenizer.load()
    except GraphcompError as error:
        raise GraphcompError(f"Found no tokenizer for {name!r}; name one with --tokenizer. {error}") from None
    return tokenizer


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise GraphcompError(f"--extra-request-body must be a JSON object, got {text!r:.60}.")


def _merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """An object in both, such as `sampling_params`, keeps the fields that `extra` does not set."""
    both = [key for key in extra if isinstance(extra[key], dict) and isinstance(body.get(key), dict)]
    return body | extra | {key: body[key] | extra[key] for key in both}


def _tables(row: dict[str, Any]) -> tuple[Table, Table]:
    title = f"{row['duration']:,.2f} s, {row['concurrency']:,.1f} at once, {row['failed']:,} failed"
    totals = common.table([""], ["in all", "a second"], title=title)
    delays = common.table(["ms"], _STATISTICS)
    totals.add_row("completed requests", f"{row['completed']:,}", f"{row['request_throughput']:,.2f}")
    for side in ("input", "output"):
        count, rate = row[f"total_{side}_tokens"], row[f"{side}_throughput"]
        totals.add_row(f"{side} tokens", f"{count:,}", f"{rate:,.1f}")
    totals.add_row("output, retokenised", f"{row['total_output_tokens_retokenized']:,}")
    for name, meaning in _DELAYS.items():
        values = (row[f"{statistic}_{name}_ms"] for statistic in _STATISTICS)
        delays.add_row(f"{meaning} ({name})", *("" if value is None else f"{value:,.2f}" for value in values))
    return totals, delays
