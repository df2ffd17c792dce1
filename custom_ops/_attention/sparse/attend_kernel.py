"""Exact attention over the selected tokens. Its reference is `attend` in `reference.py`.

Tokens are summed in the order of their positions, and splits in their own, wherever the tokens are stored.
So a hot buffer changes no bit of the result.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._attention.kernels.arguments import SplitScratch, Tokens
from graphcomp.custom_ops._attention.kernels.tiles import (
    attend_tile,
    empty_state,
    load_rows,
    merge_splits,
    store_rows,
)
from graphcomp.custom_ops._attention.sparse.select_kernels import NEWEST
from graphcomp.custom_ops._device import padded


@triton.jit
def attend_kernel(
    plan: tl.tensor,
    tokens: Tokens,
    chosen: tl.tensor,  # [rows * KV_HEADS, COUNT]
    keys: tl.tensor,
    values: tl.tensor,
    hot_chosen: tl.tensor,  # these four may be None
    hot_keys: tl.tensor,
    hot_values: tl.tensor,
    buffers: tl.tensor,  # [rows * KV_HEADS]
    scratch: SplitScratch,  # each [rows * KV_HEADS, splits, GROUP, ...]; for the arrivals see `_arrivals.py`
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    SETTINGS: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    q, k, v, out, q_stride, k_stride, v_stride, out_stride = tokens
    partials, log_totals, arrivals = scratch
    if PDL:
        gdc_launch_dependents()
    pair, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    request, head = pair // KV_HEADS, pair % KV_HEADS
    requests = tl.load(plan)
    if PDL:
        gdc_wait()
    if request >= requests:
        return
    found = look(arrivals + pair)
    if buffers is not None:
        is_hot = tl.load(buffers + pair) >= 0
        chosen = tl.where(is_hot, hot_chosen, chosen)
        keys, values = tl.where(is_hot, hot_keys, keys), tl.where(is_hot, hot_values, values)

    member = tl.arange(0, padded(GROUP))
    is_member = member < GROUP
    query = load_rows(q + request * q_stride + (head * GROUP + member) * QK, is_member, QK)
    share = tl.cdiv(tl.cdiv(COUNT, TILE), splits) * TILE
    chosen += pair * COUNT
    # The newest token can only be the last one chosen. It fills one row of a tile of its own.
    is_newest = (split == splits - 1) & (tl.load(chosen + COUNT - 1) == NEWEST)
    state = empty_state(padded(GROUP), V)
    end = tl.minimum((split + 1) * share, COUNT) - is_newest.to(tl.int32)
    for at in range(split * share, end, TILE):
        place = at + tl.arange(0, TILE)
        row = tl.load(chosen + place, place < end, 0).to(tl.int64)
        tile_keys = load_rows(keys + row * QK, place < end, QK)
        tile_values = load_rows(values + row * V, place < end, V)
        state = attend_tile(state, query, tile_keys, tile_values, (place < end)[None, :], SETTINGS)
    if is_newest:
        same, seen = tl.zeros([16], tl.int32), tl.arange(0, 16) == 0
        new_key = load_rows(k + request * k_stride + head * QK + same, seen, QK)
        new_value = load_rows(v + request * v_stride + head * V + same, seen, V)
        state = attend_tile(state, query, new_key, new_value, seen[None, :], SETTINGS)
    top, total, weighted = state
    result = weighted / total[:, None]

    out += request * out_stride + head * GROUP * V
    if splits == 1:
        store_rows(out + member * V, result, is_member, V)
    else:
        first = pair * splits * GROUP
        store_rows(partials + (first + split * GROUP + member) * V, result, is_member, V)
        tl.store(log_totals + first + split * GROUP + member, top + tl.log2(total), is_member)
        if arrive(arrivals + pair, found, splits):
            merge_splits(out, partials + first * V, log_totals + first, splits, GROUP, GROUP, V)
