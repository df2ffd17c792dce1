"""The fused linear layer's kernels. Their reference is in `layer.py`.

With few rows a linear layer does nothing but stream its weights, so all else rides along for free. The
one aim is to keep memory busy: with `EARLY`, a program fetches its weights while the kernel before it is
still running. It may do so only because no kernel in flight writes them.

A launch covers up to three parts, each with its own weight, bias and output. Where two rows of a weight
meet in the epilogue (a gate and its value, or a pair that RoPE turns), one program computes both.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._launch import interpreted

INTERPRETED = tl.constexpr(interpreted())


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x: tl.tensor,  # [rows, K]
    w0: tl.tensor,  # [N0, K]; with GATED, w0 is the gate and w1 the value, and there is one part
    w1: tl.tensor,
    w2: tl.tensor,
    b0: tl.tensor,  # [N0], or None
    b1: tl.tensor,
    b2: tl.tensor,
    out0: tl.tensor,  # [rows, N0], with row stride STRIDE0
    out1: tl.tensor,
    out2: tl.tensor,
    gain: tl.tensor,  # [K], or None
    residual: tl.tensor,  # [rows, N0], or None
    cos0: tl.tensor,  # [rows, HEAD / 2]: first = a * cos0 - b * sin0, second = b * cos1 + a * sin1
    sin0: tl.tensor,
    cos1: tl.tensor,
    sin1: tl.tensor,
    partials: tl.tensor,  # [SPLITS, tiles, 2, BN, BM], uninitialised
    arrivals: tl.tensor,  # [tiles], zero between launches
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
    RMS: tl.constexpr,  # with one row only; more rows are normalised by `norm_kernel`
    EPS: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROTATED: tl.constexpr,  # how many of the parts, from the first
    HEAD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BM: tl.constexpr,  # 1 for one row, which needs no tensor cores
    BN: tl.constexpr,
    BK: tl.constexpr,
    LANES: tl.constexpr,  # slices of K that one program's warps take side by side
    SPLITS: tl.constexpr,  # slices of K that different programs take
    AHEAD: tl.constexpr,  # columns of its weights that a program asks the L2 cache for before it waits
    TRIGGER: tl.constexpr,  # the next kernel may start: 0 before the wait, 1 after it, 2 after the product
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    PAIRED: tl.constexpr = GATED or ROTATED > 0
    TILE: tl.constexpr = 2 * BN if ROTATED > 0 else BN
    if PDL and not EARLY:
        gdc_wait()

    tile, weight, bias, out, stride, part = tl.program_id(0), w0, b0, out0, STRIDE0, 0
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
    first, second = n, n
    if ROTATED > 0:
        if INTERLEAVED:
            first, second = 2 * n, 2 * n + 1
        else:
            first = n // (HEAD // 2) * HEAD + n % (HEAD // 2)
            second = first + HEAD // 2
    start = tl.program_id(1) * (K // SPLITS)
    first_rows = weight + first.to(tl.int64) * K + start  # [BN]
    second_rows = (w1 if GATED else weight) + second.to(tl.int64) * K + start

    if PDL and EARLY and AHEAD > 0:
        _prefetch(first_rows, AHEAD, K // SPLITS)
        if PAIRED:
            _prefetch(second_rows, AHEAD, K // SPLITS)

    if BM == 1:  # the first tile waits in registers
        k = tl.arange(0, BK)
        u = _weights(first_rows, k, K)
        v = _weights(second_rows, k, K) if PAIRED else u
        g = tl.load(gain + k, k < K, 0.0) if gain is not None else 0.0
    if PDL:
        if TRIGGER == 0:
            gdc_launch_dependents()
        gdc_wait()
        if TRIGGER == 1:
            gdc_launch_dependents()

    # The epilogue's operands are asked for first, so that their latency passes during the product.
    m = tl.arange(0, BM)[None, :]
    live = m < rows
    if residual is not None:
        added = tl.load(residual + m * RESIDUAL_STRIDE + first[:, None], live, 0.0)
    if ROTATED > 0:
        at = m * TABLE_STRIDES[0] + (n % (HEAD // 2))[:, None] * TABLE_STRIDES[1]
        c0, s0 = tl.load(cos0 + at, live, 0.0), tl.load(sin0 + at, live, 0.0)
        c1, s1 = tl.load(cos1 + at, live, 0.0), tl.load(sin1 + at, live, 0.0)

    if BM == 1:
        a, b, squares = _one_row(x, u, v, g, first_rows, second_rows, gain, K, GAIN_OFFSET, PAIRED, BK)
    else:
        a, b = _few_rows(
            x + start, first_rows, second_rows, rows, K // SPLITS, X_STRIDE, PAIRED, BM, BN, BK, LANES
        )
    if PDL and TRIGGER == 2:
        gdc_launch_dependents()

    is_last = True
    if SPLITS > 1:
        is_last, a, b = _merge(a, b, partials, arrivals, PAIRED, SPLITS, BM, BN)
    if is_last:
        if RMS:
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
            a += added.to(tl.float32)
        if ROTATED > 0:
            if part < ROTATED:
                a, b = a * c0 - b * s0, b * c1 + a * s1
            tl.store(out + m * stride + second[:, None], b, live)
        tl.store(out + m * stride + first[:, None], a, live)


@triton.jit
def _one_row(
    x: tl.tensor,
    u: tl.tensor,  # the first tile of each weight, and of the gain
    v: tl.tensor,
    g: tl.tensor,
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    gain: tl.tensor,
    K: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    PAIRED: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Products of one row, `[BN, 1]` each, and its sum of squares."""
    k = tl.arange(0, BK)
    value = tl.load(x + k, k < K, 0.0).to(tl.float32)
    squares = value * value
    if gain is not None:
        value *= g.to(tl.float32) + GAIN_OFFSET
    a, b = _products(u, value), _products(v, value)
    for at in range(BK, K, BK):
        value = tl.load(x + at + k, at + k < K, 0.0).to(tl.float32)
        squares += value * value
        if gain is not None:
            value *= tl.load(gain + at + k, at + k < K, 0.0).to(tl.float32) + GAIN_OFFSET
        a += _products(_weights(first_rows, at + k, K), value)
        if PAIRED:
            b += _products(_weights(second_rows, at + k, K), value)
    return tl.sum(a, 1, keep_dims=True), tl.sum(b, 1, keep_dims=True), tl.sum(squares, 0, keep_dims=True)


