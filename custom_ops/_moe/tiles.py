"""Tile sizes for the grouped products, by rule: an autotuner could not run under graph capture.

The table was measured on an H100. Other GPUs get tiles that fit 99 KiB of shared memory.
"""

import math
from typing import NamedTuple

import torch

from graphcomp.custom_ops._attention.tuning import Chip
from graphcomp.custom_ops._moe.layer import Layer
from graphcomp.custom_ops._quantized.formats import WeightFormat


class ExpertTiles(NamedTuple):
    """A program of `product_kernel` takes `pairs` by `rows` of a weight, `depth` columns at a time."""

    pairs: int
    rows: int
    depth: int
    warps: int
    stages: int
    band: int = 8  # see the kernel's BAND


# By `WeightFormat.product`, then by the most pairs that an expert has on average. A scale for each group of
# columns needs a second accumulator, which leaves room for fewer pairs.
_TABLE: dict[str, dict[float, ExpertTiles]] = {
    "floating": {
        10: ExpertTiles(16, 64, 128, 4, 4, 1),
        56: ExpertTiles(64, 128, 64, 4, 4),
        math.inf: ExpertTiles(128, 256, 64, 8, 4),
    },
    "int8 x int8": {
        10: ExpertTiles(16, 64, 256, 4, 3, 1),
        56: ExpertTiles(64, 128, 128, 4, 4),
        math.inf: ExpertTiles(128, 128, 128, 4, 3),
    },
    "int8 x float": {
        10: ExpertTiles(16, 64, 128, 4, 4, 1),
        56: ExpertTiles(64, 128, 128, 4, 3),
        math.inf: ExpertTiles(128, 128, 64, 4, 4),
    },
    "int8 x float in groups": {
        10: ExpertTiles(16, 64, 256, 4, 3, 1),
        56: ExpertTiles(32, 128, 128, 4, 3),
        math.inf: ExpertTiles(64, 128, 128, 4, 3),
    },
    "int4 x e4m3": {
        10: ExpertTiles(16, 64, 512, 4, 3, 1),
        math.inf: ExpertTiles(64, 128, 128, 4, 4),
    },
    "e4m3 x e4m3": {10: ExpertTiles(16, 64, 256, 4, 3, 1), math.inf: ExpertTiles(64, 128, 128, 4, 4)},
    "float32": {math.inf: ExpertTiles(16, 64, 32, 4, 3)},  # tensor cores would round it
}


def choose(pairs: int, layer: Layer, dtype: torch.dtype) -> ExpertTiles:
    values, format = layer.w13.values, layer.format
    kind = format.product if format else "floating"
    if dtype == torch.float32 and not (format and format.activations):
        kind = "float32"
    elif f"{kind} in groups" in _TABLE and max(layer.w13.scales.shape[2], layer.w2.scales.shape[2]) > 1:
        kind += " in groups"
    tiles = next(tiles for most, tiles in _TABLE[kind].items() if pairs <= most * len(values))
    if tiles.rows > 128 and not Chip.of(values.device).hopper:
        return tiles._replace(rows=128, warps=4, stages=3)
    return tiles


def depth_for(tiles: ExpertTiles, format: WeightFormat | None, depth: int, group: int) -> int:
    """A quantised product takes whole steps, of whole groups."""
    if format is None:
        return tiles.depth
    step = math.gcd(tiles.depth, depth)
    return max(step, group) if format.sums_by_group(group, depth) else step
