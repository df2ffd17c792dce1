"""The grouped product: each program multiplies one tile's pairs by some rows of their expert's weight.

The weight is the left operand, whose side of a tensor core is 64 long: a few pairs then waste little, and
quantised numbers can be unpacked in registers.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._fusion.products import INTERPRETED, dot
from graphcomp.custom_ops._moe.kernels import follow


@triton.jit(do_not_specialize=["tiles"])
def product_kernel(
    x: tl.tensor,  # [pairs / FAN, K]
    x_scales: tl.tensor,  # [pairs / FAN], or None
    x_sums: tl.tensor,  # [pairs / FAN, K / GROUP], or None
    values: tl.tensor,  # [E, N, K], or with GATED [E, 2 * N, K]; see `Packed`
    scales: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,  # [tiles, BM]
    owners: tl.tensor,  # [tiles]
    out: tl.tensor,  # [pairs, N]
    tiles: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    FAN: tl.constexpr,  # pairs that read each row of x
    GATED: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,  # rows of the weight: with GATED, half of them gate the other half
    BK: tl.constexpr,
    BAND: tl.constexpr,  # tiles that run side by side, so that they share weights in the L2 cache
    STAGES: tl.constexpr,
    TRIGGER: tl.constexpr,
    UNPACK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    BLOCKS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    band, within = tl.program_id(0) // (BAND * BLOCKS) * BAND, tl.program_id(0) % (BAND * BLOCKS)
    height = tl.minimum(tiles - band, BAND)
    tile, start = band + within % height, within // height * WIDTH
    if PDL:
        gdc_wait()
        if TRIGGER == 1:
            gdc_launch_dependents()
    expert = tl.load(owners + tile).to(tl.int64)
    pair = tl.load(order + tile * BM + tl.arange(0, BM)).to(tl.int64)
    if expert < 0:
        return

    r = tl.arange(0, BN)
    if GATED:  # a thread holds rows eight apart, so each finds a gate beside its value
        row = (2 * expert + r // 8 % 2) * N + tl.minimum(start + r // 16 * 8 + r % 8, N - 1)
    else:
        row = expert * N + tl.minimum(start + r, N - 1)
    is_live = pair >= 0
    source = tl.maximum(pair, 0) // FAN
    if GROUP == K and SCHEME != "w4a8" and SCHEME != "fp8":
        total = _whole_rows(
            x + source * K,
            is_live,
            values + row * K,
            tl.load(offsets + row)[:, None] if offsets is not None else 0,
            K,
            SCHEME,
            BK,
        )
        if scales is not None:
            total *= tl.load(scales + row)[:, None]
    else:
        total = _groups(
            x, x_sums, source, is_live, values, scales, offsets, row, K, SCHEME, GROUP, BK, STAGES, UNPACK
        )
    if PDL and TRIGGER == 2:
        gdc_launch_dependents()
    if x_scales is not None:
        total *= tl.load(x_scales + source)[None, :]

    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, (BN // 16, 2, 8, BM)), (0, 2, 3, 1)))
        result = tl.reshape(gate * tl.sigmoid(gate) * up, (WIDTH, BM))
    else:
        result = total
    n = start + tl.arange(0, WIDTH)[:, None]
    tl.store(out + pair[None, :] * N + n, result, is_live[None, :] & (n < N))


@triton.jit
def _whole_rows(x, is_live, values, offset, K: tl.constexpr, SCHEME: tl.constexpr, BK: tl.constexpr):
    k = tl.arange(0, BK)
    total = tl.zeros((values.shape[0], x.shape[0]), tl.int32 if SCHEME == "w8a8" else tl.float32)
    for at in range(0, K, BK):
        left = BK if K % BK == 0 else K - at
        w = tl.load(values[:, None] + at + k[None, :], (k < left)[None, :], 0)
        v = tl.load(x[None, :] + at + k[:, None], is_live[None, :] & (k < left)[:, None], 0)
        if SCHEME == "w8a8":
            total = tl.dot(w, v, total, out_dtype=tl.int32)
        elif SCHEME == "w8a16":
            total = dot(_shifted(w, offset, v.dtype), v, total)
        else:
            total = dot(w, v, total)
    return total.to(tl.float32)


@triton.jit
def _groups(
    x,
    x_sums,
    source,
    is_live,
    values,
    scales,
    offsets,
    row,
    K: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    UNPACK: tl.constexpr,
):
    PACK: tl.constexpr = 2 if SCHEME == "w4a8" else 1
    BYTES: tl.constexpr = GROUP // PACK
    GROUPS: tl.constexpr = K // GROUP
    k = tl.arange(0, BYTES)
    if SCHEME != "w8a16" and not INTERPRETED:
        x = x.to(tl.pointer_type(tl.float8e4nv))
    if SCHEME == "fp8" and not INTERPRETED:
        values = values.to(tl.pointer_type(tl.float8e4nv))
    ws = values + row[:, None] * (K // PACK) + k[None, :]
    xs = x + source[None, :] * K + k[:, None]
    zeros = tl.zeros((row.shape[0], source.shape[0]), tl.float32)
    total = zeros
    for at in tl.range(0, GROUPS, BK // GROUP, num_stages=STAGES):
        for each in tl.static_range(BK // GROUP):
            g = at + each
            w, v = tl.load(ws + g * BYTES), tl.load(xs + g * GROUP, is_live[None, :], 0.0)
            scale = tl.load(scales + row * GROUPS + g)[:, None]
            if SCHEME == "w4a8":
                v2 = tl.load(xs + g * GROUP + BYTES, is_live[None, :], 0.0)
                low, high = _nibbles(w, UNPACK)
                if UNPACK == "offset":
                    part = zeros + tl.load(x_sums + source * GROUPS + g)[None, :] * (-8 / 512)
                    part += _dot8(high, v2, _dot8(low, v, zeros))
                else:
                    part = _dot8(high, v2, _dot8(low, v, zeros))
            elif SCHEME == "fp8":
                part = _dot8(w, v, zeros)
            else:
                part = dot(_shifted(w, tl.load(offsets + row * GROUPS + g)[:, None], v.dtype), v, zeros)
            total += part * scale
    return total * 512 if SCHEME == "w4a8" else total


@triton.jit
def _dot8(left, right, total):
    if INTERPRETED:
        return tl.dot(_decode(left), _decode(right), total, input_precision="ieee")
    return tl.dot(left.to(tl.float8e4nv, bitcast=True), right.to(tl.float8e4nv, bitcast=True), total)


@triton.jit
def _decode(bits):
    bits = bits.to(tl.int32)
    value = ((bits & 127) << 20 | (bits >> 7 << 31)).to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(bits & 127 == 127, float("nan"), value)


@triton.jit
def _nibbles(w, UNPACK: tl.constexpr):
    if INTERPRETED:
        low, high = w & 15, w >> 4 & 15
        if UNPACK == "signed":
            low = tl.where(low < 8, -120 - low, low - 8).to(tl.int8)
            high = tl.where(high < 8, -120 - high, high - 8).to(tl.int8)
    elif UNPACK == "offset":
        low, high = tl.inline_asm_elementwise(
            "and.b32 $0, $2, 0x0F0F0F0F; shr.b32 $1, $2, 4; and.b32 $1, $1, 0x0F0F0F0F;",
            "=&r,=&r,r",
            [w],
            (tl.int8, tl.int8),
            True,
            4,
        )
    else:
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 u, t, m;
            shr.b32 t, $2, 3; lop3.b32 t, t, 0x01010101, 0, 0x0C; mul.lo.u32 m, t, 7;
            lop3.b32 m, $2, 0x07070707, m, 0x6A; mad.lo.u32 $0, t, 0x81, m;
            shr.b32 u, $2, 4; shr.b32 t, $2, 7; lop3.b32 t, t, 0x01010101, 0, 0x0C; mul.lo.u32 m, t, 7;
            lop3.b32 m, u, 0x07070707, m, 0x6A; mad.lo.u32 $1, t, 0x81, m; }""",
            "=&r,=&r,r",
            [w],
            (tl.int8, tl.int8),
            True,
            4,
        )
    return low, high


