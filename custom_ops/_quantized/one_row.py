"""Triton parts of a quantised product with one row, which takes no tensor cores and no kernel ahead of it.

A *lane* is 16 bytes of each row of weights. A program normalises and quantises the whole input, and each
thread keeps the columns of its lanes in registers while the rows of weights stream past. It keeps them as
int16, in units of a power of two that suits the lane, because one instruction then multiplies two of them by
two bytes, and no weight is ever converted. A value loses only what lies 15 bits below its lane's largest.
Weights of e2m1 are doubled to make bytes of them. Only those of e4m3 are multiplied as floats.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED
from graphcomp.custom_ops._quantized.decoding import as_scales, concat, tiny_e4m3
from graphcomp.custom_ops._quantized.kernels import EXPONENT, magnitudes, quantize


@triton.jit
def in_lanes(
    vector: tl.tensor, FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """`[LANES, 16]`, or `[LANES, 32]` for 4 bits: the columns that each lane meets. Zero past K."""
    lane = tl.arange(0, LANES)
    if FORMAT.bits == 4 and FORMAT.is_decoded:
        value = concat(_sixteen(vector, lane * 32, K), _sixteen(vector + 16, lane * 32, K))
    elif FORMAT.bits == 4:  # those of the low nibbles first
        start = lane // (GROUP // 32) * GROUP + lane % (GROUP // 32) * 16
        value = concat(_sixteen(vector, start, K), _sixteen(vector + GROUP // 2, start, K))
    else:
        value = _sixteen(vector, lane * 16, K)
    return value


@triton.jit
def _sixteen(vector: tl.tensor, start: tl.tensor, K: tl.constexpr) -> tl.tensor:
    # In one load, Triton would spread them over two threads.
    places, inside = vector + start[:, None] + tl.arange(0, 8)[None, :], start[:, None] < K
    return concat(tl.load(places, inside, 0.0), tl.load(places + 8, inside, 0.0))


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
    rows, word, lane = tl.arange(0, ROWS)[:, None] * ROW_STEP, tl.arange(0, 4 * LANES), tl.arange(0, LANES)
    words = weight[0].to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * WORDS + word[None, :] + rows * WORDS
    fetched: tl.tuple = (
        tl.load(words, word[None, :] < tl.where(is_wanted, WORDS, 0), eviction_policy="evict_first"),
    )
    if GROUP < COLUMNS:
        group = row * (K // GROUP) + tl.minimum(2 * lane, K // GROUP - 2)
        for half in tl.static_range(2):
            fetched += (_by_row(weight[1] + group + half, is_wanted, ROWS, ROW_STEP * K // GROUP),)
    elif GROUP < K:
        group = row * (K // GROUP) + tl.minimum(lane // (GROUP // COLUMNS), K // GROUP - 1)
        fetched += (_by_row(weight[1] + group, is_wanted, ROWS, ROW_STEP * K // GROUP),)
        if FORMAT.has_offsets:
            fetched += (_by_row(weight[2] + group, is_wanted, ROWS, ROW_STEP * K // GROUP),)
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
        value = (value * gain).to(x.dtype).to(tl.float32)
    if FORMAT.activations is not None:
        peak = tl.max(tl.max(magnitudes(value), 1)).to(tl.float32, bitcast=True)
        value, scale = quantize(value, peak, input_scale, FORMAT)
    return _as_floats(value) if FORMAT.numbers == "e4m3" else _as_pairs(value, scale, FORMAT)


@triton.jit
def _as_floats(value: tl.tensor) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """One for each byte of a word. They make up half of what `tiny_e4m3` lacks, and the unit the rest."""
    even, odd = tl.split(tl.reshape(value * 2.0**60, (value.shape[0], 8, 2)))
    units = tl.full((1, value.shape[0]), 2.0**60, tl.float32)
    return _by_word(even) + _by_word(odd), tl.zeros_like(units), units


@triton.jit
def _as_pairs(
    value: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """Pairs of int16, each of which meets two bytes."""
    LANES: tl.constexpr = value.shape[0]
    if FORMAT.activations == "int8":
        power = tl.full((LANES,), (127 + 14) << 23, tl.int32)
    else:
        power = tl.maximum(tl.max(magnitudes(value), 1) & EXPONENT, 15 << 23)
    inverse = (((254 + 14) << 22) - (power >> 1) << 1).to(tl.float32, bitcast=True)  # 2^14 / power
    whole = (value * inverse[:, None] + 1.5 * 2.0**23).to(tl.int32, bitcast=True)  # in its low bits
    if FORMAT.numbers == "e2m1":  # a word's first four columns, then its last four
        low, high = tl.split(tl.permute(tl.reshape(_paired(whole), (4 * LANES, 2, 2)), (0, 2, 1)))
        pairs = _by_word(tl.reshape(low, (LANES, 8))) + _by_word(tl.reshape(high, (LANES, 8)))
        twelves = tl.full(pairs[0].shape, 0x0C0C0C0C, tl.int32)  # see `_doubled`
        pairs += (-_dot(twelves, pairs[0], pairs[1], _dot(twelves, pairs[2], pairs[3], 0, False), False),)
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
        _by_lane(_word_products(ones, pairs, FORMAT)),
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
    shifts = tl.load(weight[2] + rows) * tl.sum(tl.sum(held[1] * held[2], 1)) if FORMAT.has_offsets else 0.0
    return tl.load(weight[2 if FORMAT.has_row_scales else 1] + rows), shifts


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
    products = _word_products(words, pairs, FORMAT)
    if len(fetched) > 2 and not FORMAT.has_offsets:
        low, high = tl.split(tl.sum(tl.reshape(products, (ROWS, sums.shape[1], 2, 2)), 3).to(tl.float32))
        values = low * as_scales(fetched[1], FORMAT) + high * as_scales(fetched[2], FORMAT)
    else:
        products = _by_lane(products)
        if FORMAT.numbers == "int4":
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


@triton.jit
def _word_products(words: tl.tensor, pairs: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.numbers == "e4m3":
        products = tiny_e4m3(words << 24) * pairs[0] + tiny_e4m3(words << 16) * pairs[2]
        products = products + tiny_e4m3(words << 8) * pairs[1] + tiny_e4m3(words) * pairs[3]
    elif FORMAT.numbers == "e2m1":
        products = _dot(_doubled(words), pairs[0], pairs[1], pairs[4], False)
        products = _dot(_doubled(words >> 16), pairs[2], pairs[3], products, False)
    elif FORMAT.numbers == "int4":  # The high nibbles stay where they are, and so count 16 times.
        products = _dot(words & ~0x0F0F0F0F, pairs[2], pairs[3], 0, False) >> 4
        products = _dot(words & 0x0F0F0F0F, pairs[0], pairs[1], products, False)
    else:
        products = _dot(words, pairs[0], pairs[1], 0, True)
    return products


@triton.jit
def _by_lane(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // 4, 4)), 2)


@triton.jit
def _doubled(codes: tl.tensor) -> tl.tensor:
    """The four low nibbles, of e2m1, as bytes: twice each number, plus 12."""
    return _sizes(codes) + 0x0C0C0C0C - _sizes(codes ^ 0x8888)


@triton.jit
def _sizes(codes: tl.tensor) -> tl.tensor:
    """Each nibble picks a byte from a table. One whose top bit is set gets that byte's sign, which is 0."""
    if INTERPRETED:
        sizes = tl.zeros_like(codes)
        for index in tl.static_range(4):
            code = codes >> 4 * index & 15
            size = tl.where(code & 4 == 0, 0x03020100, 0x0C080604) >> 8 * (code & 3) & 255
            sizes |= tl.where(code < 8, size, 0) << 8 * index
    else:
        sizes = tl.inline_asm_elementwise(
            "prmt.b32 $0, 0x03020100, 0x0c080604, $1;", "=r,r", [codes], tl.int32, True, 1
        )
    return sizes


@triton.jit
def _dot(
    words: tl.tensor, front: tl.tensor, back: tl.tensor, total: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    """`total` plus each word's four bytes times four int16."""
    if INTERPRETED:
        for index in tl.static_range(4):
            byte, pair = words << (24 - 8 * index) >> 24, front if index < 2 else back
            total += (byte if SIGNED else byte & 255) * (pair << (16 - index % 2 * 16) >> 16)
    else:
        TYPES: tl.constexpr = "s32.s32" if SIGNED else "s32.u32"
        total = tl.inline_asm_elementwise(
            "{ .reg .b32 t; dp2a.lo." + TYPES + " t, $2, $1, $4; dp2a.hi." + TYPES + " $0, $3, $1, t; }",
            "=r,r,r,r,r", [words, front, back, total + tl.zeros_like(words)], tl.int32, True, 1,
        )  # fmt: skip
    return total
