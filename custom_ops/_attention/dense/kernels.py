"""The kernels of dense attention: one reads a mask into a plan, and one attends by that plan.

As in the paged decode kernel, a program serves one query token and `PACK` heads that share a KV head, a long
row is split among several programs, and the last to finish merges their results. The splits share only the
span that the mask leaves, so a cache's unused length costs nothing. A masked slot is never read.

New rows come from their own tensors, and the plan masks their slots. So no program reads what another writes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._attention.dense import operands
from graphcomp.custom_ops._attention.dense.operands import Plan
from graphcomp.custom_ops._attention.kernels.arguments import SplitScratch
from graphcomp.custom_ops._attention.kernels.tiles import (
    empty_state,
    load_rows,
    merge_splits,
    score_one,
    share_of,
    store_rows,
    weigh,
)
from graphcomp.custom_ops._device import LOG2_E, padded

NEW = tl.constexpr(operands.MAX_NEW)
MASKED_GAP = tl.constexpr(operands.MASKED_GAP)
MASKED = tl.constexpr(float("-inf"))


class Heads(NamedTuple):
    data: Any  # [batch, heads, rows, size]
    batch_stride: Any
    head_stride: Any
    row_stride: Any


@triton.jit(do_not_specialize=["count"])
def plan_kernel(
    mask: tl.tensor,  # [batch, heads, tokens, length]
    mask_strides: tl.tuple,
    positions: tl.tensor,  # [batch or 1, count], or None
    position_strides: tl.tuple,
    plan: Plan,
    length: tl.tensor,
    count: tl.tensor,
    STEP: tl.constexpr,  # the mask's last stride
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    batch = tl.program_id(2).to(tl.int64)
    row = (batch * tl.num_programs(1) + head) * tl.num_programs(0) + token
    source = mask + batch * mask_strides[0] + head * mask_strides[1] + token * mask_strides[2]
    biases = plan.biases + row * length

    highest = tl.full([BLOCK], MASKED, tl.float32)
    for at in range(0, length, BLOCK):
        slot = at + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, _read_mask(source + slot * STEP, slot < length, None))
    peak = tl.max(highest)
    peak = tl.where(peak == MASKED, 0.0, peak)
    tl.store(plan.peaks + row, peak)

    starts, ends = tl.zeros([BLOCK], tl.int32) + length, tl.zeros([BLOCK], tl.int32)
    for at in range(0, length, BLOCK):
        slot = at + tl.arange(0, BLOCK)
        bias = _read_mask(source + slot * STEP, slot < length, peak)
        tl.store(biases + slot, bias, slot < length)
        starts = tl.where(bias != MASKED, tl.minimum(starts, slot), starts)
        ends = tl.where(bias != MASKED, slot + 1, ends)
    end = tl.max(ends)
    tl.store(plan.spans + 2 * row, tl.minimum(tl.min(starts), end))
    tl.store(plan.spans + 2 * row + 1, end)

    if positions is not None:
        new = tl.arange(0, NEW)
        place = tl.load(
            positions + batch * position_strides[0] + new * position_strides[1], new < count, length
        )
        place = tl.where(place < 0, place + length, place)
        is_later = (place[None, :] == place[:, None]) & (new[None, :] > new[:, None])
        is_kept = (place >= 0) & (place < length) & (tl.max(is_later.to(tl.int32), 1) == 0)  # the last wins
        tl.store(plan.new_slots + row * NEW + new, tl.where(is_kept, place, -1))
        tl.store(plan.new_biases + row * NEW + new, _read_mask(source + place * STEP, is_kept, peak))
        tl.debug_barrier()  # other threads have stored to these slots
        tl.store(biases + place, MASKED, is_kept)


@triton.jit
def _read_mask(slots: tl.tensor, live: tl.tensor, peak: tl.tensor) -> tl.tensor:
    entry = tl.load(slots, live, 0)
    if entry.dtype == tl.int1:
        bias = tl.where(live & entry, 0.0, MASKED)
    else:
        bias = tl.where(live, entry.to(tl.float32), MASKED)
    if peak is not None:
        bias = tl.where(bias - peak < -MASKED_GAP, MASKED, bias)
    return bias


@triton.jit(do_not_specialize=["tokens", "length"])
def dense_kernel(
    out: tl.tensor,  # [batch, tokens, HEADS, V]
    q: Heads,
    keys: Heads,
    values: Heads,
    new_keys: Heads,  # or None
    new_values: Heads,
    plan: Plan,  # or None
    plan_strides: tl.tuple,  # in rows of the plan, by batch, head and token
    scratch: SplitScratch,  # each [batch * tokens, splits, HEADS, ...], uninitialised
    tokens: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PACK: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    STEPS: tl.constexpr,  # the row strides of the keys and values, which as constants spare many registers
    COUNT: tl.constexpr,  # of new rows
    SPLIT: tl.constexpr,  # tokens up to which a row is not split
    FIRST: tl.constexpr,  # slots loaded before the wait
    TILE: tl.constexpr,
    SCALED: tl.constexpr,  # the settings for scores that have their scale, which must come before the bias
    SAVE: tl.constexpr,
    SAFE: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL and not PREFETCH:
        gdc_wait()
    row, first_head = tl.program_id(0) // (HEADS // PACK), tl.program_id(0) % (HEADS // PACK) * PACK
    split, splits = tl.program_id(1), tl.num_programs(1)
    batch, token, kv_head = row // tokens, row % tokens, first_head // (HEADS // KV_HEADS)
    if plan is None:
        biases, peak, first, last = None, 0.0, tl.zeros_like(split), length
    else:
        entry = (batch * plan_strides[0] + first_head * plan_strides[1] + token * plan_strides[2]).to(
            tl.int64
        )
        biases, peak = plan.biases + entry * length, tl.load(plan.peaks + entry)
        first, last = tl.load(plan.spans + 2 * entry), tl.load(plan.spans + 2 * entry + 1)
    start, end, active = share_of(first, last, split, splits, TILE, SPLIT)
    if split >= active:  # never the first split, so some program waits
        return

    cached_keys, cached_values = _head(keys, batch, kv_head), _head(values, batch, kv_head)
    first_bias = _load_bias(biases, start + tl.arange(0, FIRST), end)
    first_keys = _load_tile(cached_keys, start, first_bias, STEPS[0], QK)
    first_values = _load_tile(cached_values, start, first_bias, STEPS[1], V)
    new_slots: tl.tuple = ()
    new_biases: tl.tuple = ()
    for new in tl.static_range(COUNT):  # which only the first split counts
        new_slots += (tl.load(plan.new_slots + entry * NEW + new, split == 0, -1),)
        new_biases += (tl.load(plan.new_biases + entry * NEW + new, split == 0, MASKED),)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

    head, own = first_head + tl.arange(0, padded(PACK)), kv_head + tl.arange(0, 1)
    is_head = tl.arange(0, padded(PACK)) < PACK
    found = look(scratch.arrivals + tl.program_id(0))
    new_rows: tl.tuple = ()
    for new in tl.static_range(COUNT):
        key = load_rows(_head(new_keys, batch, own) + new * new_keys.row_stride, None, QK)
        new_rows += ((key, load_rows(_head(new_values, batch, own) + new * new_values.row_stride, None, V)),)
    # The query comes last: it passes through shared memory, and later loads would wait for that.
    query = load_rows(_head(q, batch, head) + token * q.row_stride, is_head, QK)

    state = _attend(
        empty_state(padded(PACK), V), query, first_keys, first_values, first_bias, peak, scale, SCALED
    )
    if start + FIRST < end:  # even an empty loop would pay for filling its pipeline
        for at in range(start + FIRST, end, TILE):
            bias = _load_bias(biases, at + tl.arange(0, TILE), end)
            tile_keys = _load_tile(cached_keys, at, bias, STEPS[0], QK)
            tile_values = _load_tile(cached_values, at, bias, STEPS[1], V)
            state = _attend(state, query, tile_keys, tile_values, bias, peak, scale, SCALED)
    top, total, weighted = state[0][:, None], state[1][:, None], state[2]
    for new in tl.static_range(COUNT):
        key, value = new_rows[new]
        is_seen = new_biases[new] != MASKED
        score = ((score_one(query, key, QK, V) * scale + new_biases[new]) - peak) * LOG2_E
        score = tl.where(is_seen, score, MASKED)
        new_top = tl.maximum(top, score)
        old, fresh = tl.exp2(top - new_top), tl.exp2(score - new_top)
        top, total = new_top, total * old + fresh
        weighted = weighted * old + fresh * tl.where(is_seen, value.to(tl.float32), 0.0)
        if SAVE and (token == 0) & (first_head == kv_head * (HEADS // KV_HEADS)):  # one program a KV head
            slot = new_slots[new].to(tl.int64) + tl.arange(0, 1)
            store_rows(cached_keys + slot * STEPS[0], key, slot >= 0, QK)
            store_rows(cached_values + slot * STEPS[1], value, slot >= 0, V)

    total = tl.where(total == 0, 1.0, total)  # the mask may leave a split nothing; its top is then LOWEST
    result = weighted / total
    if not SAFE:
        result = tl.where(first == last, float("nan"), result)
    if active == 1:
        store_rows(out + (row * HEADS + head) * V, result, is_head, V)
    else:
        partials = scratch.partials + row * splits * HEADS * V
        log_totals = scratch.log_totals + row * splits * HEADS
        store_rows(partials + (split * HEADS + head) * V, result, is_head, V)
        tl.store(log_totals + split * HEADS + head, tl.max(top + tl.log2(total), 1), is_head)
        if arrive(scratch.arrivals + tl.program_id(0), found, active):
            target = out + (row * HEADS + first_head) * V
            merge_splits(target, partials + first_head * V, log_totals + first_head, active, HEADS, PACK, V)


@triton.jit
def _head(heads: Heads, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A head's first row. A cache's offsets outgrow int32."""
    return heads.data + batch.to(tl.int64) * heads.batch_stride + head.to(tl.int64) * heads.head_stride


@triton.jit
def _load_bias(biases: tl.tensor, slot: tl.tensor, end: tl.tensor) -> tl.tensor:
    bias = 0.0 if biases is None else tl.load(biases + slot, slot < end, 0.0)
    return tl.where(slot < end, bias, MASKED)


@triton.jit
def _load_tile(
    rows: tl.tensor, start: tl.tensor, bias: tl.tensor, STEP: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """The rows from `start` that `bias` covers, with zeros where it masks them."""
    first = rows + tl.cast(start, tl.int64) * STEP
    return load_rows(first + tl.arange(0, bias.shape[0]) * STEP, bias != MASKED, SIZE)


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    SCALED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax."""
    top, total, weighted = state
    # The bias is added before its peak is taken off. So a row that is all of the lowest float swallows its
    # scores, and gives the mean of the values, as in torch.
    scores = (tl.dot(q, tl.trans(k), input_precision="ieee") * scale + bias[None, :]) - peak
    top, total, weights, decay = weigh(top, total, scores, None, SCALED)
    return top, total, tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
