"""Triton parts of a quantised product with one row, which takes no tensor cores and no kernel ahead of it.

A *lane* is 16 bytes of each row of weights. A program normalises and quantises the whole input, and each
thread keeps the columns of its lanes in registers while the rows of weights stream past. It keeps them as
int16, in units of a power of two that suits the lane, because one instruction then multiplies two of them by
two bytes, and no weight is ever converted. A value loses only what lies 15 bits below its lane's largest.
Weights of e2m1 are doubled to make bytes of them. Those of e4m3 become float16, and are multiplied in pairs
too. A lane's sum then has three bits more than a bfloat16, and lanes are added up in float32.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._quantized.decoding import as_scales, concat, joined_offsets
from graphcomp.custom_ops._quantized.kernels import EXPONENT, magnitudes, quantize
from graphcomp.custom_ops._quantized.words import (
    by_lane,
    e2m1_excess,
    e2m1_products,
    e4m3_products,
    two_halves,
    word_products,
)


@triton.jit
def in_lanes(
    vector: tl.tensor, FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """`[LANES, 16]`, or `[LANES, 32]` for 4 bits: the columns that each lane meets. Zero past K."""
    lane = tl.arange(0, LANES)
    if FORMAT.is_decoded:  # eight columns of each plane, which take turns
        RUN: tl.constexpr = FORMAT.planes_run(GROUP)
        PLANE: tl.constexpr = RUN * FORMAT.bits // 16
        start = lane // (PLANE // 8) * RUN + lane % (PLANE // 8) * 8
        value = _sixteen(vector, start, PLANE, K)
        if FORMAT.bits == 4:
            value = concat(value, _sixteen(vector + 2 * PLANE, start, PLANE, K))
        value = tl.reshape(
            tl.permute(tl.reshape(value, (LANES, 16 // FORMAT.bits, 8)), (0, 2, 1)), value.shape
        )
    elif FORMAT.bits == 4:  # those of the low nibbles first
        start = lane // (GROUP // 32) * GROUP + lane % (GROUP // 32) * 16
        value = concat(_sixteen(vector, start, 8, K), _sixteen(vector + GROUP // 2, start, 8, K))
    else:
        value = _sixteen(vector, lane * 16, 8, K)
    return value


@triton.jit
def _sixteen(vector: tl.tensor, start: tl.tensor, APART: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """Two runs of eight. In one load, Triton would spread them over two threads."""
    places, inside = vector + start[:, None] + tl.arange(0, 8)[None, :], start[:, None] < K
    return concat(tl.load(places, inside, 0.0), tl.load(places + APART, inside, 0.0))


@triton.jit
def fetch(
    weight: tl.tuple,  # pointers to the values, scales and offsets
    row: tl.tensor,
    is_wanted: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    ROW_STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """ROWS rows from `row`: their words `[ROWS, 4 * LANES]`, and any groups' scales and offsets, by lane.

    Where a lane holds two groups, the second's scales take the place of the offsets.
    """
    COLUMNS: tl.constexpr = 32 if FORMAT.bits == 4 else 16
    WORDS: tl.constexpr = K // COLUMNS * 4
    SCALES: tl.constexpr = FORMAT.scales_in_row(K, GROUP)
    rows, word, lane = tl.arange(0, ROWS)[:, None] * ROW_STEP, tl.arange(0, 4 * LANES), tl.arange(0, LANES)
    words = weight[0].to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * WORDS + word[None, :] + rows * WORDS
    fetched: tl.tuple = (
        tl.load(words, word[None, :] < tl.where(is_wanted, WORDS, 0), eviction_policy="evict_first"),
    )
    if GROUP < COLUMNS:
        group = row * SCALES + tl.minimum(2 * lane, K // GROUP - 2)
        for half in tl.static_range(2):
            fetched += (_by_row(weight[1] + group + half, is_wanted, ROWS, ROW_STEP * SCALES),)
    elif GROUP < K:
        group = row * SCALES + tl.minimum(lane // (GROUP // COLUMNS), K // GROUP - 1)
        fetched += (_by_row(weight[1] + group, is_wanted, ROWS, ROW_STEP * SCALES),)
        if FORMAT.has_offsets and not FORMAT.has_joined_offsets:
            fetched += (_by_row(weight[2] + group, is_wanted, ROWS, ROW_STEP * SCALES),)
    return fetched


@triton.jit
def _by_row(places: tl.tensor, is_wanted: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    # In one load, Triton would give the rows to different threads.
    rows = tl.zeros((ROWS, places.shape[0]), places.dtype.element_ty)
    for row in tl.static_range(ROWS):
        loaded = tl.load(places + row * STRIDE, is_wanted)
        rows = tl.where(tl.arange(0, ROWS)[:, None] == row, loaded[None, :], rows)
    return rows


@triton.jit
def prepare(
    x: tl.tensor,  # [K]
    gain: tl.tensor,  # from `in_lanes`, or 1
    input_scale: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    RMS: tl.constexpr,
    EPS: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """The input as it meets the words, then each lane's sum of it, and what one unit of it is worth."""
    x = in_lanes(x, FORMAT, K, GROUP, LANES)
    value, scale = x.to(tl.float32), 1.0
    if RMS:
        value *= tl.rsqrt(tl.sum(tl.sum(value * value, 1)) / K + EPS)
        value *= gain
    if FORMAT.activations is not None:
        value = value.to(x.dtype).to(tl.float32) if RMS else value  # as several rows would be stored
        peak = tl.max(tl.max(magnitudes(value), 1)).to(tl.float32, bitcast=True)
        value, scale = quantize(value, peak, input_scale, FORMAT)
    return _as_halves(value) if FORMAT.numbers == "e4m3" else _as_pairs(value, scale, FORMAT)


