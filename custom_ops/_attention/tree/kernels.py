"""The Triton kernels of tree attention and of compaction. `TreeBackend` is the reference, and has the terms.

A program of the attention kernel serves `ROWS` of one request's (node, query head) pairs that share a KV
head, and one split of the cached tokens. New nodes come from `k` and `v`, so none reads what the pass writes.

Before `gdc_wait` it reads the `TreePass`, the tables and the cached tokens. A pass changes none of them, and
it begins with ordinary launches, with which no kernel overlaps.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._attention.kernels.arguments import SplitScratch, Tokens
from graphcomp.custom_ops._attention.kernels.tiles import (
    SPLIT_TOKENS,
    add_sinks,
    attend_tile,
    empty_state,
    load_rows,
    oldest_seen,
    slots,
    store_rows,
    tile_slots,
)
from graphcomp.custom_ops._device import LOWEST, padded


@triton.jit(do_not_specialize=["lengths", "table_stride", "lengths_stride", "visible_stride", "held"])
def tree_attention_kernel(
    tables: tl.tensor,  # [requests, pages], -1 for a padding request
    tokens: Tokens,  # of requests * NODES rows; the output is contiguous
    keys: tl.tensor,  # [blocks, KV_HEADS, BLOCK, QK]
    values: tl.tensor,  # [blocks, KV_HEADS, BLOCK, V]
    sinks: tl.tensor,  # [KV_HEADS * GROUP], or None
    scratch: SplitScratch,  # each [programs, splits, ROWS, ...], but the arrivals [programs], zero at first
    lengths: tl.tensor,  # [requests]
    positions: tl.tensor,  # [requests, NODES]
    visible: tl.tensor,  # [requests, NODES, held + NODES]
    table_stride: tl.tensor,
    lengths_stride: tl.tensor,
    visible_stride: tl.tensor,
    held: tl.tensor,  # the nodes that earlier passes of this round have stored
    NODES: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    SETTINGS: tl.constexpr,
    LOCAL: tl.constexpr,  # `AttentionSettings.is_local`. A node always sees its whole path.
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,  # tokens loaded before the wait, a multiple of TILE
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    q, k, v, out, q_stride, k_stride, v_stride, _ = tokens
    partials, log_totals, arrivals = scratch  # with one split, the first two are None
    PARTS: tl.constexpr = (NODES * GROUP + ROWS - 1) // ROWS
    NEW: tl.constexpr = min(padded(NODES), TILE)
    program, split = tl.program_id(0), tl.program_id(1)
    request, kv_head = (program // (PARTS * KV_HEADS)).to(tl.int64), program // PARTS % KV_HEADS
    table = tables + request * table_stride
    is_real = tl.load(table) >= 0
    length = tl.where(is_real, tl.load(lengths + request * lengths_stride).to(tl.int32), 0)
    start = oldest_seen(length, SETTINGS) // TILE * TILE
    share = tl.maximum(tl.cdiv(tl.cdiv(length - start, TILE), tl.num_programs(1)) * TILE, SPLIT_TOKENS)
    active = tl.maximum(tl.cdiv(length - start, share), 1)
    if split >= active:  # never the first, whose wait keeps the launches in order
        return
    start += split * share
    end = tl.minimum(start + share, length)
    early = start + tl.arange(0, FIRST)
    is_live = (early < end) & (early >= oldest_seen(length, SETTINGS))  # a slot before a window may hold NaN
    slot = slots(table, early, is_live, kv_head, KV_HEADS, BLOCK)
    first_keys = load_rows(keys + slot * QK, is_live, QK)
    first_values = load_rows(values + slot * V, is_live, V)

    row = program % PARTS * ROWS + tl.arange(0, ROWS)
    is_row, node, head = row < NODES * GROUP, row // GROUP, kv_head * GROUP + row % GROUP
    token = request * NODES + node
    oldest = oldest_seen(tl.load(positions + token, is_row, 0), SETTINGS) if LOCAL else None
    mask_row = visible + request * visible_stride + node[:, None] * (held + NODES)
    is_last = split == active - 1  # which has the fewest cached tokens, and so takes the tree
    state = empty_state(ROWS, V)
    for at in tl.static_range(0, NODES, NEW):
        new = at + tl.arange(0, NEW)
        is_new = new < tl.where(is_last, NODES, 0)
        sees = tl.load(mask_row + held + new, is_row[:, None] & is_new, 0) != 0
        is_saved = new < tl.where(is_last & is_real & (program % PARTS == 0), NODES, 0)
        new_slot = slots(table, length + held + new, is_saved, kv_head, KV_HEADS, BLOCK)
        if PDL and at == 0:
            gdc_wait()
            gdc_launch_dependents()  # only now, so that the next kernel's weights load while this one works
        new_keys = load_rows(k + (request * NODES + new) * k_stride + kv_head * QK, is_new, QK)
        new_values = load_rows(v + (request * NODES + new) * v_stride + kv_head * V, is_new, V)
        if at == 0:  # last, as it passes through shared memory, and later loads would wait for that
            query = load_rows(q + token * q_stride + head * QK, is_row, QK)
            state = attend_tile(state, query, first_keys, first_values, _sees(early, end, oldest), SETTINGS)
        state = attend_tile(state, query, new_keys, new_values, sees, SETTINGS)
        store_rows(keys + new_slot * QK, new_keys, is_saved, QK)
        store_rows(values + new_slot * V, new_values, is_saved, V)
    for at in tl.range(0, tl.where(is_last & is_real, held, 0), NEW, num_stages=1):
        member = at + tl.arange(0, NEW)
        place = slots(table, length + member, member < held, kv_head, KV_HEADS, BLOCK)
        held_keys = load_rows(keys + place * QK, member < held, QK)
        held_values = load_rows(values + place * V, member < held, V)
        is_ancestor = tl.load(mask_row + member, is_row[:, None] & (member < held), 0) != 0
        state = attend_tile(state, query, held_keys, held_values, is_ancestor, SETTINGS)
    if start + FIRST < end:  # even an empty loop would pay for filling its pipeline
        for at in range(start + FIRST, end, TILE):
            position = at + tl.arange(0, TILE)
            tile = tile_slots(table, at, end, kv_head, KV_HEADS, BLOCK, TILE)
            tile_keys = load_rows(keys + tile * QK, position < end, QK)
            tile_values = load_rows(values + tile * V, position < end, V)
            state = attend_tile(state, query, tile_keys, tile_values, _sees(position, end, oldest), SETTINGS)

    if SETTINGS.sinks:  # which only one split counts
        state = add_sinks(state, tl.load(sinks + head, is_row & is_last, float("-inf")))

    top, total, weighted = state
    total = tl.maximum(total, 1e-30)  # a window can hide a whole split from a deep node
    result, target = weighted / total[:, None], out + (token * KV_HEADS * GROUP + head) * V
    if active == 1:
        store_rows(target, result, is_row, V)
    elif partials is not None:
        mine = program * tl.num_programs(1) * ROWS + tl.arange(0, ROWS)
        store_rows(partials + (mine + split * ROWS) * V, result, is_row, V)
        tl.store(log_totals + mine + split * ROWS, top + tl.log2(total))
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        if tl.atomic_add(arrivals + program, 1, sem="acq_rel") == active - 1:
            tl.store(arrivals + program, 0)
            store_rows(target, _merged(partials + mine * V, log_totals + mine, active, is_row, V), is_row, V)


@triton.jit
def _sees(position: tl.tensor, end: tl.tensor, oldest: tl.tensor) -> tl.tensor:
    # position: [n], oldest: [rows] or None -> [rows or 1, n]
    sees = position[None, :] < end
    if oldest is not None:
        sees = sees & (position[None, :] >= oldest[:, None])
    return sees


@triton.jit
def _merged(
    partials: tl.tensor, log_totals: tl.tensor, active: tl.tensor, is_row: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Combine the splits in their own order, so the bits do not depend on which arrived last."""
    ROWS: tl.constexpr = is_row.shape[0]
    STEP: tl.constexpr = max(1, 8192 // (ROWS * padded(V)))  # splits whose loads are in flight together
    channel = tl.arange(0, padded(V))[None, :]
    top = tl.full([ROWS, 1], LOWEST, tl.float32)
    total, weighted = tl.zeros_like(top), tl.zeros([ROWS, padded(V)], tl.float32)
    for at in range(0, active, STEP):
        for step in tl.static_range(STEP):
            live = (tl.where(is_row, at + step, active) < active)[:, None]
            # Other multiprocessors wrote these, so they are read past the L1 cache.
            log = tl.load(log_totals[:, None] + (at + step) * ROWS, live, LOWEST, cache_modifier=".cg")
            rows = partials[:, None] + (at + step) * ROWS * V
            part = tl.load(rows + channel, live & (channel < V), 0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, log)
            decay, weight = tl.exp2(top - new_top), tl.exp2(log - new_top)
            top, total, weighted = new_top, total * decay + weight, weighted * decay + weight * part
    return weighted / total


@triton.jit(do_not_specialize=["lengths", "table_stride", "lengths_stride"])
def compact_kernel(
    pages: tl.tensor,  # [blocks, KV_HEADS, BLOCK, SIZE]
    distances: tl.tensor,  # from `pages` to each layer's keys and values, so that one launch moves them all
    tables: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,  # [requests, PATH]
    counts: tl.tensor,
    table_stride: tl.tensor,
    lengths_stride: tl.tensor,
    PATH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, kv_head, depth = tl.program_id(0), tl.program_id(2), tl.arange(0, padded(PATH))
    pages += tl.load(distances + tl.program_id(1))
    table, length = tables + request * table_stride, tl.load(lengths + request * lengths_stride)
    node = tl.load(rows + request * PATH + depth, depth < PATH, 0) - tl.load(rows + request * PATH)
    moves = (depth <= tl.where(tl.load(table) >= 0, tl.load(counts + request), 0)) & (node != depth)
    old = slots(table, length + node, moves, kv_head, KV_HEADS, BLOCK)
    new = slots(table, length + depth, moves, kv_head, KV_HEADS, BLOCK)
    path = load_rows(pages + old * SIZE, moves, SIZE)
    tl.debug_barrier()  # one node's new slot can be another's old one
    store_rows(pages + new * SIZE, path, moves, SIZE)
