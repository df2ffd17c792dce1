"""Which layers the fused kernels take, and with what tiles."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp.custom_ops._fusion.layer import Form, Operands

COLUMN_STEP = 32  # every part's width is a multiple of this
DEPTH_STEP = 64
MAX_INTERPRETED = (
    1 << 16
)  # elements of a weight; the interpreter is for checking kernels, and takes minutes on more
MAX_NORM_DEPTH = 16384  # a norm holds its whole row in registers


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    lanes: int = 1
    splits: int = 1
    ahead: int = 0
    trigger: int = 1
    inner_norm: bool = True


class Shape(NamedTuple):
    """All that decides the tiles."""

    rows: int  # rounded up to what a kernel takes
    widths: tuple[int, ...]  # of the parts, in pairs where rows are paired
    depth: int
    paired: bool
    norm: bool
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, operands: Operands, form: Form) -> "Shape":
        (rows, depth), x = operands.x.shape, operands.x
        widths = tuple(
            weight.shape[0] // (2 if form.rotated else 1) for weight in operands.weights[: len(form.strides)]
        )
        rows = 1 if rows == 1 else max(8, 1 << (rows - 1).bit_length())
        return cls(rows, widths, depth, form.gated or form.rotated > 0, bool(form.norm), x.dtype, x.device)


def fits(weight: Tensor) -> bool:
    """Whether the kernels take a weight, given as `[K, N]`."""
    (depth, width), dtype = weight.shape, weight.dtype
    if weight.device.type == "cpu" and depth * width > MAX_INTERPRETED:
        return False
    is_even = depth % DEPTH_STEP == 0 and width % COLUMN_STEP == 0 and min(depth, width) > 0
    return is_even and dtype in (torch.bfloat16, torch.float16, torch.float32)


def can_normalise(x: Tensor) -> bool:
    has_rows = x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and isinstance(x.stride(0), int))
    return has_rows and x.shape[-1] <= MAX_NORM_DEPTH


def most_rows(device: torch.device, dtype: torch.dtype) -> int:
    return 64


@functools.cache
def choose(shape: Shape) -> Tiles:
    if shape.device.type == "cpu":
        return Tiles(shape.rows, math.gcd(64, *shape.widths), 64, 4, inner_norm=shape.rows <= 8)
    if shape.rows == 1:
        return Tiles(1, 2, min(2048, 1 << (shape.depth - 1).bit_length()), 4)
    return Tiles(shape.rows, 16, 64 if shape.depth % 256 else 256, 4, 3, inner_norm=False)


def candidates(shape: Shape) -> list[Tiles]:
    K, rows = shape.depth, shape.rows
    whole = 1 << (K - 1).bit_length()
    out = [choose(shape)]
    if rows == 1:
        out += [Tiles(1, n, min(k, whole), w, ahead=a) for n, k, w, a in [(2, 2048, 4, 0), (4, 128, 4, 256)]]
    else:
        out += [
            Tiles(rows, 16, 64, 4, 3, lanes=l, splits=s, ahead=a, inner_norm=s == 1)
            for l, s, a in [(4, 1, 0), (1, 2, 64), (2, 2, 128)]
            if K % (64 * l * s) == 0
        ]
    return [t if shape.device.type == "cuda" else t._replace(ahead=0) for t in out]
