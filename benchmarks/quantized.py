"""Quantised models beside bfloat16, through `Engine.generate`, on random weights.

    python benchmarks/quantized.py llama-3.1-8b llama-3.1-8b:w4a8 qwen3-8b:awq

A case is a shape, and after a colon either a scheme for `quantize=` or the format of a checkpoint: awq, gptq,
fp8 or mxfp4. For those, the memory that loading takes is measured on the first layers of a file with holes
in place of weights. Loading goes tensor by tensor, so more layers would add nothing.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import kernel_times
import torch
import workers
from workers import PROCESS_BYTES, Row

from graphcomp._cli.bench import measure
from graphcomp.custom_ops._quantized.formats import FORMATS
from graphcomp.models import Engine
from graphcomp.models._loading.fields import Fields
from graphcomp.models._loading.formats import read_declaration
from graphcomp.models._loading.layouts import Stored

SHAPES = Path(__file__).parent / "shapes"
CASES = (
    "qwen3-8b",
    "qwen3-8b:awq",
    "qwen3-8b:fp8",
    "gpt-oss-20b:mxfp4",
    "llama-3.1-8b",
    "llama-3.1-8b:lossless",
)
DECLARED: dict[str, dict[str, Any]] = {
    "awq": {"bits": 4, "group_size": 128},
    "gptq": {"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2"},
    "fp8": {"weight_block_size": [128, 128]},
    "mxfp4": {},
}
INPUT_LEN = 128
_HEADER_TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int32: "I32",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class Job:
    shape: str
    format: str  # empty for bfloat16
    args: argparse.Namespace

    def __str__(self) -> str:
        return f"{self.shape} {self.format or 'bfloat16'}"

    @property
    def config(self) -> dict[str, Any]:
        config = json.loads((SHAPES / self.shape / "config.json").read_text())
        if self.format in DECLARED:
            config["quantization_config"] = {"quant_method": self.format, **DECLARED[self.format]}
        return config

    def memory(self) -> int:
        """An estimate, which takes the layers to be of Llama's kind."""
        config = self.config
        hidden, experts = (
            config["hidden_size"],
            config.get("num_local_experts") or config.get("num_experts", 1),
        )
        inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        layers = config["num_hidden_layers"] * hidden * (3 * experts * inner + 4 * hidden)
        bits = FORMATS[self.format].bits + 0.5 if self.format in FORMATS else 5 if self.format else 16
        return round(layers * bits / 8) + 4 * hidden * config["vocab_size"] + 2 * PROCESS_BYTES

    def prepare(self) -> Any:
        return Contender(self)


class Loading(Job):
    """Reads a checkpoint of zeros, which takes no room on the disk."""

    def memory(self) -> int:
        return 3 * PROCESS_BYTES

    def prepare(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            config = self.config | {"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": 0}
            write_hollow(Path(folder), config | {"layer_types": config.get("layer_types", [])[:2] or None})
            engine = Engine.from_pretrained(
                folder, device=self.args.device, dtype=torch.bfloat16, max_length=64, cache_tokens=64
            )
        excess = math.nan
        if engine.device.type == "cuda":
            excess = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e9
        return SimpleNamespace(rows=lambda: [{"peak while reading files, GB above the result": excess}])


class Contender:
    def __init__(self, job: Job) -> None:
        self.args = args = job.args
        longest = max(INPUT_LEN + args.output_len, args.prompt_len + 1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(job.config))
            self.engine = Engine.from_pretrained(
                folder,
                device=args.device,
                dtype=torch.bfloat16,
                dummy_weights=True,
                quantize=None if job.format in DECLARED else job.format or None,
                max_length=longest,
                cache_tokens=longest + max(args.batch_sizes) * (INPUT_LEN + args.output_len + 64),
            )
        self.calls = {f"decode at batch {size}, ms": (size, INPUT_LEN) for size in args.batch_sizes}
        for sizes in self.calls.values():
            measure.warm(measure.generator(self.engine, *sizes), min(args.output_len, 8))
        if args.prompt_len:
            measure.warm(measure.generator(self.engine, 1, args.prompt_len), 1)

    def rows(self) -> Iterator[Row]:
        args, engine = self.args, self.engine
        yield {"weights, GB": sum(tensor.nbytes for tensor in engine.model.state_dict().values()) / 1e9}
        calls = {name: measure.generator(engine, *sizes) for name, sizes in self.calls.items()}
        for name, generate in calls.items():
            generate(args.output_len)  # wakes the device after the wait
            yield {
                name: 1e3
                * measure.time_generate(generate, args.output_len, args.runs)["generate_step_latency"]
            }
        if args.prompt_len:
            calls[name := f"first token after {args.prompt_len}, ms"] = measure.generator(
                engine, 1, args.prompt_len
            )
            yield {name: 1e3 * measure.time_generate(calls[name], 1, args.runs)["first_token_latency"]}
        for name, generate in calls.items() if args.profile else ():
            is_step = "decode" in name
            lines = kernel_times.of_step(generate) if is_step else kernel_times.of_call(partial(generate, 1))
            yield {f"kernels of {name.removesuffix(', ms')}": "\n  ".join(["", *lines])}


def write_hollow(folder: Path, config: dict[str, Any]) -> None:
    import transformers

    (folder / "config.json").write_text(json.dumps(config))
    declaration = read_declaration(Fields(config, "config"), folder)
    floating = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**floating))
    header, end = {}, 0
    for name, weight in shell.named_parameters():
        module, specs = name.removesuffix(".weight"), [(name, weight.shape, (torch.bfloat16,))]
        if module.endswith("_proj") and (encoding := declaration.encoding(module, module)):
            shape = weight.mT.shape if encoding.layout == "stacked_fp4" else weight.shape
            specs = Stored(module, tuple(shape), encoding).specs(()).values()
        for key, shape, (dtype, *_) in specs:
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[key] = {"dtype": _HEADER_TYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, help="SHAPE or SHAPE:FORMAT; a shape may be a folder")
    add("--batch-sizes", nargs="+", type=int, default=[1, 8])
    add("--output-len", type=int, default=128)
    add("--prompt-len", type=int, default=1024, help="for the first token; 0 skips it")
    add("--runs", type=int, default=2)
    add("--profile", action="store_true", help="list the kernels of each figure")
    add("--timeout", type=float, default=300, help="seconds for a group to compile, and for one to be timed")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    jobs = [Job(*case.partition(":")[::2], args) for case in args.cases]
    if unknown := {job.format for job in jobs} - {"", *DECLARED, *FORMATS}:
        parser.error(f"{min(unknown)} is neither a scheme nor one of {', '.join(DECLARED)}")
    jobs += [Loading(job.shape, job.format, args) for job in jobs if job.format in DECLARED]

    print(measure.machine(args.device))
    start, plain, failed = time.perf_counter(), {}, False
    for job, row in workers.results(jobs, args.device, args.timeout):
        ((name, value),), failed = row.items(), failed or "error" in row
        text = value if isinstance(value, str) else f"{value:.3f}"
        if not job.format:
            plain[job.shape, name] = value
        elif not isinstance(value, str) and (job.shape, name) in plain:
            text += f", which is {value / plain[job.shape, name]:.2f} of bfloat16's"
        print(f"[{time.perf_counter() - start:4.0f} s] {job}, {name}: {text}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
