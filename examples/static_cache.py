"""Speed up a hand-written runner that keeps a static KV cache, with no change to its code.

Nothing above `main` knows about graphcomp. The model is a Llama as such runners write it: each layer stores
its keys and values in buffers of a fixed length, and masks the part of them that is not yet filled.
"""

from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphcomp


@dataclass(frozen=True)
class Shape:
    vocabulary: int = 256
    width: int = 128
    inner: int = 256
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    length: int = 64  # of the cache
    batch: int = 1

    @property
    def head_size(self) -> int:
        return self.width // self.heads


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.gain


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    # x: [batch, tokens, heads, size], turns: [tokens, size / 2, 2]
    pairs, turns = x.float().reshape(*x.shape[:-1], -1, 2), turns[None, :, None]
    a, b, cos, sin = pairs[..., 0], pairs[..., 1], turns[..., 0], turns[..., 1]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(3).type_as(x)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.size, self.group = shape.head_size, shape.heads // shape.kv_heads
        self.widths = [shape.width, shape.kv_heads * self.size, shape.kv_heads * self.size]
        self.attention_norm, self.mlp_norm = Norm(shape.width), Norm(shape.width)
        self.qkv = nn.Linear(shape.width, sum(self.widths), bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate = nn.Linear(shape.width, shape.inner, bias=False)
        self.up = nn.Linear(shape.width, shape.inner, bias=False)
        self.down = nn.Linear(shape.inner, shape.width, bias=False)
        self.keys = nn.Buffer(torch.zeros(shape.batch, shape.kv_heads, shape.length, self.size))
        self.values = nn.Buffer(torch.zeros_like(self.keys))

    def forward(self, x: Tensor, positions: Tensor, turns: Tensor, mask: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        parts = self.qkv(self.attention_norm(x)).split(self.widths, -1)
        q, k, v = (part.view(batch, tokens, -1, self.size) for part in parts)
        q, k, v = (heads.transpose(1, 2) for heads in (rotate(q, turns), rotate(k, turns), v))

        self.keys[:, :, positions] = k
        self.values[:, :, positions] = v
        keys, values = (cache.repeat_interleave(self.group, 1) for cache in (self.keys, self.values))
        attended = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask)

        x = x + self.out(attended.transpose(1, 2).contiguous().view(batch, tokens, width))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Runner(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm, self.head = Norm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False)
        speeds = 10_000 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = torch.arange(shape.length)[:, None] * speeds
        self.turns = nn.Buffer(torch.stack((angles.cos(), angles.sin()), -1))
        self.causal = nn.Buffer(torch.ones(shape.length, shape.length, dtype=torch.bool).tril())

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        # ids: [batch, tokens], positions: [tokens] -> [batch, tokens, vocabulary]
        x, turns, mask = self.embedding(ids), self.turns[positions], self.causal[None, None, positions]
        for layer in self.layers:
            x = layer(x, positions, turns, mask)
        return self.head(self.norm(x))


def generate(prefill: nn.Module, decode: nn.Module, prompt: Tensor, count: int) -> list[int]:
    positions = torch.arange(prompt.shape[1], device=prompt.device)
    tokens = [prefill(prompt, positions)[:, -1:].argmax(-1)]
    while len(tokens) < count:
        positions = positions[-1:] + 1
        tokens.append(decode(tokens[-1], positions).argmax(-1))
    return torch.cat(tokens, 1)[0].tolist()


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    eager = Runner(Shape()).to(device)
    model, prompt = deepcopy(eager), torch.randint(256, (1, 12), device=device)

    # The prompt runs as it is, and the decode step compiled. Both use the model's own cache.
    decode = graphcomp.compile(lambda ids, positions: model(ids, positions))

    print("eager:   ", generate(eager, eager, prompt, 8))
    print("compiled:", generate(model, decode, prompt, 8))
    print("fused:   ", dict(graphcomp.stats(decode).fusions))  # the kernels need a GPU


if __name__ == "__main__":
    main()
