"""The product of a few rows with a layer so small that all its weights can wait in registers.

Tensor cores take their operands as *fragments*: four neighbouring threads share a row, and each holds two of
every eight columns. But a sum does not depend on the order of its terms. So here a thread loads eight columns
that lie together, and they are only renumbered: neither operand passes through shared memory.

A matrix is held as a tuple of tiles, one for each step along K, so that its depth need be no power of two.
Each warp has `block_k` columns of a step. A tile is `[block_k / 32, rows / 8, warps, 8, 32]`, which is the
order in which Triton deals out pieces of 32 columns: to threads, then to warps, then to registers.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._fusion.kernels.products import dot
from graphcomp.custom_ops._fusion.kernels.prologue import PostNorm


@triton.jit
def load(
    matrix: tl.tensor,
    rows: tl.tensor,  # their indices
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    IS_WEIGHT: tl.constexpr = False,
) -> tl.tuple:
    """The first K columns of some rows, and then zeros."""
    WARPS: tl.constexpr = TILES.warps
    BK: tl.constexpr = TILES.block_k
    starts = matrix + _rows_of_pieces(rows, WARPS, BK) * STRIDE
    tiles: tl.tuple = ()
    for at in tl.static_range(0, K, WARPS * BK):
        k = at + _columns_of_pieces(starts.shape[0], WARPS, BK)
        tile = tl.load(starts + k, k < K, 0.0, eviction_policy="evict_first" if IS_WEIGHT else "")
        tiles += (tl.reshape(tile, (BK // 32, rows.shape[0] // 8, WARPS, 8, 32)),)
    return tiles


@triton.jit
def add_normalised(
    x: tl.tuple,
    gain: tl.tuple,  # or None
    post: PostNorm,
    rows: tl.tensor,
    K: tl.constexpr,
    CONFIG: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """`skip + norm(x)`, rounded as the first program stores it."""
    WARPS: tl.constexpr = TILES.warps
    BK: tl.constexpr = TILES.block_k
    skip = load(post.skip, rows, K, K, TILES)
    normalised = normalise(x, gain, K, CONFIG.post_eps, CONFIG.post_gain_offset)
    starts = post.total + _rows_of_pieces(rows, WARPS, BK) * K
    totals: tl.tuple = ()
    for step in tl.static_range(len(x)):
        total = (skip[step] + normalised[step]).to(skip[step].dtype)
        k = step * WARPS * BK + _columns_of_pieces(starts.shape[0], WARPS, BK)
        tl.store(starts + k, tl.reshape(total, k.shape), (k < K) & (tl.program_id(0) == 0))
        totals += (total,)
    return totals


@triton.jit
def normalise(
    x: tl.tuple, gain: tl.tuple, K: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr
) -> tl.tuple:
    """The RMS norm of whole rows, as float32. `gain` may be None."""
    squares = 0.0
    for step in tl.static_range(len(x)):
        value = x[step].to(tl.float32)
        squares += tl.sum(value * value, 0, keep_dims=True)
    scale = tl.rsqrt(tl.sum(tl.sum(squares, 4, keep_dims=True), 2, keep_dims=True) / K + EPS)
    results: tl.tuple = ()
    for step in tl.static_range(len(x)):
        value = x[step].to(tl.float32) * scale
        if gain is not None:
            value *= gain[step].to(tl.float32) + OFFSET if OFFSET != 0 else gain[step].to(tl.float32)
        results += (value,)
    return results


@triton.jit
def product(weight: tl.tuple, x: tl.tuple) -> tl.tensor:
    """`[BN, BM]`. Each warp multiplies its own columns, and their sums are added at the end."""
    total = tl.zeros((x[0].shape[2], weight[0].shape[1] * 8, x[0].shape[1] * 8), tl.float32)
    for step in tl.static_range(len(x)):
        values = _renumbered(x[step].to(weight[step].dtype))
        total = dot(_renumbered(weight[step]), tl.permute(values, (0, 2, 1)), total)
    return tl.sum(total, 0)


@triton.jit
def _rows_of_pieces(rows: tl.tensor, WARPS: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    EIGHTS: tl.constexpr = rows.shape[0] // 8
    repeated = tl.broadcast_to(tl.reshape(rows, (1, EIGHTS, 1, 8)), (BK // 32, EIGHTS, WARPS, 8))
    return tl.reshape(repeated, (repeated.numel, 1)).to(tl.int64)


@triton.jit
def _columns_of_pieces(PIECES: tl.constexpr, WARPS: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    piece = tl.arange(0, PIECES)[:, None]
    return piece // 8 % WARPS * BK + piece // (PIECES * 32 // BK) * 32 + tl.arange(0, 32)[None, :]


@triton.jit
def _renumbered(tile: tl.tensor) -> tl.tensor:
    """`[warps, rows, block_k]`, with the columns in the order that leaves each value in its thread."""
    RUNS: tl.constexpr = tile.shape[0]
    EIGHTS: tl.constexpr = tile.shape[1]
    WARPS: tl.constexpr = tile.shape[2]
    by_thread = tl.reshape(tile, (RUNS, EIGHTS, WARPS, 8, 4, 4, 2))  # 4 threads, each with 4 pairs of columns
    return tl.reshape(tl.permute(by_thread, (2, 1, 3, 0, 5, 4, 6)), (WARPS, EIGHTS * 8, RUNS * 32))
