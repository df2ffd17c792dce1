"""Attention for several new tokens per request (a prefill), in one kernel that also writes the cache.

A program serves a run of one request's new tokens, times `PACK` query heads that share a KV head. It attends
to the cached tokens, and then to the new ones. Those come from `k` and `v`, so no program reads a slot that
this batch writes. `TorchBackend` is the reference.

An int8 cache is written beforehand by `write_kernel`, which also rounds `k` and `v` as the cache does.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from graphcomp.custom_ops._attention.kernels.arguments import LayerCache, Tokens
from graphcomp.custom_ops._attention.kernels.int8_tiles import (
    attend_cached,
    fold,
    load_scales,
    load_values,
    unfold,
)
from graphcomp.custom_ops._attention.kernels.tiles import (
    add_sinks,
    attend_tile,
    empty_state,
    load_rows,
    oldest_seen,
    read_entry,
    slots,
    store_rows,
    tile_slots,
)
from graphcomp.custom_ops._device import padded


def describe(k: Tensor, v: Tensor, heads: int, tile: tuple[int, int]) -> tuple[TensorDescriptor | None, ...]:
    """The kernel's `k_tiles` and `v_tiles`. Hopper's TMA takes only rows aligned to 16 bytes."""
    width = heads * tile[1]
    if any(x.data_ptr() % 16 or x.stride(0) * x.itemsize % 16 or x.stride(0) < width for x in (k, v)):
        return None, None
    return tuple(TensorDescriptor(x, [x.shape[0], width], [x.stride(0), 1], list(tile)) for x in (k, v))


@triton.jit
def extend_kernel(
    plan: tl.tensor,
    tokens: Tokens,
    cache: LayerCache,
    sinks: tl.tensor,  # [HEADS], or None
    k_tiles: tl.tensor_descriptor,  # k and v for TMA, or None
    v_tiles: tl.tensor_descriptor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PACK: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    SETTINGS: tl.constexpr,
    SAVE: tl.constexpr,
    LOCAL: tl.constexpr,  # `AttentionSettings.is_local`
    ROWS: tl.constexpr,  # at least PACK times a tile's tokens
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    q, k, v, out, q_stride, k_stride, v_stride, out_stride = tokens
    keys, values, key_scales, value_scales = cache
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    first_head = tl.program_id(0) % (HEADS // PACK) * PACK
    kv_head = first_head // (HEADS // KV_HEADS)
    items, tiles, tables = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2)
    # A graph's grid is fixed, and many short requests make more tiles than it has programs.
    for tile in range(tl.program_id(0) // (HEADS // PACK), tiles, tl.num_programs(0) // (HEADS // PACK)):
        row, cached, table_start, offset, count = read_entry(plan, items + tile)
        table = plan + tables + table_start
        own_keys = k + row.to(tl.int64) * k_stride + kv_head * QK
        own_values = v + row.to(tl.int64) * v_stride + kv_head * V
        end = offset + count

        token = offset + tl.arange(0, ROWS) // PACK  # counted from the request's first new token
        head = first_head + tl.arange(0, ROWS) % PACK
        query = load_rows(q + (row + token).to(tl.int64) * q_stride + head * QK, token < end, QK)
        own = kv_head + tl.arange(0, 1)
        if key_scales is None:
            state, folded = empty_state(ROWS, V), query
        else:
            state, folded = fold(query, load_scales(key_scales, own, QK), V)

        oldest = oldest_seen(cached + offset, SETTINGS)  # the first position that any row sees
        rows_oldest = oldest_seen(cached + token, SETTINGS)[:, None]
        for at in range(oldest // TILE * TILE, cached, TILE):
            position = at + tl.arange(0, TILE)
            live = (position >= oldest) & (position < cached)
            visible = live[None, :]
            if LOCAL:
                visible &= position[None, :] >= rows_oldest
            slot = tile_slots(table, at, cached, kv_head, KV_HEADS, BLOCK, TILE)
            old_keys = load_rows(keys + slot * QK, live, QK)
            old_values = load_values(values + slot * V, live, V)
            state = attend_cached(state, folded, old_keys, old_values, visible, SETTINGS)
        if key_scales is not None:
            state = unfold(state, load_scales(value_scales, own, V))

        if LOCAL:
            masked_from = tl.maximum(oldest - cached, 0)
        else:
            masked_from = offset // TILE * TILE
            for at in range(0, masked_from, TILE):  # every row sees all of these
                if k_tiles is None:
                    index = (at + tl.arange(0, TILE)).to(tl.int64)
                    new_keys = load_rows(own_keys + index * k_stride, None, QK)
                    new_values = load_rows(own_values + index * v_stride, None, V)
                else:
                    new_keys = k_tiles.load([row + at, kv_head * QK])
                    new_values = v_tiles.load([row + at, kv_head * V])
                state = attend_tile(state, query, new_keys, new_values, None, SETTINGS)
        for at in range(masked_from, end, TILE):
            other = at + tl.arange(0, TILE)
            seen = other[None, :] <= token[:, None]
            if LOCAL:
                seen &= other[None, :] >= rows_oldest - cached
            near_keys = load_rows(own_keys + other.to(tl.int64) * k_stride, other < end, QK)
            near_values = load_rows(own_values + other.to(tl.int64) * v_stride, other < end, V)
            state = attend_tile(state, query, near_keys, near_values, seen, SETTINGS)

        if SETTINGS.sinks:
            state = add_sinks(state, tl.load(sinks + head))
        _, total, weighted = state
        result = weighted * (1 / tl.where(token < end, total, 1.0))[:, None]
        store_rows(out + (row + token).to(tl.int64) * out_stride + head * V, result, token < end, V)

        if SAVE and first_head == kv_head * (HEADS // KV_HEADS):  # one program per KV head
            new = offset + tl.arange(0, padded(ROWS // PACK))
            target = slots(table, cached + new, new < end, kv_head, KV_HEADS, BLOCK)
            key = load_rows(own_keys + new.to(tl.int64) * k_stride, new < end, QK)
            value = load_rows(own_values + new.to(tl.int64) * v_stride, new < end, V)
            store_rows(keys + target * QK, key, new < end, QK)
            store_rows(values + target * V, value, new < end, V)
