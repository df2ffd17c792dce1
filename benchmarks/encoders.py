"""BERT-base and whisper-large-v3 under `hf.optimize`, on random weights, each checked against stock.

    python benchmarks/encoders.py

`shapes` times twelve warmed shapes beside `torch.compile(mode="reduce-overhead")`. `random` makes 1,000 calls
of up to 32 x 512 tokens beside eager. `whisper` times a token of `generate`: a whole call, less a call for
one token, over the tokens between. Calls are waited for, except in `queued_ms`. A distance is from stock's
result, as a share of its norm. With no GPU the models are tiny, which only shows that the script works.
"""

import argparse
import copy
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kernel_times
import torch
import transformers
import workers
from torch import Tensor
from workers import PROCESS_BYTES, Row

import graphcomp
from graphcomp._cli.bench import measure

FOLDER = Path(__file__).parent / "shapes"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
SHAPES = [(count, length) for count in (1, 2, 4, 8) for length in (9, 33, 100)]
OPTIONS: dict[str, Any] = {"strict": True} | ({} if ON_GPU else {"compiler": "eager", "mode": "full"})
MOST_DISTANCE = 0.05 if ON_GPU else 1e-4

TINY_BERT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TINY_WHISPER = {"d_model": 40, "max_source_positions": 10} | {
    f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "ffn_dim")
}


def build(name: str, auto: Any, tiny: dict[str, int]) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(FOLDER / name, **({} if ON_GPU else tiny))
    with DEVICE:
        return auto.from_config(config, dtype=torch.bfloat16 if ON_GPU else torch.float32).eval()


def sentences(count: int, length: int) -> dict[str, Tensor]:
    """As a tokenizer gives them: the first is the longest, and the others are padded."""
    lengths = torch.randint(1, length + 1, (count, 1)).index_fill(0, torch.tensor(0), length)
    mask = (torch.arange(length) < lengths).long()
    ids = torch.randint(1000, 30000, (count, length)) * mask
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    return {name: tensor.to(DEVICE) for name, tensor in given.items()}


def milliseconds(model: Callable[..., Any], given: dict[str, Tensor], runs: int) -> list[float]:
    def call() -> None:
        model(**given)
        measure.synchronize(DEVICE)

    measure.synchronize(DEVICE)
    return [1e3 * measure.seconds(call) for _ in range(runs)]


def thirty_calls(model: Callable[..., Any], **given: Tensor) -> None:
    for _ in range(30):
        model(**given)


def distance(ours: Tensor, stock: Tensor) -> float:
    return ((ours.float() - stock.float()).norm() / stock.float().norm()).nan_to_num(1.0).item()


class Shapes:
    def __init__(self, contender: str = "optimize", counts: tuple[int, ...] = (1, 2, 4, 8)) -> None:
        self.contender, self.stock = contender, build("bert-base", transformers.AutoModel, TINY_BERT)
        self.calls = {shape: sentences(*shape) for shape in SHAPES if shape[0] in counts}
        self.model = copy.deepcopy(self.stock)
        if contender != "reduce-overhead":
            graphcomp.hf.optimize(self.model, **OPTIONS, frozen=contender == "frozen")
        else:  # It finds out by itself that the sizes change, but compiles once more to do so.
            self.model = torch.compile(
                self.model, **({"mode": contender} if ON_GPU else {"backend": "eager"})
            )
            for tensor in (tensor for given in self.calls.values() for tensor in given.values()):
                for dim in (0, 1)[len(tensor) == 1 :]:
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
        for given in self.calls.values():
            milliseconds(self.model, given, 4)

    def rows(self, profile: bool) -> Iterator[Row]:
        for (count, length), given in self.calls.items():
            row: Row = {"contender": self.contender, "batch_size": count, "length": length}
            row["ms"] = statistics.median(milliseconds(self.model, given, 30))
            row["queued_ms"] = milliseconds(functools.partial(thirty_calls, self.model), given, 1)[0] / 30
            row["distance"] = max(map(distance, self.model(**given).values(), self.stock(**given).values()))
            if profile and (count, length) in (SHAPES[0], SHAPES[-1]):
                row["kernels"] = kernel_times.of_call(functools.partial(self.model, **given))
            yield row


class Random:
    def __init__(self) -> None:
        self.stock, draw = build("bert-base", transformers.AutoModel, TINY_BERT), random.Random(0)
        self.model = graphcomp.hf.optimize(copy.deepcopy(self.stock), **OPTIONS)
        self.calls = [sentences(draw.randint(1, 32), draw.randint(2, 512)) for _ in range(1000)]
        for replayed, given in enumerate(self.calls):  # until each has had a replay
            while graphcomp.stats(self.model).replays == replayed:
                self.model(**given)

    def rows(self, profile: bool) -> Iterator[Row]:
        times, distances = [], []
        for given in self.calls:
            distances.append(distance(self.model(**given)[0], self.stock(**given)[0]))
            pair = [milliseconds(model, given, 1)[0] for model in (self.model, self.stock)]
            if pair[0] > pair[1]:  # which may be the host's hiccup
                pair = [
                    min(milliseconds(model, given, 3 if ON_GPU else 1)) for model in (self.model, self.stock)
                ]
            times.append(pair)
        ours, eager = map(statistics.mean, zip(*times, strict=True))
        row = {"graphs": graphcomp.stats(self.model).graphs, "ms": ours, "eager_ms": eager}
        yield row | {"worst_share_of_eager": max(a / b for a, b in times), "distance": max(distances)}


