"""Attention for one new token per request, in one kernel that also writes the cache.

A long request is split among several programs (flash-decoding), and the last to finish merges their results.
A program serves one item of the plan (see `plan.py`), and `PACK` query heads that share a KV head. The new
token comes from `k` and `v`, so no program reads a slot that this batch writes. `TorchBackend` is the
reference.

Before `gdc_wait` it reads only the plan and earlier tokens. Both were final before the plan's copy to the
device ended, and no kernel overlaps with a copy.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._attention.kernels.arguments import LayerCache, SplitScratch, Tokens
from graphcomp.custom_ops._attention.kernels.int8_tiles import (
    attend_cached,
    fold,
    load_scales,
    load_values,
    quantise,
    unfold,
)
from graphcomp.custom_ops._attention.kernels.tiles import (
    add_sinks,
    cap_scores,
    empty_state,
    load_rows,
    merge_splits,
    oldest_seen,
    read_entry,
    score_one,
    share_of,
    slots,
    store_rows,
    tile_slots,
)
from graphcomp.custom_ops._device import LOG2_E


@triton.jit
def decode_kernel(
    plan: tl.tensor,
    tokens: Tokens,
    cache: LayerCache,
    sinks: tl.tensor,  # [HEADS], or None
    scratch: SplitScratch,  # each [splits, HEADS, ...]; the arrivals are zero between launches
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PACK: tl.constexpr,
    ROWS: tl.constexpr,  # of a tile of queries: at least PACK
    QK: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    SETTINGS: tl.constexpr,
    SAVE: tl.constexpr,
    SPLIT: tl.constexpr,  # tokens up to which a request is not split
    FIRST: tl.constexpr,  # tokens loaded before the wait, a multiple of TILE
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    q, k, v, out, q_stride, k_stride, v_stride, out_stride = tokens
    keys, values, key_scales, value_scales = cache
    partials, log_totals, arrivals = scratch
    item = tl.program_id(0) // (HEADS // PACK)
    first_head = tl.program_id(0) % (HEADS // PACK) * PACK
    kv_head = first_head // (HEADS // KV_HEADS)
    # The entry is read before it is known to exist, which saves a trip to memory.
    items, tables = tl.load(plan), tl.load(plan + 2)
    row, cached, table_start, split, splits = read_entry(plan, item)
    oldest = oldest_seen(cached, SETTINGS)
    start, end, active = share_of(oldest // TILE * TILE, cached, split, splits, TILE, SPLIT)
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
    head = first_head + tl.arange(0, ROWS)
    is_head = tl.arange(0, ROWS) < PACK
    # The new key is repeated, so that it is loaded where the query is, unless each copy would be quantised.
    copies = tl.arange(0, ROWS if key_scales is None else 1)
    if SETTINGS.sinks:  # which only the first split counts
        sink = tl.load(sinks + head, is_head & (split == 0), float("-inf"))
    # The query comes last: it passes through shared memory, and later loads would wait for that.
    new_key = load_rows(k + row * k_stride + (kv_head + 0 * copies) * QK, None, QK)
    new_value = load_rows(v + row * v_stride + own * V, None, V)
    query = load_rows(q + row * q_stride + head * QK, is_head, QK)
    if key_scales is None:
        state, folded = empty_state(ROWS, V), query
        stored_key, stored_value = new_key, new_value
        score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1)
    else:
        state, folded = fold(query, of_keys, V)
        stored_key, new_key = quantise(new_key, of_keys, cached > 0)
        stored_value, new_value = quantise(new_value, of_values, cached > 0)
        score = tl.max(score_one(query, new_key, QK, V), 1)
    score = cap_scores(score, SETTINGS) * (SETTINGS.scale * LOG2_E)
    score = tl.where(split == 0, score, float("-inf"))  # the first split counts the new token

    state = attend_cached(state, folded, first_keys, first_values, live[None, :], SETTINGS)
    if start + FIRST < end:  # even an empty loop would pay for filling its pipeline
        for at in range(start + FIRST, end, TILE):
            inside = at + tl.arange(0, TILE) < end
            tile = tile_slots(table, at, end, kv_head, KV_HEADS, BLOCK, TILE)
            tile_keys = load_rows(keys + tile * QK, inside, QK)
            tile_values = load_values(values + tile * V, inside, V)
            state = attend_cached(state, folded, tile_keys, tile_values, inside[None, :], SETTINGS)
    if key_scales is not None:
        state = unfold(state, of_values)
    if SETTINGS.sinks:
        state = add_sinks(state, sink)
    top, total, weighted = state
    peak = tl.maximum(top, score)
    old, fresh = tl.exp2(top - peak), tl.exp2(score - peak)
    mass = total * old + fresh
    result = weighted * (old / mass)[:, None] + (fresh / mass)[:, None] * new_value.to(tl.float32)

    if SAVE and (split == 0) & (first_head == kv_head * (HEADS // KV_HEADS)):  # one program per KV head
        store_rows(keys + (new_slot + 0 * copies) * QK, stored_key, copies == 0, QK)
        store_rows(values + new_slot * V, stored_value, tl.full([1], True, tl.int1), V)
    if active == 1:
        store_rows(out + row * out_stride + head * V, result, is_head, V)
    else:
        store_rows(partials + (item * HEADS + head) * V, result, is_head, V)
        tl.store(log_totals + item * HEADS + head, peak + tl.log2(mass), is_head)
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        first = (item - split) * HEADS + first_head
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == active - 1:
            tl.store(arrivals + first, 0)
            target = out + row * out_stride + first_head * V
            merge_splits(target, partials + first * V, log_totals + first, active, HEADS, PACK, V)
