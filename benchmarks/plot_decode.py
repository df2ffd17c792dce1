"""Draw the batch-1 decode steps that decode.py or hf_generate.py measured. The latest line counts.

python benchmarks/plot_decode.py result.jsonl decode.png
"""

import argparse
import json
from pathlib import Path

from graphcomp._cli.bench import plot

LABELS = {
    "eager": "PyTorch, eager",
    "stock": "transformers",
    "transformers": "transformers, compiled",
    "reduce-overhead": "torch.compile, reduce-overhead",
    "unfused": "graphcomp, fusion off",
    "graphcomp": "graphcomp",
    "optimize": "graphcomp.hf.optimize",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    plot.check(args.image)

    rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    rows = [row for row in rows if "contender" in row and "floor_latency" in row and row["batch_size"] == 1]
    if not rows:
        parser.error(f"{args.results} holds no batch-1 decode step.")
    first = min(rows, key=lambda row: row["input_len"])
    shapes: dict[str, dict[str, dict]] = {}
    for row in rows:
        if (row["input_len"], row["output_len"]) == (first["input_len"], first["output_len"]):
            shapes.setdefault(row["shape"], {})[row["contender"]] = row

    panels = [
        plot.Panel(
            shape,
            {
                label: results[name]["generate_step_latency"]
                for name, label in LABELS.items()
                if name in results
            },
            min(row["floor_latency"] for row in results.values()),
        )
        for shape, results in shapes.items()
    ]
    title = f"Milliseconds a token at batch 1 ({first['device']}, {first['dtype']}; lower is better)"
    plot.draw(
        args.image,
        title,
        sorted(panels, key=lambda panel: panel.floor),
        highlight=["graphcomp", "graphcomp.hf.optimize"],
    )


if __name__ == "__main__":
    main()
