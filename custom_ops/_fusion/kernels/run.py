"""Launch a fused layer's kernels with given tiles."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, launch, power_of_two
from graphcomp.custom_ops._fusion.kernels.epilogue import Epilogue
from graphcomp.custom_ops._fusion.kernels.linear import Sizes, Weights, linear_kernel
from graphcomp.custom_ops._fusion.kernels.prologue import Prologue, prologue_kernel
from graphcomp.custom_ops._fusion.kernels.tile_tables import Tiles
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands, empty_outputs
from graphcomp.custom_ops._quantized.kernels import empty_rows

_BAND = 16  # blocks of rows that pass over the weights together


def run(
    operands: Operands, config: LayerConfig, tiles: Tiles, outputs: list[Tensor] | None = None
) -> list[Tensor]:
    x, weights, biases, gain, shift, residual, tables, scales, offsets, input_scale = operands
    (rows, depth), outputs = x.shape, outputs or empty_outputs(operands, config)
    groups, pdl = scales[0].shape[1] if scales else 1, dependent_launch(x.device)
    inner_norm = config.norm == "rms" and shift is None and tiles.block_m == 1
    format = config.format if tiles.block_m > 1 else None  # one row is quantised where it is multiplied
    row_stats = None
    if format or (config.norm and not inner_norm):
        raw = x
        x, row_stats = empty_rows(x, format, groups) if format else (x.new_empty(x.shape), None)
        width = power_of_two(depth)
        launch(
            prologue_kernel, (rows,), raw, gain, shift, input_scale, x, row_stats, rows,
            K=depth, X_STRIDE=raw.stride(0), FORMAT=format, GROUP=depth // groups,
            NORM=config.norm, EPS=config.eps, GAIN_OFFSET=config.gain_offset,
            BK=width, PREFETCH=config.prefetch, PDL=pdl, num_warps=min(16, max(1, width // 256)),
        )  # fmt: skip

    widths = [output.shape[1] for output in outputs]
    blocks = math.ceil(rows / tiles.block_m)
    bands = math.ceil(blocks / _BAND) or 1
    count = sum(widths) // (tiles.block_n * (2 if config.rotated else 1)) * math.ceil(blocks / bands)
    partials = arrivals = None
    if tiles.split_k > 1:
        partials = x.new_empty(tiles.split_k * count * 2 * tiles.block_n * tiles.block_m, dtype=torch.float32)
        arrivals = x.new_empty(count, dtype=torch.int64)
    sizes = Sizes(  # A single row's stride is never used, and must not cause another compilation.
        depth=depth,
        widths=(*widths, 0, 0)[:3],
        group_size=depth // groups,
        x_stride=x.stride(0) if rows > 1 else 0,
        out_strides=_three(config.strides),
        residual_stride=residual.stride(0) if residual is not None and rows > 1 else 0,
        table_strides=(tables[0].stride(0) if rows > 1 else 0, tables[0].stride(1)) if tables else None,
        has_row_blocks=blocks > 1,
    )
    launch(
        linear_kernel, (count, tiles.split_k, bands), x,
        Weights(_three(weights), _three(scales), _three(offsets), _three(biases)),
        _three(outputs),
        Prologue(gain if inner_norm else None, input_scale, row_stats),
        Epilogue(residual, tuple(tables) or None),
        partials, arrivals, rows,
        CONFIG=config, FORMAT=config.format, SIZES=sizes, TILES=tiles, RMS=inner_norm, PDL=pdl,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return outputs


def _three(items: Sequence[Any]) -> Any:
    """The kernel always takes three parts, and never touches those of no width."""
    return (*items, items[0], items[0])[:3] if items else None
