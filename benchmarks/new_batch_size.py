"""Seconds that the first `generate` at each batch size takes with an empty compile cache, on random weights.

    python benchmarks/new_batch_size.py qwen3-0.6b --batch-sizes 1 8 16 32

The first size includes the trace. The others show the wait for kernels alone. `--serial` builds each fused
kernel only when it is launched, for comparison.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers

import graphcomp
from graphcomp._codegen import fused_calls

SHAPES = Path(__file__).parent / "shapes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder in benchmarks/shapes")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 16, 32])
    parser.add_argument("--serial", action="store_true")
    args = parser.parse_args()
    if args.serial:
        fused_calls.start_kernels = lambda calls, sizes: None

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(GRAPHCOMP_CACHE_DIR=f"{cache}/graphcomp", TRITON_CACHE_DIR=f"{cache}/triton")
        config = transformers.AutoConfig.from_pretrained(SHAPES / args.shape)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.generation_config.update(eos_token_id=None, pad_token_id=0)
        graphcomp.hf.optimize(model)
        for rows in args.batch_sizes:
            ids, start = torch.randint(1, 1000, (rows, 128), device="cuda"), time.perf_counter()
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4).tolist()
            print(f"batch {rows}: {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main()
