"""Decode attention in one kernel: the cache write, split-KV attention, and the merge of the splits.

Its reference is `TorchBackend`. A program serves one item of the plan, and `PACK` query heads that share
a KV head. The new token comes from `k` and `v`, so no program reads a slot that this batch writes.

Before the wait it reads the plan and old slots only. Both were final before the plan's copy to the device
ended, and no kernel starts across a copy.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._attention.kernels.int8_tiles import (
    attend_cached,
    fold,
    load_scales,
    load_values,
    quantise,
    unfold,
)
from graphcomp.custom_ops._attention.kernels.tiles import (
    SPLIT_TOKENS,
    cap_scores,
    empty_state,
    load_rows,
    read_entry,
    slots,
    store_rows,
    tile_slots,
)
from graphcomp.custom_ops._device import LOG2_E, LOWEST, padded


@triton.jit(do_not_specialize=["window"])
def decode_kernel(
    q: tl.tensor,  # [rows, HEADS * QK]
    k: tl.tensor,  # [rows, KV_HEADS * QK]
    v: tl.tensor,  # [rows, KV_HEADS * V]
    out: tl.tensor,  # [rows, HEADS * V]
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, QK]
    values: tl.tensor,  # [blocks, KV_HEADS, BLOCK, V]
    plan: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    out_stride: tl.tensor,
    window: tl.tensor,
    key_scales: tl.tensor,  # [KV_HEADS, 2, QK], or None for a cache of floats
    value_scales: tl.tensor,  # [KV_HEADS, 2, V]
    partials: tl.tensor,  # [splits, HEADS, V], float32
    log_totals: tl.tensor,  # [splits, HEADS], float32
    arrivals: tl.tensor,  # [splits, HEADS], zero between launches
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PACK: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    SAVE: tl.constexpr,
    FIRST: tl.constexpr,  # tokens loaded before the wait, a multiple of TILE
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    item = tl.program_id(0) // (HEADS // PACK)
    first_head = tl.program_id(0) % (HEADS // PACK) * PACK
    kv_head = first_head // (HEADS // KV_HEADS)
    # The entry is read before it is known to exist, which saves a trip to memory.
    items, tables = tl.load(plan), tl.load(plan + 2)
    row, cached, table_start, split, splits = read_entry(plan, item)
    oldest = tl.maximum(cached - window + 1, 0)
    start, end, active = _share(oldest // TILE * TILE, cached, split, splits, TILE)
    if (item >= items) | (split >= active):
        if PDL and item == 0:  # the other idle programs make room at once
            gdc_wait()
        return

    table = plan + tables + table_start
    position = start + tl.arange(0, FIRST)
    live = (position >= oldest) & (position < end)
    slot = slots(table, position, live, kv_head, KV_HEADS, BLOCK)
    new_slot = slots(table, cached, True, kv_head, KV_HEADS, BLOCK) + tl.arange(0, 1)
    first_keys, first_values = load_rows(keys + slot * QK, live, QK), load_values(values + slot * V, live, V)
    own = kv_head + tl.arange(0, 1)
    if key_scales is not None:
        of_keys, of_values = load_scales(key_scales, own, QK), load_scales(value_scales, own, V)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()  # only now, so that the next kernel's first weights load while this one works

    row = row.to(tl.int64)
    head = first_head + tl.arange(0, padded(PACK))
    is_head = tl.arange(0, padded(PACK)) < PACK
    # The query comes last: it passes through shared memory, and later loads would wait for that.
    new_key = load_rows(k + row * k_stride + own * QK, None, QK)
    new_value = load_rows(v + row * v_stride + own * V, None, V)
    query = load_rows(q + row * q_stride + head * QK, is_head, QK)
    if key_scales is None:
        state, reader = empty_state(padded(PACK), V), query
        stored_key, stored_value = new_key, new_value
    else:
        state, reader = fold(query, of_keys, V)
        stored_key, new_key = quantise(new_key, of_keys, cached > 0)
        stored_value, new_value = quantise(new_value, of_values, cached > 0)

    if query.dtype == tl.float32:
        score = tl.sum(query * new_key, 1, keep_dims=True)
    else:  # tensor cores give the score once per output channel, which spares a sum across warps
        score = tl.dot(query, tl.broadcast_to(tl.trans(new_key), [padded(QK), padded(V)]))
    score = cap_scores(score, SCALE, CAP) * (SCALE * LOG2_E)
    score = tl.where(split == 0, score, float("-inf"))  # the first split counts the new token

    state = attend_cached(state, reader, first_keys, first_values, live[None, :], SCALE, CAP)
    if start + FIRST < end:  # even an empty loop would pay for filling its pipeline
        for at in range(start + FIRST, end, TILE):
            inside = at + tl.arange(0, TILE) < end
            tile = tile_slots(table, at, end, kv_head, KV_HEADS, BLOCK, TILE)
            tile_keys = load_rows(keys + tile * QK, inside, QK)
            tile_values = load_values(values + tile * V, inside, V)
            state = attend_cached(state, reader, tile_keys, tile_values, inside[None, :], SCALE, CAP)
    if key_scales is not None:
        state = unfold(state, of_values)
    top, total, weighted = state
    peak = tl.maximum(top[:, None], score)
    old, fresh = tl.exp2(top[:, None] - peak), tl.exp2(score - peak)
    mass = total[:, None] * old + fresh
    result = (weighted * old + fresh * new_value.to(tl.float32)) / mass

    if SAVE and (split == 0) & (first_head == kv_head * (HEADS // KV_HEADS)):  # one program per KV head
        one_row = tl.full([1], True, tl.int1)
        store_rows(keys + new_slot * QK, stored_key, one_row, QK)
        store_rows(values + new_slot * V, stored_value, one_row, V)
    if active == 1:
        store_rows(out + row * out_stride + head * V, result, is_head, V)
    else:
        store_rows(partials + (item * HEADS + head) * V, result, is_head, V)
        tl.store(log_totals + item * HEADS + head, tl.max(peak + tl.log2(mass), 1), is_head)
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        first = (item - split) * HEADS + first_head
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == active - 1:
            tl.store(arrivals + first, 0)
            target = out + row * out_stride + first_head * V
            _merge(target, partials + first * V, log_totals + first, active, HEADS, PACK, V)


@triton.jit
def _share(
    start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This split's positions, and how many splits have any. A window may leave some of the plan's idle."""
    wanted = tl.maximum(tl.minimum(splits, tl.cdiv(end - start, SPLIT_TOKENS)), 1)
    length = tl.maximum(tl.cdiv(tl.cdiv(end - start, TILE), wanted), 1) * TILE
    active = tl.maximum(tl.cdiv(end - start, length), 1)
    return start + split * length, tl.minimum(start + (split + 1) * length, end), active


@triton.jit
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    active: tl.tensor,
    HEADS: tl.constexpr,
    PACK: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Combine the splits in their own order, so the bits do not depend on which arrived last."""
    WIDTH: tl.constexpr = padded(PACK * V)
    STEP: tl.constexpr = max(1, min(8, 4096 // WIDTH))  # splits whose loads are in flight together
    column = tl.arange(0, WIDTH)
    top = tl.full([WIDTH], LOWEST, tl.float32)
    total, weighted = tl.zeros_like(top), tl.zeros_like(top)
    for at in range(0, active, STEP):
        for step in tl.static_range(STEP):
            live = column < tl.where(at + step < active, PACK * V, 0)
            first = (at + step) * HEADS
            # Other multiprocessors wrote these, so they are read past the L1 cache.
            log = tl.load(log_totals + first + column // V, live, LOWEST, cache_modifier=".cg")
            part = tl.load(partials + first * V + column, live, 0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, log)
            decay, weight = tl.exp2(top - new_top), tl.exp2(log - new_top)
            top, total, weighted = new_top, total * decay + weight, weighted * decay + weight * part
    tl.store(out + column, weighted / total, column < PACK * V)
