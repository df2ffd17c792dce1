"""Divide a batch among the programs of the decode and extend kernels.

The plan is one list of integers, as long as the batch needs and no longer:

    header   decode items, extend tiles, where the tables begin
    items    row of q, cached tokens, start of the table, split, splits of this request
    tiles    row of q of the request's first token, cached tokens, start of the table, offset, tokens
    tables   every request's blocks, end to end

Requests with several splits come first, so an item's index also names its share of a small scratch buffer.
"""

from typing import NamedTuple

from graphcomp.custom_ops._batch import Batch, pack_tables
from graphcomp.custom_ops._cache import KVCache

HEADER = 3
FIELDS = 5
SPLIT_TOKENS = 256  # a shorter split saves less than merging it costs
MAX_DECODE_ROWS = 4096  # bounds how far past the plan's end an idle program reads


class Plan(NamedTuple):
    batch: Batch
    words: list[int]
    decode_only: bool

    @property
    def items(self) -> int:
        return self.words[0]

    @property
    def tiles(self) -> int:
        return self.words[1]


def make_plan(batch: Batch, cache: KVCache, splits: int, tile_tokens: int) -> Plan:
    """Share `splits` decode items among long requests by length, and cut extends into tiles.

    A decode-only batch has fewer than `tokens + splits` items. Any other has at most `splits`: its short
    decode rows become one-token tiles, so that a graph for it launches few idle programs.
    """
    tables, starts = pack_tables(batch, cache.blocks, cache.block_size)
    decode_only = batch.tokens == batch.new.count(1) <= MAX_DECODE_ROWS
    requests = list(zip(batch.cached, batch.new, starts, strict=True))
    total = sum([cached for cached, new, _ in requests if new == 1])
    # A request splits once it holds two fair shares, and more than one split's worth of tokens.
    long = max(SPLIT_TOKENS + 1, -(-2 * total // splits))

    split_items: list[int] = []
    whole_items: list[int] = []
    tiles: list[tuple[int, ...]] = []
    row = 0
    for cached, new, start in requests:
        if new == 1 and cached >= long:
            count = min(cached * splits // total, -(-cached // SPLIT_TOKENS))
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
    return Plan(batch, words + tables, decode_only)
