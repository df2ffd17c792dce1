"""The work that comes before attention, in one kernel: RoPE, the norms, rounding to int8, the cache write.

A program serves `HEAD_STEP` heads of one new token. It also stores the new q, k and v for the attention
kernels, which then skip their own cache write. The references are `RopeAndNorms.apply` and `TorchBackend`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._attention.kernels.arguments import LayerCache
from graphcomp.custom_ops._attention.kernels.int8_tiles import load_scales, product, quantise
from graphcomp.custom_ops._attention.kernels.tiles import load_rows, read_entry, slots, store_rows
from graphcomp.custom_ops._device import padded


@triton.jit(do_not_specialize=["length"])
def write_kernel(
    q: tl.tensor,  # [rows, HEADS * QK]
    k: tl.tensor,  # [rows, KV_HEADS * QK]
    v: tl.tensor,  # [rows, KV_HEADS * V]
    q_out: tl.tensor,  # like the three above, and dense; this one is left alone without RoPE
    k_out: tl.tensor,
    v_out: tl.tensor,
    cache: LayerCache,
    plan: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    positions: tl.tensor,  # [rows]
    rotary: tl.tensor,  # [2, length, COLUMNS], or None
    length: tl.tensor,
    q_norm: tl.tensor,  # [QK], or None
    k_norm: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_STEP: tl.constexpr,
    SAVE: tl.constexpr,
    PDL: tl.constexpr,
    COLUMNS: tl.constexpr = None,
    INTERLEAVED: tl.constexpr = None,
    NORM_FIRST: tl.constexpr = None,
    EPS: tl.constexpr = None,
) -> None:
    keys, values, key_scales, value_scales = cache
    if PDL:
        gdc_launch_dependents()
    items, tiles, tables = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2)
    if PDL:
        gdc_wait()
    first_head = tl.program_id(2) * HEAD_STEP
    head = first_head + tl.arange(0, HEAD_STEP)
    is_q, is_kv = head < HEADS, head < KV_HEADS
    # A graph's grid is fixed, and many short requests make more tiles than it has programs.
    for entry in range(tl.program_id(0), items + tiles, tl.num_programs(0)):
        first_row, cached, table_start, offset, count = read_entry(plan, entry)
        # A decode item has its split in place of an offset, and the first split stands for the token.
        if tl.program_id(1) < tl.where(entry < items, (offset == 0).to(tl.int32), count):
            token = offset + tl.program_id(1)
            row = (first_row + token).to(tl.int64)
            if rotary is not None:
                angles = _angles(rotary, tl.load(positions + row), length, QK, COLUMNS, INTERLEAVED)
                query = _rope(q + row * q_stride + head * QK, is_q, angles, q_norm, QK, NORM_FIRST, EPS)
                store_rows(q_out + (row * HEADS + head) * QK, query, is_q, QK)
            if first_head < KV_HEADS:
                if rotary is None:
                    key = load_rows(k + row * k_stride + head * QK, is_kv, QK)
                else:
                    key = _rope(k + row * k_stride + head * QK, is_kv, angles, k_norm, QK, NORM_FIRST, EPS)
                value = load_rows(v + row * v_stride + head * V, is_kv, V)
                if key_scales is None:
                    stored_key, stored_value = key, value
                else:
                    lossy = (cached > 0) & (entry >= items)  # the decode kernel rounds its own token
                    own = tl.minimum(head, KV_HEADS - 1)
                    stored_key, key = quantise(key, load_scales(key_scales, own, QK), lossy)
                    stored_value, value = quantise(value, load_scales(value_scales, own, V), lossy)
                store_rows(k_out + (row * KV_HEADS + head) * QK, key, is_kv, QK)
                store_rows(v_out + (row * KV_HEADS + head) * V, value, is_kv, V)
                if SAVE:
                    slot = slots(plan + tables + table_start, cached + token, True, head, KV_HEADS, BLOCK)
                    store_rows(keys + slot * QK, stored_key, is_kv, QK)
                    store_rows(values + slot * V, stored_value, is_kv, V)


@triton.jit
def _angles(
    rotary: tl.tensor,
    position: tl.tensor,
    length: tl.tensor,
    QK: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For each channel, `[1, padded(QK)]`: its partner, its cosine, and the sine with its sign."""
    channel = tl.arange(0, padded(QK))[None, :]
    if INTERLEAVED:
        turns, leads, column = channel < QK, channel % 2 == 0, channel // (QK // COLUMNS)
        partner = channel ^ 1
    else:
        turns, leads, column = channel < COLUMNS, channel < COLUMNS // 2, channel
        partner = tl.where(turns, (channel + COLUMNS // 2) % COLUMNS, channel)
    # The host never sees the positions. One outside the table reads nothing, and gives NaN.
    inside = (position >= 0) & (position < length)
    at = rotary + tl.where(inside, position, 0).to(tl.int64) * COLUMNS + column
    cos, sin = tl.load(at, turns, 1.0), tl.load(at + length.to(tl.int64) * COLUMNS, turns, 0.0)
    return partner, tl.where(inside, cos, float("nan")), tl.where(leads, -sin, sin)


@triton.jit
def _rope(
    heads: tl.tensor,
    live: tl.tensor,
    angles: tl.tuple,
    norm: tl.tensor,
    QK: tl.constexpr,
    NORM_FIRST: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    # heads: [n] pointers -> [n, padded(QK)]
    partner, cos, sin = angles
    channel = tl.arange(0, padded(QK))[None, :]
    x = load_rows(heads, live, QK).to(tl.float32)
    other = tl.load(heads[:, None] + partner, live[:, None] & (channel < QK), 0.0).to(tl.float32)
    if norm is not None:
        weight = tl.load(norm + channel, channel < QK, 0.0).to(tl.float32)
        if NORM_FIRST:
            shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / QK + EPS)
            x = x * shrink * weight
            other = other * shrink * tl.load(norm + partner, channel < QK, 0.0).to(tl.float32)
    x = product(x, cos) + product(other, sin)
    if norm is not None and not NORM_FIRST:
        x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / QK + EPS) * weight
    return x.to(heads.dtype.element_ty)
