"""What `graphcomp serve` costs beside the Engine alone, and whether it lasts under changing traffic.

    python benchmarks/serving.py [--parts engine soak settings] [--baseline CHECKOUT]

"engine" compares the server with the Engine alone. "settings" compares plain requests with those that have
penalties and five log-probabilities and, with --baseline, with another checkout's server.

The shape has dummy weights and no tokenizer, so this writes one with a word for every id. Prompts are then
really tokenised, and every token is really spelled. Clients stream from /v1/completions.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import tokenizers
import torch

from graphcomp._cli import common
from graphcomp._cli.bench import clients, measure, serving, workloads
from graphcomp.models import Engine
from graphcomp.models._text import Tokenizer

PATH = "/v1/completions"
SAMPLING = [{}, {"temperature": 0.8}, {"temperature": 1.0, "top_p": 0.9, "top_k": 50}, {"stop": "#"}]
PENALISED = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logprobs": 5}
PARTS = ["engine", "soak", "settings"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", type=Path, default=Path(__file__).parent / "shapes/llama-3.2-1b")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--baseline", type=Path, help="a folder that holds another version of graphcomp")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=256)
    parser.add_argument("--runs", type=int, default=4, help="requests that each client sends in turn")
    parser.add_argument("--soak", type=int, default=2000, help="requests of random lengths")
    parser.add_argument("--cache-tokens", type=int, default=32_768)
    return parser.parse_args()


def with_tokenizer(shape: Path, folder: Path) -> None:
    config = json.loads((shape / "config.json").read_text())
    # Without a version, transformers takes a large vocabulary for an old Mistral one, and warns.
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "5.17.0"}))
    size = config["vocab_size"]
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(size), strict=False))))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))


class Bench:
    """Servers and an Engine of the same shape. The others are idle while one is timed."""

    def __init__(self, args: argparse.Namespace, folder: Path, servers: list[subprocess.Popen[str]]) -> None:
        self.args, self.model, self.server = args, str(folder), servers[0]
        tokenizer, draw = Tokenizer(folder), random.Random(0)
        lengths = args.input_len, args.output_len
        self.even = workloads.random_samples(tokenizer, draw, args.clients * args.runs, *lengths, 1)
        if "soak" in args.parts:
            self.ragged = workloads.random_samples(
                tokenizer, draw, args.soak, 4 * lengths[0], lengths[1] // 2, 0
            )
        if "engine" in args.parts:
            engine = Engine.from_pretrained(folder, dummy_weights=True, cache_tokens=args.cache_tokens)
            self.alone, self.together = (
                measure.generator(engine, count, args.input_len) for count in (1, args.clients)
            )
            for generate in (self.alone, self.together):
                measure.warm(generate, args.output_len)
        if not all(lines := [server.stdout.readline() for server in servers]):
            raise SystemExit("A server did not start.")
        self.urls = [line.split()[-1] for line in lines]

    async def run(self) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        print(f"{self.args.shape.name}, {', torch '.join(measure.machine(device).values())}")
        async with contextlib.AsyncExitStack() as stack:
            client, *baseline = [await stack.enter_async_context(clients.connect(url)) for url in self.urls]
            warm = await client.fetch("/stats")
            if "engine" in self.args.parts:
                await self.one_client(client)
                await self.many_clients(client)
            if "soak" in self.args.parts:
                await self.soak(client, warm)
            for count in (1, self.args.clients) if "settings" in self.args.parts else ():
                await self.settings(count, client, *baseline)

    def body(self, sample: workloads.Sample) -> dict[str, Any]:
        return serving.request_body(PATH, self.model, sample, stream=True, ignore_eos=True)

    async def send(
        self, client: clients.Client, count: int, **settings: Any
    ) -> tuple[list[clients.Exchange], float]:
        bodies = [self.body(sample) | settings for sample in self.even[: count * self.args.runs]]
        exchanges, duration = await serving.send_all(client, PATH, bodies, [0] * len(bodies), count)
        if errors := [each.error for each in exchanges if each.error]:
            raise SystemExit(errors[0])
        return exchanges, duration

    async def one_client(self, client: clients.Client) -> None:
        step = measure.time_generate(self.alone, self.args.output_len, 3)["generate_step_latency"]
        exchanges, _ = await self.send(client, 1)
        gap = statistics.median(gap for each in exchanges for gap in each.gaps)
        first = statistics.median(each.arrivals[0] for each in exchanges)
        print(
            f"1 client: {1e3 * gap:.3f} ms between events, the Engine's step {1e3 * step:.3f} ms: "
            f"{gap / step:.2f}x (target 1.15x at most); {per_event(exchanges):.2f} tokens an event; "
            f"first token after {1e3 * first:.1f} ms"
        )

    async def many_clients(self, client: clients.Client) -> None:
        args = self.args
        seconds = statistics.median(measure.seconds(self.together, args.output_len) for _ in range(3))
        own = args.clients * args.output_len / seconds
        exchanges, duration = await self.send(client, args.clients)
        rate = sum(each.tokens for each in exchanges) / duration
        print(
            f"{args.clients} clients, {args.input_len} in, {args.output_len} out: {rate:,.0f} tokens/s, "
            f"Engine.generate {own:,.0f}: {rate / own:.0%} (target 70% at least); "
            f"{per_event(exchanges):.2f} tokens an event"
        )

    async def settings(
        self, count: int, client: clients.Client, baseline: clients.Client | None = None
    ) -> None:
        """The contenders take turns. Their first turns capture graphs and fill caches, and do not count."""
        contenders = {"plain": (client, {}), "penalised": (client, PENALISED)}
        contenders |= {"baseline": (baseline, {})} if baseline else {}
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _, (name, (server, settings)) in itertools.product(range(4), contenders.items()):
            exchanges, duration = await self.send(server, count, **settings)
            rates[name].append(sum(each.tokens for each in exchanges) / duration)
        rate = {name: statistics.median(turns[1:]) for name, turns in rates.items()}
        print(f"{count} at once, tokens/s in each turn:")
        for name, turns in rates.items():
            print(f"  {name}:", *(f"{each:,.0f}" for each in turns))
        print(f"  penalties and five log-probabilities: {rate['penalised'] / rate['plain']:.1%} (target 80%)")
        if baseline:
            print(f"  plain beside the baseline: {rate['plain'] / rate['baseline']:.1%} (target 98%)")

    async def soak(self, client: clients.Client, warm: dict[str, int]) -> None:
        draw, gate, errors = random.Random(0), asyncio.Semaphore(2 * self.args.clients), []

        async def send(index: int, sample: workloads.Sample) -> None:
            body = self.body(sample) | draw.choice(SAMPLING)
            async with gate:
                if index % 10 == 9:  # long enough that it is still running when its client leaves
                    await abandon(client, body | {"max_tokens": 4 * self.args.output_len}, draw.randrange(4))
                elif (exchange := await client.generate(PATH, body)).error:
                    errors.append(exchange.error)
                elif exchange.tokens != sample.output_len or len(exchange.text.split()) != sample.output_len:
                    errors.append(f"asked for {sample.output_len} tokens, got {exchange}")

        numbered, memory, start = list(enumerate(self.ragged)), [], time.perf_counter()
        quarter = -(-len(numbered) // 4)
        for first in range(0, len(numbered), quarter):
            await asyncio.gather(*(send(*each) for each in numbered[first : first + quarter]))
            await asyncio.sleep(0.05)  # for the server to see the last clients leave
            stats, front = await client.fetch("/stats"), psutil.Process(self.server.pid)
            engine = sum(child.memory_info().rss for child in front.children())
            memory.append((stats["gpu_bytes"], engine, front.memory_info().rss))

        print(
            f"{len(numbered):,} requests, {len(numbered) // 10} cancelled, in "
            f"{time.perf_counter() - start:.1f} s: {len(errors)} errors (target 0)",
            *errors[:1],
        )
        added = {name: stats[name] - warm[name] for name in ("traces", "compiled", "graphs", "fallbacks")}
        print(f"  added since the warm-up: {added} (target 0 traces)")
        print(f"  free pages: {stats['free_pages']} of {stats['pages']} (target all)")
        for name, sizes in zip(
            ("GPU", "Engine's process", "front end"), zip(*memory, strict=True), strict=True
        ):
            print(
                f"  {name}, MiB after each quarter:",
                *(f"{size / 2**20:,.0f}" for size in sizes),
                "(target flat)",
            )


async def abandon(client: clients.Client, body: dict[str, Any], events: int) -> None:
    """Leave after so many events or, for 0, after 10 ms, when the request may not have started."""
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(None if events else 0.01),
            contextlib.aclosing(client.events(PATH, body)) as stream,
        ):
            async for _ in stream:
                if (events := events - 1) == 0:
                    return


def per_event(exchanges: list[clients.Exchange]) -> float:
    return sum(each.tokens for each in exchanges) / sum(len(each.arrivals) for each in exchanges)


@contextlib.contextmanager
def prepared(args: argparse.Namespace) -> Iterator[Bench]:
    common.messages.quiet = True
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with_tokenizer(args.shape, Path(folder))
        checkouts = [Path(__file__).parents[1], *filter(None, [args.baseline])]
        servers = [stack.enter_context(serving_from(each.resolve(), folder, args)) for each in checkouts]
        yield Bench(args, Path(folder), servers)


@contextlib.contextmanager
def serving_from(checkout: Path, folder: str, args: argparse.Namespace) -> Iterator[subprocess.Popen[str]]:
    if not (checkout / "graphcomp/models").is_dir():
        raise SystemExit(f"{checkout} is no checkout of graphcomp, or has lost its symbolic links.")
    flags = ["--dummy-weights", "--port", "0", "--cache-tokens", str(args.cache_tokens)]
    command = [sys.executable, "-m", "graphcomp", "serve", folder, *flags]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(
        command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server
        finally:
            server.terminate()


if __name__ == "__main__":
    with prepared(arguments()) as bench:
        asyncio.run(bench.run())
