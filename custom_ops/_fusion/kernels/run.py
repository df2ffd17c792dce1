"""Launch a fused layer's kernels with given tiles."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, launch, power_of_two
from graphcomp.custom_ops._fusion.kernels.adapters import Adapters
from graphcomp.custom_ops._fusion.kernels.epilogue import Epilogue
from graphcomp.custom_ops._fusion.kernels.linear import Sizes, Weights, linear_kernel
from graphcomp.custom_ops._fusion.kernels.prologue import PostNorm, Prologue, prologue_kernel
from graphcomp.custom_ops._fusion.kernels.tile_tables import Tiles
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands, empty_outputs
from graphcomp.custom_ops._quantized.formats import WeightFormat
from graphcomp.custom_ops._quantized.kernels import empty_rows

_BAND = 16  # blocks of rows that pass over the weights together
_HELD = 16384  # elements of an adapter that a program of the prologue can hold
_NO_POST_NORM = PostNorm(None, None, None)


def run(
    operands: Operands, config: LayerConfig, tiles: Tiles, outputs: list[Tensor] | None = None
) -> list[Tensor]:
    weights, scales, residual, tables = operands.weights, operands.scales, operands.residual, operands.tables
    (rows, depth), outputs = operands.x.shape, outputs or empty_outputs(operands, config)
    results, adapters = outputs[: len(config.strides)], _adapters(operands, config)
    post = (
        _NO_POST_NORM if operands.skip is None else PostNorm(operands.skip, operands.post_gain, outputs[-1])
    )
    if _is_one_kernel(operands, config, tiles):
        x, row_stats, inner_norm = operands.x, None, bool(config.norm)
    else:
        x, row_stats = _run_prologue(operands, config, tiles, post, adapters)
        post, inner_norm = _NO_POST_NORM, False

    widths, tile = tuple(result.shape[1] for result in results), tiles.block_n * (2 if config.rotated else 1)
    starts = tuple(itertools.accumulate((math.ceil(width / tile) for width in widths), initial=0))
    blocks = math.ceil(rows / tiles.block_m)
    bands = math.ceil(blocks / _BAND) or 1
    count = starts[-1] * math.ceil(blocks / bands)
    partials = arrivals = None
    if tiles.split_k > 1:
        partials = x.new_empty(tiles.split_k * count * 2 * tiles.block_n * tiles.block_m, dtype=torch.float32)
        arrivals = x.new_empty(count, dtype=torch.int64)
    gain, shift = (operands.gain, operands.shift) if inner_norm else (None, None)
    biases = _biases(operands, config)
    sizes = Sizes(
        depth=depth,
        widths=widths,
        starts=starts,
        group_size=_group_size(operands, config),
        offsets=operands.offsets[0].shape[1] if operands.offsets else 1,
        rank=_rank(operands),
        weight_stride=weights[0].stride(1),
        x_stride=row_stride(x),
        out_strides=tuple(config.strides),
        residual_stride=0 if residual is None else row_stride(residual),
        table_strides=(row_stride(tables[0]), tables[0].stride(1)) if tables else None,
        is_ragged=any(width % tile for width in widths),
        has_row_blocks=blocks > 1,
    )
    launch(
        linear_kernel, (count, tiles.split_k, bands), x,
        Weights(tuple(weights), tuple(scales) or None, tuple(operands.offsets) or None, biases),
        tuple(results),
        post,
        Prologue(gain, shift, operands.input_scale, row_stats),
        adapters._replace(downs=None),
        Epilogue(residual, tuple(tables) or None),
        partials, arrivals, rows,
        CONFIG=config, FORMAT=config.format, SIZES=sizes, TILES=tiles, NORM=inner_norm,
        PDL=dependent_launch(x.device), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return outputs


def row_stride(matrix: Tensor) -> int:
    """A single row serves every token, and its own stride must not cause another compilation."""
    return matrix.stride(0) if len(matrix) > 1 else 0


def _is_one_kernel(operands: Operands, config: LayerConfig, tiles: Tiles) -> bool:
    """Whether the layer's kernel can do the whole prologue for itself."""
    if operands.downs:
        return False
    if tiles.holds_all and tiles.split_k == 1:
        return config.norm != "layer" and operands.shift is None
    if tiles.block_m > 1:
        return not _prepared_format(config) and not config.norm and operands.skip is None
    holds_row = not config.format and tiles.block_k >= operands.x.shape[1]
    return holds_row or (config.norm != "layer" and operands.shift is None and operands.skip is None)


def _prepared_format(config: LayerConfig) -> WeightFormat | None:
    """The weights' format, if several rows of input have to be prepared for it."""
    return config.format if config.format and config.format.prepares_input else None


def _run_prologue(
    operands: Operands, config: LayerConfig, tiles: Tiles, post: PostNorm, adapters: Adapters
) -> tuple[Tensor, Tensor | None]:
    """The input of the product and, if that is quantised, its `row_stats`."""
    x, (rows, depth), rank = operands.x, operands.x.shape, _rank(operands)
    format = (
        _prepared_format(config) if tiles.block_m > 1 else None
    )  # one row is quantised where it is multiplied
    out = row_stats = None
    if format:
        out, row_stats = empty_rows(x, format, depth // _group_size(operands, config))
    elif config.norm:
        out = x.new_empty(x.shape)
    width = power_of_two(depth)
    block_rank = math.gcd(rank, max(1, min(tiles.block_m // 4, _HELD // width))) if rank else 1
    launch(
        prologue_kernel, (rows, len(operands.weights) * rank // block_rank or 1),
        x, post, operands.gain, operands.shift, operands.input_scale, adapters._replace(ups=None),
        out, row_stats, rows,
        CONFIG=config, K=depth, X_STRIDE=x.stride(0), FORMAT=format, GROUP=_group_size(operands, config),
        RANK=rank, BR=block_rank, BK=width, PDL=dependent_launch(x.device),
        num_warps=min(16, max(1, width // 256)),
    )  # fmt: skip
    return next(tensor for tensor in (out, post.total, x) if tensor is not None), row_stats


def _adapters(operands: Operands, config: LayerConfig) -> Adapters:
    if not operands.downs:
        return Adapters(None, None, None)
    given = zip(operands.downs, operands.ups, strict=True)
    stand_in = operands.downs[0], operands.ups[0]
    downs, ups = zip(*(next(given) if scale else stand_in for scale in config.adapter_scales), strict=True)
    low = operands.x.new_empty((len(operands.x), len(ups), _rank(operands)), dtype=torch.float32)
    return Adapters(downs, ups, low)


def _biases(operands: Operands, config: LayerConfig) -> Any:
    """Another bias stands in for one that is absent, and is not read."""
    if not operands.biases:
        return None
    given, parts = iter(operands.biases), range(len(operands.weights))
    return tuple(operands.biases[0] if part in config.unbiased else next(given) for part in parts)


def _rank(operands: Operands) -> int:
    return len(operands.downs[0]) if operands.downs else 0


def _group_size(operands: Operands, config: LayerConfig) -> int:
    weight = operands.weights[0]
    return config.format.group_size_of(weight, operands.scales[0]) if config.format else weight.shape[1]
