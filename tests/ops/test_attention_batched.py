"""A model that takes `[batch, sequence, channels]`, and flattens it for attention."""

from copy import deepcopy

import pytest
import torch
from attention_rig import DEVICE
from torch import nn

import graphcomp
from graphcomp.custom_ops import Attention, Batch, KVCache, block_attention, default_backend

BOTH = {"x": {0: "batch", 1: "length"}}


class Mixer(nn.Module):
    def __init__(self, is_block):
        super().__init__()
        self.is_block, self.qkv, self.attention = is_block, nn.Linear(32, 96), Attention(0, 2, 2, 16)
        self.register_buffer("rotary", torch.rand(2, 1, 7, 1, 16))

    def forward(self, x):
        qkv = self.qkv(x).flatten(0, 1)
        if self.is_block:
            positions = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2]).flatten()
            return block_attention(self.attention, qkv, positions, self.rotary).view_as(x)
        return self.attention(*qkv.chunk(3, dim=1)).view_as(x)


@pytest.mark.filterwarnings("ignore:.*padding could change")
@pytest.mark.parametrize(
    ("is_block", "options"),
    [
        (False, {"mode": "full", "strict": True}),
        (False, {"mode": "full", "dynamic": BOTH, "strict": True}),
        (False, {"mode": "full", "dynamic": {"x": 1}}),
        (False, {"mode": "piecewise", "dynamic": BOTH, "strict": True}),
        (False, {"mode": "full", "compiler": None, "padding": "assume"}),
        (False, {"mode": "piecewise", "compiler": None, "padding": "assume"}),
        (True, {"mode": "full", "dynamic": BOTH}),
    ],
    ids=str,
)
@torch.no_grad()
def test_any_batch_and_length_match_eager(is_block, options, empty_cache):
    eager = Mixer(is_block).to(DEVICE)
    model = graphcomp.compile(deepcopy(eager), **{"compiler": "eager", "capture_sizes": (4, 8)} | options)
    backend = default_backend(KVCache(eager, blocks=4, device=DEVICE))

    for count, length in ((3, 5), (2, 1), (1, 5), (2, 5), (3, 7)):
        x = torch.randn(count, length, 32, device=DEVICE)
        batch = Batch([[block] for block in range(count)], [0] * count, [length] * count)
        with graphcomp.forward_context(batch=batch, attention=backend):
            expected = eager(x)
            if count == 2:
                graphcomp.warmup(model, (x,))
            for _ in range(4):
                torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
    assert graphcomp.stats(model).replays >= 10