@triton.jit
def _as_halves(value: tl.tensor) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """Pairs of float16, small enough that eight products cannot overflow."""
    power = _powers(value)
    even, odd = tl.split(tl.reshape(value * _inverses(power, 10), (value.shape[0], 8, 2)))
    units = power.to(tl.float32, bitcast=True)[None, :] * 2.0 ** (8 - 10)  # see `e4m3_products`
    return _by_word(two_halves(even, odd)), tl.zeros_like(units), units


@triton.jit
def _powers(value: tl.tensor) -> tl.tensor:
    """Each lane's largest magnitude, rounded down to a power of two, as the bits of a float32."""
    return tl.maximum(tl.max(magnitudes(value), 1) & EXPONENT, 15 << 23)


@triton.jit
def _inverses(power: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`2^BITS / power`, as a column."""
    return (((254 + BITS) << 22) - (power >> 1) << 1).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _as_pairs(
    value: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """Pairs of int16, each of which meets two bytes."""
    LANES: tl.constexpr = value.shape[0]
    power = tl.full((LANES,), (127 + 14) << 23, tl.int32) if FORMAT.activations == "int8" else _powers(value)
    whole = (value * _inverses(power, 14) + 1.5 * 2.0**23).to(tl.int32, bitcast=True)  # in its low bits
    if FORMAT.numbers == "e2m1":  # a word's first four columns, then its last four
        low, high = tl.split(tl.permute(tl.reshape(_paired(whole), (4 * LANES, 2, 2)), (0, 2, 1)))
        pairs = _by_word(tl.reshape(low, (LANES, 8))) + _by_word(tl.reshape(high, (LANES, 8)))
        pairs += (-e2m1_excess(pairs, 0), -e2m1_excess(pairs, 1))
        scale *= 0.5
    elif FORMAT.bits == 4 and FORMAT.is_decoded:
        low, high = tl.split(tl.reshape(whole, (LANES, 16, 2)))
        pairs = _by_word(_paired(low)) + _by_word(_paired(high))
    elif FORMAT.bits == 4:
        low, high = tl.split(tl.permute(tl.reshape(_paired(whole), (LANES, 2, 8)), (0, 2, 1)))
        pairs = _by_word(low) + _by_word(high)
    else:
        pairs = _by_word(_paired(whole))
    ones = tl.full(pairs[0].shape, 0x11111111 if FORMAT.bits == 4 else 0x01010101, tl.int32)
    return (
        pairs,
        by_lane(word_products(ones, pairs, FORMAT)),
        (power.to(tl.float32, bitcast=True) * 2.0**-14 * scale)[None, :],
    )


@triton.jit
def _paired(whole: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(whole, (whole.shape[0], whole.shape[1] // 2, 2)))
    return even & 0xFFFF | odd << 16


@triton.jit
def _by_word(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The pairs that meet each word's first two bytes, and its last two."""
    front, back = tl.split(tl.reshape(packed, (4 * packed.shape[0], 2)))
    return front[None, :], back[None, :]


@triton.jit
def product(
    held: tl.tuple,  # from `prepare`
    first: tl.tuple,  # pointers to a weight's values, scales and offsets
    second: tl.tuple,  # read only if PAIRED
    i: tl.tensor,  # the first of BN rows in each
    j: tl.tensor,
    u: tl.tuple,  # what `fetch` gave for those
    v: tl.tuple,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRED: tl.constexpr,
    BN: tl.constexpr,
    ROW_STEP: tl.constexpr,
    WARPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Products `[BN, 1]`. Each batch of rows is fetched while the one before is multiplied."""
    ROWS: tl.constexpr = u[0].shape[0]
    LANES: tl.constexpr = u[0].shape[1] // 4
    if GROUP == K or FORMAT.has_row_scales:  # asked for now, so that their latency passes during the product
        a_scales, a_shifts = _row_terms(first, i + tl.arange(0, BN) * ROW_STEP, held, FORMAT)
        b_scales, b_shifts = _row_terms(second, j + tl.arange(0, BN) * ROW_STEP, held, FORMAT)
    a = tl.zeros((WARPS, BN), tl.float32)
    b = a
    for at in range(0, BN, ROWS):
        ahead, is_wanted = (at + ROWS) * ROW_STEP, at + ROWS < BN
        next_u = fetch(first, i + ahead, is_wanted, FORMAT, K, GROUP, LANES, ROWS, ROW_STEP)
        if PAIRED:
            next_v = fetch(second, j + ahead, is_wanted, FORMAT, K, GROUP, LANES, ROWS, ROW_STEP)
        a, u = _add_rows(a, at, u, held, FORMAT), next_u
        if PAIRED:
            b, v = _add_rows(b, at, v, held, FORMAT), next_v
    a, b = tl.sum(a, 0), tl.sum(b, 0)
    if GROUP == K or FORMAT.has_row_scales:
        a, b = (a + a_shifts) * a_scales, (b + b_shifts) * b_scales
    return a[:, None], b[:, None]


@triton.jit
def _row_terms(
    weight: tl.tuple, rows: tl.tensor, held: tl.tuple, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scales of whole rows, and what their offsets add to a product."""
    scales, shifts = tl.load(weight[2 if FORMAT.has_row_scales else 1] + rows), 0.0
    if FORMAT.has_joined_offsets:
        scales, shifts = as_scales(scales, FORMAT), joined_offsets(scales)
    elif FORMAT.has_offsets:
        shifts = tl.load(weight[2] + rows)
    return scales, shifts * tl.sum(tl.sum(held[1] * held[2], 1)) if FORMAT.has_offsets else shifts


@triton.jit
def _add_rows(
    totals: tl.tensor,  # [warps, BN]
    at: tl.tensor,  # where among the BN these rows start
    fetched: tl.tuple,
    held: tl.tuple,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Each warp adds up its own lanes, so that no thread waits for another warp until all rows are done."""
    words = fetched[0]
    pairs, sums, units = held
    ROWS: tl.constexpr = words.shape[0]
    WARPS: tl.constexpr = totals.shape[0]
    if len(fetched) > 2 and not FORMAT.has_offsets:
        low = by_lane(e2m1_products(words, pairs, 0)).to(tl.float32)
        high = by_lane(e2m1_products(words, pairs, 1)).to(tl.float32)
        values = low * as_scales(fetched[1], FORMAT) + high * as_scales(fetched[2], FORMAT)
    else:
        if FORMAT.numbers == "e4m3":
            products = e4m3_products(words, pairs)
        else:
            products = by_lane(word_products(words, pairs, FORMAT))
        if FORMAT.has_joined_offsets and len(fetched) > 1:
            products += (joined_offsets(fetched[1]) - 8) * sums
        elif FORMAT.numbers == "int4":
            products -= 8 * sums
        values = products.to(tl.float32)
        if len(fetched) > 2:
            values += fetched[2] * sums.to(tl.float32)
        if len(fetched) > 1:
            values *= as_scales(fetched[1], FORMAT)
    values = tl.reshape(values * units, (ROWS, sums.shape[1] // (32 * WARPS), WARPS, 32))
    by_warp = tl.sum(tl.sum(values, 1), 2)[:, :, None]
    is_place = tl.arange(0, totals.shape[1])[None, None, :] - at == tl.arange(0, ROWS)[:, None, None]
    return totals + tl.sum(tl.where(is_place, by_warp, 0.0), 0)
