"""The fused linear layer's kernel. Its reference is in `layer.py`.

With few rows a linear layer does nothing but stream its weights, so all else rides along for free. The
one aim is to keep memory busy: with `EARLY`, a program fetches its weights while the kernel before it is
still running. It may do so only because no kernel in flight writes them. Quantised weights change
only the product, whose parts are in `_quantized`.

A launch covers up to three parts, each with its own weight, bias and output. Where two rows of a weight
meet in the epilogue (a gate and its value, or a pair that RoPE turns), one program computes both.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._fusion.products import load_weights, with_few_rows, with_one_row
from graphcomp.custom_ops._quantized import one_row
from graphcomp.custom_ops._quantized.kernels import product


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x: tl.tensor,  # [rows, K]
    w0: tl.tensor,  # [N0, K]; with GATED, w0 is the gate and w1 the value, and there is one part
    w1: tl.tensor,
    w2: tl.tensor,
    s0: tl.tensor,  # [N0, K / GROUP], the scales of a quantised weight, or None
    s1: tl.tensor,
    s2: tl.tensor,
    z0: tl.tensor,  # its offsets, or None
    z1: tl.tensor,
    z2: tl.tensor,
    b0: tl.tensor,  # [N0], or None
    b1: tl.tensor,
    b2: tl.tensor,
    out0: tl.tensor,  # [rows, N0], with row stride STRIDE0
    out1: tl.tensor,
    out2: tl.tensor,
    gain: tl.tensor,  # [K], or None
    input_scale: tl.tensor,  # [1], or None
    summary: tl.tensor,  # what `input_kernel` found of the rows that it quantised, or None
    residual: tl.tensor,  # [rows, N0], or None
    cos0: tl.tensor,  # [rows, HEAD / 2]: first = a * cos0 - b * sin0, second = b * cos1 + a * sin1
    sin0: tl.tensor,
    cos1: tl.tensor,
    sin1: tl.tensor,
    partials: tl.tensor,  # [SPLITS, tiles, 2, BN, BM], uninitialised
    arrivals: tl.tensor,  # [tiles], int64, uninitialised
    rows: tl.tensor,
    K: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    STRIDE0: tl.constexpr,
    STRIDE1: tl.constexpr,
    STRIDE2: tl.constexpr,
    X_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    TABLE_STRIDES: tl.constexpr,
    SCHEME: tl.constexpr,  # of quantisation, or ""
    GROUP: tl.constexpr,
    RMS: tl.constexpr,  # with one row only; more rows are normalised by `input_kernel`
    EPS: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROTATED: tl.constexpr,  # how many of the parts, from the first
    HEAD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BM: tl.constexpr,  # 1 for one row, which needs no tensor cores
    BLOCKS: tl.constexpr,  # whether there are more rows than that
    BN: tl.constexpr,
    BK: tl.constexpr,
    LANES: tl.constexpr,  # slices of K that a program's warps take side by side; in `one_row`, its threads
    SPLITS: tl.constexpr,  # slices of K that different programs take
    BURST: tl.constexpr,  # rows of a quantised weight that are fetched together for one row of x
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,  # further columns of weights that a program asks the L2 cache for before it waits
    TRIGGER: tl.constexpr,  # the next kernel may start: 0 before the wait, 1 after it, 2 after the product
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    PAIRED: tl.constexpr = GATED or ROTATED > 0
    TILE: tl.constexpr = 2 * BN if ROTATED > 0 else BN
    if PDL and not EARLY:
        gdc_wait()

    tile, top = tl.program_id(0), 0
    if BLOCKS:  # Neighbouring programs share weights, and a band of rows stays in the cache.
        band = tl.num_programs(0) // ((N0 + N1 + N2) // TILE)
        tile, top = tile // band, (tl.program_id(2) * band + tile % band).to(tl.int64) * BM
    weight, bias, out, stride, part = w0, b0, out0, STRIDE0, 0
    if N1 > 0:
        if tile >= (N0 + N1) // TILE:
            tile, weight, out, stride, part = tile - (N0 + N1) // TILE, w2, out2, STRIDE2, 2
            if b0 is not None:
                bias = b2
        elif tile >= N0 // TILE:
            tile, weight, out, stride, part = tile - N0 // TILE, w1, out1, STRIDE1, 1
            if b0 is not None:
                bias = b1
    n = tile * BN + tl.arange(0, BN)
    first, second = _pair(n, ROTATED, HEAD, INTERLEAVED)
    start = tl.program_id(1) * (K // SPLITS)
    PACKING: tl.constexpr = 2 if SCHEME == "w4a8" else 1
    first_rows = weight + first.to(tl.int64) * (K // PACKING)  # [BN]
    second_rows = (w1 if GATED else weight) + second.to(tl.int64) * (K // PACKING)
    if (
        SCHEME != ""
    ):  # Pointers to values, scales and offsets. Scales stand in for offsets that are never read.
        one = weight, _of_part(part, s0, s1, s2), _of_part(part, z0, z1, z2) if z0 is not None else s0
        other = (w1, s1, z1 if z0 is not None else s1) if GATED else one
        first_weights = first_rows, one[1] + first * (K // GROUP), one[2] + first * (K // GROUP)
        second_weights = second_rows, other[1] + second * (K // GROUP), other[2] + second * (K // GROUP)
    first_rows, second_rows = first_rows + start // PACKING, second_rows + start // PACKING

    if BM == 1 and SCHEME != "":
        ROW_STEP: tl.constexpr = 2 if ROTATED > 0 and INTERLEAVED else 1
        i, j = _pair(tile * BN, ROTATED, HEAD, INTERLEAVED)  # a tile never spans two heads
        u = one_row.fetch(one, i, True, SCHEME, K, GROUP, LANES, BURST, ROW_STEP)
        v = one_row.fetch(other, j, True, SCHEME, K, GROUP, LANES, BURST, ROW_STEP) if PAIRED else u
        g: tl.tensor = one_row.in_lanes(gain, SCHEME, K, GROUP, LANES) if gain is not None else 1.0
    HELD: tl.constexpr = BK if BM == 1 and SCHEME == "" else 0  # columns that wait in registers
    if PDL and EARLY and AHEAD > 0 and K > HELD:
        _prefetch(first_rows + HELD, AHEAD, K // PACKING // SPLITS - HELD)
        if PAIRED:
            _prefetch(second_rows + HELD, AHEAD, K // PACKING // SPLITS - HELD)
        if SCHEME != "":
            _prefetch(first_weights[1], 128, K // GROUP)
            if PAIRED:
                _prefetch(second_weights[1], 128, K // GROUP)

    if HELD > 0:
        k = tl.arange(0, BK)
        u = load_weights(first_rows, k, K)
        v = load_weights(second_rows, k, K) if PAIRED else u
        g = tl.load(gain + k, k < K, 0.0) if gain is not None else 0.0
    if PDL:
        if TRIGGER == 0:
            gdc_launch_dependents()
        gdc_wait()
        if TRIGGER == 1:
            gdc_launch_dependents()

    if SPLITS > 1:
        found = look(arrivals + tl.program_id(0))
    m = top + tl.arange(0, BM)[None, :]
    live = m < rows
    tables = cos0, sin0, cos1, sin1
    # The epilogue's operands are asked for first, so that their latency passes during the product.
    if BM <= 64:  # Larger tiles have no registers to spare.
        extras = _extras(residual, tables, m, n, live, RESIDUAL_STRIDE, TABLE_STRIDES, ROTATED, HEAD)

    if BM == 1 and SCHEME != "":
        if gain is not None:
            g = g.to(tl.float32) + GAIN_OFFSET if GAIN_OFFSET != 0 else g.to(tl.float32)
        held = one_row.prepare(x, g, input_scale, SCHEME, K, GROUP, LANES, RMS, EPS)
        a, b = one_row.product(held, one, other, i, j, u, v, SCHEME, K, GROUP, PAIRED, BN, ROW_STEP, WARPS)
    elif SCHEME != "":
        row = top + tl.arange(0, BM)
        a, b = product(
            x + row * X_STRIDE, summary + row, row < rows, first_weights, second_weights, start, rows,
            SCHEME, K, K // SPLITS, GROUP, PAIRED, BK, STAGES,
        )  # fmt: skip
    elif BM == 1:
        a, b, squares = with_one_row(x, u, v, g, first_rows, second_rows, gain, K, GAIN_OFFSET, PAIRED, BK)
    else:
        a, b = with_few_rows(
            x + start, first_rows, second_rows, rows, K // SPLITS, X_STRIDE, PAIRED, BM, BN, BK, LANES
        )
    if PDL and TRIGGER == 2:
        gdc_launch_dependents()

    is_last = True
    if SPLITS > 1:
        is_last, a, b = _merge(a, b, partials, arrivals, found, PAIRED, SPLITS, BM, BN)
    if is_last:
        if BM > 64:
            extras = _extras(residual, tables, m, n, live, RESIDUAL_STRIDE, TABLE_STRIDES, ROTATED, HEAD)
        if RMS and SCHEME == "":
            scale = tl.rsqrt(squares / K + EPS)[None, :]
            a, b = a * scale, b * scale
        if b0 is not None:
            a += tl.load(bias + first).to(tl.float32)[:, None]
            if PAIRED:
                b += tl.load((b1 if GATED else bias) + second).to(tl.float32)[:, None]
        a = _activate(a, ACTIVATION)
        if GATED:
            a *= b
        if residual is not None:
            a += extras[0].to(tl.float32)
        if ROTATED > 0:
            if part < ROTATED:
                a, b = a * extras[0] - b * extras[1], b * extras[2] + a * extras[3]
            tl.store(out + m * stride + second[:, None], b, live)
        tl.store(out + m * stride + first[:, None], a, live)


@triton.jit
def _pair(
    n: tl.tensor, ROTATED: tl.constexpr, HEAD: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two rows of weights that meet in the epilogue."""
    first, second = n, n
    if ROTATED > 0:
        if INTERLEAVED:
            first, second = 2 * n, 2 * n + 1
        else:
            first = n // (HEAD // 2) * HEAD + n % (HEAD // 2)
            second = first + HEAD // 2
    return first, second