class Whisper:
    def __init__(self) -> None:
        self.model = build("whisper-large-v3", transformers.AutoModelForSpeechSeq2Seq, TINY_WHISPER)
        config = self.model.config
        features = torch.randn(8, config.num_mel_bins, 2 * config.max_source_positions)
        self.features, self.tokens = features.to(DEVICE, self.model.dtype), 128 if ON_GPU else 8
        self.stock = copy.deepcopy(self.model)
        graphcomp.hf.optimize(self.model, **OPTIONS)
        for count in (1, 8):
            measure.warm(functools.partial(self.generate, self.model, count), 8)
        self.generate(self.model, 1, 8, return_dict_in_generate=True, output_logits=True)

    def generate(self, model: Any, count: int, tokens: int, **settings: Any) -> Any:
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens, "force_unique_generate_call": True}
        result = model.generate(self.features[:count], **lengths, **settings)
        measure.synchronize(DEVICE)
        return result

    def rows(self, profile: bool) -> Iterator[Row]:
        # Random weights leave many ties, so stock is given our tokens and only its logits are compared.
        ours = self.generate(self.model, 1, 8, return_dict_in_generate=True, output_logits=True)
        stock = self.stock(self.features[:1], decoder_input_ids=ours.sequences[:, :-1]).logits
        yield {"distance": max(distance(logits, stock[:, at - 8]) for at, logits in enumerate(ours.logits))}
        for contender, model, count in (
            ("optimize", self.model, 1),
            ("optimize", self.model, 8),
            ("stock", self.stock, 1),
        ):
            generate = functools.partial(self.generate, model, count)
            generate(8)  # all that stock is timed on, since cuDNN plans its attention anew for each length
            times = measure.time_generate(generate, *((self.tokens, 3) if model is self.model else (8, 1)))
            row: Row = {"contender": contender, "batch_size": count}
            row |= {
                "first_ms": 1e3 * times["first_token_latency"],
                "ms": 1e3 * times["generate_step_latency"],
            }
            if profile and model is self.model:
                row["kernels"] = kernel_times.of_step(generate)
            yield row
        stats = graphcomp.stats(self.model)
        yield {"graphs": stats.graphs, "stock_loops": stats.stock_loops, "fusions": stats.fusions}


CASES: dict[str, list[Callable[[], Any]]] = {
    "whisper": [Whisper],
    "shapes": [
        Shapes,
        functools.partial(Shapes, "frozen"),
        *(functools.partial(Shapes, "reduce-overhead", counts) for counts in ((1,), (2, 4, 8))),
    ],
    "random": [Random],
}


@dataclass
class Job:
    case: str
    index: int
    profile: bool

    def __str__(self) -> str:
        return self.case

    def memory(self) -> int:
        return PROCESS_BYTES + (2**34 if self.case == "whisper" else 2**32) * ON_GPU

    def prepare(self) -> "Job":
        torch.set_grad_enabled(False)
        transformers.logging.set_verbosity_error()
        start = time.perf_counter()
        self._case = CASES[self.case][self.index]()
        print(f"{self.case} is ready after {time.perf_counter() - start:.0f} s", flush=True)
        return self

    def rows(self) -> Iterator[Row]:
        return self._case.rows(self.profile and ON_GPU)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--profile", action="store_true", help="list the kernels of some calls")
    add("--timeout", type=float, default=300, help="seconds for all to compile, and for one to be timed")
    add("--output", type=Path, default=Path("result.jsonl"), help="JSON lines are added to it")
    args = parser.parse_args()
    measure.append(args.output)

    jobs = [Job(case, index, args.profile) for case in args.cases for index in range(len(CASES[case]))]
    times: dict[str, list[float]] = {"optimize": [], "frozen": [], "reduce-overhead": []}
    failed = False
    for job, row in workers.results(jobs, DEVICE, args.timeout):
        measure.append(args.output, {"case": job.case, **measure.machine(DEVICE), **row})
        shown = (
            f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in row.items()
        )
        print(f"{job}: {', '.join(shown)}", flush=True)
        failed = failed or "error" in row or row.get("distance", 0) > MOST_DISTANCE
        if job.case == "shapes" and "ms" in row:
            times[row["contender"]].append(row["ms"])
    if all(len(each) == len(SHAPES) for each in times.values()):
        means = {name: statistics.mean(each) for name, each in times.items()}
        for name, mean in means.items():
            share = mean / means["reduce-overhead"]
            print(f"shapes: {name} takes {mean:.3f} ms, {share:.2f} of reduce-overhead")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
