"""Decoders that compute nearly the same, each written in another way."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import graphcomp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, HEADS, KV_HEADS, HEAD, INNER, VOCABULARY = 128, 4, 2, 32, 192, 96


@graphcomp.split_op("fusion_tests::attend", mutates=["out"], capturable=True)
def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
    """Stands for attention: each channel of the result depends on the same channel of q, k and v."""
    q, k, v = (x.reshape(len(x), -1, HEAD) for x in (q, k, v))
    out.copy_((q + (k - v).repeat(1, HEADS // KV_HEADS, 1)).view_as(out))


def attention(q, k, v):
    out = q.new_empty(q.shape[0], HEADS * HEAD)
    attend(q, k, v, out)
    return out


class Decoder(nn.Module):
    def __init__(self, layer, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(layers))
        self.norm, self.head = layer.norm(), nn.Linear(WIDTH, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.dim() == 1:
                parameter.data += 0.3 * torch.randn_like(parameter)

    def forward(self, x, cos, sin):
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


def inputs(tokens, dtype=torch.float32):
    angle = torch.rand(tokens, HEAD // 2) * 6
    return [tensor.to(DEVICE, dtype) for tensor in (torch.randn(tokens, WIDTH), angle.cos(), angle.sin())]


class Merged(nn.Module):
    """Torch's own norm, merged projections, and RoPE on two halves."""

    @staticmethod
    def norm():
        return nn.RMSNorm(WIDTH, 1e-5)

    def __init__(self):
        super().__init__()
        self.first, self.second = self.norm(), self.norm()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * INNER, bias=False), nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(self.first(x)).unflatten(1, (-1, HEAD)).split([HEADS, KV_HEADS, KV_HEADS], 1)

        def turn(heads):
            a, b = heads.chunk(2, -1)
            return torch.cat((a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]), -1)

        x = x + self.out(attention(turn(q), turn(k), v))
        gate, up = self.gate_up(self.second(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class CastingNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.to(torch.float32)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Separate(nn.Module):
    """A batch dimension, heads first, separate projections with biases, and full-width RoPE tables."""

    norm = CastingNorm

    def __init__(self):
        super().__init__()
        self.first, self.second = self.norm(), self.norm()
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.out = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, INNER, bias=False), nn.Linear(WIDTH, INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def activate(self, gate):
        return gate * torch.sigmoid(gate)

    def forward(self, x, cos, sin):
        x, cos, sin = x[None], *(table.repeat(1, 2)[None, None] for table in (cos, sin))
        normed = self.first(x)
        q, k, v = (f(normed).view(1, x.shape[1], -1, HEAD).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (
            h * cos + torch.cat((-h[..., HEAD // 2 :], h[..., : HEAD // 2]), dim=-1) * sin for h in (q, k)
        )
        x = self.out(attention(*(heads[0].transpose(0, 1) for heads in (q, k, v)))[None]) + x
        normed = self.second(x)
        return (x + self.down(self.up(normed) * self.activate(self.gate(normed))))[0]


class OffsetNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (
            wide / ((wide * wide).sum(-1, keepdim=True) / WIDTH + 1e-6).sqrt() * (1.0 + self.weight.float())
        ).type_as(x)


class Offset(Separate):
    """`1 + weight` in the norm, and the tanh form of GELU."""

    norm = OffsetNorm

    def activate(self, gate):
        return F.gelu(gate, approximate="tanh")


class Interleaved(nn.Module):
    """LayerNorm, products and biases written out, RoPE on neighbours, GELU with no gate, and `+=`."""

    @staticmethod
    def norm():
        return nn.LayerNorm(WIDTH)

    def __init__(self):
        super().__init__()
        self.first, self.second = self.norm(), self.norm()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD)
        self.out, self.up, self.down = (
            nn.Linear(HEADS * HEAD, WIDTH),
            nn.Linear(WIDTH, INNER),
            nn.Linear(INNER, WIDTH),
        )

    def forward(self, x, cos, sin):
        qkv = self.first(x) @ self.qkv.weight.T + self.qkv.bias
        q, k, v = qkv.split([HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD], dim=-1)

        def turn(flat):
            pairs = flat.float().reshape(flat.shape[0], -1, HEAD // 2, 2)
            a, b, c, s = pairs[..., 0], pairs[..., 1], cos.unsqueeze(1), sin.unsqueeze(1)
            return torch.stack([a * c - b * s, a * s + b * c], -1).flatten(1).type_as(flat)

        y = self.out(attention(turn(q), turn(k), v))
        y += x
        centred = y - y.mean(-1, keepdim=True)
        normed = (
            centred / torch.sqrt(y.var(-1, unbiased=False, keepdim=True) + 1e-5) * self.second.weight
            + self.second.bias
        )
        h = self.up(normed)
        return y + self.down(0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))))
