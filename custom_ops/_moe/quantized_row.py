"""One token's product with a quantised expert, for `one_row.py`. It is a dense layer's, on some rows."""

import triton
import triton.language as tl

from graphcomp.custom_ops._fusion.kernels import lossless
from graphcomp.custom_ops._quantized import one_row
from graphcomp.custom_ops._quantized.kernels import rows_of


@triton.jit
def first_row(expert: tl.tensor, ROWS: tl.constexpr, start: tl.tensor) -> tl.tensor:
    """Among those of all experts. The first expert stands in for one that is not held, and is not added."""
    return tl.maximum(tl.max(expert), 0) * ROWS + start


@triton.jit
def quantized_product(
    x: tl.tensor,
    weight: tl.tuple,  # pointers to the values, scales and offsets
    i: tl.tensor,  # the first row of each result
    j: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,
    PAIRED: tl.constexpr,  # there is a second result
    TILES: tl.constexpr,
    STEP: tl.constexpr,  # between rows
) -> tuple[tl.tensor, tl.tensor]:
    """`[1, rows]` each."""
    BN: tl.constexpr = TILES.rows
    if FORMAT.is_lossless:
        BK: tl.constexpr = TILES.depth
        first = rows_of(weight, i + tl.arange(0, BN) * STEP, FORMAT, K, GROUP, OFFSETS)
        second = rows_of(weight, j + tl.arange(0, BN) * STEP, FORMAT, K, GROUP, OFFSETS)
        u = lossless.fetch(first, K, 1, BK)
        v = lossless.fetch(second, K, 1, BK) if PAIRED else u
        a, b, _ = lossless.with_one_row(x, None, first, second, u, v, u, K, 0, PAIRED, BK)
    else:
        LANES: tl.constexpr = TILES.lanes
        ROWS: tl.constexpr = TILES.rows_per_load
        u = one_row.fetch(weight, i, True, FORMAT, K, GROUP, LANES, ROWS, STEP)
        v = one_row.fetch(weight, j, True, FORMAT, K, GROUP, LANES, ROWS, STEP) if PAIRED else u
        held = one_row.prepare(x, 1.0, None, FORMAT, K, GROUP, LANES, False, 0.0)
        a, b = one_row.product(
            held, weight, weight, i, j, u, v, FORMAT, K, GROUP, PAIRED, BN, STEP, TILES.warps
        )
    return tl.trans(a), tl.trans(b)
