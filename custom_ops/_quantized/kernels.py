"""Triton parts of a quantised product on tensor cores. Their references are in `formats.py`.

The weights are the left operand, which tensor cores take from registers, so they are unpacked on the way.
Some formats are scaled there too, in `decoding.py`. The others are the same sum over groups of columns:
`(numbers . x + offset * sum(x)) * scale`. `FORMAT` is a `WeightFormat`.
"""

import torch
import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED
from graphcomp.custom_ops._quantized import formats
from graphcomp.custom_ops._quantized.decoding import concat, decoded_product, e4m3_to_float

TINY = tl.constexpr(formats.TINY)
EXPONENT = tl.constexpr(0x7F800000)  # of a float32


def empty_rows(
    x: torch.Tensor, format: formats.WeightFormat, groups: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for what `store_row` makes of each row of `x`: its `out` and its `row_stats`."""
    out = x.new_empty(x.shape, dtype=torch.int8 if format.activations else x.dtype)
    sums = groups if format.has_offsets else 0
    return out, x.new_empty((1 + sums, len(x)), dtype=torch.float32)


@triton.jit
def magnitudes(value: tl.tensor) -> tl.tensor:
    """As bits, which sort as the numbers do, but with NaN on top: a maximum of floats would lose it."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def quantize(
    value: tl.tensor, peak: tl.tensor, input_scale: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row as int8 or e4m3 numbers, held in float32, and their scale. `peak` is its largest magnitude."""
    LARGEST: tl.constexpr = 127.0 if FORMAT.activations == "int8" else 448.0
    if input_scale is None:
        scale = tl.div_rn(tl.where(peak < TINY, TINY, peak), LARGEST)
    else:
        scale = tl.where(peak == peak, tl.load(input_scale), peak)
        value = tl.clamp(value, -LARGEST * scale, LARGEST * scale)
    if INTERPRETED:  # whose fma rounds twice
        value = value / scale
    else:  # Ties are common among 16-bit values, so the quotient must be right to its last bit.
        inverse = tl.div_rn(1.0, scale)
        value = tl.fma(tl.fma(value * inverse, -scale, value), inverse, value * inverse)
    if FORMAT.activations == "int8":
        whole = tl.floor(tl.abs(value) + 0.49999997)
        numbers = tl.where(value < 0, -whole, whole)
    else:  # Adding a number 2^20 times as large rounds away all but three bits of the fraction.
        power = (value.to(tl.int32, bitcast=True) & EXPONENT).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
        numbers = (value + large) - large
    return numbers, scale


@triton.jit
def store_row(
    value: tl.tensor,  # [at least K], float32, zero past K
    out: tl.tensor,  # [K]: int8, which may hold e4m3 bits, or floating if the format leaves it so
    row_stats: tl.tensor,  # [1 + K / GROUP] with stride `rows`: the row's scale, then each group's sum
    input_scale: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Leave one row of activations as `product` reads it, for a format that `prepares_input`."""
    k, scale = tl.arange(0, value.shape[0]), 1.0
    if FORMAT.activations is None:  # the even columns, then the odd ones
        pair = tl.arange(0, value.shape[0] // 2)
        even, odd = tl.split(tl.reshape(value, (value.shape[0] // 2, 2)))
        tl.store(out + pair, even, pair < K // 2)
        tl.store(out + K // 2 + pair, odd, pair < K // 2)
    else:
        value, scale = quantize(
            value, tl.max(magnitudes(value)).to(tl.float32, bitcast=True), input_scale, FORMAT
        )
        tl.store(out + k, value if FORMAT.activations == "int8" else _e4m3_bits(value), k < K)
    tl.store(row_stats, scale * 512 if FORMAT.product == "int4 x e4m3" else scale)  # see `_nibbles`
    if FORMAT.has_offsets:
        SIZE: tl.constexpr = GROUP if GROUP < K else value.shape[0]
        group = tl.arange(0, value.shape[0] // SIZE)
        sums = tl.sum(tl.reshape(value, (value.shape[0] // SIZE, SIZE)), 1)
        tl.store(row_stats + (1 + group) * rows, sums, group < K // GROUP)


@triton.jit
def _e4m3_bits(numbers: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which converts subnormal numbers wrongly
        bits = (numbers * 2.0**-120).to(tl.int32, bitcast=True)
        return ((bits >> 20 & 127) | (bits >> 24 & 128)).to(tl.int8)
    return numbers.to(tl.float8e4nv).to(tl.int8, bitcast=True)


@triton.jit
def rows_of(
    weight: tl.tuple,  # pointers to the values, scales and offsets. Scales stand in for absent offsets.
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,  # of each row
) -> tuple[tl.tensor, ...]:
    """The same three pointers, for each of these rows."""
    values = weight[0] + rows.to(tl.int64) * (K * FORMAT.bits // 8)
    return values, weight[1] + rows * FORMAT.scales_in_row(K, GROUP), weight[2] + rows * OFFSETS


@triton.jit
def stacked_pairs(ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each row of one product that makes both results of its pairs: its pair, and whether it is second.

    A thread holds rows eight apart, so it finds both of a pair among its own.
    """
    row = tl.arange(0, ROWS)
    return row // 16 * 8 + row % 8, row // 8 % 2


@triton.jit
def unstacked(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second results of `stacked_pairs`."""
    PAIRS: tl.constexpr = total.shape[0] // 2
    BM: tl.constexpr = total.shape[1]
    first, second = tl.split(tl.permute(tl.reshape(total, (PAIRS // 8, 2, 8, BM)), (0, 2, 3, 1)))
    return tl.reshape(first, (PAIRS, BM)), tl.reshape(second, (PAIRS, BM))


@triton.jit
def product(
    x: tl.tensor,  # [BM] pointers to rows: as `store_row` left them, if the format `prepares_input`
    row_stats: tl.tensor,  # likewise, to their scales and sums; or None
    is_live: tl.tensor,  # [BM]
    weight: tl.tuple,  # the values, scales and offsets of BN rows of weights: [BN] pointers each
    start: tl.tensor,  # the first of SPAN columns
    rows: tl.tensor,  # the stride of `row_stats`
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,  # unless the format is decoded, it divides SPAN and holds whole groups
    STAGES: tl.constexpr,
    LANES: tl.constexpr = 1,  # slices of K that the warps take side by side if the format is decoded
) -> tl.tensor:
    """A product on tensor cores, `[BN, BM]`."""
    if FORMAT.is_decoded:
        total = decoded_product(x, is_live, weight, start, FORMAT, K, SPAN, GROUP, BK, LANES)
    else:
        total = _by_groups(x, row_stats, is_live, weight, start, rows, FORMAT, K, SPAN, GROUP, BK, STAGES)
    return total


@triton.jit
def _by_groups(
    x: tl.tensor,
    row_stats: tl.tensor,
    is_live: tl.tensor,
    weight: tl.tuple,
    start: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    GROUPED: tl.constexpr = FORMAT.sums_by_group(GROUP, K)
    STEP: tl.constexpr = GROUP if GROUPED else BK
    FLOATING: tl.constexpr = FORMAT.activations is None  # the weights are read in pairs
    if FORMAT.activations == "e4m3" and not INTERPRETED:
        x = x.to(tl.pointer_type(tl.float8e4nv))
    x = x[None, :] + tl.arange(0, STEP // 2 if FLOATING else STEP)[:, None]
    row_scales = tl.load(row_stats, is_live, 0.0)
    total = tl.zeros(
        (weight[0].shape[0], x.shape[1]), tl.int32 if FORMAT.activations == "int8" else tl.float32
    )
    STEPS: tl.constexpr = BK // STEP if GROUPED else 1
    # Scales are fetched a turn ahead into registers, which is quicker than through the loop's pipeline.
    scales = _scales(weight, start // GROUP, STEPS)
    for at in tl.range(0, SPAN // STEP, STEPS, num_stages=STAGES if GROUPED and FLOATING else None):
        if GROUPED:
            ahead = _scales(weight, start // STEP + tl.minimum(at + STEPS, SPAN // STEP - STEPS), STEPS)
        for part in tl.static_range(STEPS):
            step = start // STEP + at + part
            places = x + step * x.shape[0]
            low = tl.load(places, is_live[None, :], 0.0)
            high = tl.load(places + K // 2, is_live[None, :], 0.0) if FLOATING else low
            if GROUPED:
                sums = tl.load(row_stats + (1 + step) * rows, is_live, 0.0) if FORMAT.has_offsets else 0.0
                partial = _add_step(tl.zeros_like(total), weight, step, low, high, FORMAT)
                total += _scaled(partial, weight, step, scales[part], sums, FORMAT)
            else:
                total = _add_step(total, weight, step, low, high, FORMAT)
        if GROUPED:
            scales = ahead
    if not GROUPED:
        sums = tl.load(row_stats + rows, is_live & (start == 0), 0.0) if FORMAT.has_offsets else 0.0
        total = _scaled(total.to(tl.float32), weight, 0, scales[0], sums, FORMAT)
    return total * row_scales[None, :]


@triton.jit
def _scales(weight: tl.tuple, group: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    scales: tl.tuple = (tl.load(weight[1] + group),)
    for index in tl.static_range(1, COUNT):
        scales += (tl.load(weight[1] + group + index),)
    return scales


@triton.jit
def _add_step(
    total: tl.tensor,
    weight: tl.tuple,
    step: tl.tensor,
    low: tl.tensor,  # [columns, BM]: the activations that meet the weights, or if floating the even ones
    high: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    starts = weight[0]
    if FORMAT.activations is None:
        starts = starts.to(tl.pointer_type(tl.int16))
    elif FORMAT.numbers == "e4m3" and not INTERPRETED:
        starts = starts.to(tl.pointer_type(tl.float8e4nv))
    COUNT: tl.constexpr = low.shape[0] // 2 if FORMAT.bits == 4 else low.shape[0]
    places = starts[:, None] + step * COUNT + tl.arange(0, COUNT)[None, :]
    numbers = tl.load(places)
    if FORMAT.product == "int8 x int8":
        total = tl.dot(numbers, low, total, out_dtype=tl.int32)
    elif FORMAT.product == "int8 x float":
        even, odd = _bytes(numbers, low.dtype)
        total = tl.dot(even, low.to(even.dtype), total, input_precision="ieee")
        total = tl.dot(odd, high.to(odd.dtype), total, input_precision="ieee")
    elif FORMAT.product == "e4m3 x e4m3":
        total = tl.dot(_e4m3(numbers), _e4m3(low), total)
    else:
        tl.static_assert(FORMAT.product == "int4 x e4m3", "This format needs a product of its own.")
        total = tl.dot(_e4m3(concat(*_nibbles(numbers))), _e4m3(low), total)
    return total


@triton.jit
def _scaled(
    result: tl.tensor,
    weight: tl.tuple,
    group: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    if FORMAT.has_offsets:
        result += tl.load(weight[2] + group)[:, None] * sums[None, :]
    return result * scales[:, None]


@triton.jit
def _e4m3(bits: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return e4m3_to_float(bits)
    return bits.to(tl.float8e4nv, bitcast=True)


@triton.jit
def _nibbles(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Both numbers of each byte, over 512, as e4m3 bits: a nibble's distance from 8, and a sign."""
    if INTERPRETED:
        low, high = (packed & 15) - 8, (packed >> 4 & 15) - 8
        return tl.abs(low) | low & -128, tl.abs(high) | high & -128
    return tl.inline_asm_elementwise(
        """{ .reg .b32 low, high, raised, eights, zero;
        mov.b32 eights, 0x08080808; mov.b32 zero, 0; shl.b32 raised, $2, 4; shr.u32 high, $2, 4;
        and.b32 low, $2, 0x0f0f0f0f; vabsdiff4.u32.u32.u32 low, low, eights, zero;
        and.b32 high, high, 0x0f0f0f0f; vabsdiff4.u32.u32.u32 high, high, eights, zero;
        lop3.b32 $1, high, $2, 0x80808080, 0xf2; lop3.b32 $0, low, raised, 0x80808080, 0xf2; }""",
        "=r,=r,r", [packed], (tl.int8, tl.int8), True, 4,
    )  # fmt: skip


@triton.jit
def _bytes(pairs: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both bytes of each int16 as floats, made from their bits. Converting would be slower than memory."""
    if INTERPRETED or dtype == tl.float32:
        halves = (pairs << 8 >> 8).to(tl.float32), (pairs >> 8).to(tl.float32)
    elif dtype == tl.float16:  # Under the byte 0x64, a number plus 128 reads as that number plus 1152.
        halves = tl.inline_asm_elementwise(
            """{ .reg .b32 biased, a, b, bias;
            xor.b32 biased, $2, 0x80808080; mov.b32 bias, 0x64806480;
            prmt.b32 a, biased, 0x64, 0x4240; prmt.b32 b, biased, 0x64, 0x4341;
            sub.f16x2 $0, a, bias; sub.f16x2 $1, b, bias; }""",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2,
        )  # fmt: skip
    else:  # Under the byte 0x43, seven bits read as 128 more than themselves, and the sign bit as 128 or 256.
        halves = tl.inline_asm_elementwise(
            """{ .reg .b32 rest, sign, a, b, c, d, minus;
            and.b32 rest, $2, 0x7f7f7f7f; and.b32 sign, $2, 0x80808080; mov.b32 minus, 0xbf80bf80;
            prmt.b32 a, rest, 0x43, 0x4240; prmt.b32 b, sign, 0x43, 0x4240;
            prmt.b32 c, rest, 0x43, 0x4341; prmt.b32 d, sign, 0x43, 0x4341;
            fma.rn.bf16x2 $0, b, minus, a; fma.rn.bf16x2 $1, d, minus, c; }""",
            "=r,=r,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 2,
        )  # fmt: skip
    return halves