@triton.jit
def _shifted(w, offset, dtype: tl.constexpr):
    wide = _widen(w, dtype)
    return wide + offset.to(wide.dtype)


@triton.jit
def _widen(w, dtype: tl.constexpr):
    if INTERPRETED or dtype == tl.float32:
        wide = w.to(tl.float32)
    elif dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(
            """{ .reg .b32 h, a, b, c; mov.b32 c, 0x3F803F80; cvt.u32.u16 h, $1;
            prmt.b32 h, h, 0, 0x4140; lop3.b32 a, h, 0x007F007F, 0x43004300, 0xEA;
            lop3.b32 b, h, 0x00800080, 0xC300C300, 0xEA; fma.rn.bf16x2 $0, a, c, b; }""",
            "=r,h",
            [w],
            tl.bfloat16,
            True,
            2,
        )
    else:
        wide = tl.inline_asm_elementwise(
            """{ .reg .b32 h, c; mov.b32 c, 0x64806480; cvt.u32.u16 h, $1;
            prmt.b32 h, h, 0, 0x4140; xor.b32 h, h, c; sub.f16x2 $0, h, c; }""",
            "=r,h",
            [w],
            tl.float16,
            True,
            2,
        )
    return wide


@triton.jit
def peak_kernel(x, live, real, peak, K: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr):
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    if _is_live(row, live, real):
        k = tl.arange(0, BK)
        size = tl.abs(tl.load(x + row * K + k, k < K, 0.0).to(tl.float32))
        size = tl.max(tl.where(size < float("inf"), size, 0.0))
        tl.atomic_max(peak.to(tl.pointer_type(tl.int32)), size.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def _is_live(row, live, real):
    result = row >= 0
    if live is not None:
        result = tl.load(live + row) != 0
    elif real is not None:
        result = row < tl.load(real)
    return result


@triton.jit
def rows_kernel(
    x,
    live,
    real,
    peak,
    given,
    numbers,
    scales,
    sums,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SCHEME: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
):
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    if _is_live(row, live, real):
        k = tl.arange(0, BK)
        value = tl.load(x + row * K + k, k < K, 0.0).to(tl.float32)
        if numbers is not None:
            LARGEST: tl.constexpr = 127.0 if SCHEME == "w8a8" else 448.0
            if given is not None:
                scale = tl.load(given)
            else:
                top = tl.load(peak) if peak is not None else tl.max(tl.abs(value)) + tl.sum(value * 0)
                scale = tl.div_rn(tl.maximum(top, 1e-10, tl.PropagateNan.ALL), LARGEST)
            value = tl.clamp(tl.div_rn(value, scale), -LARGEST, LARGEST, tl.PropagateNan.ALL)
            if SCHEME == "w8a8":
                whole = value.to(tl.int32)
                code = whole + ((value - whole) * 2).to(tl.int32)
            else:
                size = tl.abs(value)
                bits = size.to(tl.int32, bitcast=True)
                code = tl.where(
                    size < 2.0**-6,
                    (size + 2.0**14).to(tl.int32, bitcast=True) & 15,
                    (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - 960,
                )
                code = tl.where(value != value, 127, code | tl.where(value < 0, -128, 0))
                value = _decode(code)
            tl.store(numbers + row * K + k, code.to(tl.int8), k < K)
            tl.store(scales + row, scale)
        if sums is not None:
            if GROUP == K:
                tl.store(sums + row, tl.sum(value))
            else:
                g = tl.arange(0, BK // GROUP)
                tl.store(
                    sums + row * (K // GROUP) + g,
                    tl.sum(tl.reshape(value, (BK // GROUP, GROUP)), 1),
                    g < K // GROUP,
                )
