"""The model of examples/static_cache.py, written in another way at every turn.

It has one buffer for all layers' caches, with the slots before the heads, separate projections, torch's norm,
RoPE on halves that each layer looks up, an additive mask that each layer builds, and `enable_gqa`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def swapped(x: Tensor) -> Tensor:
    front, back = x.chunk(2, -1)
    return torch.cat((-back, front), -1)


class Block(nn.Module):
    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.size, shared = shape.head_size, shape.kv_heads * shape.head_size
        self.first, self.second = nn.RMSNorm(shape.width, 1e-5), nn.RMSNorm(shape.width, 1e-5)
        self.q, self.k, self.v, self.o = (
            nn.Linear(shape.width, width, bias=False) for width in (shape.width, shared, shared, shape.width)
        )
        self.gate_up = nn.Linear(shape.width, 2 * shape.inner, bias=False)
        self.down = nn.Linear(shape.inner, shape.width, bias=False)

    def forward(self, x: Tensor, positions: Tensor, cache: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed, (keys, values) = self.first(x), (cache[0], cache[1])
        q, k, v = (f(normed).unflatten(-1, (-1, self.size)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (heads * cos[positions] + swapped(heads) * sin[positions] for heads in (q, k))
        keys.index_copy_(1, positions, k.transpose(1, 2))
        values.index_copy_(1, positions, v.transpose(1, 2))

        is_ahead = torch.arange(keys.shape[1], device=x.device) > positions[:, None]
        mask = x.new_zeros(is_ahead.shape).masked_fill_(is_ahead, torch.finfo(x.dtype).min)
        y = F.scaled_dot_product_attention(
            q, keys.transpose(1, 2), values.transpose(1, 2), mask, enable_gqa=True
        )
        x += self.o(y.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.second(x)).chunk(2, -1)
        x += self.down(F.silu(gate) * up)
        return x


class SecondRunner(nn.Module):
    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        speeds = 10_000 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = torch.arange(shape.length)[:, None] * speeds.repeat(2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.cache = nn.Buffer(
            torch.zeros(shape.layers, 2, shape.batch, shape.length, shape.kv_heads, shape.head_size)
        )

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(ids)
        for index, block in enumerate(self.blocks):
            x = block(x, positions, self.cache[index], self.cos, self.sin)
        return self.head(self.norm(x))
