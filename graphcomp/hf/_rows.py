"""The rows of a left-padded batch, laid out in KV pages.

A page is an object, so it goes back to the pool once no row refers to it. Rows of one batch may share pages,
as beams do, and a row copies a shared page before it writes to it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from graphcomp.hf._slots import RowSlots
from graphcomp.models._engine.pool import PAGE_TOKENS, PagePool


class Page:
    __slots__ = ("_pool", "block")

    def __init__(self, pool: PagePool, block: int) -> None:
        self._pool, self.block = pool, block

    def __del__(self) -> None:
        self._pool.give_back_later(self.block)


class PagedRows:
    """All rows have `length` columns. Row r holds tokens from column `starts[r]` on, and padding before."""

    def __init__(self, pool: PagePool, count: int) -> None:
        self.pool, self.length, self.starts = pool, 0, [0] * count
        self.shortest = 0  # a crop to less would need tokens that a sliding window has dropped
        self._tables: list[list[Page]] = [[] for _ in range(count)]
        self._may_share = False
        self.slots = RowSlots(pool, count) if pool.slots else None

    @property
    def layer_ids(self) -> list[int]:
        return list(self.pool.cache.layers)

    @property
    def lengths(self) -> list[int]:
        """Without the padding."""
        return [self.length - start for start in self.starts]

    def plan(self, length: int, starts: Sequence[int]) -> tuple[list[list[int]], list[int], list[int]]:
        """Find pages for the columns up to `length`, and give each row's pages, cached tokens and new ones.

        The new columns count only once `length` and `starts` are set.
        """
        cached = self.lengths
        totals = [length - start for start in starts]
        if self._may_share:
            self._unshare(cached)
        lacking = [max(0, _pages(n) - len(table)) for n, table in zip(totals, self._tables, strict=True)]
        if any(lacking):
            fresh = self._take(sum(lacking))
            for table, count in zip(self._tables, lacking, strict=True):
                table += [fresh.pop() for _ in range(count)]
        new = [total - old for total, old in zip(totals, cached, strict=True)]
        return [[page.block for page in table] for table in self._tables], cached, new

    def select(self, rows: Sequence[int]) -> None:
        self.starts = [self.starts[row] for row in rows]
        self._tables = [list(self._tables[row]) for row in rows]
        self.crop(self.length)
        self._may_share = True
        if self.slots:
            self.slots.select(rows)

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

    def write(self, tensors: Sequence[Tensor], length: int, starts: Sequence[int]) -> None:
        """The reverse of `read`, into empty rows. A window's tensors may hold only the last columns."""
        self.plan(length, starts)
        self.length, self.starts = length, list(starts)
        slots = {length: self._slots()}  # by the number of columns kept
        for pages, dense in zip(self.pool.tensors(), tensors, strict=True):
            if (kept := dense.shape[2]) not in slots:
                self.shortest, slots[kept] = length, slots[length][:, slots[length][1] >= length - kept]
            rows, columns, blocks, offsets = slots[kept]
            pages[blocks, :, offsets] = dense[rows, :, columns - (length - kept)].to(pages.dtype)

    def _take(self, count: int) -> list[Page]:
        if count > self.pool.free_pages:
            self.pool.grow(count)
        return [Page(self.pool, block) for block in self.pool.take(count)]

    def _slots(self) -> Tensor:
        slots = [
            (row, start + at, table[at // PAGE_TOKENS].block, at % PAGE_TOKENS)
            for row, (start, table) in enumerate(zip(self.starts, self._tables, strict=True))
            for at in range(self.length - start)
        ]
        return torch.tensor(slots, dtype=torch.int64, device=self.pool.cache.device).view(-1, 4).T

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
                (table[at],) = self._take(1)
                copies.append((table[at].block, shared.block))
        if copies:
            targets, sources = torch.tensor(copies, device=self.pool.cache.device).T
            for pages in self.pool.tensors():
                pages[targets] = pages[sources]


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
