"""Launch the kernels of routing and of the experts. Nothing here reads a tensor on the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.binaries import compiling_ahead
from graphcomp._codegen.launch import dependent_launch, interpreted, launch, power_of_two
from graphcomp.custom_ops._moe.kernels import combine_kernel, route_kernel, sort_kernel
from graphcomp.custom_ops._moe.layer import Layer, RealRows
from graphcomp.custom_ops._moe.products import product_kernel, rows_kernel
from graphcomp.custom_ops._moe.tiles import ExpertTiles, choose, depth_for
from graphcomp.custom_ops._quantized.formats import Packed, WeightFormat
from graphcomp.custom_ops._quantized.kernels import empty_rows

_started: set[tuple[object, ...]] = set()  # kinds of call whose kernels have been asked for


class _Sorted(NamedTuple):
    """See `sort_kernel`."""

    live_tokens: Tensor
    live_pairs: Tensor
    order: Tensor
    owners: Tensor


def route(logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool) -> None:
    tokens, count = logits.shape
    launch(
        route_kernel,
        (tokens,),
        logits.contiguous(),
        weights,
        ids,
        E=count,
        TOP_K=ids.shape[1],
        RENORMALIZE=renormalize,
        BE=power_of_two(count),
        PDL=dependent_launch(logits.device),
        num_warps=_warps(count),
    )


def experts(x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: RealRows | None) -> Tensor:
    tiles = choose(ids.numel(), layer, x.dtype)
    kind = (tiles, layer.format, layer.w2.values.shape, x.dtype, x.device)
    if kind not in _started and not interpreted():  # so that its kernels compile side by side
        _started.add(kind)
        with compiling_ahead():
            _run(x, weights, ids, layer, real, tiles)
    return _run(x, weights, ids, layer, real, tiles)


def _run(
    x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: RealRows | None, tiles: ExpertTiles
) -> Tensor:
    x, weights, ids = x.contiguous(), weights.contiguous(), ids.contiguous()
    (tokens, hidden), top_k, format = x.shape, ids.shape[1], layer.format
    pairs = _sort(ids, layer, real, tiles.pairs)
    # What is about to be quantised is not rounded to 16 bits first.
    dtype = torch.float32 if format and format.activations else x.dtype
    inner = x.new_empty((ids.numel(), layer.w13.values.shape[1] // 2), dtype=dtype)
    results, out = x.new_empty((ids.numel(), hidden)), x.new_empty(x.shape)
    _product(x, layer.w13, inner, format, pairs, tiles, gated=True)
    _product(inner, layer.w2, results, format, pairs, tiles, gated=False)
    width = max(16, 4096 // power_of_two(top_k))
    launch(
        combine_kernel,
        (tokens, math.ceil(hidden / width)),
        results,
        weights,
        pairs.live_pairs,
        out,
        layer.factor,
        H=hidden,
        TOP_K=top_k,
        BK=power_of_two(top_k),
        BH=width,
        PDL=dependent_launch(x.device),
        num_warps=2,
    )
    return out


def _sort(ids: Tensor, layer: Layer, real: RealRows | None, size: int) -> _Sorted:
    count, held = ids.numel(), len(layer.w13.values)
    tiles = min(count, (count + held * (size - 1)) // size)  # each expert may leave one nearly empty
    pairs = _Sorted(
        ids.new_empty(len(ids), dtype=torch.int8),
        ids.new_empty(count, dtype=torch.int8),
        ids.new_empty((tiles, size), dtype=torch.int32),
        ids.new_empty(tiles, dtype=torch.int32),
    )
    launch(
        sort_kernel,
        (held,),
        ids,
        real and real.units,
        *pairs,
        real.span if real else 1,
        count,
        tiles,
        layer.first_expert,
        E=held,
        TOP_K=ids.shape[1],
        BE=max(32, power_of_two(held)),
        BM=size,
        BLOCK=128 if size <= 16 else 2048,
        PDL=dependent_launch(ids.device),
        num_warps=4 if size <= 16 else 8,
    )
    return pairs


def _product(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    format: WeightFormat | None,
    pairs: _Sorted,
    tiles: ExpertTiles,
    gated: bool,
) -> None:
    (rows, depth), width, count = x.shape, out.shape[1], len(pairs.owners)
    row_stats, group = None, depth
    if format is not None:
        group = depth // weight.scales.shape[2]
        raw, live = x, pairs.live_tokens if gated else pairs.live_pairs
        x, row_stats = empty_rows(x, format, depth // group)
        launch(
            rows_kernel, (rows,), raw, live, weight.input_scale, x, row_stats, rows,
            FORMAT=format, GROUP=group, K=depth, BK=power_of_two(depth),
            PDL=dependent_launch(x.device), num_warps=_warps(depth),
        )  # fmt: skip
    launch(
        product_kernel, (count * math.ceil(width / (tiles.rows // 2 if gated else tiles.rows)),),
        x, row_stats, weight.values, weight.scales, weight.offsets, pairs.order, pairs.owners, out,
        count, rows, N=width, K=depth, FAN=len(out) // rows, GATED=gated, FORMAT=format, GROUP=group,
        BM=tiles.pairs, BN=tiles.rows, BK=depth_for(tiles, format, depth, group), BAND=tiles.band,
        STAGES=tiles.stages, PDL=dependent_launch(x.device), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _warps(width: int) -> int:
    """For a kernel that holds a whole row in registers."""
    return min(16, max(1, power_of_two(width) // 256))
