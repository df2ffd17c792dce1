"""Which layers the fused kernels take, and with what tiles."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._compiler.launch import power_of_two
from graphcomp.custom_ops._fusion.layer import Form, Operands
from graphcomp.custom_ops._fusion.tables import FLOATING, MANY, QUANTIZED, Tiles
from graphcomp.custom_ops._quantized.schemes import SCHEMES, check_device

COLUMN_STEP = 32  # every part's width is a multiple of this
DEPTH_STEP = 64
MAX_ROWS = max(FLOATING)
MAX_NORM_DEPTH = 16384  # a norm holds its whole row in registers
MAX_QUANTIZED_DEPTH = 65536  # so does quantising, but there the alternative is far slower than spilling
MAX_INTERPRETED = 1 << 16  # elements of a weight: the interpreter takes minutes on real ones

_WIDE = 16384  # columns from which a layer, such as the head, fills the GPU many times over


class Shape(NamedTuple):
    """All that decides the tiles."""

    rows: int  # rounded up to what a kernel takes
    widths: tuple[int, ...]  # of the parts, in pairs where RoPE pairs them
    depth: int
    role: str  # "rope", "gated", "wide" or "plain"
    dtype: torch.dtype
    device: torch.device
    scheme: str = ""
    group: int = 0  # columns of a quantised weight that share a scale
    half_head: int = 0

    @property
    def is_grouped(self) -> bool:
        return self.scheme in ("w4a8", "fp8") or 0 < self.group < self.depth

    @classmethod
    def of(cls, operands: Operands, form: Form) -> "Shape":
        x, (rows, depth) = operands.x, operands.x.shape
        weights = operands.weights[: len(form.strides)]
        widths = tuple([weight.shape[0] // (2 if form.rotated else 1) for weight in weights])
        role = (
            "rope" if form.rotated else "gated" if form.gated else "wide" if sum(widths) >= _WIDE else "plain"
        )
        if not form.scheme:
            rows = 1 if rows == 1 else max(8, power_of_two(rows))
            return cls(rows, widths, depth, role, x.dtype, x.device)
        # One row is held in registers as int16, which suits neither e4m3 weights nor unrounded float32.
        is_held = rows == 1 and depth <= MAX_NORM_DEPTH * 2 and form.scheme != "fp8"
        is_held = is_held and (form.scheme, x.dtype) != ("w8a16", torch.float32)
        # With under 16 rows, Triton would emulate FP8.
        rows = 1 if is_held else min(max(16, power_of_two(rows)), MANY)
        group = depth // operands.scales[0].shape[1]
        return cls(rows, widths, depth, role, x.dtype, x.device, form.scheme, group, form.head // 2)


def fits(weight: Tensor) -> bool:
    """Whether the kernels take a weight, given as `[K, N]`."""
    is_floating = weight.dtype in (torch.bfloat16, torch.float16, torch.float32)
    return is_floating and _fits(weight.shape[0], weight.shape[1], weight.device)


def fits_quantized(stored: list[Tensor], scheme: str) -> bool:
    """Whether the kernels take a weight, given as the values, scales and any offsets of `Packed`."""
    width, depth = stored[0].shape[0], stored[0].shape[1] * 8 // SCHEMES[scheme].bits
    is_dense = all(tensor.is_contiguous() for tensor in stored)
    return is_dense and depth <= MAX_QUANTIZED_DEPTH and _fits(depth, width, stored[0].device)


def _fits(depth: int, width: int, device: torch.device) -> bool:
    if device.type == "cpu" and depth * width > MAX_INTERPRETED:
        return False
    return depth % DEPTH_STEP == 0 and width % COLUMN_STEP == 0 and min(depth, width) > 0


def can_normalise(x: Tensor) -> bool:
    has_rows = x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and isinstance(x.stride(0), int))
    return has_rows and x.shape[-1] <= MAX_NORM_DEPTH


def most_rows(device: torch.device, dtype: torch.dtype) -> int:
    """Past this cuBLAS takes over. Tensor cores would round float32, and their tiles are made for Hopper."""
    is_hopper = device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9
    return MAX_ROWS if is_hopper and dtype != torch.float32 else 1


@functools.cache
def choose(shape: Shape) -> Tiles:
    if shape.scheme:
        check_device(shape.scheme, shape.device)
    if shape.device.type == "cpu":  # the interpreter's time goes by the number of programs and steps
        if shape.scheme:
            return _fitted(Tiles(128, 1024, 4), shape)
        return Tiles(math.gcd(64, *shape.widths), DEPTH_STEP, 4, rows=shape.rows)
    by_depth = _regime(shape)[shape.role]
    return _fitted(next(tiles for depth, tiles in by_depth.items() if shape.depth <= depth), shape)


def candidates(shape: Shape) -> list[Tiles]:
    """What is worth timing: `choose`'s tiles, then the rest of their regime."""
    others = [tiles for by_depth in _regime(shape).values() for tiles in by_depth.values()]
    return list(dict.fromkeys([choose(shape), *(_fitted(tiles, shape) for tiles in others)]))


