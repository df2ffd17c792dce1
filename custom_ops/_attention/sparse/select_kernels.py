"""Store labels, score every token by its label, and pick the best for each (request, KV head) pair.

The references are `write` and `select` in `reference.py`. The selection is exact, and uses no atomics. The
plan was final before its copy to the device ended, so it is read before `gdc_wait`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._attention.kernels.tiles import load_rows, slots, store_rows, tile_slots
from graphcomp.custom_ops._attention.sparse import step
from graphcomp.custom_ops._device import padded
from graphcomp.custom_ops._sampling.bits import from_rank, to_rank

NEWEST = tl.constexpr(step.NEWEST)
NO_RANK = tl.constexpr(-(2**31))  # below that of every float
GUESSES = tl.constexpr(20)  # passes that interpolate. Halving, which ends within 32 more, then takes over.
UNROLL = tl.constexpr(7)  # tiles whose loads are in flight together


@triton.jit
def write_kernel(
    k: tl.tensor,  # [rows, KV_HEADS * QK]
    v: tl.tensor,  # [rows, KV_HEADS * V]
    plan: tl.tensor,
    channels: tl.tensor,  # [KV_HEADS, C]
    labels: tl.tensor,  # [blocks, KV_HEADS, BLOCK, C]
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, QK], or None
    values: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    real = token < tl.load(plan)
    place = tl.load(plan + 1 + token, real, 0).to(tl.int64)
    head = tl.arange(0, padded(KV_HEADS))
    live = head < tl.where(real, KV_HEADS, 0)
    row = (place // BLOCK * KV_HEADS + head) * BLOCK + place % BLOCK
    channel = load_rows(channels + head * C, live, C)
    if PDL:
        gdc_wait()
    key = k + token * k_stride + head * QK
    store_rows(labels + row * C, tl.load(key[:, None] + channel, live[:, None]), live, C)
    if keys is not None:
        store_rows(keys + row * QK, load_rows(key, live, QK), live, QK)
        store_rows(values + row * V, load_rows(v + token * v_stride + head * V, live, V), live, V)


@triton.jit
def _read_pair(plan: tl.tensor, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's request and head, its cached length (-1 for padding), table, and first score."""
    request, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    tokens = tl.load(plan)
    entry = plan + 1 + tokens + 2 * request
    cached, start = tl.load(entry, request < tokens, -1), tl.load(entry + 1, request < tokens, 0)
    first = (start.to(tl.int64) * KV_HEADS + head * (cached // BLOCK + 1)) * BLOCK
    return request.to(tl.int64), head, cached, plan + 1 + 3 * tokens + start, first


@triton.jit
def score_kernel(
    q: tl.tensor,  # [rows, KV_HEADS * GROUP * QK]
    k: tl.tensor,  # [rows, KV_HEADS * QK]
    plan: tl.tensor,
    channels: tl.tensor,
    labels: tl.tensor,
    ranks: tl.tensor,  # every pair's scores, as integers in the same order
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QK: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    request, head, cached, table, first = _read_pair(plan, KV_HEADS, BLOCK)
    column = tl.arange(0, padded(C))
    channel = tl.load(channels + head * C + column, column < C, 0)
    if PDL:
        gdc_wait()
    start, end = _share(cached + 1, TILE)
    if start >= end:
        return

    # The group's heads repeat to fill the tile, which leaves their maximum as it is.
    member = head * GROUP + tl.arange(0, padded(GROUP)) % GROUP
    query = tl.load(
        q + request * q_stride + member[None, :] * QK + channel[:, None], column[:, None] < C, 0.0
    )
    for at in range(start, end, TILE):
        position = at + tl.arange(0, TILE)
        row = tile_slots(table, at, cached, head, KV_HEADS, BLOCK, TILE)
        tile = load_rows(labels + row * C, position < cached, C)
        tl.store(ranks + first + position, _best(tile, query), position < cached)
    if end > cached:
        newest = tl.load(k + request * k_stride + head * QK + channel, column < C, 0.0)
        same = tl.broadcast_to(newest[None, :], [16, padded(C)])
        tl.store(ranks + first + cached, tl.max(_best(same, query)))


@triton.jit
def _best(labels: tl.tensor, query: tl.tensor) -> tl.tensor:
    # labels: [tokens, channels], query: [channels, heads] -> [tokens]
    scores = tl.max(tl.dot(labels, query, input_precision="ieee"), 1)
    return to_rank(tl.where(scores != scores, float("inf"), scores))


@triton.jit
def select_kernel(
    ranks: tl.tensor,
    plan: tl.tensor,
    chosen: tl.tensor,  # [rows * KV_HEADS, COUNT]
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,  # below 2**15, so that two counts share an integer
    PDL: tl.constexpr,
) -> None:
    """A pair's programs all find the same cutoff score, so they need no barrier. Each lists a share."""
    if PDL:
        gdc_launch_dependents()
    _, head, cached, table, first = _read_pair(plan, KV_HEADS, BLOCK)
    if PDL:
        gdc_wait()
    start, end = _share(cached + 1, TILE)
    if start >= end:
        return
    ranks += first
    chosen += tl.program_id(0).to(tl.int64) * COUNT
    low, high, surely = _bracket(ranks, cached + 1, COUNT, TILE)

    # All from `high` up are taken, and the first of those from `low` up fill the places that remain.
    spare, none = COUNT - surely, tl.zeros([TILE], tl.int32)
    above = _count(ranks, start, high, none, TILE)
    tied = _count(ranks, start, low, none, TILE) - above
    first_place = above + tl.minimum(tied, spare)
    for at in range(start, end, TILE):
        rank = _load_ranks(ranks, at, end, TILE)
        flags = tl.where(rank >= high, 1, tl.where(rank >= low, 1 << 16, 0))
        before = tl.cumsum(flags, 0) - flags
        tied_before = tied + (before >> 16)
        place = above + (before & 0xFFFF) + tl.minimum(tied_before, spare)
        taken = (rank >= high) | ((rank >= low) & (tied_before < spare))
        tl.store(chosen + place, at + tl.arange(0, TILE), taken)
        total = tl.sum(flags)
        above, tied = above + (total & 0xFFFF), tied + (total >> 16)
    tl.debug_barrier()

    end_place = above + tl.minimum(tied, spare)
    for at in range(first_place, end_place, TILE // 4):
        place = at + tl.arange(0, TILE // 4)
        position = tl.load(chosen + place, place < end_place, 0)
        row = slots(table, position, place < end_place, head, KV_HEADS, BLOCK).to(tl.int32)
        tl.debug_barrier()  # threads may hold copies of one entry, and all must read it before it changes
        tl.store(chosen + place, tl.where(position == cached, NEWEST, row), place < end_place)


@triton.jit
def _bracket(
    ranks: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Bounds between which the cut falls, and how many reach the higher: fewer than `COUNT`.

    Either exactly `COUNT` reach the lower, or all between the two are equal.
    """
    # Arithmetic bounds a pass, so the part-filled tile stays in registers and the others need no mask.
    whole = length // TILE * TILE
    last = _load_ranks(ranks, whole, length, TILE)
    lowest, highest = tl.where(last == NO_RANK, 2**31 - 1, last), last
    for at in tl.range(0, whole, TILE, loop_unroll_factor=UNROLL):
        rank = tl.load(ranks + at + tl.arange(0, TILE))
        lowest, highest = tl.minimum(lowest, rank), tl.maximum(highest, rank)
    low, high = tl.min(lowest), tl.max(highest) + 1
    reach_low, reach_high, passes = length, 0, 0
    while (reach_low > COUNT) & (low + 1 < high):
        # Counts fall off about exponentially with the score, so the guess interpolates their logarithms.
        top = tl.log2(reach_low + 0.5)
        share = (top - tl.log2(COUNT + 0.5)) / (top - tl.log2(reach_high + 0.5))
        share = tl.minimum(tl.maximum(share, 0.02), 0.98)
        guess = to_rank(from_rank(low) * (1 - share) + from_rank(high) * share)
        middle = (low & high) + ((low ^ high) >> 1)  # which cannot overflow
        pivot = tl.where((guess > low) & (guess < high) & (passes < GUESSES), guess, middle)
        reach = _count(ranks, whole, pivot, (last >= pivot).to(tl.int32), TILE)
        if reach >= COUNT:
            low, reach_low = pivot, reach
        else:
            high, reach_high = pivot, reach
        passes += 1
    return low, high, reach_high


@triton.jit
def _count(
    ranks: tl.tensor,
    end: tl.tensor,
    pivot: tl.tensor,
    counts: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The sum of `counts`, and how many reach `pivot` in the whole tiles before `end`."""
    for at in tl.range(0, end, TILE, loop_unroll_factor=UNROLL):
        counts += (tl.load(ranks + at + tl.arange(0, TILE)) >= pivot).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _share(length: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's positions of its pair. They start at a multiple of `TILE`, and may be none."""
    share = tl.cdiv(tl.cdiv(length, TILE), tl.num_programs(1)) * TILE
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, length)


@triton.jit
def _load_ranks(ranks: tl.tensor, at: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    position = at + tl.arange(0, TILE)
    # A mask that is constant over 16 entries lets a thread load several at once. The buffer has the slack.
    rank = tl.load(ranks + position, position < tl.cdiv(length, 16) * 16)
    return tl.where(position < length, rank, NO_RANK)
