"""A model with ten problems. `graphcomp explain examples/broken_model.py` finds them all in one run.

mended_model.py is the same model with each fix made.
"""

import zlib

import torch
from torch import Tensor, nn

import graphcomp

WIDTH = 64


@graphcomp.split_op("example::attend", mutates=["out"])
def attend(x: Tensor, out: Tensor) -> None:
    out.copy_(nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0])


def limit(x: Tensor) -> Tensor:
    if x.abs().amax() > 100:
        return x.clamp(-100, 100)
    return x


@torch.compiler.disable
def soften(x: Tensor) -> Tensor:
    return 30 * torch.tanh(x / 30)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        attended = torch.empty_like(x)
        attend(x, attended)
        return limit(x + self.down(nn.functional.silu(self.up(self.norm(attended)))))


@graphcomp.compile
class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.register_buffer("temperature", torch.tensor(2.0))
        self.calls = 0

    def forward(self, ids: Tensor) -> Tensor:
        self.calls += 1
        x = self.embedding(ids) + torch.linspace(0, 1, WIDTH).to(ids.device)
        x = x - x.mean(0)
        for index, block in enumerate(self.blocks):
            x = block(x)
            print("finished block", index)
        x = x / self.temperature.item()
        x[ids == 0] = x[ids == 0] * 0.5
        x = x + zlib.crc32(b"salt") % 2
        x = soften(x)
        return torch.stack([row / row.norm() for row in x])


if __name__ == "__main__":
    with torch.no_grad():
        print(Model()(torch.arange(5)).shape)
