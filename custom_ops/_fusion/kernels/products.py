"""Triton parts of a product with floating weights: multiply-adds for one row, tensor cores for a few."""

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED


@triton.jit
def with_one_row(
    x: tl.tensor,
    value: tl.tensor,  # its first tile, as float32
    u: tl.tensor,  # the first tile of each weight, and of the gain
    v: tl.tensor,
    g: tl.tensor,
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    gain: tl.tensor,
    K: tl.constexpr,
    STRIDE: tl.constexpr,  # of the weights, along K
    GAIN_OFFSET: tl.constexpr,
    PAIRED: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Products of one row, `[BN, 1]` each, and its sum of squares."""
    k = tl.arange(0, BK)
    squares = value * value
    if gain is not None:
        value *= g.to(tl.float32) + GAIN_OFFSET
    a, b = sums_of_eight(u, value, STRIDE), sums_of_eight(v, value, STRIDE)
    for at in range(BK, K, BK):
        value = tl.load(x + at + k, at + k < K, 0.0).to(tl.float32)
        squares += value * value
        if gain is not None:
            value *= tl.load(gain + at + k, at + k < K, 0.0).to(tl.float32) + GAIN_OFFSET
        a += sums_of_eight(load_weights(first_rows, at + k, K, STRIDE), value, STRIDE)
        if PAIRED:
            b += sums_of_eight(load_weights(second_rows, at + k, K, STRIDE), value, STRIDE)
    return tl.sum(a, 1, keep_dims=True), tl.sum(b, 1, keep_dims=True), tl.sum(squares, 0, keep_dims=True)


@triton.jit
def sums_of_eight(weights: tl.tensor, value: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Adding up the eight that a thread holds leaves its registers free for more weights."""
    products = weights.to(tl.float32) * value.to(tl.float32)[None, :]
    if STRIDE == 1:
        sums = tl.sum(tl.reshape(products, (weights.shape[0], weights.shape[1] // 8, 8)), 2)
    else:
        sums = tl.sum(tl.reshape(products, (weights.shape[0], 8, weights.shape[1] // 8)), 1)
    return sums


@triton.jit
def load_weights(starts: tl.tensor, k: tl.tensor, K: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    # Each weight is read once a step, and should not push activations out of the cache.
    places = starts[:, None] + k[None, :] * STRIDE
    return tl.load(places, (k < K)[None, :], 0.0, eviction_policy="evict_first")


@triton.jit
def with_few_rows(
    x: tl.tensor,
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PAIRED: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Products on tensor cores, `[BN, BM]` each."""
    BM: tl.constexpr = TILES.block_m
    BN: tl.constexpr = TILES.block_n
    BK: tl.constexpr = TILES.block_k
    LANES: tl.constexpr = TILES.lanes
    m, k = tl.arange(0, BM), tl.arange(0, BK)
    if LANES > 1:
        # A result this small gives only one warp work, unless each takes its own slice of K.
        lane = tl.arange(0, LANES)[:, None, None] * BK
        across, down = lane + k[None, None, :], lane + k[None, :, None]
        first, second = (
            first_rows[None, :, None] + across * STRIDE,
            second_rows[None, :, None] + across * STRIDE,
        )
        m = m[None, None, :]
        a = tl.zeros((LANES, BN, BM), tl.float32)
    else:
        across, down = k[None, :], k[:, None]
        first, second = first_rows[:, None] + across * STRIDE, second_rows[:, None] + across * STRIDE
        m = m[None, :]
        a = tl.zeros((BN, BM), tl.float32)
    b = a
    for at in range(0, K, LANES * BK):
        left = LANES * BK if K % (LANES * BK) == 0 else K - at
        values = tl.load(x + m * X_STRIDE + at + down, (m < rows) & (down < left), 0.0)
        step = at * STRIDE
        a = dot(tl.load(first + step, across < left, 0.0, eviction_policy="evict_first"), values, a)
        if PAIRED:
            b = dot(tl.load(second + step, across < left, 0.0, eviction_policy="evict_first"), values, b)
    if LANES > 1:
        a, b = tl.sum(a, 0), tl.sum(b, 0)
    return a, b


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which multiplies bfloat16 wrongly
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
