"""Tile sizes for the grouped products, by rule: an autotuner could not run under graph capture.

The table was measured on an H100. Other GPUs get tiles that fit 99 KiB of shared memory.
"""

import math
from typing import NamedTuple

import torch

from graphcomp.custom_ops._moe.layer import Layer
from graphcomp.custom_ops._quantized.schemes import FP8, SCHEMES
from graphcomp.custom_ops._tuning import Chip


class Tiles(NamedTuple):
    """A program of `product_kernel` takes `pairs` by `rows` of a weight, `depth` columns at a time."""

    pairs: int
    rows: int
    depth: int
    warps: int
    stages: int
    band: int = 8  # see the kernel's BAND


# By the kind of product, then by the most pairs that an expert has on average. A scale for each group of
# columns needs a second accumulator, which leaves room for fewer pairs.
_TABLE: dict[str, dict[float, Tiles]] = {
    "floating": {
        10: Tiles(16, 64, 128, 4, 4, 1),
        56: Tiles(64, 128, 64, 4, 4),
        math.inf: Tiles(128, 256, 64, 8, 4),
    },
    "w8a8": {
        10: Tiles(16, 64, 256, 4, 3, 1),
        56: Tiles(64, 128, 128, 4, 4),
        math.inf: Tiles(128, 128, 128, 4, 3),
    },
    "w8a16": {
        10: Tiles(16, 64, 128, 4, 4, 1),
        56: Tiles(64, 128, 128, 4, 3),
        math.inf: Tiles(128, 128, 64, 4, 4),
    },
    "w8a16 in groups": {
        10: Tiles(16, 64, 256, 4, 3, 1),
        56: Tiles(32, 128, 128, 4, 3),
        math.inf: Tiles(64, 128, 128, 4, 3),
    },
    "w4a8": {
        10: Tiles(16, 64, 512, 4, 3, 1),
        math.inf: Tiles(64, 128, 128, 4, 4),
    },
    "fp8": {10: Tiles(16, 64, 256, 4, 3, 1), math.inf: Tiles(64, 128, 128, 4, 4)},
    "float32": {math.inf: Tiles(16, 64, 32, 4, 3)},  # tensor cores would round it
}


def choose(pairs: int, layer: Layer, dtype: torch.dtype) -> Tiles:
    values, kind = layer.w13.values, layer.scheme or "floating"
    if kind in ("floating", "w8a16") and dtype == torch.float32:
        kind = "float32"
    elif kind == "w8a16" and max(layer.w13.scales.shape[2], layer.w2.scales.shape[2]) > 1:
        kind = "w8a16 in groups"
    tiles = next(tiles for most, tiles in _TABLE[kind].items() if pairs <= most * len(values))
    if tiles.rows > 128 and not Chip.of(values.device).hopper:
        return tiles._replace(rows=128, warps=4, stages=3)
    return tiles


def depth_for(tiles: Tiles, scheme: str | None, depth: int, group: int) -> int:
    """A quantised product takes whole steps, of whole groups."""
    if scheme is None:
        return tiles.depth
    step = math.gcd(tiles.depth, depth)
    return max(step, group) if group < depth or SCHEMES[scheme].activations == FP8 else step
