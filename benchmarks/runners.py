"""Time a decode step of two hand-written runners with static caches, and check their logits against eager.

    python benchmarks/runners.py

The runners are examples/static_cache.py and second_runner.py, with random weights. The steps are queued
without waiting, as in a loop that keeps its tokens on the device. The error is the distance from a float32
run's logits, as a share of their size. The command fails if it is over 1.25 times eager's own.
"""

import argparse
import dataclasses
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import workers
from second_runner import SecondRunner
from workers import Row

import graphcomp
from graphcomp._cli.bench import measure
from graphcomp._compile.backend import backend

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from static_cache import Runner, Shape

RUNNERS = {"first": Runner, "second": SecondRunner}
SHAPES = {
    "1b": Shape(vocabulary=128_256, width=2048, inner=8192, layers=16, heads=32, kv_heads=8),
    "tiny": Shape(),
}
CONTENDERS = {
    "compile": graphcomp.compile,
    "backend": lambda model: torch.compile(model, backend=backend),
    "reduce-overhead": lambda model: torch.compile(model, mode="reduce-overhead"),
}


@dataclasses.dataclass(frozen=True)
class Job:
    runner: str
    contender: str
    length: int
    args: argparse.Namespace

    def __str__(self) -> str:
        return f"{self.runner} runner, cache of {self.length}, {self.contender}"

    def model(self) -> torch.nn.Module:
        return RUNNERS[self.runner](dataclasses.replace(SHAPES[self.args.shape], length=self.length))

    def memory(self) -> int:
        with torch.device("meta"):
            return sum(weight.nbytes for weight in self.model().parameters()) + workers.PROCESS_BYTES

    def prepare(self) -> "Contender":
        return Contender(self)


class Contender:
    def __init__(self, job: Job) -> None:
        self.args, device = job.args, job.args.device
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        with device:
            model = job.model()
            self.positions = [place for place in job.args.positions if place < job.length]
            ids = torch.randint(SHAPES[job.args.shape].vocabulary, (1, max(self.positions) + 1))
            self.calls = [(ids[:, at : at + 1].clone(), torch.tensor([at])) for at in self.positions]

        def fill_cache() -> list[torch.Tensor]:
            for chunk in torch.arange(ids.shape[1], device=device).split(512):
                model(ids[:, chunk], chunk)
            return [model(*call).float() for call in self.calls]

        model.to(job.args.dtype).float()  # so that both precisions have the same weights
        self.exact = fill_cache()
        model.to(job.args.dtype)
        self.eager = fill_cache()
        torch.cuda.empty_cache()

        start = time.perf_counter()
        self.step = CONTENDERS[job.contender](model)
        # Warming up with another token leaves a stale row in each slot, which the step must not see.
        for (token, position), _ in itertools.product(self.calls, range(3)):
            self.step(token.clone().zero_(), position)
        measure.synchronize(device)
        self.ready_seconds = time.perf_counter() - start

    def rows(self) -> Iterator[Row]:
        for position, call, exact, eager in zip(
            self.positions, self.calls, self.exact, self.eager, strict=True
        ):
            errors = [((x.float() - exact).norm() / exact.norm()).item() for x in (self.step(*call), eager)]
            runs = [measure.seconds(self._steps, call) for _ in range(self.args.runs + 1)]
            yield {
                "position": position,
                "step_latency": statistics.median(runs[1:]) / self.args.steps,
                "logit_error": errors[0],
                "eager_logit_error": errors[1],
                "ready_seconds": self.ready_seconds,
            }

    def _steps(self, call: tuple[torch.Tensor, torch.Tensor]) -> None:
        for _ in range(self.args.steps):
            torch.compiler.cudagraph_mark_step_begin()
            self.step(*call)
        measure.synchronize(self.args.device)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="1b")
    add("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=["compile", "backend"])
    add("--lengths", nargs="+", type=int, default=[256, 4096], help="of the cache")
    add("--positions", nargs="+", type=int, default=[128, 4000], help="those within the cache are timed")
    add("--steps", type=int, default=100)
    add("--runs", type=int, default=3)
    add("--timeout", type=float, default=300, help="seconds for a group to compile, and for one to be timed")
    add("--output", type=Path, default=Path("result.jsonl"), help="JSON lines are added to it")
    args = parser.parse_args()
    if min(args.positions) >= min(args.lengths):
        parser.error(f"no position lies within a cache of {min(args.lengths)}")
    args.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    args.dtype = torch.bfloat16 if args.device.type == "cuda" else torch.float16
    measure.append(args.output)

    cases = itertools.product(args.runners, args.contenders, args.lengths)
    failed, machine = False, measure.machine(args.device)
    for job, row in workers.results([Job(*case, args) for case in cases], args.device, args.timeout):
        labels = {"shape": args.shape, "runner": job.runner, "contender": job.contender, "length": job.length}
        measure.append(args.output, labels | machine | row)
        failed |= "error" in row or not row["logit_error"] <= 1.25 * row["eager_logit_error"]
        text = row.get("error") or (
            f"position {row['position']}: {1e3 * row['step_latency']:.3f} ms, error {row['logit_error']:.2g} "
            f"(eager's {row['eager_logit_error']:.2g}), ready in {row['ready_seconds']:.0f} s"
        )
        print(f"{job}: {text}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
