"""Tile sizes for the grouped products, by rule: an autotuner could not run under graph capture.

The table for pairs was measured on an H100. Other GPUs get tiles that fit 99 KiB of shared memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.launch import power_of_two
from graphcomp.custom_ops._attention.tuning import Chip
from graphcomp.custom_ops._quantized.formats import Packed, WeightFormat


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
    "decoded": {
        10: ExpertTiles(16, 64, 256, 4, 3, 1),
        math.inf: ExpertTiles(64, 128, 128, 4, 3),
    },
    "bfloat16 x float": {  # not measured
        10: ExpertTiles(16, 64, 256, 4, 3, 1),
        56: ExpertTiles(64, 128, 128, 8, 3),
        math.inf: ExpertTiles(128, 128, 128, 8, 3),
    },
    "float32": {math.inf: ExpertTiles(16, 64, 32, 4, 3)},  # tensor cores would round it
}


def for_pairs(
    pairs: int, weights: Sequence[Packed], format: WeightFormat | None, dtype: torch.dtype
) -> ExpertTiles:
    values = weights[0].values
    kind = format.product if format else "floating"
    if format.multiplies_in_float32(dtype) if format else dtype == torch.float32:
        kind = "float32"
    elif format and format.is_decoded:
        kind = "decoded"
    elif f"{kind} in groups" in _TABLE and any(weight.scales.shape[2] > 1 for weight in weights):
        kind += " in groups"
    tiles = next(tiles for most, tiles in _TABLE[kind].items() if pairs <= most * len(values))
    if tiles.rows > 128 and not Chip.of(values.device).hopper:
        return tiles._replace(rows=128, warps=4, stages=3)
    if format and format.is_lossless and not Chip.of(values.device).hopper:
        return tiles._replace(pairs=min(tiles.pairs, 64))
    return tiles


def depth_for(tiles: ExpertTiles, format: WeightFormat | None, depth: int, group: int) -> int:
    """Unless it is decoded or lossless, a quantised product takes whole steps, of whole groups."""
    if format is None:
        return tiles.depth
    if not format.prepares_input:
        return max(64, min(tiles.depth, power_of_two(depth)))
    step = math.gcd(tiles.depth, depth)
    return max(step, group) if format.sums_by_group(group, depth) else step


class RowTiles(NamedTuple):
    """With one token, a program takes `rows` channels of a result, and `depth` of the input at a time."""

    rows: int
    depth: int  # shared out among the experts that the program takes
    warps: int
    stages: int = 0  # of a product on tensor cores, which takes one expert; 0 for multiply-adds
    split: int = 0  # programs that share one expert's depth; with 0, one program takes all the experts
    l2_prefetch: int = 0  # steps of quantised weights that it asks the L2 cache for before its wait
    launch_next: int = 0  # the next kernel may start: 0 at once, 1 after the wait, 2 after the product
    lanes: int = 0  # these two are for quantised weights: see `_quantized/one_row.py`
    rows_per_load: int = 0


# By the product, and by whether the weight is stored as `[K, N]`. Asking the L2 cache early gained nothing.
_ONE_ROW = {
    ("up", False): RowTiles(4, 2048, 4),
    ("down", False): RowTiles(8, 1024, 4),
    ("up", True): RowTiles(32, 128, 4, stages=3),
    ("down", True): RowTiles(64, 64, 4, stages=3, split=5, launch_next=1),
}


def for_one_row(product: str, weight: Tensor, width: int, slots: int) -> RowTiles:
    """Tiles that divide `width` channels, with the depth that each of `slots` experts gets."""
    tiles, depth = _ONE_ROW[product, weight.stride(2) != 1 and width % 16 == 0], weight.shape[2]
    step = tiles.depth if tiles.split else tiles.depth // power_of_two(slots)
    if weight.device.type == "cpu":  # the interpreter's time goes by the number of programs
        tiles, step = tiles._replace(rows=32), 32
    if tiles.stages and weight.itemsize > 2:  # to fit shared memory
        step //= 2
    return tiles._replace(
        rows=math.gcd(tiles.rows, width),
        depth=max(16, min(step, power_of_two(depth))),
        split=tiles.split and max(n for n in range(1, tiles.split + 1) if n == 1 or depth % (16 * n) == 0),
    )


def for_one_quantized_row(product: str, format: WeightFormat, width: int, depth: int) -> RowTiles:
    """A program holds one expert's whole input in registers, a lane to a thread, as a dense layer's does."""
    if format.is_lossless:  # or takes it in steps, with eight columns of each quarter to a thread
        tiles = RowTiles(4 if product == "up" else 8, min(power_of_two(depth), 1024), 1)
        return tiles if product == "up" else tiles._replace(split=1, l2_prefetch=1)
    lanes = max(32, power_of_two(depth) * format.bits // 128)
    warps = min(max(1, power_of_two(depth) // 1024), lanes // 32, 16)
    held = lanes // (32 * warps) * (2 if product == "up" else 1)  # lanes of a thread, for each row
    rows = math.gcd(16 if product == "up" else 32, width)
    tiles = RowTiles(rows, 16 * lanes, warps, lanes=lanes, rows_per_load=min(rows, max(1, 8 // held)))
    return tiles if product == "up" else tiles._replace(split=1, l2_prefetch=1)  # its depth is in bytes
