"""The small kernels around the experts' products: route, sort the pairs into tiles, and add up.

A tile is up to `BM` pairs of one expert. How many there are is known only on the device, so grids are sized
for the most there can be. Nothing is added atomically, so results are the same from run to run.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """Wait for the kernel before, and let the next one get ready."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def route_kernel(
    logits: tl.tensor,  # [tokens, E]
    weights: tl.tensor,  # [tokens, TOP_K]
    ids: tl.tensor,  # [tokens, TOP_K]
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BE: tl.constexpr,  # at least E
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BE)
    logit = tl.load(logits + token * E + expert, expert < E, -float("inf")).to(tl.float32)
    # Integers in the floats' order. They reduce in one instruction, and give distinct ids even for NaN.
    TAKEN: tl.constexpr = -(2**31)
    bits = logit.to(tl.int32, bitcast=True)
    key = tl.where(logit != logit, 2**31 - 1, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    rank = tl.full((BE,), TOP_K, tl.int32)
    for place in range(TOP_K):
        is_next = expert == tl.min(tl.where(key == tl.max(key), expert, BE))
        rank, key = tl.where(is_next, place, rank), tl.where(is_next, TAKEN, key)
    is_kept, odds = rank < TOP_K, tl.exp(logit - tl.max(logit))
    total = tl.sum(tl.where(is_kept, odds, 0.0) if RENORMALIZE else odds)
    tl.store(weights + token * TOP_K + rank, odds / total, is_kept)
    tl.store(ids + token * TOP_K + rank, expert, is_kept)


@triton.jit(do_not_specialize=["span", "pairs", "tiles", "first"])
def sort_kernel(
    ids: tl.tensor,  # [pairs]
    real: tl.tensor,  # [1], or None: with `span`, see `RealRows`
    live_tokens: tl.tensor,  # [pairs / TOP_K]: whether the token is real
    live_pairs: tl.tensor,  # [pairs]: whether the pair's token is real, and its expert is held
    order: tl.tensor,  # [tiles, BM]: each tile's pairs, then -1
    owners: tl.tensor,  # [tiles]: each tile's expert, or -1
    span: tl.tensor,
    pairs: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    BE: tl.constexpr,  # at least E
    BM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each expert. Each counts all pairs itself, which spares a second launch."""
    follow(PDL)
    expert, step, m = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BM)
    end = pairs if real is None else tl.minimum(pairs, tl.load(real) * span * TOP_K)
    counts = tl.zeros((BE,), tl.int32)
    for at in range(0, pairs, BLOCK):
        pair = at + step
        owner = _owner(ids, pair, end, first, E)
        counts += tl.histogram(tl.maximum(owner, 0), BE, owner >= 0)
        if expert == 0:
            tl.store(live_pairs + pair, owner >= 0, pair < pairs)
            tl.store(live_tokens + pair // TOP_K, pair < end, (pair < pairs) & (pair % TOP_K == 0))
    needed = tl.cdiv(counts, BM)
    start = tl.sum(tl.where(tl.arange(0, BE) < expert, needed, 0))

    count = 0
    for at in range(0, end, BLOCK):
        is_mine = _owner(ids, at + step, end, first, E) == expert
        tl.store(order + start * BM + count + tl.cumsum(is_mine.to(tl.int32), 0) - 1, at + step, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    mine = tl.cdiv(count, BM)
    tl.store(order + start * BM + count + m, -1, count + m < mine * BM)
    for at in range(0, tiles - start if expert == E - 1 else mine, BLOCK):
        is_used = at + step < mine
        is_spare = (expert == E - 1) & (start + at + step < tiles)
        tl.store(owners + start + at + step, tl.where(is_used, expert, -1), is_used | is_spare)


@triton.jit
def _owner(ids: tl.tensor, pair: tl.tensor, end: tl.tensor, first: tl.tensor, E: tl.constexpr) -> tl.tensor:
    given = tl.load(ids + pair, pair < end, -1)
    return tl.where((given >= first) & (given - first < E), given - first, -1).to(tl.int32)


@triton.jit
def combine_kernel(
    results: tl.tensor,  # [tokens, TOP_K, H], unwritten where a pair is not live
    weights: tl.tensor,  # [tokens, TOP_K]
    live: tl.tensor,  # [tokens, TOP_K]
    out: tl.tensor,  # [tokens, H]
    factor: tl.tensor,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,  # at least TOP_K
    BH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    token, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BK)[:, None]
    pair, h = token * TOP_K + slot, tl.program_id(1) * BH + tl.arange(0, BH)
    is_live = tl.load(live + pair, slot < TOP_K, 0) != 0
    weight = tl.load(weights + pair, is_live, 0.0).to(tl.float32)
    result = tl.load(results + pair * H + h[None, :], is_live & (h < H)[None, :], 0.0).to(tl.float32)
    tl.store(out + token * H + h, tl.sum(result * weight, 0) * factor, h < H)