def _regime(shape: Shape) -> dict[str, dict[float, Tiles]]:
    # Groups need a second accumulator, as those of 4-bit weights do.
    scheme = "w4a8" if shape.is_grouped and shape.rows > 1 else shape.scheme
    table = QUANTIZED[scheme] if scheme else FLOATING
    return next(roles for rows, roles in table.items() if shape.rows <= rows)


def _fitted(tiles: Tiles, shape: Shape) -> Tiles:
    """Shrink tiles to a small layer. Split K where wide tiles would leave most of the GPU idle."""
    columns, splits = math.gcd(tiles.columns, *shape.widths), 1
    rows = min(
        shape.rows, 64 if shape.scheme == "w8a16" and shape.is_grouped else 128
    )  # offsets take registers
    is_gpu = shape.device.type == "cuda"
    room = torch.cuda.get_device_properties(shape.device).multi_processor_count if is_gpu else 16
    step = shape.group if shape.is_grouped else DEPTH_STEP
    if tiles.columns == 64 and rows > 1:
        programs = sum(shape.widths) // columns * (shape.rows // rows)
        # One program unpacks its weights too slowly to keep its share of memory busy.
        most = 2 * room if shape.scheme and shape.role == "plain" and rows <= 64 else room
        splits = next((n for n in (4, 2) if n * programs <= most and shape.depth % (n * step) == 0), 1)
        splits = splits if shape.rows < MANY else 1
    depth = power_of_two(shape.depth // splits)
    tiles = tiles._replace(
        columns=columns,
        depth=min(tiles.depth, depth),
        ahead=min(tiles.ahead, depth) if is_gpu else 0,
        splits=splits,
        rows=rows,
    )
    if not shape.scheme:
        return tiles
    return _in_lanes(tiles, shape, room if is_gpu else 0) if rows == 1 else _in_steps(tiles, shape, step)


def _in_lanes(tiles: Tiles, shape: Shape, room: int) -> Tiles:
    """A program holds the whole of its one row, so its warps follow from the depth."""
    lanes = max(32, power_of_two(shape.depth) * SCHEMES[shape.scheme].bits // 128)
    warps = min(power_of_two(shape.depth) // tiles.depth, lanes // 32, 16) or 1
    columns = math.gcd(tiles.columns, shape.half_head)
    while columns > 4 and sum(shape.widths) // columns < 0.9 * room:
        columns //= 2
    held = lanes // (32 * warps) * (2 if shape.role in ("rope", "gated") else 1)  # lanes of a thread, a row
    return tiles._replace(
        columns=columns,
        lanes=lanes,
        warps=warps,
        burst=min(tiles.burst, columns, max(1, 8 // held)) if room else columns,
    )


def _in_steps(tiles: Tiles, shape: Shape, step: int) -> Tiles:
    """Take whole steps of K, and no more of them at once than shared memory holds."""
    is_gpu, scheme = shape.device.type == "cuda", SCHEMES[shape.scheme]
    gpu: Any = is_gpu and torch.cuda.get_device_properties(shape.device)
    room = gpu.shared_memory_per_block_optin if gpu else 1 << 16
    if (shape.scheme, shape.dtype) == ("w8a16", torch.float32):  # which tensor cores would round
        tiles = tiles._replace(columns=min(tiles.columns, 32), depth=step, stages=2, rows=16, splits=1)
    weights = tiles.columns * (2 if shape.role in ("rope", "gated") else 1) * scheme.bits // 8
    each_column = weights + tiles.rows * (scheme.activations or shape.dtype).itemsize
    depth, stages = max(step, math.gcd(tiles.depth, shape.depth // tiles.splits)), tiles.stages
    while stages > 1 and stages * depth * each_column > 0.85 * room:  # the scales take some too
        depth, stages = (depth // 2, stages) if depth > step else (depth, stages - 1)
    return tiles._replace(depth=depth, stages=stages)
