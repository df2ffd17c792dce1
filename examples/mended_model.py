"""broken_model.py with each fix made. `graphcomp explain examples/mended_model.py` finds nothing."""

import zlib

import torch
from torch import Tensor, nn

import graphcomp

WIDTH = 64
SALT = zlib.crc32(b"salt") % 2


@graphcomp.split_op("example::attend", mutates=["out"])
def attend(x: Tensor, out: Tensor) -> None:
    out.copy_(nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)[0])


@graphcomp.split_op("example::centre", fake=torch.empty_like)
def centre(x: Tensor) -> Tensor:
    return x - x.mean(0)


def limit(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 100, x.clamp(-100, 100), x)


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
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, ids: Tensor) -> Tensor:
        self.calls.add_(1)
        x = self.embedding(ids) + torch.linspace(0, 1, WIDTH, device=ids.device)
        x = centre(x)
        for block in self.blocks:
            x = block(x)
        x = x / self.temperature
        x = torch.where(ids[:, None] == 0, x * 0.5, x)
        x = x + SALT
        x = soften(x)
        return x / x.norm(dim=-1, keepdim=True)


if __name__ == "__main__":
    with torch.no_grad():
        print(Model()(torch.arange(5)).shape)
