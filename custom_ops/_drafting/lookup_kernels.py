"""The kernel of `lookup.py`: one program for each request, whose work grows with that request's text."""

import triton
import triton.language as tl
from torch import Tensor

from graphcomp._codegen.launch import launch
from graphcomp.custom_ops._device import padded
from graphcomp.custom_ops._drafting import records

LONGEST = tl.constexpr(records.LONGEST)
_TILE = 2048


def look_up(
    lengths: Tensor, following: Tensor, counts: Tensor, texts: Tensor, tables: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    proposals, matches = lengths.new_empty((len(lengths), steps)), lengths.new_empty(len(lengths))
    launch(
        _look_up_kernel,
        (len(lengths),),
        *(lengths.contiguous(), following.contiguous(), counts.contiguous()),
        *(texts, tables, proposals, matches, tables.stride(0)),
        PATH=following.shape[1],
        STEPS=steps,
        BLOCK=texts.shape[1],
        TILE=_TILE,
        num_warps=16,
    )
    return proposals, matches


@triton.jit(do_not_specialize=["table_stride"])
def _look_up_kernel(
    lengths: tl.tensor,  # [requests]
    following: tl.tensor,  # [requests, PATH]
    counts: tl.tensor,  # [requests]
    texts: tl.tensor,  # [blocks, BLOCK]
    tables: tl.tensor,  # [requests, pages]
    proposals: tl.tensor,  # [requests, STEPS]
    matches: tl.tensor,  # [requests]
    table_stride: tl.tensor,
    PATH: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, depth, step = tl.program_id(0), tl.arange(0, padded(PATH)), tl.arange(0, padded(STEPS))
    table = tables + request.to(tl.int64) * table_stride
    is_real = tl.load(table) >= 0
    first, count = tl.load(lengths + request).to(tl.int32) + 1, tl.load(counts + request).to(tl.int32)
    is_new = depth <= tl.where(is_real, count, -1)
    new = tl.load(following + request * PATH + depth, is_new)
    tl.store(texts + _slots(table, first + depth, is_new, BLOCK), new, is_new)
    tl.debug_barrier()  # other threads read those tokens

    last = tl.where(is_real, first + count, 0)
    longest, end = tl.zeros([], tl.int32), last - 1
    for start in range(0, last, TILE):
        # The candidates go back through the text together, and most drop out at their first token.
        position = start + tl.arange(0, TILE)
        is_match, back, latest = position < last, tl.zeros([], tl.int32), last
        while (latest >= 0) & (back < tl.minimum(last, LONGEST)):
            is_match &= position >= back
            wanted = tl.load(texts + _slots(table, last - back, is_real, BLOCK))
            is_match &= tl.load(texts + _slots(table, position - back, is_match, BLOCK), is_match) == wanted
            back, latest = back + 1, tl.max(tl.where(is_match, position, -1))
            is_best = (latest >= 0) & (back >= longest)
            longest, end = tl.where(is_best, back, longest), tl.where(is_best, latest, end)

    is_proposed = step < tl.where(is_real, STEPS, 0)
    slots = _slots(table, end + 1 + step % (last - end), is_proposed, BLOCK)
    tl.store(proposals + request * STEPS + step, tl.load(texts + slots, is_proposed, 0), step < STEPS)
    tl.store(matches + request, longest)


@triton.jit
def _slots(table: tl.tensor, position: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(table + position // BLOCK, live, 0).to(tl.int64) * BLOCK + position % BLOCK
