"""Time a round of speculation against a plain decode step, through the Engine and with random weights.

Usage: python benchmarks/speculation.py [--batch-sizes 1 4] [--input-lens 128 4096]

A round does the same work whatever it accepts, apart from moving a few rows of the cache. So its cost in
steps is the number of tokens a round at which a trained drafter starts to pay.
"""

import argparse
import gc
import itertools
import statistics
import time
from pathlib import Path

import torch

from graphcomp.models import Engine

HERE = Path(__file__).parent
TREE = {"draft_steps": 4, "draft_width": 4, "draft_nodes": 16}
TARGET = 1.45
STEPS = 64


def step_seconds(engine: Engine, batch_size: int, input_len: int) -> float:
    """From the difference between a long and a short `generate`, so the host's work counts too."""
    prompts = torch.randint(
        1000, (batch_size, input_len), generator=torch.Generator().manual_seed(0)
    ).tolist()

    def run(tokens: int) -> tuple[float, int]:
        replays, start = engine.stats()["decode"].replays, time.perf_counter()
        engine.generate(prompts, max_new_tokens=tokens, ignore_eos=True)
        torch.cuda.synchronize()
        return time.perf_counter() - start, engine.stats()["decode"].replays - replays

    for _ in range(3):  # uncaptured, capturing, replaying
        run(4)
    pairs = [(run(4), run(4 + STEPS)) for _ in range(3)]
    return statistics.median((long[0] - short[0]) / (long[1] - short[1]) for short, long in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=HERE / "shapes/llama-3.1-8b")
    parser.add_argument("--draft", default=HERE / "drafts/eagle3-llama-3.1-8b")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1])
    parser.add_argument("--input-lens", type=int, nargs="+", default=[128, 4096])
    args = parser.parse_args()
    cases = list(itertools.product(args.batch_sizes, args.input_lens))
    sizes = {"max_batch": max(args.batch_sizes), "max_length": max(args.input_lens) + 2 * STEPS}

    seconds = []
    for options in ({}, {"draft": args.draft, "draft_max_batch": sizes["max_batch"], **TREE}):
        engine = Engine.from_pretrained(args.model, dummy_weights=True, strict=True, **sizes, **options)
        seconds.append([step_seconds(engine, *case) for case in cases])
        del engine
        gc.collect()  # the next one needs the memory

    print(f"{torch.cuda.get_device_name()}, {TREE}")
    for case, plain, speculative in zip(cases, *seconds, strict=True):
        target = f" (target: at most {TARGET})" if case[0] == 1 else ""
        print(
            f"batch {case[0]}, {case[1]} in: step {plain * 1e3:.3f} ms, round {speculative * 1e3:.3f} ms, "
            f"{speculative / plain:.3f} times{target}"
        )


if __name__ == "__main__":
    main()
