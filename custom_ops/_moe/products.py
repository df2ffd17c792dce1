"""The grouped product, and the kernel that quantises its input. Their reference is in `layer.py`.

Each program multiplies one tile's pairs by some rows of their expert's weight. The weight is the left
operand, whose side of a tensor core is 64 long, so that a tile of few pairs wastes little.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._fusion.kernels import lossless
from graphcomp.custom_ops._fusion.kernels.products import dot
from graphcomp.custom_ops._moe.kernels import activate, follow
from graphcomp.custom_ops._quantized.kernels import product, rows_of, stacked_pairs, store_row, unstacked


@triton.jit(do_not_specialize=["tiles", "rows"])
def product_kernel(
    x: tl.tensor,  # [rows, K]; if there are row_stats, both are as `rows_kernel` left them
    row_stats: tl.tensor,
    values: tl.tensor,  # [E, N, K], or [E, 2 * N, K] for a gate and its up; see `Packed`
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,  # one for each row of the weight, or None
    order: tl.tensor,  # [tiles, BM]
    owners: tl.tensor,  # [tiles]
    out: tl.tensor,  # [rows * FAN, N]
    tiles: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    FAN: tl.constexpr,  # pairs that read each row of x
    GATE: tl.constexpr,  # a `Gate` for the first product, or None
    GATED: tl.constexpr,  # it has an up
    STRIDES: tl.constexpr,  # of floating values
    FORMAT: tl.constexpr,  # a `WeightFormat`, or None for floating weights
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,  # of each row
    BM: tl.constexpr,
    BN: tl.constexpr,  # rows of the weight: with GATED, half of them gate the other half
    BK: tl.constexpr,
    BAND: tl.constexpr,  # tiles that run side by side, so that they share weights in the L2 cache
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    PROGRAMS: tl.constexpr = BAND * ((N + WIDTH - 1) // WIDTH)  # of a whole band
    band, within = tl.program_id(0) // PROGRAMS * BAND, tl.program_id(0) % PROGRAMS
    height = tl.minimum(tiles - band, BAND)
    tile, start = band + within % height, within // height * WIDTH
    follow(PDL)
    expert = tl.load(owners + tile).to(tl.int64)
    pair = tl.load(order + tile * BM + tl.arange(0, BM)).to(tl.int64)
    if expert < 0:
        return

    ROWS: tl.constexpr = 2 * N if GATED else N
    INTERLEAVED: tl.constexpr = GATE.interleaved if GATED else False
    if GATED and not INTERLEAVED:
        column, is_up = stacked_pairs(BN)
        own = is_up * N + (start + column if N % WIDTH == 0 else (start + column) % N)
    else:
        own = (start * (BN // WIDTH) + tl.arange(0, BN)) % ROWS
    is_live, source, row = pair >= 0, tl.maximum(pair, 0) // FAN, expert * ROWS + own
    x += source * K
    if FORMAT is None:
        values += expert * STRIDES.expert + own.to(tl.int64) * STRIDES.row
        result = _floating(x, is_live, values, K, STRIDES.column, BK)
    else:
        weight = rows_of(
            (values, scales, scales if offsets is None else offsets), row, FORMAT, K, GROUP, OFFSETS
        )
        if FORMAT.is_lossless:
            result = lossless.with_rows(x, is_live, weight, lossless.fetch(weight, K, BM, BK), 0, K, K, BK, 1)
        else:
            stats = row_stats + source if FORMAT.prepares_input else source
            result = product(x, stats, is_live, weight, 0, rows, FORMAT, K, K, GROUP, BK, STAGES)

    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[:, None]
    if INTERLEAVED:
        gate, up = tl.split(tl.permute(tl.reshape(result, (WIDTH, 2, BM)), (0, 2, 1)))
        result = activate(gate, up, GATE)
    elif GATED:
        gate, up = unstacked(result)
        result = activate(gate, up, GATE)
    elif GATE is not None:
        result = activate(result, result, GATE)
    n = start + tl.arange(0, WIDTH)[:, None]
    tl.store(out + pair[None, :] * N + n, result, is_live[None, :] & (n < N))


@triton.jit
def _floating(
    x: tl.tensor,
    is_live: tl.tensor,
    values: tl.tensor,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """`[BM]` and `[BN]` pointers to rows -> `[BN, BM]`."""
    k = tl.arange(0, BK)
    total = tl.zeros((values.shape[0], x.shape[0]), tl.float32)
    for at in range(0, K, BK):
        is_inside = k < (BK if K % BK == 0 else K - at)
        weights = tl.load(values[:, None] + (at + k[None, :]) * STRIDE, is_inside[None, :], 0.0)
        inputs = tl.load(x[None, :] + at + k[:, None], is_live[None, :] & is_inside[:, None], 0.0)
        total = dot(weights, inputs, total)
    return total


@triton.jit(do_not_specialize=["rows"])
def rows_kernel(
    x: tl.tensor,  # [rows, K]
    live: tl.tensor,  # [rows]: those that a product may read
    scale: tl.tensor,  # [1], or None for a scale of each row's own
    out: tl.tensor,  # see `store_row`
    row_stats: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,  # at least K
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    if tl.load(live + row) != 0:
        value = tl.load(x + row * K + k, k < K, 0.0).to(tl.float32)
        store_row(value, out + row * K, row_stats + row, scale, rows, FORMAT, K, GROUP)
