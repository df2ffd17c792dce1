"""What each weight scheme costs in perplexity.

    python benchmarks/weight_perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct

Weights and activations are rounded alike in prefill and in decode, so this scores windows of a text by
prefill, which is far quicker than perplexity.py. The default text is Python's own language reference.
"""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from graphcomp.models import Engine

GROUPED = ["fp8", "w4a16", "w4a8"]
SCHEMES = ["w8a16", "w8a8", *GROUPED]
TARGETS = {"w8a16": "under +2%"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("textfile", nargs="?", type=Path, help="UTF-8 text")
    parser.add_argument("--windows", type=int, default=8, help="how many, spread evenly over the text")
    parser.add_argument("--length", type=int, default=512, help="the tokens scored in each")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, choices=SCHEMES)
    parser.add_argument("--group-size", type=int, default=64, help=f"of {', '.join(GROUPED)}")
    args = parser.parse_args()
    if min(args.windows, args.length) < 1:
        parser.error("--windows and --length must be positive")
    text = (
        args.textfile.read_text("utf-8-sig") if args.textfile else "\n".join(dict.fromkeys(topics.values()))
    )

    def perplexity(scheme: str | None) -> float:
        options = {"quantize": scheme, "group_size": args.group_size if scheme in GROUPED else None}
        engine = Engine.from_pretrained(
            args.model, compiler=None, mode="none", max_length=args.length + 1, max_batch=1, **options
        )
        ids = engine._tokenizer.encode(text)
        if (stride := len(ids) // args.windows) <= args.length:
            parser.error(f"the text's {len(ids):,} tokens are too few for these windows")
        windows = (ids[index * stride :][: args.length + 1] for index in range(args.windows))
        scores = [score for window in windows for score in engine.score(window)]
        if scheme is None:
            print(f"{engine.device}, {engine.dtype}, {len(scores):,} tokens")
        return math.exp(-statistics.fmean(scores))

    plain = perplexity(None)
    print(f"floating {plain:8.3f}", flush=True)
    for scheme in args.schemes:
        found, target = perplexity(scheme), f"  (target: {TARGETS[scheme]})" if scheme in TARGETS else ""
        print(f"{scheme:8} {found:8.3f}  {found / plain - 1:+.2%}{target}", flush=True)


if __name__ == "__main__":
    main()
