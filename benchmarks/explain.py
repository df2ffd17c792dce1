"""Time `graphcomp.explain` on a model's body against one Dynamo trace of it.

python benchmarks/explain.py [MODEL] [ROUNDS]
"""

import statistics
import sys
import time

import torch

import graphcomp
from graphcomp.custom_ops import Batch, KVCache, TorchBackend
from graphcomp.models import Engine


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: str = "3") -> None:
    body = Engine.from_pretrained(name, device="cpu", cache_tokens=256).model.body
    backend = TorchBackend(KVCache(body, 4, block_size=16, dtype=torch.float32, device="cpu"))
    args = (torch.arange(1, 8), torch.arange(7))

    def trace() -> None:
        torch.compiler.reset()
        torch.compile(body, backend="eager", fullgraph=True)(*args)

    def explain() -> None:
        if not (report := graphcomp.explain(body, args)).ok:
            sys.exit(str(report))

    # Processor time, in turns, so that other load and first-use imports favour neither.
    seconds: dict[str, list[float]] = {"trace": [], "explain": []}
    torch.set_num_threads(1)
    with torch.no_grad(), graphcomp.forward_context(batch=Batch([[1]], [0], [7]), attention=backend):
        torch.compile(lambda x: x + 1, backend="eager")(args[0])
        for _ in range(int(rounds)):
            for run in (trace, explain):
                start = time.process_time()
                run()
                seconds[run.__name__].append(time.process_time() - start)
    for label, times in seconds.items():
        print(f"{label}: {', '.join(f'{taken:.2f}' for taken in times)} s")
    print(
        f"ratio of medians: {statistics.median(seconds['explain']) / statistics.median(seconds['trace']):.2f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
