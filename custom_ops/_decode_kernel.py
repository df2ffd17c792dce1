"""Decode attention in one kernel: the cache write, split-KV attention, and the merge of the splits.

Its reference is `TorchBackend`. A program serves one item of the plan, and `PACK` query heads that share
a KV head. The new token comes from `k` and `v`, so no program reads a slot that this batch writes.

Before the wait it reads the plan and old slots only. Both were final before the plan's copy to the device
ended, and no kernel starts across a copy.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops import _plan
from graphcomp.custom_ops._tiles import (
    LOG2_E,
    LOWEST,
    attend_tile,
    cap_scores,
    load_rows,
    padded,
    read_entry,
    slots,
    store_rows,
    tile_slots,
)

SPLIT_TOKENS = tl.constexpr(_plan.SPLIT_TOKENS)


@triton.jit(do_not_specialize=["window"])
def decode_kernel(
    q: tl.tensor,  # [rows, HEADS * QK]
    k: tl.tensor,  # [rows, KV_HEADS * QK]
    v: tl.tensor,  # [rows, KV_HEADS * V]
    out: tl.tensor,  # [rows, HEADS * V]
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, QK]
    values: tl.tensor,  # [blocks, KV_HEADS, BLOCK, V]
    plan: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    out_stride: int,
    window: int,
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
    PREFETCH: tl.constexpr = 0,
    OWN: tl.constexpr = 0,
    IDLE_WAITS: tl.constexpr = True,
) -> None:
    if PDL:
        gdc_launch_dependents()
    item = tl.program_id(0) // (HEADS // PACK)
    first_head = tl.program_id(0) % (HEADS // PACK) * PACK
    kv_head = first_head // (HEADS // KV_HEADS)
    # The entry is read before it is known to exist, which saves a trip to memory.
    items, tables = tl.load(plan), tl.load(plan + 2)
    row, cached, table_start, split, splits = read_entry(plan, item)
    oldest = tl.maximum(cached - window + 1, 0)
    start, end, active = _share(oldest // TILE * TILE, cached, split, splits, TILE)
    if (item >= items) | (split >= active):
        if PDL and IDLE_WAITS:
            gdc_wait()
        return

    table = plan + tables + table_start
    position = start + tl.arange(0, FIRST)
    live = (position >= oldest) & (position < end)
    slot = slots(table, position, live, kv_head, KV_HEADS, BLOCK)
    new_slot = slots(table, cached + tl.arange(0, 1), tl.full([1], True, tl.int1), kv_head, KV_HEADS, BLOCK)
    if PREFETCH:
        ahead = tl.minimum(start + tl.arange(0, PREFETCH), end)
        there = slots(table, ahead, ahead <= end, kv_head, KV_HEADS, BLOCK)
        line = tl.arange(0, QK // 64)[None, :] * 64
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; mov.u32 $0, 0;",
            "=r,l,l",
            [keys + there[:, None] * QK + line, values + there[:, None] * V + line],
            tl.int32,
            False,
            1,
        )
    first_keys, first_values = load_rows(keys + slot * QK, live, QK), load_rows(values + slot * V, live, V)
    if PDL:
        gdc_wait()

    row = row.to(tl.int64)
    head = first_head + tl.arange(0, padded(PACK))
    is_head = tl.arange(0, padded(PACK)) < PACK
    own = kv_head + tl.arange(0, 1)
    new_key = load_rows(k + row * k_stride + own * QK, None, QK)
    new_value = load_rows(v + row * v_stride + own * V, None, V)
    query = load_rows(q + row * q_stride + head * QK, is_head, QK)

    if OWN == 0:
        score = cap_scores(tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1), SCALE, CAP)
        top = tl.where(split == 0, score * (SCALE * LOG2_E), LOWEST)
        total = tl.zeros_like(top) + tl.where(split == 0, 1.0, 0.0)
        state = (top, total, total[:, None] * new_value.to(tl.float32))
    else:
        top = tl.full([padded(PACK)], LOWEST, tl.float32)
        state = (top, tl.zeros_like(top), tl.zeros([padded(PACK), padded(V)], tl.float32))
        copies = tl.broadcast_to(tl.trans(new_key), [padded(QK), padded(V)])
        score = cap_scores(tl.dot(query, copies, input_precision="ieee"), SCALE, CAP) * (SCALE * LOG2_E)
        score = tl.where(split == 0, score, float("-inf"))
    state = attend_tile(state, query, first_keys, first_values, live[None, :], SCALE, CAP)
    for at in range(start + FIRST, end, TILE):
        inside = at + tl.arange(0, TILE) < end
        tile = tile_slots(table, at, end, kv_head, KV_HEADS, BLOCK, TILE)
        tile_keys, tile_values = (
            load_rows(keys + tile * QK, inside, QK),
            load_rows(values + tile * V, inside, V),
        )
        state = attend_tile(state, query, tile_keys, tile_values, inside[None, :], SCALE, CAP)
    top, total, weighted = state
    if OWN == 0:
        result = weighted / total[:, None]
    else:
        peak = tl.maximum(top[:, None], score)
        old, fresh = tl.exp2(top[:, None] - peak), tl.exp2(score - peak)
        mass = total[:, None] * old + fresh
        result = (weighted * old + fresh * new_value.to(tl.float32)) / mass

    if SAVE:
        writes = (own * (HEADS // KV_HEADS) == first_head) & (own * 0 + split == 0)  # one program per head
        store_rows(keys + new_slot * QK, new_key, writes, QK)
        store_rows(values + new_slot * V, new_value, writes, V)
    if active == 1:
        store_rows(out + row * out_stride + head * V, result, is_head, V)
    else:
        store_rows(partials + (item * HEADS + head) * V, result, is_head, V)
        if OWN == 0:
            tl.store(log_totals + item * HEADS + head, top + tl.log2(total), is_head)
        else:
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
    ROWS: tl.constexpr = triton.next_power_of_2(PACK)
    STEP: tl.constexpr = min(16, 8192 // (ROWS * padded(V)))
    head = tl.arange(0, ROWS)[None, :, None]
    channel = tl.arange(0, padded(V))[None, None, :]
    top = tl.full([1, ROWS, 1], LOWEST, tl.float32)
    total = tl.zeros([1, ROWS, 1], tl.float32)
    weighted = tl.zeros([1, ROWS, padded(V)], tl.float32)
    for at in range(0, active, STEP):
        split = at + tl.arange(0, STEP)[:, None, None]
        index, live = split * HEADS + tl.minimum(head, PACK - 1), split < active
        # Other multiprocessors wrote these, so they are read past the L1 cache.
        logs = tl.load(log_totals + index, live, float("-inf"), cache_modifier=".cg")
        parts = tl.load(partials + index * V + channel, live & (channel < V), 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 0, keep_dims=True))
        weights, decay = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        weighted = weighted * decay + tl.sum(weights * parts, 0, keep_dims=True)
        top = new_top
    tl.store(out + head * V + channel, weighted / total, (head < PACK) & (channel < V))
