"""Device functions that all attention kernels share: paged loads, the settings, and the online softmax.

`SETTINGS` is a layer's `AttentionSettings`. Scores are kept in base 2, for `exp2`. A token that must not be
seen is masked twice: in the scores, and at the load, because 0 * NaN is NaN.

With programmatic dependent launch (`PDL`), a kernel starts while the one before it still runs, and
`gdc_wait()` blocks until that has finished. Comments call this "the wait".
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._attention import plan
from graphcomp.custom_ops._device import LOG2_E, LOWEST, padded

HEADER = tl.constexpr(plan.HEADER)
FIELDS = tl.constexpr(plan.FIELDS)
SPLIT_TOKENS = tl.constexpr(plan.SPLIT_TOKENS)
MAX_POSITION = tl.constexpr(2**30)  # a larger constant would turn the arithmetic on positions into int64


@triton.jit
def read_entry(plan: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """The fields of a decode item or an extend tile, as `plan.py` lists them."""
    entry = plan + HEADER + index * FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def load_rows(rows: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    # rows: [n] pointers, live: [n] or None -> [n, padded(SIZE)], zero where dead
    channel = tl.arange(0, padded(SIZE))[None, :]
    if live is None and padded(SIZE) == SIZE:
        tile = tl.load(rows[:, None] + channel)
    elif live is None:
        tile = tl.load(rows[:, None] + channel, channel < SIZE, 0.0)
    else:
        tile = tl.load(rows[:, None] + channel, live[:, None] & (channel < SIZE), 0.0)
    return tile


@triton.jit
def store_rows(rows: tl.tensor, tile: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> None:
    channel = tl.arange(0, padded(SIZE))[None, :]
    tl.store(rows[:, None] + channel, tile, live[:, None] & (channel < SIZE))


@triton.jit
def slots(
    table: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Rows of the cache, seen as `[blocks * KV_HEADS * BLOCK, size]`. Their offsets outgrow int32."""
    block = tl.load(table + position // BLOCK, live, 0).to(tl.int64)
    return (block * KV_HEADS + kv_head) * BLOCK + position % BLOCK


@triton.jit
def tile_slots(
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The slots of `TILE` positions from `start`, which is a multiple of `TILE`."""
    if BLOCK % TILE == 0:  # the tile lies in one block
        slot = slots(table, start, start < end, kv_head, KV_HEADS, BLOCK) + tl.arange(0, TILE)
    else:
        position = start + tl.arange(0, TILE)
        slot = slots(table, position, position < end, kv_head, KV_HEADS, BLOCK)
    return slot


@triton.jit
def oldest_seen(position: tl.tensor, SETTINGS: tl.constexpr) -> tl.tensor:
    """`AttentionSettings.oldest_seen`. The dense kernels load nothing from before it."""
    oldest = tl.zeros_like(position)
    if SETTINGS.window is not None:
        oldest = tl.maximum(oldest, position - min(SETTINGS.window, MAX_POSITION) + 1)
    if SETTINGS.chunk is not None:
        oldest = tl.maximum(oldest, position - position % min(SETTINGS.chunk, MAX_POSITION))
    return oldest


@triton.jit
def cap_scores(scores: tl.tensor, SETTINGS: tl.constexpr) -> tl.tensor:
    """Cap scores that the scale has yet to multiply, so that it can join the exponent's multiply-add."""
    SCALE: tl.constexpr = SETTINGS.scale
    CAP: tl.constexpr = SETTINGS.logit_cap
    if CAP is not None:
        decay = tl.exp2(tl.abs(scores) * (-2 * LOG2_E * SCALE / CAP))
        scores = tl.where(scores < 0, decay - 1, 1 - decay) / (1 + decay) * (CAP / SCALE)
    return scores


@triton.jit
def empty_state(ROWS: tl.constexpr, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Per row: the highest score, the sum of the weights, and the weighted sum of the values."""
    top = tl.full([ROWS], LOWEST, tl.float32)
    return top, tl.zeros_like(top), tl.zeros([ROWS, padded(V)], tl.float32)


@triton.jit
def attend_tile(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    visible: tl.tensor,
    SETTINGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax."""
    # q: [m, qk], k: [n, qk], v: [n, v], visible: [m or 1, n] or None; state: [m], [m], [m, v]
    top, total, weighted = state
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    top, total, weights, decay = weigh(top, total, scores, visible, SETTINGS)
    return top, total, tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")


@triton.jit
def weigh(
    top: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    visible: tl.tensor,
    SETTINGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The new top and total, the weights of this tile, and the factor by which all earlier ones shrink."""
    scores = cap_scores(scores, SETTINGS)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * (SETTINGS.scale * LOG2_E))
    weights = tl.exp2(scores * (SETTINGS.scale * LOG2_E) - new_top[:, None])
    decay = tl.exp2(top - new_top)
    return new_top, total * decay + tl.sum(weights, 1), weights, decay


@triton.jit
def score_one(q: tl.tensor, key: tl.tensor, QK: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    # q: [m, qk], key: [1, qk] -> [m, 1], or that repeated to [m, v]
    if q.dtype == tl.float32 or max(QK, V) > 256:  # for wide heads the product below is too large
        score = tl.sum(q.to(tl.float32) * key.to(tl.float32), 1, keep_dims=True)
    else:  # tensor cores give the score once per output channel, which spares a sum across warps
        score = tl.dot(q, tl.broadcast_to(tl.trans(key), [padded(QK), padded(V)]))
    return score


@triton.jit
def add_sinks(state: tl.tuple, sinks: tl.tensor) -> tuple[tl.tensor, ...]:
    """Count one more score in each row, which is neither scaled nor capped, and has no value."""
    top, total, weighted = state
    score = sinks.to(tl.float32) * LOG2_E
    new_top = tl.maximum(top, score)
    decay = tl.exp2(top - new_top)
    return new_top, total * decay + tl.exp2(score - new_top), weighted * decay[:, None]


@triton.jit
def share_of(
    start: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    TILE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This split's positions, and how many splits have any. A window or a mask may leave some idle."""
    wanted = tl.maximum(tl.minimum(splits, tl.cdiv(end - start, SPLIT)), 1)
    length = tl.maximum(tl.cdiv(tl.cdiv(end - start, TILE), wanted), 1) * TILE
    active = tl.maximum(tl.cdiv(end - start, length), 1)
    return start + split * length, tl.minimum(start + (split + 1) * length, end), active


@triton.jit
def merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    active: tl.tensor,
    HEADS: tl.constexpr,
    PACK: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Combine the splits in their own order, so the bits do not depend on which arrived last."""
    ROWS: tl.constexpr = triton.next_power_of_2(PACK)
    # The splits whose loads are in flight together.
    STEP: tl.constexpr = max(1, min(8, 4096 // (ROWS * padded(V))))
    head, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(V))[None, :]
    top = tl.full([ROWS, 1], LOWEST, tl.float32)
    total, weighted = tl.zeros_like(top), tl.zeros([ROWS, padded(V)], tl.float32)
    for at in range(0, active, STEP):
        for step in tl.static_range(STEP):
            live = head < tl.where(at + step < active, PACK, 0)
            row = (at + step) * HEADS + head
            # Other multiprocessors wrote these, so they are read past the L1 cache.
            log = tl.load(log_totals + row, live, LOWEST, cache_modifier=".cg")
            part = tl.load(partials + row * V + channel, live & (channel < V), 0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, log)
            decay, weight = tl.exp2(top - new_top), tl.exp2(log - new_top)
            top, total, weighted = new_top, total * decay + weight, weighted * decay + weight * part
    tl.store(out + head * V + channel, weighted * (1 / total), (head < PACK) & (channel < V))
