"""The parts by which today's decoders differ from Llama: each fuses, and its near misses stay as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphcomp
from graphcomp.custom_ops import QuantizedLinear
from tests.fusion.decoders import DEVICE

WIDTH, HEAD, RANK = 64, 32, 4

pytestmark = pytest.mark.usefixtures("fusion_alone")


class Parts(nn.Module):
    def __init__(self, body, rows):
        super().__init__()
        self.body, self.linear, self.other = body, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain, self.head_gain = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(HEAD))
        self.wide, self.by_columns = nn.Linear(WIDTH, 75), nn.Parameter(torch.randn(WIDTH, WIDTH) / 8)
        self.cos, self.sin = (nn.Buffer(torch.randn(rows, 1, HEAD)) for _ in range(2))
        self.half()
        self.down, self.up = nn.Linear(WIDTH, RANK, bias=False), nn.Linear(RANK, WIDTH, bias=False)

    def forward(self, x):
        return self.body(self, x)

    def heads(self, x):
        return self.linear(x).unflatten(1, (-1, HEAD))

    def turn(self, x):
        cos, sin, (a, b) = self.cos[..., : x.shape[-1]], self.sin[..., : x.shape[-1]], x.chunk(2, -1)
        return x * cos + torch.cat((-b, a), -1) * sin

    def turn_neighbours(self, x):
        cos, sin = (table[..., : x.shape[-1] // 2].repeat_interleave(2, -1) for table in (self.cos, self.sin))
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin

    def adapted(self, x, source=None, between=lambda low: low):
        low = between(self.down((x if source is None else source).float()))
        return (self.linear(x) + self.up(low) * 2.0).to(x.dtype)


def rms(x, gain=None):
    wide = x.float()
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)).to(x.dtype)
    return normed if gain is None else normed * gain


def partly(turn, heads, rest=slice(8, None)):
    return torch.cat((turn(heads[..., :8]), heads[..., rest]), -1)


def after_block(s, x, norm=rms):
    total = x + norm(s.other(x))
    return s.linear(rms(total, s.gain)), total


def fused_in(bodies, rows):
    """Compile the bodies in one graph, each with weights of its own, and compare with eager."""
    parts = nn.ModuleList(Parts(body, rows) for body in bodies).to(DEVICE)
    inputs = [torch.randn(rows, WIDTH, device=DEVICE).half() for _ in bodies]

    def function(inputs):
        return [part(x) for part, x in zip(parts, inputs, strict=True)]

    compiled = graphcomp.compile(function, mode="none", strict=True)
    torch.testing.assert_close(compiled(inputs), function(inputs), rtol=1e-2, atol=2e-2)
    return graphcomp.stats(compiled).fusions


@pytest.mark.parametrize("rows", [1, 3])
def test_norms_of_heads_and_partial_rope_fuse(rows):
    bodies = [
        lambda s, x: s.turn(rms(s.heads(x), s.head_gain)),
        lambda s, x: s.turn(rms(s.linear(x), s.gain).unflatten(1, (-1, HEAD))),
        lambda s, x: partly(s.turn, F.layer_norm(s.heads(x), (HEAD,), s.head_gain)),
        lambda s, x: s.turn(s.heads(x)[..., 16:]),  # heads that lie apart
        lambda s, x: partly(s.turn, s.heads(x)),
        lambda s, x: partly(s.turn_neighbours, s.heads(x)),
    ]
    assert fused_in(bodies, rows) == {
        "linear": 4,
        "rms norm + rope": 2,
        "layer norm + rope": 1,
        "rope": 1,
        "linear + rope": 2,
    }


@pytest.mark.parametrize("rows", [1, 3])
def test_post_norms_scales_adapters_and_any_weight_fuse(rows):
    bodies = [
        after_block,
        lambda s, x: x + s.linear(x) * 0.22,
        lambda s, x: torch.add(x, s.linear(x), alpha=-0.5),
        lambda s, x: s.wide(x) / 8,
        lambda s, x: torch.tanh(s.wide(x) / 0.7) * 0.7,
        lambda s, x: torch.addmm(s.gain, x, s.by_columns).relu(),
        lambda s, x: s.adapted(x) + x,
        lambda s, x: F.silu(s.other(normed := rms(x))) * s.adapted(normed),
    ]
    assert fused_in(bodies, rows) == {
        "linear": 1,
        "post norm + rms norm + linear": 1,
        "linear + scale + residual": 2,
        "linear + scale": 1,
        "linear + soft cap": 1,
        "linear + relu": 1,
        "linear + lora + residual": 1,
        "rms norm + 2 linears + lora + gated silu": 1,
    }


def test_what_only_resembles_them_is_left_as_it_is():
    bodies = [
        lambda s, x: s.turn(rms(s.linear(x).unflatten(1, (-1, 16))).view(-1, 2, HEAD)),  # of half heads
        lambda s, x: s.turn(rms(s.heads(x).transpose(1, 2)).transpose(1, 2)),  # down the heads
        lambda s, x: s.turn(rms(s.heads(x), s.gain.view(2, HEAD))),  # a gain for each head
        lambda s, x: s.turn(rms(s.heads(x)) + 0.5),
        lambda s, x: s.linear(x) * 0.5 + 1e-30,
        lambda s, x: s.linear(x) * s.gain,
        lambda s, x: s.linear(x).clamp(-0.7, 0.7),
        lambda s, x: s.adapted(x, between=torch.sin),
        lambda s, x: s.adapted(x, source=x.flip(0)),
        lambda s, x: s.linear(x + rms(x.flip(0)) * 2),
        lambda s, x: s.linear(x[:1] + rms(x)),
    ]
    # Only in the fifth is a part of the formula a pattern by itself.
    assert fused_in(bodies, 3) == {"linear": len(bodies) - 1, "linear + scale": 1}


def test_partial_rope_takes_only_the_rest_of_its_own_heads():
    bodies = [
        lambda s, x: partly(s.turn, s.heads(x), rest=slice(0, 24)),
        lambda s, x: torch.cat((s.turn((h := s.heads(x))[..., :8]), rms(h)[..., 8:]), -1),
    ]
    assert fused_in(bodies, 3) == {"linear": 2, "rope": 2}


def test_explain_says_what_stopped_a_fusion():
    layers = [nn.Linear(100, 64), nn.ReLU(), QuantizedLinear(64, 48, scheme="w8a8"), nn.Linear(48, 8)]
    report = graphcomp.explain(nn.Sequential(*layers).to(DEVICE), (torch.randn(1, 100, device=DEVICE),))
    text = " ".join(str(report).split())

    assert "linear 100 -> 64: the inputs must be a multiple of 64" in text
    assert "`relu` follows no fused linear layer" in text
    assert "w8a8 linear 64 -> 48: the outputs must be a multiple of 32" in text
