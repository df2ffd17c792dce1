"""Triton parts of low-rank adapters (LoRA), which add `x @ down.T @ up.T * scale` to a linear layer.

The prologue's kernel multiplies by `down`, since every program of the layer's kernel needs that whole result.
Each of those then multiplies it by its own rows of `up`. Both work in float32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

STEP = tl.constexpr(16)  # ranks that the layer's kernel takes at a time


class Adapters(NamedTuple):
    """All None if no weight has one."""

    downs: Any  # [rank, K] for each weight; those without an adapter have a stand-in
    ups: Any  # [N, rank], likewise
    low: Any  # [rows, weights, rank], float32: the scaled products with `downs`


@triton.jit
def pick(index: tl.tensor, items: tl.tuple) -> tl.tensor:
    item = items[0]
    for at in tl.static_range(1, len(items)):
        item = tl.where(index == at, items[at], item)
    return item


@triton.jit
def scale_of(weight: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The scale of a weight's adapter: 0 if it has none."""
    scale = tl.zeros([], tl.float32)
    for index in tl.static_range(len(CONFIG.adapter_scales)):
        scale = tl.where(weight == index, CONFIG.adapter_scales[index], scale)
    return scale


@triton.jit
def load_up(
    adapters: Adapters,
    weight: tl.tensor,
    columns: tl.tensor,
    at: tl.tensor,
    CONFIG: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """`[BN, STEP]`, from rank `at`."""
    rank = at + tl.arange(0, STEP)[None, :]
    is_wanted = (rank < RANK) & (scale_of(weight, CONFIG) != 0)
    return tl.load(pick(weight, adapters.ups) + columns[:, None] * RANK + rank, is_wanted, 0.0)


@triton.jit
def load_low(
    adapters: Adapters, weight: tl.tensor, m: tl.tensor, live: tl.tensor, at: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    """`[STEP, BM]`, from rank `at`."""
    rank = at + tl.arange(0, STEP)[:, None]
    return tl.load(adapters.low + (m * len(adapters.ups) + weight) * RANK + rank, (rank < RANK) & live, 0.0)


@triton.jit
def product(
    up: tl.tensor,  # the first step of each, which the caller has asked for early
    low: tl.tensor,
    adapters: Adapters,
    weight: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    CONFIG: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """What an adapter adds to a tile, `[BN, BM]`."""
    total = _times(up, low)
    for at in range(STEP, RANK, STEP):
        total += _times(
            load_up(adapters, weight, columns, at, CONFIG, RANK),
            load_low(adapters, weight, m, live, at, RANK),
        )
    return total


@triton.jit
def _times(up: tl.tensor, low: tl.tensor) -> tl.tensor:
    if low.shape[1] == 1:
        result = tl.sum(up.to(tl.float32) * tl.trans(low), 1, keep_dims=True)
    else:
        result = tl.dot(up.to(tl.float32), low, input_precision="ieee")
    return result
