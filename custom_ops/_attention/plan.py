"""Divide a batch among the programs of the decode and extend kernels.

A *decode item* is one split of a request that adds one token. An *extend tile* is a run of a request's new
tokens. The kernels read both from one list of integers, the plan:

    header   the number of items, the number of tiles, where the tables begin
    items    each: row of q, cached tokens, start of the table, split, splits of this request
    tiles    each: row of q of the request's first token, cached tokens, start of the table, offset, tokens
    tables   every request's blocks, end to end

Requests with several splits come first, so an item's index also names its share of a small scratch buffer.
"""

import math
from array import array
from dataclasses import dataclass
from typing import Any

from graphcomp.custom_ops._attention.batch import Batch, pack_tables
from graphcomp.custom_ops._attention.cache import KVCache

HEADER = 3
FIELDS = 5
SPLIT_TOKENS = 256  # unless heads are wide, a shorter split saves less than merging it costs
MAX_DECODE_ROWS = 4096  # bounds how far past the plan's end an idle program reads
_GRAIN = 64  # splits are shared out by lengths this coarse, so that a plan lasts for many decode steps


@dataclass(slots=True)
class AttentionPlan:
    batch: Batch
    numbers: "array[int]"
    decode_only: bool
    grain: int  # tokens. A plan lasts while each length stays between two multiples of it.
    reuse_key: Any  # all that decides the plan besides the cached lengths, or None if it cannot be reused

    @property
    def items(self) -> int:
        return self.numbers[0]

    @property
    def tiles(self) -> int:
        return self.numbers[1]

    def update_lengths(self, batch: Batch) -> bool:
        """Become the very plan that `make_plan` would give, if only the cached lengths need to change."""
        if _reuse_key(batch, self.grain) != self.reuse_key:
            return False
        numbers, cached = self.numbers[:], batch.cached
        for item in range(HEADER, numbers[2], FIELDS):
            numbers[item + 1] = cached[numbers[item]]
        self.batch, self.numbers = batch, numbers
        return True


def make_plan(
    batch: Batch, cache: KVCache, splits: int, tile_tokens: int, split_tokens: int = SPLIT_TOKENS
) -> AttentionPlan:
    """Share `splits` decode items among long requests by length, and cut extends into tiles.

    A decode-only batch has fewer than `tokens + splits` items. Any other has at most `splits`: its short
    decode rows become one-token tiles, so that a graph for it launches few idle programs.
    """
    tables, starts, were_ints = pack_tables(batch, cache.blocks, cache.block_size)
    decode_only = batch.tokens == batch.new.count(1) <= MAX_DECODE_ROWS
    grain = math.gcd(_GRAIN, cache.block_size)  # within one, a request touches no new block
    *_, lengths = reuse_key = _reuse_key(batch, grain)
    requests = list(zip(batch.cached, batch.new, starts, lengths, strict=True))
    total = sum([length for _, new, _, length in requests if new == 1])
    # A request splits once it holds two fair shares, and more than one split's worth of tokens.
    long = max(split_tokens + 1, -(-2 * total // splits))

    split_items: list[int] = []
    whole_items: list[int] = []
    tiles: list[tuple[int, ...]] = []
    row = 0
    for cached, new, start, length in requests:
        if new == 1 and length >= long:
            count = min(length * splits // total, -(-length // split_tokens))
            for split in range(count):
                split_items += (row, cached, start, split, count)
        elif new and decode_only:
            whole_items += (row, cached, start, 0, 1)
        else:
            tiles += [
                (row, cached, start, at, min(tile_tokens, new - at)) for at in range(0, new, tile_tokens)
            ]
        row += new

    numbers = [(len(split_items) + len(whole_items)) // FIELDS, len(tiles), 0, *split_items, *whole_items]
    # Longest first, so that the kernel does not end on a few slow programs.
    for tile in sorted(tiles, key=lambda tile: -tile[1] - tile[3]):
        numbers += tile
    numbers[2] = len(numbers)
    is_reusable = were_ints and decode_only and batch.tokens == len(requests)  # so that row r is request r
    return AttentionPlan(
        batch, array("i", numbers + tables), decode_only, grain, reuse_key if is_reusable else None
    )


def _reuse_key(batch: Batch, grain: int) -> tuple[Any, Any, list[int]]:
    """The batch with each cached length rounded up to the end of its grain."""
    return batch.block_tables, batch.new, [cached | (grain - 1) for cached in batch.cached]
