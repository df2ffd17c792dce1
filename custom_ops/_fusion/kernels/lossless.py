"""Triton parts of a product with bfloat16 weights that are held in 12 bits, as `_quantized/lossless.py` says.

Each step unpacks the same columns of all four quarters of a row, in registers, and gets the very weights. So
the input needs no preparing, and the rest is as in `products.py`. The rows' lists are added apart.
A `weight` is three `[BN]` pointers: to its rows' values, headers and lists.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED
from graphcomp.custom_ops._fusion.kernels.products import dot, sums_of_eight
from graphcomp.custom_ops._quantized import lossless
from graphcomp.custom_ops._quantized.decoding import awaited


def _assembly(parts: tuple[tuple[int, int, int], ...], is_wide: bool) -> str:
    """Makes two weights from their powers of two and three words: as one result, or as two of float32."""
    power = 2 if is_wide else 1  # the first operand after the results
    steps = [".reg .b32 code, part, zero; mov.b32 code, 0; mov.b32 zero, 0x80008000"]
    for quarter, shift, mask in parts:
        steps.append(f"{'shr.u32' if shift > 0 else 'shl.b32'} part, ${power + 1 + quarter}, {abs(shift)}")
        steps.append(f"lop3.b32 code, part, {mask * 0x10001}, code, 0xea")
    steps.append(f"fma.rn.bf16x2 code, code, ${power}, zero")
    steps.append("shl.b32 $0, code, 16; and.b32 $1, code, 0xffff0000" if is_wide else "mov.b32 $0, code")
    return "{ " + "; ".join(steps) + "; }"


_PARTS = (*(((quarter, 0, lossless.CODE),) for quarter in range(3)), lossless.PARTS)  # of each quarter's code
PARTS = tl.constexpr(_PARTS)
NARROW, WIDE = (tl.constexpr(tuple(_assembly(each, is_wide) for each in _PARTS)) for is_wide in (False, True))


@triton.jit
def fetch(weight: tl.tuple, K: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """What is asked for early: the lists' lengths, their first entries, and for one row the first words."""
    AHEAD: tl.constexpr = 4 if BM <= 16 else 1  # more rows leave fewer registers
    words = _step(weight, 0, K, BK) if BM == 1 else ()
    return tl.load(weight[1]) & 0x7FFFFF, _entries(weight[2], AHEAD), words


