"""Runs requests through Double Sparsity, and checks each output against float64 attention."""

import random

import torch
from attention_rig import DEVICE, HOOKS, TOLERANCE, dense_attention

import graphcomp
from graphcomp.custom_ops import Attention, Batch, DoubleSparsityBackend, HostKVCache, KVCache


def sparse_attention(layer, channels, count, q, k, v):
    """q: [1, heads, size] is the last token of k and v: [length, kv_heads, size]."""
    query = q[0].double().unflatten(0, (layer.kv_heads, -1))
    labelled = torch.zeros_like(query[:, 0]).scatter(1, channels.to(q.device), 1)
    scores = torch.einsum("kgd,lkd->kgl", query * labelled[:, None], k.double()).amax(1)
    best = scores.sort(stable=True, descending=True).indices[:, :count].T[:, :, None]
    return dense_attention(layer, q, torch.take_along_dim(k, best, 0), torch.take_along_dim(v, best, 0))


class SparseRig:
    """Every layer gets the same inputs, but has its own channels. Unwritten slots hold NaN."""

    def __init__(
        self,
        dense,
        *,
        heads=(4, 2, 16),
        layers=1,
        channels=4,
        blocks=32,
        block_size=8,
        dtype=torch.float32,
        offload=False,
        cap=None,
        value_size=None,
        **settings,
    ):
        self.random = torch.Generator(DEVICE).manual_seed(0)
        self.settings = {"heavy_tokens": 8, "threshold": 16} | settings
        self.layers = [
            Attention(index, *heads, logit_cap=cap, value_size=value_size) for index in range(layers)
        ]
        layer, pick = self.layers[0], random.Random(0).sample
        self.widths = [heads[0] * heads[2], heads[1] * heads[2], heads[1] * layer.value_size]
        self.channels = {
            index: torch.tensor([pick(range(heads[2]), channels) for _ in range(heads[1])])
            for index in range(layers)
        }
        kind = HostKVCache if offload else KVCache
        self.cache = kind(self.layers, blocks, block_size=block_size, dtype=dtype, device=DEVICE)
        self.backend = DoubleSparsityBackend(self.cache, self.channels, dense=dense, **self.settings)
        for index in range(layers):
            for pages in self.cache.tensors(index):
                pages.fill_(torch.nan)
        self.backend.refresh()
        self.cache.free(pick(self.cache.allocate(blocks), blocks))  # so that tables are scattered
        self.tables, self.history = {}, {}

    def inputs(self, rows):
        """Multiples of 1/16, whose scores are exact. So selections are equal, ties included."""
        values = torch.randn(rows, sum(self.widths), generator=self.random, device=DEVICE)
        return ((values * 16).round() / 16).to(self.cache.dtype)

    def batch(self, new):
        """`new` maps requests' names to how many tokens they add."""
        cached = [len(self.history.setdefault(name, self.inputs(0))) for name in new]
        for (name, count), length in zip(new.items(), cached, strict=True):
            table = self.tables.setdefault(name, [])
            table += self.cache.allocate(max(0, -(-(length + count) // self.cache.block_size) - len(table)))
        return Batch([self.tables[name] for name in new], cached, list(new.values()))

    def finish(self, name):
        self.cache.free(self.tables.pop(name))
        del self.history[name]

    def context(self, batch):
        return graphcomp.forward_context(batch=batch, attention=self.backend)

    def attend(self, qkv, save=True):
        return torch.stack([layer(*qkv.split(self.widths, 1), save) for layer in self.layers])

    def run(self, batch, qkv, padded, save):
        with self.context(batch) as context:
            if padded:
                HOOKS.key(context)
                HOOKS.prepare(context, len(qkv))
            return self.attend(qkv, save)

    def step(self, new, *, padding=None, save=True, check=True):
        """Run one batch, check it, and return its outputs: `[layers, tokens, heads * size]`."""
        batch = self.batch(new)
        qkv = self.inputs(batch.tokens + (padding or 0))
        qkv[batch.tokens :] = torch.nan
        outputs = self.run(batch, qkv, padding is not None, save)[:, : batch.tokens]
        parts = zip(new, qkv[: batch.tokens].split(batch.new), strict=True)
        grown = {name: torch.cat((self.history[name], part)) for name, part in parts if len(part)}
        if check:
            expected = torch.stack([self.expect(layer, grown, new) for layer in self.layers])
            torch.testing.assert_close(outputs.double(), expected, atol=TOLERANCE[self.cache.dtype], rtol=0)
        if save:
            self.history |= grown
        return outputs

    def expect(self, layer, grown, new):
        count, lengths = self.settings["heavy_tokens"], list(map(len, grown.values()))
        sparse = (
            max(new.values()) == 1 and min(lengths) >= count and max(lengths) >= self.settings["threshold"]
        )
        outputs = []
        for name, history in grown.items():
            q, k, v = history.split(self.widths, 1)
            q = q[-new[name] :].unflatten(1, (layer.heads, -1))
            k, v = (x.unflatten(1, (layer.kv_heads, -1)) for x in (k, v))
            if sparse:
                outputs.append(sparse_attention(layer, self.channels[layer.layer_id], count, q, k, v))
            else:
                outputs.append(dense_attention(layer, q, k, v))
        return torch.cat(outputs)
