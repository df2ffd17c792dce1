"""Attention in plain torch: the CPU's backend, and the reference for the Triton kernels.

Each layer gathers only the slots that its requests can see, so NaN elsewhere in the cache stays there.
The indices are built once per batch, which leaves a layer a handful of torch calls.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch, Tables, pack_tables
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.int8 import dequantise, quantise
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.settings import AttentionSettings

# A larger gather leaves the CPU's caches and takes fresh pages from the system, which costs more than a call.
_GROUP_TOKENS = 2048


@dataclass(frozen=True)
class _Group:
    """Requests that share one SDPA call: they add equally many tokens, and their ends are aligned."""

    requests: int
    new: int
    has_prefix: bool  # without one, attention sees the new tokens as they came, even if the cache holds int8
    tokens: slice | Tensor  # their rows of q: [requests * new]
    seen: Tensor  # rows of the flattened cache: [requests * kv_heads * length]
    written: Tensor  # likewise: [requests * new * kv_heads]
    mask: Tensor | None  # [requests, 1, new, length]; None is plain causal attention


class TorchBackend(AttentionBackend):
    """Runs on any device. On a GPU it runs between graphs, because its shapes follow the lengths."""

    supported_settings = ("window", "logit_cap", "chunk", "sinks")

    def __init__(self, cache: KVCache) -> None:
        super().__init__(cache)
        self._tables = Tables([], [], True)
        self._groups: dict[tuple[int, AttentionSettings], list[_Group]] = {}  # by KV heads and settings

    def prepare(self, batch: Batch) -> None:
        self._tables = pack_tables(batch, self.cache.blocks, self.cache.block_size)
        self._groups = {}
        self._prepared = (batch, batch.tokens)

    def graph_key(self, batch: Batch) -> Hashable | None:
        # A CPU's replay calls `forward` again, so nothing about the batch is baked in.
        return "any" if self.cache.device.type == "cpu" else None

    def prepare_graph(self, batch: Batch, padded_tokens: int) -> None:
        self.prepare(batch)
        self._prepared = (batch, padded_tokens)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        layer: Attention,
        batch: Batch,
        save_kv_cache: bool,
        sinks: Tensor | None = None,
    ) -> None:
        kind = (layer.kv_heads, layer.settings)
        if kind not in self._groups:
            self._groups[kind] = [self._index(batch, members, layer) for members in _group(batch)]
        keys, values = self.cache.tensors(layer.layer_id)
        key_scales, value_scales = self.cache.scales(layer.layer_id)
        for group in self._groups[kind]:
            result = attention_reference(
                q[group.tokens].reshape(group.requests, group.new, layer.heads, -1),
                _gather(keys, key_scales, k[group.tokens], group, save_kv_cache),
                _gather(values, value_scales, v[group.tokens], group, save_kv_cache),
                group.mask,
                layer,
                sinks,
            )
            output[group.tokens] = result.reshape(-1, *output.shape[1:])

    def _index(self, batch: Batch, members: list[tuple[int, int]], layer: Attention) -> _Group:
        packed, starts, _ = self._tables
        size, device = self.cache.block_size, self.cache.device
        new = batch.new[members[0][0]]
        lengths = [batch.cached[request] for request, _ in members]
        queries = torch.tensor(lengths, device="cpu")[:, None] + torch.arange(new, device="cpu")
        oldest = layer.settings.oldest_seen(queries)  # [requests, new]
        old = (queries - oldest)[:, 0].tolist()  # how many cached tokens each request sees
        columns = [[starts[request] for request, _ in members], lengths, old]
        start, cached, visible = torch.tensor(columns, device=device)[:, :, None]  # each [requests, 1]

        offset = torch.arange(-max(old), new, device=device)  # [length], from the first new token
        # A shorter request repeats its first visible slot, since a masked NaN would still spread.
        position = cached + torch.maximum(offset, -visible)  # [requests, length]
        block = torch.tensor(packed, device=device)[start + position // size]
        head = torch.arange(layer.kv_heads, device=device)[:, None]
        seen = (block[:, None] * layer.kv_heads + head) * size + (position % size)[:, None]

        mask = None
        is_plain = min(old) == max(old) if new == 1 else not old[0] and oldest[0, -1] == lengths[0]
        if not is_plain:
            keys = (cached + offset)[:, None, None]  # [requests, 1, 1, length]
            mask = (offset <= offset[-new:, None]) & (keys >= oldest.to(device)[:, None, :, None])

        rows = [row for _, row in members]
        together = rows[-1] - rows[0] == len(rows) - 1
        tokens = slice(rows[0], rows[-1] + new) if together else torch.tensor(rows, device=device)
        written = seen[:, :, -new:].transpose(1, 2).flatten()
        return _Group(len(members), new, any(lengths), tokens, seen.flatten(), written, mask)


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: Attention, sinks: Tensor | None = None
) -> Tensor:
    # q: [requests, new, heads, size], k and v: [requests, kv_heads, length, size]
    # -> [requests, new, heads, value_size], or a shape that flattens to the same
    (requests, new), settings = q.shape[:2], layer.settings
    if settings.logit_cap is not None or sinks is not None:  # which SDPA cannot do
        q = q.unflatten(2, (layer.kv_heads, -1))
        scores = torch.einsum("rnkgd,rkld->rkgnl", q.float(), k.float()) * settings.scale
        if settings.logit_cap is not None:
            scores = torch.tanh(scores / settings.logit_cap) * settings.logit_cap
        if mask is None:
            mask = q.new_ones((1, 1, new, k.shape[2]), dtype=torch.bool).tril(k.shape[2] - new)
        scores = scores.masked_fill(~mask[:, None], -torch.inf)
        if sinks is not None:  # one more score, which has no value
            column = sinks.float().reshape(layer.kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat((scores, column), -1)
        weights = scores.softmax(-1)[..., : k.shape[2]]
        return torch.einsum("rkgnl,rkld->rnkgd", weights, v.float()).to(q.dtype)
    if new == 1:  # the heads of a group act as its queries, so each key is read once
        q = q.reshape(requests, layer.kv_heads, -1, layer.head_size)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=settings.scale)
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=mask is None, scale=settings.scale, enable_gqa=True
    ).transpose(1, 2)


def _group(batch: Batch) -> list[list[tuple[int, int]]]:
    """Sort (request, first row) pairs into groups: an extend alone, decodes of like length together."""
    groups = defaultdict(list)
    for request, (new, end) in enumerate(zip(batch.new, accumulate(batch.new), strict=True)):
        if new:
            kind = ("decode", batch.cached[request].bit_length()) if new == 1 else ("extend", request)
            groups[kind].append((request, end - new))
    parts = []
    for members in groups.values():
        most = max(1, _GROUP_TOKENS // (batch.cached[members[0][0]] + 1))
        parts += [members[at : at + most] for at in range(0, len(members), most)]
    return parts


def _gather(pages: Tensor, scales: Tensor | None, fresh: Tensor, group: _Group, save: bool) -> Tensor:
    # pages: [blocks, kv_heads, block_size, size] -> [requests, kv_heads, length, size]
    _, heads, _, size = pages.shape
    flat = pages.view(-1, size)
    fresh = fresh.reshape(group.requests, group.new, heads, size).transpose(1, 2)
    stored = fresh if scales is None else quantise(fresh, scales)
    if save:
        flat.index_copy_(0, group.written, stored.transpose(1, 2).reshape(-1, size))
    if scales is not None and not group.has_prefix:
        return fresh.contiguous()
    seen = flat.index_select(0, group.seen).view(group.requests, heads, -1, size)
    if not save:
        seen[:, :, -group.new :] = stored
    return seen if scales is None else dequantise(seen, scales, fresh.dtype)
