"""Time the rounds and the plain steps of `draft="lookup"` against decoding without it, with random weights.

Usage: python benchmarks/lookup.py [--model SHAPE] [--batch-sizes 1 8 28] [--input-len 128]

Tokens are sampled so hot that the text never repeats, and every pass gives one token. Left alone, the Engine
then takes only plain steps. For the rounds, it is made to draft whatever the matches are.
"""

import argparse
import gc
import statistics
import time
from pathlib import Path
from unittest import mock

from graphcomp._cli.bench import measure
from graphcomp.models import Engine
from graphcomp.models._engine.speculation import runner

STEPS = 64


def token_seconds(engine: Engine, batch_size: int, input_len: int) -> float:
    """From the difference between a long and a short `generate`, so the host's work counts too."""
    prompts = [list(range(row, row + input_len)) for row in range(batch_size)]

    def run(tokens: int) -> float:
        start = time.perf_counter()
        engine.generate(prompts, max_new_tokens=tokens, temperature=100.0, seed=0, ignore_eos=True)
        return time.perf_counter() - start

    for _ in range(3):  # uncaptured, capturing, replaying
        run(4)
    return statistics.median((run(4 + STEPS) - run(4)) / STEPS for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=Path(__file__).parent / "shapes/llama-3.1-8b")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1])
    parser.add_argument("--input-len", type=int, default=128)
    args = parser.parse_args()
    options = {"dummy_weights": True, "strict": True, "max_batch": max(args.batch_sizes)}

    def times(engine: Engine) -> list[float]:
        return [token_seconds(engine, size, args.input_len) for size in args.batch_sizes]

    without = times(Engine.from_pretrained(args.model, **options))
    gc.collect()  # the next one needs the memory
    engine = Engine.from_pretrained(
        args.model, draft="lookup", draft_max_batch=options["max_batch"], **options
    )
    steps = times(engine)
    with mock.patch.object(runner, "WORTH_A_ROUND", 0):
        rounds = times(engine)

    machine = ", torch ".join(measure.machine(engine.device).values())
    print(f"{machine}, {args.input_len} in, {engine.tokens_per_round:.3f} tokens a pass")
    for size, base, step, round_ in zip(args.batch_sizes, without, steps, rounds, strict=True):
        print(f"batch {size}: {base * 1e3:.3f} ms a token without a draft")
        print(f"  text that never repeats: {step / base:.3f} times that" + " (target 1.03)" * (size == 1))
        print(f"  a round of 8 drafted tokens: {round_ / base:.3f} times" + " (target 1.2)" * (size == 1))


if __name__ == "__main__":
    main()
