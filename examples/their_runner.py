"""Put graphcomp under a runner that already has its own attention op and its own global context.

Nothing above `main` knows about graphcomp. On a GPU the runner then captures a CUDA graph of its own around
the compiled model, as it would for decoding.
"""

from copy import deepcopy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphcomp

batch = SimpleNamespace(lengths=[])  # the runner sets this before each pass


def attend(q: Tensor, k: Tensor, v: Tensor, output: Tensor, layer_name: str) -> None:
    for *inputs, rows in zip(*(x.split(batch.lengths) for x in (q, k, v, output)), strict=True):
        rows.copy_(F.scaled_dot_product_attention(*inputs, is_causal=True))


library = torch.library.Library("theirlib", "FRAGMENT")
library.define(
    "unified_attention_with_output(Tensor q, Tensor k, Tensor v, Tensor(a!) output, str layer_name) -> ()"
)
library.impl("unified_attention_with_output", attend, "CompositeExplicitAutograd")
torch.library.register_fake("theirlib::unified_attention_with_output", lambda *args: None, lib=library)


class Model(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.projections = nn.ModuleDict({f"layer{i}": nn.Linear(width, 3 * width) for i in range(depth)})

    def forward(self, x: Tensor) -> Tensor:
        for name, projection in self.projections.items():
            output = torch.empty_like(x)
            torch.ops.theirlib.unified_attention_with_output(*projection(x).chunk(3, dim=1), output, name)
            x = x + output
        return x


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    eager = Model(width=64, depth=3).to(device)
    model = graphcomp.compile(
        deepcopy(eager), split_ops=["theirlib::unified_attention_with_output"], mode="piecewise"
    )

    for batch.lengths in ([5, 2], [3, 3], [8], [1, 4, 2]):  # one bucket, and the op never sees its padding
        x = torch.randn(sum(batch.lengths), 64, device=device)
        torch.testing.assert_close(model(x), eager(x), atol=1e-4, rtol=1e-4)

    if device == "cuda":
        # Inside someone else's capture, graphcomp launches its kernels and replays nothing.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = model(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, eager(x), atol=1e-4, rtol=1e-4)

    stats = graphcomp.stats(model)
    print(f"Equal to eager. traces: {stats.traces}, replays: {stats.replays}")


if __name__ == "__main__":
    main()
