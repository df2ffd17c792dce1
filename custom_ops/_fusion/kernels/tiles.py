"""Which layers the fused kernels take, and with what tiles."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.launch import power_of_two
from graphcomp.custom_ops._fusion.kernels.tile_tables import (
    DECODED,
    FLOATING,
    LOSSLESS,
    MANY_ROWS,
    QUANTIZED,
    SMALL,
    SMALL_ROWS,
    Tiles,
)
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands
from graphcomp.custom_ops._quantized.formats import WeightFormat, check_device

COLUMN_STEP = 32  # a part's width is a multiple of this, unless it is a whole floating layer, by rows
MIN_WIDTH = 16
DEPTH_STEP = 64
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
MAX_ROWS = max(FLOATING)
ANY_ROWS = 2**62
MAX_PACKED_ROWS = 256  # with more, a weight is better unpacked once
MAX_NORM_DEPTH = 16384  # a norm holds its whole row in registers
MAX_QUANTIZED_DEPTH = 65536  # so does quantising, but there the alternative is far slower than spilling
MAX_ADAPTED_DEPTH = 32768  # likewise
MAX_RANK = 256
MAX_INTERPRETED = 1 << 16  # elements of a weight: the interpreter takes minutes on real ones

_MAX_POST_NORM_DEPTH = 4096  # a longer row would take too many of each program's registers
_MAX_SMALL_POST_NORM = 1280  # likewise for several rows, beside a small layer's weights
_WIDE = 16384  # columns from which a layer, such as the head, fills the GPU many times over


class Shape(NamedTuple):
    """The facts about a layer that decide its tiles."""

    rows: int  # rounded up to what a kernel takes
    widths: tuple[int, ...]  # of the parts, in pairs where RoPE pairs them
    depth: int
    # "rope", "gated", "wide", "plain", "transposed" for weights stored by columns, or, at one row,
    # "widening" for a plain layer with more outputs than inputs, such as q, k and v before their norm
    role: str
    dtype: torch.dtype
    device: torch.device
    format: WeightFormat | None = None
    group: int = 0  # columns of a quantised weight that share a scale
    paired_run: int = 0  # RoPE's pairs come in runs of this many neighbouring columns, or a multiple
    has_post_norm: bool = False

    @property
    def is_grouped(self) -> bool:
        return self.format is not None and self.format.sums_by_group(self.group, self.depth)

    def columns(self, block_n: int) -> int:
        """The widest tile, up to `block_n`, that divides the parts. Ragged ones end within a tile."""
        is_ragged = self.role != "rope" and any(width % COLUMN_STEP for width in self.widths)
        return block_n if is_ragged else math.gcd(block_n, *self.widths)

    @classmethod
    def of(cls, operands: Operands, config: LayerConfig) -> "Shape":
        x, (rows, depth) = operands.x, operands.x.shape
        weights = operands.weights[: len(config.strides)]
        widths = tuple([weight.shape[0] // (2 if config.rotated else 1) for weight in weights])
        role = "rope" if config.rotated else "gated" if config.gated else "plain"
        role = "wide" if role == "plain" and sum(widths) >= _WIDE else role
        is_widening = role == "plain" and rows == 1 and sum(widths) > max(depth, 1024)
        role = "widening" if is_widening else role
        if (format := config.format) is None:
            rows = 1 if rows == 1 else max(8, power_of_two(rows))
            role = role if weights[0].stride(1) == 1 else "transposed"
            has_post_norm = operands.skip is not None and not operands.downs
            return cls(rows, widths, depth, role, x.dtype, x.device, has_post_norm=has_post_norm)
        group = format.group_size_of(weights[0], operands.scales[0])
        # With under 16 rows, Triton would emulate FP8, and move small groups through shared memory.
        least = 16 if format.prepares_input or group < 64 else 8
        is_held = rows == 1 and format.holds_row(depth, x.dtype)
        rows = 1 if is_held else min(max(least, power_of_two(rows)), MANY_ROWS)
        run = math.gcd(config.head_size, config.unrotated) // 2
        return cls(rows, widths, depth, role, x.dtype, x.device, format, group, run)


def obstacle(weight: Tensor) -> str | None:
    """Why the kernels do not take a floating weight, given as `[K, N]`, or None if they do."""
    depth, width = weight.shape
    if weight.dtype not in FLOATS:
        return f"the kernels do not take {weight.dtype} weights"
    if weight.stride() == (1, depth):
        return _size_obstacle(depth, width, 1, weight.device)
    if weight.stride() == (width, 1) and weight.numel() < 2**31:
        return _size_obstacle(depth, width, COLUMN_STEP, weight.device)
    return "the weight is not contiguous"


def quantized_obstacle(stored: list[Tensor], format: WeightFormat) -> str | None:
    """Likewise for a quantised weight, given as the values, scales and any offsets of `Packed`."""
    width, depth = stored[0].shape[0], stored[0].shape[1] * 8 // format.bits
    if not all(tensor.is_contiguous() for tensor in stored):
        return "the weight is not contiguous"
    if stored[0].storage_offset() % 16:
        return "the weight does not start at a multiple of 16 bytes"
    if depth > MAX_QUANTIZED_DEPTH:
        return f"the kernels take up to {MAX_QUANTIZED_DEPTH} inputs"
    return _size_obstacle(depth, width, 1 if format.is_lossless else COLUMN_STEP, stored[0].device)


def _size_obstacle(depth: int, width: int, width_step: int, device: torch.device) -> str | None:
    if depth % DEPTH_STEP or not depth:
        return f"the inputs must be a multiple of {DEPTH_STEP}"
    if width % width_step:
        return f"the outputs must be a multiple of {width_step}"
    if width < MIN_WIDTH:
        return f"the kernels take at least {MIN_WIDTH} outputs"
    if device.type == "cpu" and depth * width > MAX_INTERPRETED:
        return "the weight is too large for Triton's interpreter"
    return None


def can_normalise(x: Tensor) -> bool:
    has_rows = x.is_contiguous() or (x.dim() == 2 and x.stride(1) == 1 and isinstance(x.stride(0), int))
    return has_rows and x.shape[-1] <= MAX_NORM_DEPTH


def most_rows(device: torch.device, dtype: torch.dtype, format: WeightFormat | None = None) -> int:
    """The most rows that are fused. cuBLAS takes more, unless it has nothing to offer the format."""
    if format is not None:
        can_unpack = not format.prepares_input and not format.multiplies_in_float32(dtype)
        return MAX_PACKED_ROWS if can_unpack else ANY_ROWS
    # Tensor cores would round float32, and their tiles are for Hopper.
    is_hopper = device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9
    return MAX_ROWS if is_hopper and dtype != torch.float32 else 1


@functools.cache
def choose(shape: Shape) -> Tiles:
    if shape.format:
        check_device(shape.format, shape.device)
    if shape.device.type == "cpu":  # the interpreter's time goes by the number of programs and steps
        if shape.format:
            return _fitted(Tiles(128, 1024, 4), shape)
        return _holding_row(Tiles(shape.columns(64), DEPTH_STEP, 4, block_m=shape.rows), shape)
    if tiles := _for_small_layer(shape):
        return tiles
    by_depth = _table_for(shape)[shape.role]
    tiles = next(tiles for depth, tiles in by_depth.items() if shape.depth <= depth)
    return _holding_row(_fitted(tiles, shape), shape)


def _for_small_layer(shape: Shape) -> Tiles | None:
    """Tiles that keep all of a layer's weights in registers, if they fit there."""
    if (
        shape.format
        or shape.rows != SMALL_ROWS
        or (shape.has_post_norm and shape.depth > _MAX_SMALL_POST_NORM)
    ):
        return None
    for (depth, columns), tiles in SMALL.get(shape.role, {}).items():
        if shape.depth <= depth and sum(shape.widths) <= columns:
            warps = 8 if shape.has_post_norm else tiles.warps  # its operands need registers too
            share = math.ceil(shape.depth / (tiles.split_k * warps * 32)) * 32  # of each warp
            return tiles._replace(block_k=math.gcd(tiles.block_k, share), warps=warps)
    return None


