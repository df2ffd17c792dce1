"""Which layers the fused kernels take, and with what tiles.

The tables were found on an H100 by timing whole chains of layers. A kernel's best tiles depend on what runs
beside it, so timing one kernel alone chooses worse.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp.custom_ops._fusion.layer import Form, Operands

COLUMN_STEP = 32  # every part's width is a multiple of this
DEPTH_STEP = 64
MAX_NORM_DEPTH = 16384  # a norm holds its whole row in registers
MAX_INTERPRETED = 1 << 16  # elements of a weight: the interpreter takes minutes on real ones

_WIDE = 16384  # columns from which a layer, such as the head, fills the GPU many times over


class Tiles(NamedTuple):
    """See the kernel's parameters of the same meaning."""

    columns: int
    depth: int
    warps: int
    stages: int = 1
    lanes: int = 1
    ahead: int = 0
    trigger: int = 0
    splits: int = 1
    rows: int = 1


class Shape(NamedTuple):
    """All that decides the tiles."""

    rows: int  # rounded up to what a kernel takes
    widths: tuple[int, ...]  # of the parts, in pairs where RoPE pairs them
    depth: int
    role: str  # "rope", "gated", "wide" or "plain"
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, operands: Operands, form: Form) -> "Shape":
        x, (rows, depth) = operands.x, operands.x.shape
        weights = operands.weights[: len(form.strides)]
        widths = tuple([weight.shape[0] // (2 if form.rotated else 1) for weight in weights])
        role = (
            "rope" if form.rotated else "gated" if form.gated else "wide" if sum(widths) >= _WIDE else "plain"
        )
        return cls(1 if rows == 1 else max(8, _power_of_two(rows)), widths, depth, role, x.dtype, x.device)


# By the most rows, then by role, then by the greatest depth.
_TABLE: dict[int, dict[str, dict[float, Tiles]]] = {
    1: {
        "rope": {1024: Tiles(4, 1024, 4), 2048: Tiles(8, 1024, 8), math.inf: Tiles(4, 2048, 4)},
        "gated": {1024: Tiles(2, 1024, 2), 2048: Tiles(4, 1024, 2), math.inf: Tiles(4, 2048, 4)},
        "wide": {2048: Tiles(4, 1024, 4), math.inf: Tiles(4, 2048, 8)},
        "plain": {
            1024: Tiles(1, 1024, 4),
            1536: Tiles(4, 2048, 8),
            2048: Tiles(2, 2048, 2),
            4096: Tiles(8, 2048, 4),
            8192: Tiles(8, 4096, 8),
            math.inf: Tiles(1, 2048, 4),
        },
    },
    16: {
        "rope": {
            1024: Tiles(16, 64, 4, stages=4, lanes=4, ahead=1024, trigger=1),
            2048: Tiles(16, 256, 2, stages=4, ahead=1024),
            math.inf: Tiles(16, 64, 8, stages=4, lanes=8, ahead=1024),
        },
        "gated": {
            1024: Tiles(16, 64, 4, stages=4, lanes=4, ahead=1024, trigger=1),
            2048: Tiles(64, 64, 4, stages=6, ahead=1024, trigger=2),
            math.inf: Tiles(16, 128, 4, stages=3, lanes=4, ahead=1024, trigger=2),
        },
        "wide": {math.inf: Tiles(16, 64, 4, stages=4, lanes=4, ahead=1024, trigger=1)},
        "plain": {
            1536: Tiles(16, 64, 4, stages=4, lanes=4, ahead=2048, trigger=1),
            2048: Tiles(64, 128, 4, stages=4, ahead=512, trigger=1),
            4096: Tiles(16, 128, 4, stages=3, lanes=4, ahead=1024),
            math.inf: Tiles(16, 128, 4, stages=3, lanes=4, ahead=256, trigger=1),
        },
    },
    64: {
        "rope": {
            1024: Tiles(32, 128, 4, stages=4, ahead=1024, trigger=1),
            math.inf: Tiles(64, 128, 4, stages=4, ahead=256, trigger=1),
        },
        "gated": {
            1024: Tiles(64, 64, 4, stages=5, ahead=1024, trigger=1),
            math.inf: Tiles(64, 128, 4, stages=4, ahead=256, trigger=1),
        },
        "wide": {math.inf: Tiles(64, 64, 4, stages=5, ahead=1024, trigger=1)},
        "plain": {
            1024: Tiles(64, 64, 4, stages=5, ahead=1024, trigger=1),
            math.inf: Tiles(64, 128, 4, stages=4, ahead=256, trigger=1),
        },
    },
}
MAX_ROWS = max(_TABLE)


def fits(weight: Tensor) -> bool:
    """Whether the kernels take a weight, given as `[K, N]`."""
    depth, width = weight.shape
    if weight.device.type == "cpu" and depth * width > MAX_INTERPRETED:
        return False
    is_even = depth % DEPTH_STEP == 0 and width % COLUMN_STEP == 0 and min(depth, width) > 0
    return is_even and weight.dtype in (torch.bfloat16, torch.float16, torch.float32)


def can_normalise(x: Tensor) -> bool:
    has_rows = x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and isinstance(x.stride(0), int))
    return has_rows and x.shape[-1] <= MAX_NORM_DEPTH


def most_rows(device: torch.device, dtype: torch.dtype) -> int:
    """Past this cuBLAS takes over. Tensor cores would round float32, and their tiles are made for Hopper."""
    is_hopper = device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9
    return MAX_ROWS if is_hopper and dtype != torch.float32 else 1


@functools.cache
def choose(shape: Shape) -> Tiles:
    if shape.device.type == "cpu":  # the interpreter's time goes by the number of programs
        return Tiles(math.gcd(64, *shape.widths), DEPTH_STEP, 4, rows=shape.rows)
    by_depth = _regime(shape)[shape.role]
    return _fitted(next(tiles for depth, tiles in by_depth.items() if shape.depth <= depth), shape)


def candidates(shape: Shape) -> list[Tiles]:
    """What is worth timing: `choose`'s tiles, then the rest of their regime."""
    others = [tiles for by_depth in _regime(shape).values() for tiles in by_depth.values()]
    return list(dict.fromkeys([choose(shape), *(_fitted(tiles, shape) for tiles in others)]))


def _regime(shape: Shape) -> dict[str, dict[float, Tiles]]:
    return next(roles for rows, roles in _TABLE.items() if shape.rows <= rows)


def _fitted(tiles: Tiles, shape: Shape) -> Tiles:
    """Shrink tiles to a small layer. Split K where wide tiles would leave most of the GPU idle."""
    columns, splits = math.gcd(tiles.columns, *shape.widths), 1
    is_gpu = shape.device.type == "cuda"
    room = torch.cuda.get_device_properties(shape.device).multi_processor_count if is_gpu else 16
    if tiles.columns == 64:
        programs = sum(shape.widths) // columns
        splits = next((n for n in (4, 2) if n * programs <= room and shape.depth % (n * DEPTH_STEP) == 0), 1)
    depth = _power_of_two(shape.depth // splits)
    return tiles._replace(
        columns=columns,
        depth=min(tiles.depth, depth),
        ahead=min(tiles.ahead, depth) if is_gpu else 0,
        splits=splits,
        rows=shape.rows,
    )


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
