"""The plan of one batch for Double Sparsity: whether it is sparse, and where its tokens are.

The device's copy is one list of integers. A dense batch needs only the first two parts.

    tokens     how many there are
    places     for each token, block * block_size + offset
    requests   for each token, its request's cached length and the start of its table
    tables     every request's blocks, end to end

A *row* is one KV head of one token, in a cache seen as `[blocks * kv_heads * block_size, size]`. Each
(request, KV head) *pair* selects rows of its own.
"""

from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp.custom_ops._attention.batch import Batch, pack_tables
from graphcomp.custom_ops._attention.cache import KVCache

NEWEST = -1  # stands for the row of the token being decoded, which is read from `k` and `v`


class Labels(NamedTuple):
    """A copy of a few channels of every key of one layer, on which tokens are scored."""

    channels: Tensor  # [kv_heads, C]: which ones
    pages: Tensor  # [blocks, kv_heads, block_size, C]


@dataclass(frozen=True)
class SparseStep:
    """Idle requests are left out."""

    batch: Batch
    block_size: int
    sparse: bool
    tables: list[list[int]]
    cached: list[int]
    new: list[int]
    places: list[int]
    room: int  # in blocks, for a score of every token. It changes rarely, because graphs bake it in.
    _rows: dict[int, list[Tensor]] = field(default_factory=dict)

    @staticmethod
    def of(batch: Batch, cache: KVCache, heavy_tokens: int, threshold: int) -> "SparseStep":
        size = cache.block_size
        packed, starts, _ = pack_tables(batch, cache.blocks, size)
        tables = [packed[start:end] for start, end in pairwise([*starts, len(packed)]) if start < end]
        cached = [length for length, new in zip(batch.cached, batch.new, strict=True) if new]
        new = [count for count in batch.new if count]
        places = [
            table[position // size] * size + position % size
            for table, start, count in zip(tables, cached, new, strict=True)
            for position in range(start, start + count)
        ]
        decodes = set(new) == {1} and not batch.prefill
        sparse = decodes and min(cached) + 1 >= heavy_tokens and max(cached) + 1 >= threshold
        room = cache.blocks << (max(len(packed) - 1, 0) // cache.blocks).bit_length()  # blocks may be shared
        return SparseStep(batch, size, sparse, tables, cached, new, places, room)

    def numbers(self) -> list[int]:
        numbers, start = [len(self.places), *self.places], 0
        if self.sparse:
            for cached, table in zip(self.cached, self.tables, strict=True):
                numbers += (cached, start)
                start += len(table)
            numbers += chain.from_iterable(self.tables)
        return numbers

    def rows(self, kv_heads: int, device: torch.device) -> list[Tensor]:
        """For each request, the rows of its cached tokens: `[kv_heads, cached]`."""
        if kv_heads not in self._rows:
            size = self.block_size
            head, offset = torch.arange(kv_heads, device=device), torch.arange(size, device=device)
            firsts = (
                (torch.tensor(each, device=device) * kv_heads + head[:, None]) * size for each in self.tables
            )
            self._rows[kv_heads] = [
                (first[:, :, None] + offset).flatten(1)[:, :cached]
                for first, cached in zip(firsts, self.cached, strict=True)
            ]
        return self._rows[kv_heads]