def _holding_row(tiles: Tiles, shape: Shape) -> Tiles:
    """Deepen the tile to a whole row where that lets the kernel apply a post-norm for itself."""
    if not shape.has_post_norm or shape.rows > 1 or not tiles.block_k < shape.depth <= _MAX_POST_NORM_DEPTH:
        return tiles
    depth = power_of_two(shape.depth)
    return tiles._replace(block_k=depth, warps=min(16, tiles.warps * depth // tiles.block_k))


def _table_for(shape: Shape) -> dict[str, dict[float, Tiles]]:
    table = FLOATING
    if shape.format and shape.format.is_lossless:
        table = LOSSLESS
    elif shape.format and shape.format.is_decoded:
        table = DECODED[shape.format.bits]
    elif shape.format:  # Groups need a second accumulator, as those of 4-bit weights do.
        table = QUANTIZED["int4 x e4m3" if shape.is_grouped and shape.rows > 1 else shape.format.product]
    return next(roles for rows, roles in table.items() if shape.rows <= rows)


def _fitted(tiles: Tiles, shape: Shape) -> Tiles:
    """Shrink tiles to a small layer. Split K where wide tiles would leave most of the GPU idle."""
    columns, split_k = shape.columns(tiles.block_n), 1
    # Groups with offsets take more registers.
    has_sums = shape.format and shape.format.has_offsets and shape.is_grouped
    block_m = tiles.block_m if tiles.block_m > 1 else 128  # most tables leave it out
    rows = min(shape.rows, 64 if has_sums else block_m)
    is_gpu = shape.device.type == "cuda"
    sms = torch.cuda.get_device_properties(shape.device).multi_processor_count if is_gpu else 16
    step = shape.group if shape.is_grouped else DEPTH_STEP
    if shape.format and shape.format.is_decoded:
        step = 128  # whole groups, and whole words of their scales
    if tiles.block_n == 64 and rows > 1:
        programs = math.ceil(sum(shape.widths) / columns) * (shape.rows // rows)
        # One program unpacks its weights too slowly to keep its share of memory busy.
        most = 2 * sms if shape.format and shape.role == "plain" and rows <= 64 else sms
        split_k = next((n for n in (4, 2) if n * programs <= most and shape.depth % (n * step) == 0), 1)
        split_k = split_k if shape.rows < MANY_ROWS else 1
    depth = power_of_two(shape.depth // split_k)
    tiles = tiles._replace(
        block_n=columns,
        block_k=min(tiles.block_k, depth),
        l2_prefetch=min(tiles.l2_prefetch, depth) if is_gpu else 0,
        split_k=split_k,
        block_m=rows,
    )
    if not shape.format:
        return tiles
    if rows == 1 and shape.format.is_lossless:  # a thread takes eight columns of each quarter
        return tiles._replace(warps=max(1, tiles.block_k // 1024))
    if rows == 1:
        return _fit_one_row(tiles, shape, shape.format, sms if is_gpu else 0)
    return _fit_shared_memory(tiles, shape, shape.format, step)


def _fit_one_row(tiles: Tiles, shape: Shape, format: WeightFormat, sms: int) -> Tiles:
    """A program holds the whole input row in registers, so K decides its number of warps."""
    lanes = max(32, power_of_two(shape.depth) * format.bits // 128)
    warps = min(power_of_two(shape.depth) // tiles.block_k, lanes // 32, 16) or 1
    columns = math.gcd(tiles.block_n, shape.paired_run)
    while columns > 4 and sum(shape.widths) // columns < 0.9 * sms:
        columns //= 2
    held = lanes // (32 * warps) * (2 if shape.role in ("rope", "gated") else 1)  # lanes of a thread, a row
    return tiles._replace(
        block_n=columns,
        lanes=lanes,
        warps=warps,
        rows_per_load=min(tiles.rows_per_load, columns, max(1, 8 // held)) if sms else columns,
    )


def _fit_shared_memory(tiles: Tiles, shape: Shape, format: WeightFormat, step: int) -> Tiles:
    """Take whole steps of K, and no more of them at once than shared memory holds."""
    gpu: Any = shape.device.type == "cuda" and torch.cuda.get_device_properties(shape.device)
    shared_bytes = gpu.shared_memory_per_block_optin if gpu else 1 << 16
    if format.multiplies_in_float32(shape.dtype):
        tiles = Tiles(min(tiles.block_n, 32), step, 4, stages=2, block_m=16, launch_next=1)
    columns = tiles.block_n * (2 if shape.role in ("rope", "gated") else 1)
    weights = columns * format.bits // 8
    inputs = tiles.block_m * (1 if format.activations else shape.dtype.itemsize)
    spared = weights if format.is_lossless else 0  # one stage of these waits in registers
    # Triton may move the decoded weights of small groups through shared memory.
    decoded = columns * shape.dtype.itemsize if format.is_decoded and shape.group < 64 else 0
    depth, stages = max(step, math.gcd(tiles.block_k, shape.depth // tiles.split_k)), tiles.stages
    if not format.prepares_input:  # whose steps may be part of a group, and may run past the end
        depth, step = tiles.block_k, DEPTH_STEP
    room = 0.85 * shared_bytes / tiles.lanes  # the scales take some too
    while stages > 1 and depth * (stages * (weights + inputs) - spared + decoded) > room:
        depth, stages = (depth // 2, stages) if depth > step else (depth, stages - 1)
    return tiles._replace(block_k=depth, stages=stages)