@triton.jit
def _products(weights: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Adding up the eight neighbours that a thread holds leaves its registers free for more weights."""
    products = weights.to(tl.float32) * value[None, :]
    return tl.sum(tl.reshape(products, (weights.shape[0], weights.shape[1] // 8, 8)), 2)


@triton.jit
def _weights(starts: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    # Each weight is read once a step, and should not push activations out of the cache.
    return tl.load(starts[:, None] + k[None, :], (k < K)[None, :], 0.0, eviction_policy="evict_first")


@triton.jit
def _few_rows(
    x: tl.tensor,
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PAIRED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Products on tensor cores, `[BN, BM]` each."""
    m, k = tl.arange(0, BM), tl.arange(0, BK)
    if LANES > 1:
        # A result this small gives only one warp work, unless each takes its own slice of K.
        lane = tl.arange(0, LANES)[:, None, None] * BK
        across, down = lane + k[None, None, :], lane + k[None, :, None]
        first, second = first_rows[None, :, None] + across, second_rows[None, :, None] + across
        m = m[None, None, :]
        a = tl.zeros((LANES, BN, BM), tl.float32)
    else:
        across, down = k[None, :], k[:, None]
        first, second = first_rows[:, None] + across, second_rows[:, None] + across
        m = m[None, :]
        a = tl.zeros((BN, BM), tl.float32)
    b = a
    for at in range(0, K, LANES * BK):
        left = LANES * BK if K % (LANES * BK) == 0 else K - at
        values = tl.load(x + m * X_STRIDE + at + down, (m < rows) & (down < left), 0.0)
        a = _dot(tl.load(first + at, across < left, 0.0, eviction_policy="evict_first"), values, a)
        if PAIRED:
            b = _dot(tl.load(second + at, across < left, 0.0, eviction_policy="evict_first"), values, b)
    if LANES > 1:
        a, b = tl.sum(a, 0), tl.sum(b, 0)
    return a, b


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which multiplies bfloat16 wrongly
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _merge(
    a: tl.tensor,
    b: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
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
    tl.debug_barrier()  # every thread has stored before one of them announces it
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLITS - 1
    if is_last:
        tl.store(arrivals + tile, 0)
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
    k = tl.minimum(tl.arange(0, COUNT // LINE) * LINE, K - LINE)
    lines = starts[:, None] + k[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def norm_kernel(
    x: tl.tensor,  # [rows, K]
    gain: tl.tensor,  # [K], or None
    shift: tl.tensor,  # [K], or None
    out: tl.tensor,  # [rows, K]
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CENTRED: tl.constexpr,
    EPS: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    BK: tl.constexpr,  # at least K
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The norm as a kernel of its own. The linear layer after it fetches its weights meanwhile."""
    if PDL and not EARLY:
        gdc_wait()
    row, k = tl.program_id(0), tl.arange(0, BK)
    scale = tl.load(gain + k, k < K, 0.0).to(tl.float32) + GAIN_OFFSET if gain is not None else 1.0
    offset = tl.load(shift + k, k < K, 0.0).to(tl.float32) if shift is not None else 0.0
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    value = tl.load(x + row * X_STRIDE + k, k < K, 0.0).to(tl.float32)
    if CENTRED:
        value = tl.where(k < K, value - tl.sum(value) / K, 0.0)
    tl.store(out + row * K + k, value * tl.rsqrt(tl.sum(value * value) / K + EPS) * scale + offset, k < K)
