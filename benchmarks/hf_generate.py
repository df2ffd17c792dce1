"""Milliseconds a token for unmodified transformers models, through `model.generate`, on random weights.

    python benchmarks/hf_generate.py qwen3-0.6b llama-3.2-1b+lora --contenders optimize stock

A case is a shape, with `+lora` for unmerged adapters of rank 16 on all linears, or `+sampled` for a
temperature, top-k, top-p and a repetition penalty. A token's time is that of a whole call, less that of a
call for one token, over the tokens between.
"""

import argparse
import functools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kernel_times
import torch
import transformers
import workers
from workers import PROCESS_BYTES, Row

import graphcomp
from graphcomp._cli.bench import measure
from graphcomp.models import Engine
from graphcomp.models._architectures.hf.parts import text_modules, trunk_of
from graphcomp.models._loading.hf import auto_class

SHAPES = Path(__file__).parent / "shapes"
CASES = ("qwen3-8b", "qwen3-vl-2b", "llama-3.2-1b+lora", "llama-3.2-1b+sampled", "gemma-3-1b", "qwen3-0.6b")
# `transformers` is its compiled `generate`, with a static cache. `stock` shares the process of `optimize`.
CONTENDERS = ("transformers", "optimize", "engine", "stock")
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
STOCK_OUTPUT_LEN = 16  # stock is bound by the host, so its tokens all take the same time


@dataclass(frozen=True)
class Job:
    case: str
    contender: str
    args: argparse.Namespace

    def __str__(self) -> str:
        return f"{self.case} {self.contender}"

    @property
    def folder(self) -> Path:
        return SHAPES / self.case.partition("+")[0]

    def build(self, device: torch.device | str) -> Any:
        with torch.device(device):
            config = transformers.AutoConfig.from_pretrained(self.folder)
            model = auto_class(self.folder).from_config(config, dtype=self.args.dtype)
        model.generation_config.update(eos_token_id=None, pad_token_id=0)
        if self.case.endswith("+lora") and device != "meta":
            import peft

            adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, adapters)
        return model.eval()

    def memory(self) -> int:
        return sum(weight.nbytes for weight in self.build("meta").parameters()) + PROCESS_BYTES

    def step_bytes(self, batch_size: int) -> int:
        """What a step reads: its KV cache, and the weights, with the experts that it picks on average."""
        model = self.build("meta")
        config, embedding = model.config.get_text_config(), model.get_input_embeddings()
        total = 0.0
        for module in text_modules(model, trunk_of(model)):
            share = float(module is not embedding)
            if hasattr(module, "_apply_gate"):
                share = 1 - (1 - config.num_experts_per_tok / module.num_experts) ** batch_size
            total += share * sum(weight.nbytes for weight in module.parameters(recurse=False))
        cached = self.args.input_len + self.args.output_len // 2
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        for layer in transformers.DynamicCache(config=config).layers:
            tokens = min(cached, getattr(layer, "sliding_window", cached)) * hasattr(layer, "keys")
            total += batch_size * tokens * 2 * config.num_key_value_heads * size * self.args.dtype.itemsize
        return round(total)

    def prepare(self) -> "Contender":
        return Contender(self)