@triton.jit
def _of_part(part: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(part == 0, first, tl.where(part == 1, second, third))


@triton.jit
def _extras(
    residual: tl.tensor,
    tables: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    live: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    TABLE_STRIDES: tl.constexpr,
    ROTATED: tl.constexpr,
    HEAD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile of the residual, or of each of RoPE's tables."""
    if ROTATED > 0:
        at = m * TABLE_STRIDES[0] + (n % (HEAD // 2))[:, None] * TABLE_STRIDES[1]
        extras: tl.tuple = [tl.load(table + at, live, 0.0) for table in tables]
    elif residual is not None:
        extras = (tl.load(residual + m * RESIDUAL_STRIDE + n[:, None], live, 0.0),)
    else:
        extras = (live,)
    return extras


@triton.jit
def _merge(
    a: tl.tensor,
    b: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    found: tl.tensor,
    PAIRED: tl.constexpr,
    SPLITS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The last of a tile's programs to arrive adds up their sums, always in the same order."""
    tile, size = tl.program_id(0), tl.num_programs(0) * (2 * BN * BM)
    places = partials + tile * (2 * BN * BM) + tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
    tl.store(places + tl.program_id(1) * size, a)
    if PAIRED:
        tl.store(places + tl.program_id(1) * size + BN * BM, b)
    is_last = arrive(arrivals + tile, found, SPLITS)
    if is_last:
        a, b = tl.zeros_like(a), tl.zeros_like(b)
        for split in tl.static_range(SPLITS):
            a += tl.load(places + split * size, cache_modifier=".cg")
            if PAIRED:
                b += tl.load(places + split * size + BN * BM, cache_modifier=".cg")
    return is_last, a, b


@triton.jit
def _activate(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        value = value * tl.sigmoid(value)
    elif ACTIVATION == "gelu":
        value = 0.5 * value * (1 + tl.erf(value * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        value = value * tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    elif ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)
    return value


@triton.jit
def _prefetch(starts: tl.tensor, COUNT: tl.constexpr, K: tl.constexpr) -> None:
    """Ask the L2 cache for `COUNT` columns of each row, a 128-byte line at a time."""
    LINE: tl.constexpr = 1024 // starts.dtype.element_ty.primitive_bitwidth
    k = tl.minimum(tl.arange(0, max(COUNT // LINE, 1)) * LINE, max(K - LINE, 0))
    lines = starts[:, None] + k[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
