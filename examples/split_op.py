"""Compile your own model around an op that cannot be compiled.

The op loops over sequences whose lengths change from call to call. It runs as ordinary Python between the
compiled pieces, and sees exactly the real tokens.
"""

import torch
from torch import Tensor, nn

import graphcomp


@graphcomp.split_op("example::running_mean", mutates=["out"])
def running_mean(x: Tensor, out: Tensor) -> None:
    """Average each token with those before it in its sequence."""
    lengths = graphcomp.get_forward_context().lengths
    for sequence, result in zip(x.split(lengths), out.split(lengths), strict=True):
        counts = torch.arange(1, len(sequence) + 1, device=x.device)
        result.copy_(sequence.cumsum(0) / counts[:, None])


@graphcomp.compile(dynamic={"x": 0}, mode="piecewise")
class Mixer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            mixed = torch.empty_like(x)
            running_mean(block(x), mixed)
            x = x + mixed
        return x


device = "cuda" if torch.cuda.is_available() else "cpu"
model = Mixer(width=64, depth=6).to(device)
eager = graphcomp.compile(Mixer(width=64, depth=6).to(device), compiler=None, mode="none")
eager.load_state_dict(model.state_dict())

with torch.no_grad():
    for lengths in ([5, 2], [3, 3], [8], [1, 4, 2], [1]):  # the first four share the bucket of 8 tokens
        x = torch.randn(sum(lengths), 64, device=device)
        with graphcomp.forward_context(lengths=lengths):
            torch.testing.assert_close(model(x), eager(x), atol=1e-4, rtol=1e-4)

stats = graphcomp.stats(model)
print(f"Equal to eager. traces: {stats.traces}, pieces: {stats.pieces}, replays: {stats.replays}")
