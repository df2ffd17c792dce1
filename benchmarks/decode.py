"""Decode steps of graphcomp and its baselines, through each one's `generate`, on random weights.

python benchmarks/decode.py --shapes llama-3.2-1b --contenders graphcomp transformers
"""

import argparse
import gc
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import baselines
import torch
import workers
from workers import PROCESS_BYTES, Row

import graphcomp
from graphcomp._cli.bench import measure
from graphcomp.models import Engine
from graphcomp.models._engine.pool import PAGE_TOKENS
from graphcomp.models._loading import checkpoint
from graphcomp.models._loading.config import read_config

SHAPES = Path(__file__).parent / "shapes"
ENGINES: dict[str, dict[str, Any]] = {
    "graphcomp": {},
    "unfused": {"fusion": False},
    "eager": {"compiler": None, "mode": "none"},
}
# Slowest to compile first: what does not fit beside the others goes last.
CONTENDERS = ("transformers", "reduce-overhead", *ENGINES)


@dataclass(frozen=True)
class Job:
    shape: Path
    contender: str
    args: argparse.Namespace

    def __str__(self) -> str:
        return f"{self.shape.name} {self.contender}"

    def cases(self) -> list[tuple[int, int, int]]:
        """Batch size, input length and output length."""
        args, limit = self.args, read_config(self.shape).max_positions
        if self.contender not in ("graphcomp", "unfused"):
            return [(1, args.input_len, args.output_len)]
        cases = [(batch, args.input_len, args.output_len) for batch in args.batch_sizes]
        cases += [(1, length, 1) for length in args.first_token_lens]
        if args.long_len and self.contender == "graphcomp":
            cases.append((1, args.long_len, args.output_len))
        return [case for case in cases if case[1] + case[2] <= limit]

    def cache_tokens(self) -> int:
        """The same with and without fusion, so that their peak memory compares."""
        cases = Job(
            self.shape, "graphcomp" if self.contender == "unfused" else self.contender, self.args
        ).cases()
        block = PAGE_TOKENS
        return max(batch * -(-(prompt + new) // block) * block for batch, prompt, new in cases)

    def memory(self) -> int:
        config, dtype = read_config(self.shape), self.args.dtype
        weights = sum(weight.numel() for weight in checkpoint.build(config).parameters())
        return weights * dtype.itemsize + self.cache_tokens() * config.kv_bytes(dtype) + PROCESS_BYTES

    def prepare(self) -> "Contender":
        return Contender(self)


class Contender:
    """Made while other processes work, and measured while they wait."""

    def __init__(self, job: Job) -> None:
        self.job, self.config, self.engine = job, read_config(job.shape), None
        device, dtype, cases = job.args.device, job.args.dtype, job.cases()
        self.cuda = device.type == "cuda"
        start = time.perf_counter()
        [prompt] = measure.random_prompts(self.config.vocab_size, 1, job.args.input_len)
        if job.contender == "transformers":
            calls = [baselines.transformers_compiled(job.shape, device, dtype, prompt)]
        elif job.contender == "reduce-overhead":
            calls = [baselines.reduce_overhead(job.shape, device, dtype, prompt, sum(cases[0][1:]))]
        else:
            self.engine = Engine.from_pretrained(
                job.shape,
                device=device,
                dtype=dtype,
                dummy_weights=True,
                cache_tokens=job.cache_tokens(),
                **ENGINES[job.contender],
            )
            calls = [measure.generator(self.engine, batch, length) for batch, length, _ in cases]
        self.loaded_bytes = self._reserved()
        self.calls = dict(zip(cases, calls, strict=True))
        for (*_, output_len), generate in self.calls.items():
            measure.warm(generate, output_len)
        self.ready_seconds = time.perf_counter() - start

    def rows(self) -> Iterator[Row]:
        for case, generate in self.calls.items():
            yield self._time(generate, *case)
        if self.cuda and self.engine and self.job.contender == "graphcomp":
            yield self._graph_memory(self.engine)

    def _time(self, generate: measure.Generate, batch_size: int, input_len: int, output_len: int) -> Row:
        args = self.job.args
        row: Row = {"batch_size": batch_size, "input_len": input_len, "output_len": output_len}
        # This shows whether a contender really uses CUDA graphs, and wakes the device after the wait.
        graph = torch.cuda.CUDAGraph
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
            generate(min(output_len, 8))
        row["graph_replays_per_token"] = replay.call_count / min(output_len, 8)
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
        row |= measure.time_generate(generate, output_len, args.runs if output_len > 1 else 3 * args.runs)
        if output_len > 1:
            read = measure.step_bytes(self.config, args.dtype, batch_size, input_len + output_len // 2)
            row["floor_latency"] = read / args.bandwidth
            row["floor_share"] = row["floor_latency"] / row["generate_step_latency"]
        if self.cuda:
            row["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
            row["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
        if self.engine:
            parts = self.engine.stats().values()
            row |= {name: sum(getattr(part, name) for part in parts) for name in ("traces", "fallbacks")}
        return row | {"ready_seconds": self.ready_seconds}

    def _graph_memory(self, engine: Engine) -> Row:
        """With every bucket captured, all that torch holds beyond the weights and the cache."""
        seconds = measure.seconds(engine.warmup)
        graphs = sum(part.graphs for part in engine.stats().values())
        held, runner = self._reserved() - self.loaded_bytes, engine._scheduler.runner
        for part in (runner.model.body, runner.model.head, runner.decode_step):
            graphcomp.reset(part)
        gc.collect()  # freeing the old graphs is no part of capturing
        # The first warm-up also compiled kernels for the sizes not seen before. This one only captures.
        return {
            "graphs": graphs,
            "graph_bytes": held,
            "warmup_seconds": seconds,
            "capture_seconds": measure.seconds(engine.warmup),
        }

    def _reserved(self) -> int:
        if not self.cuda:
            return 0
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()


def describe(row: Row) -> str:
    if "graph_bytes" in row:
        return f"{row['graphs']} graphs hold {row['graph_bytes'] / 2**20:.0f} MiB"
    if "error" in row:
        return row["error"]
    text = f"batch {row['batch_size']}, {row['input_len']} in: "
    text += f"first token {1e3 * row['first_token_latency']:.2f} ms"
    if "floor_share" in row:
        text += f", step {1e3 * row['generate_step_latency']:.3f} ms ({row['floor_share']:.0%} of floor)"
    return f"{text}, {row['graph_replays_per_token']:.1f} replays a token"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        default=["llama-3.1-8b", "llama-3.2-1b", "smollm2-135m"],
        help="names in benchmarks/shapes, or folders",
    )
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--batch-sizes", nargs="+", type=int, default=[1, 8, 64])
    add("--input-len", type=int, default=128)
    add("--output-len", type=int, default=128)
    add("--first-token-lens", nargs="*", type=int, default=[128, 1024])
    add("--long-len", type=int, default=8192, help="cached tokens of the long-context step; 0 skips it")
    add("--runs", type=int, default=3)
    add("--timeout", type=float, default=240, help="seconds for a group to compile, and for one to be timed")
    add("--output", type=Path, default=Path("result.jsonl"), help="JSON lines are added to it")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    cuda = torch.cuda.is_available()
    args.device, args.dtype = (
        (torch.device("cuda"), torch.bfloat16) if cuda else (torch.device("cpu"), torch.float32)
    )
    measure.append(args.output)
    args.bandwidth = measure.read_bandwidth(args.device)
    torch.cuda.empty_cache()
    print(f"Read bandwidth: {args.bandwidth / 1e9:,.0f} GB/s", flush=True)

    folders = [SHAPES / name if (SHAPES / name).is_dir() else Path(name) for name in args.shapes]
    jobs = [Job(folder, name, args) for folder in folders for name in CONTENDERS if name in args.contenders]
    shared = {**measure.machine(args.device), "dtype": str(args.dtype).removeprefix("torch.")}
    start, failed = time.perf_counter(), False
    for job, row in workers.results(jobs, args.device, args.timeout):
        labels = {"shape": job.shape.name, "contender": job.contender, "read_bandwidth": args.bandwidth}
        measure.append(args.output, labels | shared | row)
        print(f"[{time.perf_counter() - start:4.0f} s] {job}: {describe(row)}", flush=True)
        failed |= "error" in row
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
