"""Time `graphcomp.explain` on a model's body against one Dynamo trace of it."""

import argparse
import statistics
import sys
import time

import torch

import graphcomp
from graphcomp.custom_ops import Batch, KVCache, TorchBackend
from graphcomp.models import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("rounds", nargs="?", type=int, default=3)
    given = parser.parse_args()
    body = Engine.from_pretrained(given.model, device="cpu", cache_tokens=256).model.body
    backend = TorchBackend(KVCache(body, 4, block_size=16, dtype=torch.float32, device="cpu"))
    args = (torch.arange(1, 8), torch.arange(7))

    def trace(*tensors: torch.Tensor) -> None:
        torch.compiler.reset()
        torch.compile(body, backend="eager", fullgraph=True)(*tensors)

    def fixed() -> None:
        trace(*args)

    def symbolic() -> None:
        """With the token count as a symbol, which is the trace that graphcomp needs."""
        marked = [tensor.clone() for tensor in args]
        for tensor in marked:
            torch._dynamo.mark_dynamic(tensor, 0)
        trace(*marked)

    def explain() -> None:
        if not (report := graphcomp.explain(body, args)).ok:
            sys.exit(str(report))

    # Processor time, in turns, so that other load and first-use imports favour neither.
    seconds: dict[str, list[float]] = {"fixed": [], "symbolic": [], "explain": []}
    torch.set_num_threads(1)
    with torch.no_grad(), graphcomp.forward_context(batch=Batch([[1]], [0], [7]), attention=backend):
        torch.compile(lambda x: x + 1, backend="eager")(args[0])
        for _ in range(given.rounds):
            for run in (fixed, symbolic, explain):
                start = time.process_time()
                run()
                seconds[run.__name__].append(time.process_time() - start)
    for label, times in seconds.items():
        ratio = statistics.median(seconds["explain"]) / statistics.median(times)
        print(
            f"{label}: {', '.join(f'{taken:.2f}' for taken in times)} s; explain takes {ratio:.2f} times this"
        )


if __name__ == "__main__":
    main()
