"""Compare `graphcomp.hf.optimize` with stock on a tiny model of each causal-LM family in transformers.

Usage: python -m tests.conformance.sweep [FAMILY ...]. It fails if any family is wrong or crashes.
"""

import argparse
import functools
import io
import multiprocessing
import os
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from tests.conformance import judge, tiny

MEANINGS = {
    judge.WRONG: "Tokens or logits differ from stock's.",
    judge.CRASHES: "A call raises an error where stock does not.",
    judge.FAST: "Every call is served, and `generate` decodes in our loop.",
    judge.FAST_GENERATE: "A plain `generate` is served, in our loop. Other calls may run stock, and warn.",
    judge.PARTLY: "Some of `generate` is served, and the rest is stock's.",
    judge.STOCK: "It runs as stock transformers, with a warning.",
    judge.REFUSED: "`optimize` raises an error.",
    judge.UNBUILT: "The sweep has no tiny model of these that runs stock, so they are untested.",
}

INTRODUCTION = """# Which models are fast

What [`graphcomp.hf.optimize`](drop-in.md#transformers) does with each causal-LM family in transformers
{version}, by its config's `model_type`. This page is written by

```sh
python -m tests.conformance.sweep{flags} --write docs/models.md
```

It builds a tiny random model of each family, with one layer of each kind, and runs it in float32 on a CPU,
stock and optimised. For one prompt and for a left-padded batch it compares `generate`'s tokens, each step's
logits, and the logits of `model(...)`, to {tolerance} of the largest. These also get an image, whose prompt
runs stock but whose decoding must be served: {with_images}.

A verdict says which path a family takes, and not how fast that is. A checkpoint's settings can give it
another path than its family's defaults do: `graphcomp.stats(model)` tells. Name families to run only those.
By default nothing is traced; `--traced` adds that, and `--jobs` sets the number of processes.
"""


def page(results, traced):
    with_images = ", ".join(f"`{family}`" for family in tiny.WITH_IMAGES)
    facts = {"version": transformers.__version__, "tolerance": judge.TOLERANCE, "with_images": with_images}
    parts = [INTRODUCTION.format(flags=" --traced" * traced, **facts)]
    for verdict, meaning in MEANINGS.items():
        groups = defaultdict(list)
        for result in results:
            if result.verdict == verdict:
                groups["" if verdict == judge.UNBUILT else result.reason].append(f"`{result.family}`")
        if groups:
            count = sum(map(len, groups.values()))
            parts.append(f"## {verdict[0].upper()}{verdict[1:]} ({count})\n\n{meaning}\n")
            parts.append(_listing(groups))
    return "\n".join(parts)


def _listing(groups):
    if list(groups) == [""]:
        return ", ".join(groups[""]) + "\n"
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    rows = (f"| {reason} | {', '.join(families)} |\n" for reason, families in largest_first)
    return "| Because | Families |\n|---|---|\n" + "".join(rows)


def _set_up():
    sys.stdout = io.StringIO()  # some models print at every step
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="model types; by default all")
    parser.add_argument("--traced", action="store_true", help="trace each model too, which takes longer")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--write", type=Path, metavar="FILE", help="write the docs' table here")
    parser.add_argument("--verbose", action="store_true", help="show why a model was not built in full")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(tiny.FAMILIES):
        parser.error(f"transformers {transformers.__version__} has no causal LM of type {min(unknown)}")

    results, spawn = [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(options.jobs, spawn, _set_up) as workers:
        os.environ["GRAPHCOMP_CACHE_DIR"] = cache
        run = functools.partial(judge.judge, traced=options.traced)
        for result in workers.map(run, options.families or tiny.FAMILIES):
            results.append(result)
            print(f"{result.family:28}{result.verdict:18}{result.reason}", flush=True)
            if result.verdict == judge.CRASHES or (options.verbose and result.details):
                print(result.details, flush=True)
    counts = Counter(result.verdict for result in results)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if options.write:
        options.write.write_text(page(results, options.traced))
    return int(judge.WRONG in counts or judge.CRASHES in counts)


if __name__ == "__main__":
    sys.exit(main())
