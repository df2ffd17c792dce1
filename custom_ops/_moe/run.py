"""Launch the kernels of routing and of the experts. Nothing here reads a tensor on the host."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from graphcomp.custom_ops._binaries import compiling_ahead
from graphcomp.custom_ops._launch import dependent_launch, interpreted, launch
from graphcomp.custom_ops._moe.kernels import combine_kernel, route_kernel, sort_kernel
from graphcomp.custom_ops._moe.layer import Layer, shares_scale
from graphcomp.custom_ops._moe.products import peak_kernel, product_kernel, rows_kernel
from graphcomp.custom_ops._moe.tiles import Tiles, Tiling, choose
from graphcomp.custom_ops._quantized.schemes import Packed

_started: set[tuple[object, ...]] = set()


class _Sorted(NamedTuple):
    live: Tensor
    order: Tensor
    owners: Tensor
    peaks: Tensor | None


def route(logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool) -> None:
    tokens, experts = logits.shape
    width = triton.next_power_of_2(experts)
    launch(
        route_kernel,
        (tokens,),
        logits.contiguous(),
        weights,
        ids,
        E=experts,
        TOP_K=ids.shape[1],
        RENORMALIZE=renormalize,
        BE=width,
        PDL=dependent_launch(logits.device),
        num_warps=min(8, max(1, width // 256)),
    )


def experts(x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: Tensor | None) -> Tensor:
    tiling = choose(ids.numel(), len(layer.w13.values), layer.scheme, x.itemsize)
    kind = (tiling, layer.scheme, layer.w2.values.shape, x.dtype, x.device, real is None)
    if kind not in _started and not interpreted():  # so that its kernels compile side by side
        _started.add(kind)
        with compiling_ahead():
            run(x, weights, ids, layer, real, tiling)
    return run(x, weights, ids, layer, real, tiling)


def run(x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: Tensor | None, tiling: Tiling) -> Tensor:
    x, weights, ids = x.contiguous(), weights.contiguous(), ids.contiguous()
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    pairs = _sort(ids, layer, real, tiling.pairs)
    is_rounded = layer.scheme not in (None, "w8a16")
    inner = x.new_empty(
        (ids.numel(), layer.w13.values.shape[1] // 2), dtype=torch.float32 if is_rounded else None
    )
    results, out = x.new_empty((ids.numel(), hidden)), x.new_empty(x.shape)
    _product(x, layer.w13, inner, layer.scheme, pairs, real, tiling.gate_up, gated=True)
    _product(inner, layer.w2, results, layer.scheme, pairs, real, tiling.down, gated=False)
    slots = triton.next_power_of_2(top_k)
    width = max(16, 4096 // slots)
    launch(
        combine_kernel,
        (tokens, triton.cdiv(hidden, width)),
        results,
        weights,
        pairs.live,
        out,
        layer.factor,
        H=hidden,
        TOP_K=top_k,
        BK=slots,
        BH=width,
        PDL=dependent_launch(x.device),
        num_warps=2,
    )
    return out


def _sort(ids: Tensor, layer: Layer, real: Tensor | None, size: int) -> _Sorted:
    count, experts = ids.numel(), len(layer.w13.values)
    tiles = min(count, (count + experts * (size - 1)) // size)  # each expert may leave one nearly empty
    has_peaks = any(shares_scale(layer.scheme, weight.input_scale) for weight in (layer.w13, layer.w2))
    pairs = _Sorted(
        ids.new_empty(count, dtype=torch.int8),
        ids.new_empty((tiles, size), dtype=torch.int32),
        ids.new_empty(tiles, dtype=torch.int32),
        ids.new_empty((2, 4), dtype=torch.float32) if has_peaks else None,
    )
    launch(
        sort_kernel,
        (experts,),
        ids,
        real,
        *pairs,
        count,
        tiles,
        layer.first_expert,
        E=experts,
        TOP_K=ids.shape[1],
        BE=max(32, triton.next_power_of_2(experts)),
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
    scheme: str | None,
    pairs: _Sorted,
    real: Tensor | None,
    tiles: Tiles,
    gated: bool,
) -> None:
    (rows, depth), width, pdl = x.shape, out.shape[1], dependent_launch(x.device)
    group = depth // weight.scales.shape[2] if scheme else depth
    scales = sums = None
    if scheme not in (None, "w8a16"):
        size = triton.next_power_of_2(depth)
        shape = {"K": depth, "BK": size, "PDL": pdl, "num_warps": min(16, max(1, size // 512))}
        which, peak, numbers = (None, real) if gated else (pairs.live, None), None, None
        if shares_scale(scheme, weight.input_scale):
            peak = pairs.peaks[int(gated)]
            launch(peak_kernel, (rows,), x, *which, peak, **shape)
        if scheme != "w8a16":
            numbers, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
        if scheme == "w4a8" and tiles.unpack == "offset":
            sums = x.new_empty((rows, depth // group), dtype=torch.float32)
        launch(
            rows_kernel,
            (rows,),
            x,
            *which,
            peak,
            weight.input_scale,
            numbers,
            scales,
            sums,
            GROUP=group,
            SCHEME=scheme,
            **shape,
        )
        x = x if numbers is None else numbers
    is_grouped = group < depth or scheme in ("w4a8", "fp8")
    launch(
        product_kernel,
        (len(pairs.owners) * triton.cdiv(width, tiles.rows // 2 if gated else tiles.rows),),
        x,
        scales,
        sums,
        weight.values,
        weight.scales,
        weight.offsets,
        pairs.order,
        pairs.owners,
        out,
        len(pairs.owners),
        N=width,
        K=depth,
        FAN=len(out) // rows,
        GATED=gated,
        SCHEME=scheme,
        GROUP=group,
        BM=pairs.order.shape[1],
        BN=tiles.rows,
        BK=max(group, math.gcd(tiles.depth, depth)) if is_grouped else tiles.depth,
        BAND=tiles.band,
        STAGES=tiles.stages,
        TRIGGER=tiles.trigger,
        UNPACK=tiles.unpack,
        PDL=pdl,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
