"""How far bfloat16 logits lie from float32's, with fused kernels and in eager PyTorch.

    python benchmarks/accuracy.py HuggingFaceTB/SmolLM2-135M
    python benchmarks/accuracy.py benchmarks/shapes/llama-3.2-1b --dummy-weights

Each batch size decodes the same random tokens, one step at a time, through the KV cache.
"""

import argparse

import torch
from torch import Tensor

import graphcomp
from graphcomp.custom_ops import Batch, KVCache, default_backend
from graphcomp.models import Engine

STEPS = 16
EAGER = {"compiler": None, "mode": "none"}


@torch.inference_mode()
def logits(engine: Engine, tokens: Tensor) -> Tensor:
    # tokens: [steps, batch] -> [steps, batch, vocabulary]
    model, count = engine.model, tokens.shape[1]
    backend = default_backend(KVCache(model, count, dtype=engine.dtype, device=engine.device))
    steps = []
    for position, ids in enumerate(tokens.to(engine.device)):
        batch = Batch([[row] for row in range(count)], [position] * count, [1] * count)
        with graphcomp.forward_context(batch=batch, attention=backend):
            steps.append(
                model.head(model.body(ids, torch.full_like(ids, position))).to(torch.float32, copy=True)
            )
    return torch.stack(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--dummy-weights", action="store_true")
    args = parser.parse_args()
    fused, eager, exact = (
        Engine.from_pretrained(
            args.model, dtype=dtype, dummy_weights=args.dummy_weights, cache_tokens=64, **options
        )
        for dtype, options in ((torch.bfloat16, {}), (torch.bfloat16, EAGER), (torch.float32, EAGER))
    )
    exact.model.load_state_dict(eager.model.state_dict())  # the very same weights
    for count in (1, 8, 64):
        tokens = torch.randint(
            len(eager.model.head.output.weight), (STEPS, count), generator=torch.manual_seed(0)
        )
        want = logits(exact, tokens)
        ours, theirs = ((logits(engine, tokens) - want).norm() / want.norm() for engine in (fused, eager))
        print(f"batch {count:2}: fused {ours:.4f}, eager {theirs:.4f}, ratio {ours / theirs:.2f}")
    print(f"fused kernels: {sum(part.fused for part in fused.stats().values())}")


if __name__ == "__main__":
    main()
