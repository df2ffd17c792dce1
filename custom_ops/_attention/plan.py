"""Divide a batch among the programs of the decode and extend kernels.

The plan is one list of integers, as long as the batch needs and no longer:

    header   decode items, extend tiles, where the tables begin
    items    row of q, cached tokens, start of the table, split, splits of this request
    tiles    row of q of the request's first token, cached tokens, start of the table, offset, tokens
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
SPLIT_TOKENS = 256  # a shorter split saves less than merging it costs
MAX_DECODE_ROWS = 4096  # bounds how far past the plan's end an idle program reads
_GRAIN = 64  # splits are shared out by lengths this coarse, so that a plan lasts for many decode steps


@dataclass(slots=True)
class Plan:
    batch: Batch
    words: "array[int]"
    decode_only: bool
    grain: int
    outline: Any  # all that decides the words besides the cached lengths, or None if they cannot be reused

    @property
    def items(self) -> int:
        return self.words[0]

    @property
    def tiles(self) -> int:
        return self.words[1]

    def move_to(self, batch: Batch) -> bool:
        """Become the very plan that `make_plan` would give, if only the cached lengths need to change."""
        if _outline(batch, self.grain) != self.outline:
            return False
        words, cached = self.words[:], batch.cached
        for item in range(HEADER, words[2], FIELDS):
            words[item + 1] = cached[words[item]]
        self.batch, self.words = batch, words
        return True


def make_plan(batch: Batch, cache: KVCache, splits: int, tile_tokens: int) -> Plan:
    """Share `splits` decode items among long requests by length, and cut extends into tiles.

    A decode-only batch has fewer than `tokens + splits` items. Any other has at most `splits`: its short
    decode rows become one-token tiles, so that a graph for it launches few idle programs.
    """
    tables, starts, were_ints = pack_tables(batch, cache.blocks, cache.block_size)
    decode_only = batch.tokens == batch.new.count(1) <= MAX_DECODE_ROWS
    grain = math.gcd(_GRAIN, cache.block_size)  # within one, a request touches no new block
    *_, lengths = outline = _outline(batch, grain)
    requests = list(zip(batch.cached, batch.new, starts, lengths, strict=True))
    total = sum([length for _, new, _, length in requests if new == 1])
    # A request splits once it holds two fair shares, and more than one split's worth of tokens.
    long = max(SPLIT_TOKENS + 1, -(-2 * total // splits))

    split_items: list[int] = []
    whole_items: list[int] = []
    tiles: list[tuple[int, ...]] = []
    row = 0
    for cached, new, start, length in requests:
        if new == 1 and length >= long:
            count = min(length * splits // total, -(-length // SPLIT_TOKENS))
            for split in range(count):
                split_items += (row, cached, start, split, count)
        elif new and decode_only:
            whole_items += (row, cached, start, 0, 1)
        else:
            tiles += [
                (row, cached, start, at, min(tile_tokens, new - at)) for at in range(0, new, tile_tokens)
            ]
        row += new

    words = [(len(split_items) + len(whole_items)) // FIELDS, len(tiles), 0, *split_items, *whole_items]
    # Longest first, so that the kernel does not end on a few slow programs.
    for tile in sorted(tiles, key=lambda tile: -tile[1] - tile[3]):
        words += tile
    words[2] = len(words)
    lasts = were_ints and decode_only and batch.tokens == len(requests)  # so that row r is request r
    return Plan(batch, array("i", words + tables), decode_only, grain, outline if lasts else None)


def _outline(batch: Batch, grain: int) -> tuple[Any, Any, list[int]]:
    """The batch with each cached length rounded up to the end of its grain."""
    return batch.block_tables, batch.new, [cached | (grain - 1) for cached in batch.cached]