class Contender:
    def __init__(self, job: Job) -> None:
        self.job, args, start = job, job.args, time.perf_counter()
        self.settings: dict[str, Any] = dict(SAMPLED) if job.case.endswith("+sampled") else {}
        self.batch_sizes = [1] if job.contender == "transformers" else args.batch_sizes
        if job.contender == "engine":
            length = args.input_len + args.output_len
            sizes = {"max_length": length, "max_batch": max(self.batch_sizes)}
            self.model = Engine.from_pretrained(job.folder, dtype=args.dtype, dummy_weights=True, **sizes)
        else:
            self.model = job.build(args.device)
            self.settings |= {"do_sample": bool(self.settings)}
            if job.contender == "optimize":
                graphcomp.hf.optimize(self.model)
            else:
                self.settings["cache_implementation"] = "static"
        for batch_size in self.batch_sizes:
            measure.warm(self._generator(batch_size), args.output_len)
        self.ready_seconds = time.perf_counter() - start

    def rows(self) -> Iterator[Row]:
        job, args = self.job, self.job.args
        for batch_size in self.batch_sizes:
            row = self._time(job.contender, batch_size, args.output_len, args.runs)
            if job.contender != "transformers":
                parts = (
                    self.model.stats().values()
                    if job.contender == "engine"
                    else [graphcomp.stats(self.model)]
                )
                row["fallbacks"] = sum(part.fallbacks + sum(part.stock_loops.values()) for part in parts)
            if args.profile and job.contender == "optimize":
                row["kernels"] = kernel_times.of_step(self._generator(batch_size))
            yield row | {"ready_seconds": self.ready_seconds}
        if job.contender == "optimize" and "stock" in args.contenders:
            graphcomp.hf.restore(self.model)
            self._generator(1)(STOCK_OUTPUT_LEN)  # cuDNN plans its attention anew for each length
            yield self._time("stock", 1, STOCK_OUTPUT_LEN, 1)

    def _generator(self, batch_size: int) -> measure.Generate:
        prompts = measure.random_prompts(1000, batch_size, self.job.args.input_len)
        if self.job.contender == "engine":
            generate = functools.partial(self.model.generate, prompts, ignore_eos=True, **self.settings)
            return lambda tokens: generate(max_new_tokens=tokens)
        ids = torch.tensor(prompts, device=self.job.args.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self.settings}
        return lambda tokens: self.model.generate(**inputs, max_new_tokens=tokens).tolist()

    def _time(self, contender: str, batch_size: int, output_len: int, runs: int) -> Row:
        args, generate = self.job.args, self._generator(batch_size)
        generate(4)  # wakes the device after the wait
        row: Row = {"contender": contender, "batch_size": batch_size}
        row |= {"input_len": args.input_len, "output_len": args.output_len}
        if args.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        row |= measure.time_generate(generate, output_len, runs)
        if args.device.type == "cuda":
            row["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
        return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, help="names in benchmarks/shapes, or folders")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--batch-sizes", nargs="+", type=int, default=[1, 8])
    add("--input-len", type=int, default=128)
    add("--output-len", type=int, default=128)
    add("--runs", type=int, default=3)
    add("--profile", action="store_true", help="list the kernels of a step under optimize")
    add("--timeout", type=float, default=300, help="seconds for a group to compile, and for one to be timed")
    add("--output", type=Path, default=Path("result.jsonl"), help="JSON lines are added to it")
    args = parser.parse_args()
    cuda = torch.cuda.is_available()
    args.device, args.dtype = (
        torch.device("cuda" if cuda else "cpu"),
        torch.bfloat16 if cuda else torch.float32,
    )
    measure.append(args.output)
    bandwidth = measure.read_bandwidth(args.device)
    torch.cuda.empty_cache()

    jobs = [
        Job(case, name, args) for case in args.cases for name in CONTENDERS[:3] if name in args.contenders
    ]
    jobs = [job for job in jobs if not (job.contender == "engine" and job.case.endswith("+lora"))]
    shared = {**measure.machine(args.device), "dtype": str(args.dtype).removeprefix("torch.")}
    start, failed = time.perf_counter(), False
    for job, row in workers.results(jobs, args.device, args.timeout):
        text, failed = row.get("error"), failed or "error" in row
        if not text:
            row["floor_latency"] = job.step_bytes(row["batch_size"]) / bandwidth
            first, step, floor = (
                1e3 * row[f"{name}_latency"] for name in ("first_token", "generate_step", "floor")
            )
            text = f"batch {row['batch_size']}, in ms: first {first:.2f}, step {step:.3f}, floor {floor:.3f}"
        row = {"shape": job.case, "contender": job.contender, "read_bandwidth": bandwidth} | shared | row
        measure.append(args.output, row)
        print(f"[{time.perf_counter() - start:4.0f} s] {job.case} {row['contender']}: {text}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