@triton.jit
def _entries(lists: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    # In one load, Triton would give a row's entries to different warps.
    entries: tl.tuple = ()
    for index in tl.static_range(COUNT):
        entries += (tl.load(lists[:, None] + index),)
    return entries


@triton.jit
def _step(weight: tl.tuple, at: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tuple[tl.tensor, ...]:
    k = at + tl.arange(0, BK // 4)[None, :]
    return _words(weight[0][:, None], k, k < K // 4, K)


@triton.jit
def fetch_vector(
    vector: tl.tensor, at: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """`BK / 4` columns of each quarter, from `at`."""
    k = at + tl.arange(0, BK // 4)
    quarters: tl.tuple = ()
    for quarter in tl.static_range(4):
        quarters += (tl.load(vector + quarter * (K // 4) + k, k < K // 4, 0.0),)
    return quarters


@triton.jit
def with_one_row(
    x: tl.tensor,
    gain: tl.tensor,  # [K], or None
    first: tl.tuple,
    second: tl.tuple,  # read only if PAIRED
    u: tl.tuple,  # what `fetch` gave for each
    v: tl.tuple,
    g: tl.tuple,  # what `fetch_vector` gave of any gain
    K: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    PAIRED: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Products of one row, `[BN, 1]` each, and its sum of squares."""
    quarters = fetch_vector(x, 0, K, BK)
    # The listed weights come first, so that the latency of their inputs passes with that of the others.
    row, is_live = x + tl.arange(0, 1), tl.full((1,), True, tl.int1)
    a_listed = _listed(row, is_live, gain, first, u, GAIN_OFFSET)
    b_listed = _listed(row, is_live, gain, second, v, GAIN_OFFSET) if PAIRED else a_listed
    values, squares = _inputs(quarters, gain, g, GAIN_OFFSET)
    a = _multiplied(first, u[2], values)
    b = _multiplied(second, v[2], values) if PAIRED else a
    for at in range(BK // 4, K // 4, BK // 4):
        gains = fetch_vector(gain, at, K, BK) if gain is not None else g
        later, more = _inputs(fetch_vector(x, at, K, BK), gain, gains, GAIN_OFFSET)
        squares += more
        a += _multiplied(first, _step(first, at, K, BK), later)
        if PAIRED:
            b += _multiplied(second, _step(second, at, K, BK), later)
    a, b = tl.sum(a, 1, keep_dims=True) + a_listed, tl.sum(b, 1, keep_dims=True) + b_listed
    return a, b, tl.sum(squares, 0, keep_dims=True)


@triton.jit
def _inputs(
    quarters: tl.tuple, gain: tl.tensor, gains: tl.tuple, GAIN_OFFSET: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    values: tl.tuple = ()
    squares = tl.zeros(quarters[0].shape, tl.float32)
    for quarter in tl.static_range(4):
        value = quarters[quarter].to(tl.float32)
        squares += value * value
        if gain is not None:
            value *= _gain(gains[quarter], GAIN_OFFSET)
        values += (value,)
    return values, squares


@triton.jit
def _gain(stored: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    return stored.to(tl.float32) + OFFSET if OFFSET != 0 else stored.to(tl.float32)


@triton.jit
def _multiplied(weight: tl.tuple, words: tl.tuple, values: tl.tuple) -> tl.tensor:
    headers = weight[1][:, None]
    total = sums_of_eight(_weights(words, headers, 0, tl.float32), values[0], 1)
    for quarter in tl.static_range(1, 4):
        total += sums_of_eight(_weights(words, headers, quarter, tl.float32), values[quarter], 1)
    return total


@triton.jit
def with_rows(
    x: tl.tensor,  # [BM] pointers to rows
    is_live: tl.tensor,  # [BM]
    weight: tl.tuple,
    fetched: tl.tuple,  # from `fetch`
    start: tl.tensor,  # this program takes SPAN / 4 columns of each quarter, from `start / 4`
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BK: tl.constexpr,  # a power of two from 64
    LANES: tl.constexpr,
) -> tl.tensor:
    """A product on tensor cores, `[BN, BM]`."""
    WORDS: tl.constexpr = BK // 4
    # float16 would round some weights.
    dtype: tl.constexpr = tl.bfloat16 if x.dtype.element_ty.is_bf16() else tl.float32
    total = _listed(x, is_live & (start == 0), None, weight, fetched, 0)
    k = tl.arange(0, WORDS)
    if LANES > 1:  # see `with_few_rows`
        lane = tl.arange(0, LANES)[:, None, None]
        across, down = lane * WORDS + k[None, None, :], lane * WORDS + k[None, :, None]
        values, headers = weight[0][None, :, None], weight[1][None, :, None]
        x, is_live = x[None, None, :], is_live[None, None, :]
        total = tl.where(lane == 0, total[None, :, :], 0.0)
    else:
        across, down = k[None, :], k[:, None]
        values, headers = weight[0][:, None], weight[1][:, None]
        x, is_live = x[None, :], is_live[None, :]
    for at in range(0, SPAN // 4, LANES * WORDS):
        left, column = LANES * WORDS if SPAN % (LANES * BK) == 0 else SPAN // 4 - at, start // 4 + at
        words = _words(values, column + across, across < left, K)
        for quarter in tl.static_range(4):
            inputs = tl.load(x + quarter * (K // 4) + column + down, is_live & (down < left), 0.0)
            total = dot(_weights(words, headers, quarter, dtype), inputs.to(dtype), total)
        total = awaited(total)
    return tl.sum(total, 0) if LANES > 1 else total


@triton.jit
def store_rows(weight: tl.tuple, out: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> None:
    """Unpack whole rows to `[BN, 1]` pointers."""
    k = tl.arange(0, BK // 4)[None, :]
    for at in range(0, K // 4, BK // 4):
        words = _step(weight, at, K, BK)
        for quarter in tl.static_range(4):
            weights = _weights(words, weight[1][:, None], quarter, tl.bfloat16)
            tl.store(out + quarter * (K // 4) + at + k, weights, at + k < K // 4)
    tl.debug_barrier()  # Another thread may have written the zero that a listed weight replaces.
    counts, slot = tl.load(weight[1])[:, None] & 0x7FFFFF, tl.arange(0, 32)[None, :]
    for at in range(0, tl.max(counts), 32):
        entries = tl.load(weight[2][:, None] + at + slot, at + slot < counts, 0)
        tl.store(
            out.to(tl.pointer_type(tl.int16)) + (entries & 0xFFFF), (entries >> 16).to(tl.int16), entries != 0
        )


@triton.jit
def _words(rows: tl.tensor, k: tl.tensor, is_inside: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, ...]:
    places = rows.to(tl.pointer_type(tl.int16)) + k
    words: tl.tuple = ()
    for quarter in tl.static_range(3):
        words += (tl.load(places + quarter * (K // 4), is_inside, 0, eviction_policy="evict_first"),)
    return words


@triton.jit
def _weights(words: tl.tuple, headers: tl.tensor, QUARTER: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """One quarter's. The headers are loaded here, or Triton would unpack in another layout than it needs."""
    powers = tl.load(headers) & 0x7F800000
    if INTERPRETED:
        code = tl.zeros(words[0].shape, tl.int32)
        for quarter, shift, mask in PARTS[QUARTER]:
            code |= words[quarter].to(tl.int32) << 1 >> shift + 1 & mask
        weights = (code << 16).to(tl.float32, bitcast=True) * powers.to(tl.float32, bitcast=True)
    else:
        operands = [(powers >> 16).to(tl.int16), words[0], words[1], words[2]]
        ASSEMBLY: tl.constexpr = WIDE[QUARTER] if dtype == tl.float32 else NARROW[QUARTER]
        TYPES: tl.constexpr = "=r,=r,r,r,r,r" if dtype == tl.float32 else "=r,r,r,r,r"
        weights = tl.inline_asm_elementwise(ASSEMBLY, TYPES, operands, dtype.value, True, 2)
    return weights


@triton.jit
def _listed(
    x: tl.tensor,  # [BM] pointers to rows
    is_live: tl.tensor,
    gain: tl.tensor,
    weight: tl.tuple,
    fetched: tl.tuple,
    GAIN_OFFSET: tl.constexpr,
) -> tl.tensor:
    """The products with the listed weights, `[BN, BM]`."""
    AHEAD: tl.constexpr = len(fetched[1])
    total = tl.zeros((weight[2].shape[0], x.shape[0]), tl.float32)
    total = _add_entries(total, x, is_live, gain, fetched[1], GAIN_OFFSET)
    for at in range(AHEAD, tl.max(fetched[0]), AHEAD):
        total = _add_entries(total, x, is_live, gain, _entries(weight[2] + at, AHEAD), GAIN_OFFSET)
    return total


@triton.jit
def _add_entries(
    total: tl.tensor,
    x: tl.tensor,
    is_live: tl.tensor,
    gain: tl.tensor,
    entries: tl.tuple,
    GAIN_OFFSET: tl.constexpr,
) -> tl.tensor:
    for index in tl.static_range(len(entries)):
        entry = entries[index]
        inputs = tl.load(x[None, :] + (entry & 0xFFFF), (entry != 0) & is_live[None, :], 0.0).to(tl.float32)
        if gain is not None:
            inputs *= _gain(tl.load(gain + (entry & 0xFFFF), entry != 0, 0.0), GAIN_OFFSET)
        total += (entry & -0x10000).to(tl.float32, bitcast=True) * inputs
    return total
