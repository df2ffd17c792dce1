"""What one forward pass computes, described on the host.

A batch never changes once made, so a backend may recognise it by identity.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import index
from typing import NamedTuple

from graphcomp._errors import GraphcompError


@dataclass(frozen=True, eq=False)
class Batch:
    """Requests whose new tokens lie end to end in the model's input.

    New token j of request r has position `p = cached[r] + j`, and lives in block
    `block_tables[r][p // block_size]` at offset `p % block_size`.

    Attributes:
        block_tables: Each request's blocks, in order. Entries past its last token are ignored.
        cached: How many tokens of each request are in the cache already.
        new: How many tokens each request adds: 1 to decode, more to extend, 0 to sit idle.
        prefill: Says that a prompt is being read, even if one token at a time. Sparse backends stay dense.
        tokens: The sum of `new`.
    """

    block_tables: Sequence[Sequence[int]]
    cached: Sequence[int]
    new: Sequence[int]
    prefill: bool = field(default=False, kw_only=True)
    tokens: int = field(init=False)

    def __post_init__(self) -> None:
        try:
            tables = tuple(map(tuple, self.block_tables))
            cached, new = tuple(map(index, self.cached)), tuple(map(index, self.new))
        except TypeError as error:
            raise GraphcompError(
                f"A Batch takes a list of block lists and two lists of integers: {error}."
            ) from None
        if not len(tables) == len(cached) == len(new):
            raise GraphcompError(
                f"A Batch needs one entry per request in each list, got {len(tables)} block tables, "
                f"{len(cached)} cached lengths and {len(new)} new lengths."
            )
        if new and min(cached + new) < 0:
            raise GraphcompError(f"Lengths cannot be negative, got cached={cached} and new={new}.")
        self.__dict__.update(block_tables=tables, cached=cached, new=new, tokens=sum(new))


class Tables(NamedTuple):
    packed: list[int]  # the blocks that the batch touches, end to end
    starts: list[int]  # where each request's begin
    were_ints: bool  # in the batch. Others, such as views of a tensor, may change in place.


def pack_tables(batch: Batch, blocks: int, block_size: int) -> Tables:
    """Kernels trust the result, so this refuses a batch that does not fit a cache of this size."""
    packed: list[int] = []
    starts: list[int] = []
    for table, cached, new in zip(batch.block_tables, batch.cached, batch.new, strict=True):
        starts.append(len(packed))
        if new:
            needed = (cached + new - 1) // block_size + 1
            if len(table) < needed:
                raise GraphcompError(
                    f"Request {len(starts) - 1} has {cached + new} tokens, which take {needed} blocks of "
                    f"{block_size}, but its table has {len(table)}. Allocate more with KVCache.allocate."
                )
            packed += table[:needed]
    were_ints = set(map(type, packed)) <= {int}
    if not were_ints:
        try:
            packed = list(map(index, packed))
        except TypeError as error:
            raise GraphcompError(f"Block tables must hold integers: {error}.") from None
    if packed and (min(packed) < 0 or max(packed) >= blocks):
        stray = next(block for block in packed if not 0 <= block < blocks)
        raise GraphcompError(
            f"Block {stray} is outside the cache, whose blocks are 0 to {blocks - 1}. "
            "Take blocks from KVCache.allocate."
        )
    if len(set(packed)) < len(packed):
        _refuse_shared_writes(batch, packed, starts, block_size)
    return Tables(packed, starts, were_ints)


def _refuse_shared_writes(batch: Batch, packed: list[int], starts: list[int], block_size: int) -> None:
    uses = Counter(packed)
    for request, (start, end) in enumerate(zip(starts, [*starts[1:], len(packed)], strict=True)):
        for block in packed[start + batch.cached[request] // block_size : end]:
            if uses[block] > 1:
                raise GraphcompError(
                    f"Request {request} writes to block {block}, which appears {uses[block]} times in the "
                    "batch. Requests may share only blocks that an earlier batch has filled."
                )
