"""Exact attention over each lane's chosen rows. Its reference is `attend` in `reference.py`.

Rows are summed in the order of their positions and splits in their own, wherever the rows are stored. So a
hot buffer changes no bit of the result.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._attention.kernels.decode import _merge
from graphcomp.custom_ops._attention.kernels.tiles import attend_tile, empty_state, load_rows, store_rows
from graphcomp.custom_ops._attention.sparse.select_kernels import NEWEST
from graphcomp.custom_ops._device import padded


@triton.jit
def attend_kernel(
    q: tl.tensor,  # [rows, KV_HEADS * GROUP * QK]
    k: tl.tensor,  # [rows, KV_HEADS * QK]
    v: tl.tensor,  # [rows, KV_HEADS * V]
    out: tl.tensor,  # [rows, KV_HEADS * GROUP * V]
    plan: tl.tensor,
    chosen: tl.tensor,  # [rows * KV_HEADS, COUNT]
    keys: tl.tensor,
    values: tl.tensor,
    hot_chosen: tl.tensor,  # these four may be None
    hot_keys: tl.tensor,
    hot_values: tl.tensor,
    buffers: tl.tensor,  # [rows * KV_HEADS]
    partials: tl.tensor,  # [rows * KV_HEADS, splits, GROUP, V], float32
    log_totals: tl.tensor,  # [rows * KV_HEADS, splits, GROUP], float32
    arrivals: tl.tensor,  # [rows * KV_HEADS], int64, uninitialised
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    out_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    lane, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    request, head = lane // KV_HEADS, lane % KV_HEADS
    tokens = tl.load(plan)
    if PDL:
        gdc_wait()
    if request >= tokens:
        return
    found = look(arrivals + lane)
    if buffers is not None:
        is_hot = tl.load(buffers + lane) >= 0
        chosen = tl.where(is_hot, hot_chosen, chosen)
        keys, values = tl.where(is_hot, hot_keys, keys), tl.where(is_hot, hot_values, values)

    member = tl.arange(0, padded(GROUP))
    is_member = member < GROUP
    query = load_rows(q + request * q_stride + (head * GROUP + member) * QK, is_member, QK)
    share = tl.cdiv(tl.cdiv(COUNT, TILE), splits) * TILE
    chosen += lane * COUNT
    # The newest token can only be a lane's last. It fills one row of a tile of its own.
    is_newest = (split == splits - 1) & (tl.load(chosen + COUNT - 1) == NEWEST)
    state = empty_state(padded(GROUP), V)
    end = tl.minimum((split + 1) * share, COUNT) - is_newest.to(tl.int32)
    for at in range(split * share, end, TILE):
        place = at + tl.arange(0, TILE)
        row = tl.load(chosen + place, place < end, 0).to(tl.int64)
        tile_keys = load_rows(keys + row * QK, place < end, QK)
        tile_values = load_rows(values + row * V, place < end, V)
        state = attend_tile(state, query, tile_keys, tile_values, (place < end)[None, :], SCALE, CAP)
    if is_newest:
        same, seen = tl.zeros([16], tl.int32), tl.arange(0, 16) == 0
        new_key = load_rows(k + request * k_stride + head * QK + same, seen, QK)
        new_value = load_rows(v + request * v_stride + head * V + same, seen, V)
        state = attend_tile(state, query, new_key, new_value, seen[None, :], SCALE, CAP)
    top, total, weighted = state
    result = weighted / total[:, None]

    out += request * out_stride + head * GROUP * V
    if splits == 1:
        store_rows(out + member * V, result, is_member, V)
    else:
        first = lane * splits * GROUP
        store_rows(partials + (first + split * GROUP + member) * V, result, is_member, V)
        tl.store(log_totals + first + split * GROUP + member, top + tl.log2(total), is_member)
        if arrive(arrivals + lane, found, splits):
            _merge(out, partials + first * V, log_totals + first, splits, GROUP, GROUP, V)
