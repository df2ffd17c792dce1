"""Runs batches through the op, and checks outputs and cache against dense float64 attention."""

import random

import torch

import graphcomp
from graphcomp._split_op import registered
from graphcomp.custom_ops import Batch, KVCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HOOKS = registered["graphcomp::unified_attention_with_output"].capturable
# Values are of unit size, so these are a few roundings of each type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def sees(layer, query, key):
    """Whether a token at each position of `query` sees each position of `key`."""
    chunk = layer.settings.chunk or 10**9
    age = query[:, None] - key
    return (age >= 0) & (age < (layer.window or 10**9)) & (query[:, None] // chunk == key // chunk)


def dense_attention(layer, q, k, v, sinks=None):
    """q: [new, heads, size] are the last tokens of k and v: [length, kv_heads, size]."""
    group = layer.heads // layer.kv_heads
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("nhd,lhd->hnl", q.double(), k) * layer.scale
    if layer.logit_cap:
        scores = layer.logit_cap * torch.tanh(scores / layer.logit_cap)
    position = torch.arange(len(k), device=k.device)
    scores[:, ~sees(layer, position[len(k) - len(q) :], position)] = -torch.inf
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.double()[:, None, None])
    return torch.einsum("hnl,lhd->nhd", (scores - log_total).exp(), v).flatten(1)


class Rig:
    """One layer and a cache in which every slot that must not be read holds NaN."""

    def __init__(self, backend, layer, *, blocks=64, block_size=16, dtype=torch.float32, kv_dtype=None):
        torch.manual_seed(0)
        self.layer = layer
        self.cache = KVCache(
            [layer], blocks, block_size=block_size, dtype=dtype, kv_dtype=kv_dtype, device=DEVICE
        )
        self.backend = backend(self.cache)
        self.pages = self.cache.tensors(layer.layer_id)
        self.sinks = 3 + 2 * self.random(layer.heads) if layer.settings.sinks else None
        self.widths = [
            layer.heads * layer.head_size,
            layer.kv_heads * layer.head_size,
            layer.kv_heads * layer.value_size,
        ]

    def random(self, *shape):
        return torch.randn(shape, device=DEVICE).to(self.cache.dtype)

    def slots(self, table, start, end):
        position = torch.arange(start, end, device=DEVICE)
        table = torch.tensor(table, device=DEVICE, dtype=torch.int64)
        return table[position // self.cache.block_size], slice(None), position % self.cache.block_size

    def batch(self, requests, blocks=None):
        """Fill the cache for (cached, new) pairs, in scattered blocks."""
        free = blocks or random.Random(len(requests)).sample(range(self.cache.blocks), self.cache.blocks)
        tables = [[free.pop() for _ in range(-(-sum(each) // self.cache.block_size))] for each in requests]
        self.scramble(tables, requests)
        return Batch(tables, [cached for cached, _ in requests], [new for _, new in requests])

    def scramble(self, tables, requests):
        for pages in self.pages:
            pages.fill_(torch.nan)
            for table, (cached, _) in zip(tables, requests, strict=True):
                oldest = cached - int(sees(self.layer, torch.tensor([cached]), torch.arange(cached)).sum())
                fill = self.random(cached - oldest, self.layer.kv_heads, pages.shape[3])
                pages[self.slots(table, oldest, cached)] = fill

    def inputs(self, batch, rows=None):
        """A merged projection whose padding rows hold NaN."""
        qkv = self.random(rows or batch.tokens, sum(self.widths))
        qkv[batch.tokens :] = torch.nan
        return qkv

    def context(self, batch):
        return graphcomp.forward_context(batch=batch, attention=self.backend)

    def run(self, batch, qkv, *, padded=False, save=True):
        with self.context(batch) as context:
            if padded:
                HOOKS.key(context)
                HOOKS.prepare(context, len(qkv))
            return self.layer(*qkv.split(self.widths, 1), save, sinks=self.sinks)

    def expect(self, batch, qkv, pages=None):
        """The output, and the pages after the write."""
        layer, pages = self.layer, [each.clone() for each in pages or self.pages]
        outputs = [qkv.new_empty((0, layer.heads * layer.value_size), dtype=torch.float64)]
        parts = qkv[: batch.tokens].split(batch.new)
        for table, cached, part in zip(batch.block_tables, batch.cached, parts, strict=True):
            if len(part):
                q, *fresh = part.split(self.widths, 1)
                for each, new in zip(pages, fresh, strict=True):
                    each[self.slots(table, cached, cached + len(q))] = new.unflatten(1, (layer.kv_heads, -1))
                k, v = (each[self.slots(table, 0, cached + len(q))].nan_to_num() for each in pages)
                outputs.append(dense_attention(layer, q.unflatten(1, (layer.heads, -1)), k, v, self.sinks))
        return torch.cat(outputs), pages

    def assert_output(self, output, expected):
        tolerance = TOLERANCE[self.cache.dtype]
        torch.testing.assert_close(output[: len(expected)].double(), expected, atol=tolerance, rtol=0)

    def assert_pages(self, expected):
        torch.testing.assert_close(list(self.pages), list(expected), atol=0, rtol=0, equal_nan=True)

    def check(self, batch, *, padding=None, save=True):
        qkv = self.inputs(batch, batch.tokens + (padding or 0))
        expected, pages = self.expect(batch, qkv)
        if not save:
            pages = [each.clone() for each in self.pages]
        self.assert_output(self.run(batch, qkv, padded=padding is not None, save=save), expected)
        self.assert_pages(pages)


class Int8Rig(Rig):
    """Each channel has a scale of its own, which some values exceed. Unwritten slots hold any bytes."""

    def __init__(self, backend, layer, *, zero_points=True, **settings):
        super().__init__(backend, layer, kv_dtype=torch.int8, **settings)
        shapes = [(layer.kv_heads, pages.shape[3]) for pages in self.pages]
        self.scales = [40 + 40 * torch.rand(shape, device=DEVICE) for shape in shapes]
        self.zeros = [20 * zero_points * torch.randn(shape, device=DEVICE) for shape in shapes]
        given = self.scales + self.zeros if zero_points else self.scales
        self.cache.set_scales(layer.layer_id, *(each.flatten() for each in given))

    def scramble(self, tables, requests):
        for pages in self.pages:
            pages.random_(-128, 128)

    def expect(self, batch, qkv, pages=None):
        layer, pages = self.layer, [each.clone() for each in pages or self.pages]
        outputs = [qkv.new_empty((0, layer.heads * layer.value_size), dtype=torch.float64)]
        parts = qkv[: batch.tokens].split(batch.new)
        for table, cached, part in zip(batch.block_tables, batch.cached, parts, strict=True):
            if len(part):
                q, *fresh = part.split(self.widths, 1)
                seen = []
                for each, new, scale, zero in zip(pages, fresh, self.scales, self.zeros, strict=True):
                    new = new.unflatten(1, (layer.kv_heads, -1))
                    stored = torch.round(new.float() * scale + zero).clamp(-128, 127)
                    each[self.slots(table, cached, cached + len(q))] = stored.to(torch.int8)
                    seen.append(
                        (each[self.slots(table, 0, cached + len(q))] - zero) / scale if cached else new
                    )
                outputs.append(dense_attention(layer, q.unflatten(1, (layer.heads, -1)), *seen, self.sinks))
        return torch.cat(outputs), pages
