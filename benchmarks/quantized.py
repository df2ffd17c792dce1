"""Each quantisation scheme beside bfloat16, through `Engine.generate`, on random weights.

python benchmarks/quantized.py --shape llama-3.1-8b --batch-sizes 1 16

The engines are loaded one after another, so the largest alone has to fit.
"""

import argparse
import gc
from pathlib import Path

import torch

from graphcomp._cli.bench import measure
from graphcomp.models import Engine

SHAPES = Path(__file__).parent / "shapes"
TARGETS = {"w4a8": 2.2, "w8a8": 1.6, "w8a16": 1.6}  # times as fast as bfloat16, on the 8B shape at batch 1
INPUT_LEN = 128


def figures(scheme: str | None, args: argparse.Namespace) -> dict[str, float]:
    longest = max(INPUT_LEN + args.output_len, args.prompt_len + 1)
    engine = Engine.from_pretrained(
        SHAPES / args.shape,
        device=args.device,
        dtype=torch.bfloat16,
        dummy_weights=True,
        quantize=scheme,
        max_length=longest,
        cache_tokens=longest + max(args.batch_sizes) * (INPUT_LEN + args.output_len + 64),
    )
    found = {
        f"{name}, GB": sum(tensor.nbytes for tensor in part.state_dict().values()) / 1e9
        for name, part in (("all weights", engine.model), ("layers' weights", engine.model.body.layers))
    }
    for batch_size in args.batch_sizes:
        generate = measure.generator(engine, batch_size, INPUT_LEN)
        measure.warm(generate, args.output_len)
        step = measure.time_generate(generate, args.output_len, args.runs)["generate_step_latency"]
        found[f"decode at batch {batch_size}, ms"] = step * 1e3
    if args.prompt_len:
        generate = measure.generator(engine, 1, args.prompt_len)
        measure.warm(generate, 1)
        first = measure.time_generate(generate, 1, args.runs)["first_token_latency"]
        found[f"first token after {args.prompt_len}, ms"] = first * 1e3
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--schemes", nargs="+", default=list(TARGETS), choices=list(TARGETS))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--prompt-len", type=int, default=1024, help="for the first token; 0 skips it")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args(arguments)

    print(measure.machine(args.device))
    plain: dict[str, float] = {}
    for scheme in (None, *args.schemes):
        found = figures(scheme, args)
        gc.collect()
        torch.cuda.empty_cache()
        plain = plain or found
        for name, value in found.items():
            ratio = f", bfloat16 takes {plain[name] / value:.2f} x that" if scheme else ""
            has_target = scheme and args.shape == "llama-3.1-8b" and name == "decode at batch 1, ms"
            target = f" (target {TARGETS[scheme]})" if has_target else ""
            print(f"{scheme or 'bfloat16'} {name}: {value:.3f}{ratio}{target}", flush=True)


if __name__ == "__main__":
    main()
