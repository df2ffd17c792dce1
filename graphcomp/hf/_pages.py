"""KV pages that free themselves, and the rows of a left-padded batch laid out in them.

A page is an object, so it is free again once no row refers to it. Rows of one batch may share pages, as
beams do, and a row copies a shared page before it writes to it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from graphcomp.custom_ops import Batch, KVCache, default_backend

PAGE_TOKENS = 64
_FIRST_PAGES = 64


class Page:
    __slots__ = ("_free", "block")

    def __init__(self, free: list[int]) -> None:
        self._free, self.block = free, free.pop()

    def __del__(self) -> None:
        self._free.append(self.block)


class Pool:
    """A KV cache that grows on demand. Growing moves it, so its graphs are captured again."""

    def __init__(self, layers: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self._layers, self.dtype, self.device = layers, dtype, device
        self.backend = default_backend(self._cache(_FIRST_PAGES))
        self._free = list(range(_FIRST_PAGES))

    @property
    def used(self) -> int:
        return self.backend.cache.blocks - len(self._free)

    def take(self, count: int) -> list[Page]:
        if count > len(self._free):
            blocks, old = self.backend.cache.blocks, list(self.tensors())
            grown = max(2 * blocks, self.used + count + count // 4)
            self.backend = default_backend(self._cache(grown))
            for target, source in zip(self.tensors(), old, strict=True):
                target[:blocks] = source
            self._free.extend(range(blocks, grown))
        return [Page(self._free) for _ in range(count)]

    def tensors(self) -> Iterator[Tensor]:
        """Keys, then values, of each layer in turn: `[pages, kv_heads, PAGE_TOKENS, size]`."""
        cache = self.backend.cache
        return (tensor for layer in cache.layers for tensor in cache.tensors(layer))

    def _cache(self, blocks: int) -> KVCache:
        return KVCache(self._layers, blocks, block_size=PAGE_TOKENS, dtype=self.dtype, device=self.device)


class Rows:
    """All rows have `length` columns. Row r holds tokens from column `starts[r]` on, and padding before."""

    def __init__(self, pool: Pool, count: int) -> None:
        self.pool, self.length, self.starts = pool, 0, [0] * count
        self._tables: list[list[Page]] = [[] for _ in range(count)]
        self._may_share = False

    def plan(self, length: int, starts: Sequence[int]) -> Batch:
        """Find pages for the columns up to `length`. They count only once `length` and `starts` are set."""
        cached = [self.length - start for start in self.starts]
        totals = [length - start for start in starts]
        if self._may_share:
            self._unshare(cached)
        lacking = [max(0, _pages(n) - len(table)) for n, table in zip(totals, self._tables, strict=True)]
        if any(lacking):
            fresh = self.pool.take(sum(lacking))
            for table, count in zip(self._tables, lacking, strict=True):
                table += [fresh.pop() for _ in range(count)]
        new = [total - old for total, old in zip(totals, cached, strict=True)]
        return Batch([[page.block for page in table] for table in self._tables], cached, new)

    def select(self, rows: Sequence[int]) -> None:
        self.starts = [self.starts[row] for row in rows]
        self._tables = [list(self._tables[row]) for row in rows]
        self.crop(self.length)
        self._may_share = True

    def crop(self, length: int) -> None:
        self.length, self.starts = length, [min(start, length) for start in self.starts]
        for table, start in zip(self._tables, self.starts, strict=True):
            del table[_pages(length - start) :]

    def read(self) -> Iterator[Tensor]:
        """Each of the pool's tensors as `[rows, kv_heads, length, size]`, with zeros for padding."""
        rows, columns, blocks, offsets = self._slots()
        for pages in self.pool.tensors():
            dense = pages.new_zeros((len(self.starts), pages.shape[1], self.length, pages.shape[3]))
            dense[rows, :, columns] = pages[blocks, :, offsets]
            yield dense

    def write(self, tensors: Sequence[Tensor], starts: Sequence[int]) -> None:
        """The reverse of `read`, into rows that are still empty."""
        self.plan(tensors[0].shape[2], starts)
        self.length, self.starts = tensors[0].shape[2], list(starts)
        rows, columns, blocks, offsets = self._slots()
        for pages, dense in zip(self.pool.tensors(), tensors, strict=True):
            pages[blocks, :, offsets] = dense[rows, :, columns]

    def _slots(self) -> Tensor:
        slots = [
            (row, start + at, table[at // PAGE_TOKENS].block, at % PAGE_TOKENS)
            for row, (start, table) in enumerate(zip(self.starts, self._tables, strict=True))
            for at in range(self.length - start)
        ]
        return torch.tensor(slots, dtype=torch.int64, device=self.pool.device).view(-1, 4).T

    def _unshare(self, cached: list[int]) -> None:
        """Give each row a last page of its own, unless that page is full."""
        open_pages = [
            (table, count // PAGE_TOKENS)
            for table, count in zip(self._tables, cached, strict=True)
            if count % PAGE_TOKENS
        ]
        uses, copies = Counter(table[at] for table, at in open_pages), []
        for table, at in open_pages:
            if uses[shared := table[at]] > 1:
                uses[shared] -= 1
                (table[at],) = self.pool.take(1)
                copies.append((table[at].block, shared.block))
        if copies:
            targets, sources = torch.tensor(copies, device=self.pool.device).T
            for pages in self.pool.tensors():
                pages[targets] = pages[sources]


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
