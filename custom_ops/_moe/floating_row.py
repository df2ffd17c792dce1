"""One token's product with floating experts, for `one_row.py`."""

import triton
import triton.language as tl

from graphcomp.custom_ops._fusion.kernels.products import dot, sums_of_eight


@triton.jit
def first_tile(
    values: tl.tensor,
    expert: tl.tensor,  # [slots]
    row: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Ask for `BK` columns of each expert, side by side. Gives them, their pointers, and which are held.

    Such a tile is as wide as its inputs. If those give each thread eight numbers, Triton lays both out alike.
    Otherwise it would move every weight through shared memory.
    """
    WIDTH: tl.constexpr = expert.shape[0] * BK
    owner = tl.reshape(tl.broadcast_to(expert[:, None], (expert.shape[0], BK)), (WIDTH,))
    k = tl.arange(0, WIDTH) % BK
    # A reshape hides that neighbours are equal, and Triton 3.6 drops a hint on the reshape itself.
    is_held = tl.max_constancy(owner >= 0, BK)
    columns = tl.max_constancy(owner * STRIDES.expert, BK) + k * STRIDES.column
    pointers = values + row[:, None].to(tl.int64) * STRIDES.row + columns[None, :]
    return _weights(pointers, is_held & (k < K)), pointers, is_held


@triton.jit
def product(
    first: tl.tuple,  # from `first_tile`
    inputs: tl.tensor,  # [slots, K]
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """`[slots, rows]`, by multiply-adds. Each step asks for the next tile before it uses the one in hand."""
    tile, pointers, is_held = first
    column = tl.arange(0, tile.shape[1])
    k = column % BK
    inputs += column // BK * K + k
    value = tl.load(inputs, is_held & (k < K), 0.0)
    total = tl.zeros((tile.shape[0], tile.shape[1] // 8), tl.float32)
    for at in range(BK, K, BK):
        next_tile = _weights(pointers + at * STRIDES.column, is_held & (at + k < K))
        next_value = tl.load(inputs + at, is_held & (at + k < K), 0.0)
        total += sums_of_eight(tile, value, 1)
        tile, value = next_tile, next_value
    total += sums_of_eight(tile, value, 1)
    return tl.trans(tl.sum(tl.reshape(total, (tile.shape[0], tile.shape[1] // BK, BK // 8)), 2))


@triton.jit
def _weights(pointers: tl.tensor, is_read: tl.tensor) -> tl.tensor:
    # Each weight is read once a step, and should not push activations out of the cache.
    return tl.load(pointers, is_read[None, :], 0.0, eviction_policy="evict_first")


@triton.jit
def on_tensor_cores(
    values: tl.tensor,
    expert: tl.tensor,  # [1]
    row: tl.tensor,
    inputs: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """`[1, rows]`. Tensor cores take a weight that is stored as `[K, N]` as it is, from shared memory."""
    BK: tl.constexpr = TILES.depth
    only, k, m = tl.max(expert), tl.arange(0, BK), tl.arange(0, 16)[None, :]
    rows = values + only * STRIDES.expert + row[:, None].to(tl.int64) * STRIDES.row
    total = tl.zeros((row.shape[0], 16), tl.float32)
    for at in range(0, K, BK):
        is_read = (only >= 0) & (at + k < K)
        tile = _weights(rows + (at + k[None, :]) * STRIDES.column, is_read)
        total = dot(tile, tl.load(inputs + at + k[:, None] + m * K, is_read[:, None] & (m == 0), 0.0), total)
    return tl.sum(tl.where(m == 0, total, 0.0), 1)[None, :]
