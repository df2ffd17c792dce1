"""Launch the kernels of routing and of the experts. Nothing here reads a tensor on the host."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.binaries import compiling_ahead
from graphcomp._codegen.launch import dependent_launch, interpreted, launch, power_of_two
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._moe.kernels import combine_kernel, sort_kernel
from graphcomp.custom_ops._moe.layer import NOTHING, Addends, Layer, contiguous, floating
from graphcomp.custom_ops._moe.one_row import Choice, Prepared, down_kernel, up_kernel
from graphcomp.custom_ops._moe.products import product_kernel, rows_kernel
from graphcomp.custom_ops._moe.routing_kernels import route_kernel, router_kernel
from graphcomp.custom_ops._moe.scores import Routing, Scores
from graphcomp.custom_ops._moe.tiles import (
    ExpertTiles,
    depth_for,
    for_one_quantized_row,
    for_one_row,
    for_pairs,
)
from graphcomp.custom_ops._quantized.formats import Packed, WeightFormat
from graphcomp.custom_ops._quantized.kernels import empty_rows

_MAX_SLOTS = 16  # experts of a token that `down_kernel` can take side by side
_SHARED_ROWS = 4

_started: set[Hashable] = set()  # kinds of call whose kernels have been asked for


class _Sorted(NamedTuple):
    """See `sort_kernel`."""

    live_tokens: Tensor
    live_pairs: Tensor
    order: Tensor
    owners: Tensor


@dataclass(frozen=True)
class _Strides:
    expert: int
    row: int
    column: int


@dataclass(frozen=True)
class _RowSizes:
    hidden: int
    inner: int
    shared: int
    shared_strides: _Strides
    shared_rows: int  # of its down projection, for one program
    preparing: int  # programs of `up_kernel`
    top_k: int
    held: int
    experts: int  # that have a logit
    experts_block: int


def router(
    x: Tensor, gain: Tensor | None, weight: Tensor, bias: Tensor | None, config: Any, outputs: list[Tensor]
) -> None:
    (tokens, hidden), count, (logits, normed) = x.shape, len(weight), [*outputs, None][:2]
    # Each token reads the weight again, from the L2 cache, so more of them take fewer and larger programs.
    rows = 64 if interpreted() else 1 if tokens * count <= 512 else 4
    warps = _warps(hidden if rows == 1 else hidden // 2)
    launch(
        router_kernel, (math.ceil(count / rows), tokens), x.contiguous(), gain, weight, bias, logits, normed,
        E=count, H=hidden, CONFIG=config, BN=rows, BH=power_of_two(hidden),
        PDL=dependent_launch(x.device), num_warps=warps,
    )  # fmt: skip


def route(scores: Scores, routing: Routing) -> tuple[Tensor, Tensor]:
    (tokens, count), empty = scores.logits.shape, scores.logits.new_empty
    weights, ids = (empty((tokens, routing.top_k), dtype=dtype) for dtype in (torch.float32, torch.int32))
    launch(
        route_kernel, (tokens,), scores.logits.contiguous(), scores.bias, scores.scales, weights, ids,
        E=count, ROUTING=routing, BE=power_of_two(count),
        PDL=dependent_launch(ids.device), num_warps=_warps(count),
    )  # fmt: skip
    return weights, ids


def experts(
    x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: Tensor | None, addends: Addends = NOTHING
) -> Tensor:
    x, weights, ids = x.contiguous(), weights.contiguous(), ids.contiguous()
    if _is_one_row(x, layer, ids.shape[1]):
        return _one_row(x, Choice(weights, ids), None, layer, addends)
    tiles, format = for_pairs(ids.numel(), (layer.w13, layer.w2), layer.format, x.dtype), layer.format
    shared = addends.shared_result()

    def launches() -> Tensor:
        pairs = _sort(ids, len(layer.w13.values), layer.first_expert, real, tiles.pairs)
        # What is about to be quantised is not rounded to 16 bits first.
        dtype = torch.float32 if format and format.activations else x.dtype
        inner = x.new_empty((ids.numel(), _inner_size(layer)), dtype=dtype)
        results = x.new_empty((ids.numel(), x.shape[1]))
        _product(x, layer.w13, layer.bias13, inner, format, pairs, tiles, layer.gate)
        _product(inner, layer.w2, layer.bias2, results, format, pairs, tiles, None)
        return _combine(
            results, weights, pairs, layer.factor, addends.residual, shared, addends.shared_gate, x
        )

    return _side_by_side(launches, tiles, format, layer.w2.values.shape, x.dtype, x.device)


def routed_experts(
    x: Tensor, scores: Scores, routing: Routing, layer: Layer, real: Tensor | None, addends: Addends
) -> Tensor:
    if not _is_one_row(x, layer, routing.top_k):
        return experts(x, *route(scores, routing), layer, real, addends)
    choice = Choice(None, None, scores.logits.contiguous(), scores.bias, scores.scales)
    return _one_row(x.contiguous(), choice, routing, layer, addends)


def expert_linear(
    x: Tensor, ids: Tensor, real: Tensor | None, weight: Tensor, bias: Tensor | None, weights: Tensor | None
) -> Tensor:
    x, ids, packed = x.contiguous(), ids.contiguous(), floating(weight)
    weights, bias = contiguous(weights), contiguous(bias)
    tiles = for_pairs(ids.numel(), [packed], None, x.dtype)
    results = (x.new_zeros if weights is None else x.new_empty)((ids.numel(), weight.shape[1]))

    def launches() -> Tensor:
        pairs = _sort(ids, len(weight), 0, real, tiles.pairs)
        _product(x, packed, bias, results, None, pairs, tiles, None)
        return results if weights is None else _combine(results, weights, pairs, 1.0, None, None, None, None)

    return _side_by_side(launches, tiles, weight.shape, x.dtype, x.device)


def _side_by_side(launches: Callable[[], Tensor], *kind: Hashable) -> Tensor:
    """The first call of a kind starts compiling all its kernels before it waits for any."""
    if kind not in _started and not interpreted():
        _started.add(kind)
        with compiling_ahead():
            launches()
    return launches()


def _is_one_row(x: Tensor, layer: Layer, top_k: int) -> bool:
    format, depth = layer.format, max(x.shape[1], _inner_size(layer))
    is_held = format is None or (not format.prepares_input and format.holds_row(depth, x.dtype))
    return len(x) == 1 and is_held and top_k <= _MAX_SLOTS


def _inner_size(layer: Layer) -> int:
    return layer.w13.values.shape[1] // (1 + layer.gate.has_up)


def _one_row(x: Tensor, choice: Choice, routing: Routing | None, layer: Layer, addends: Addends) -> Tensor:
    w13, w2, pdl = layer.w13.values, layer.w2.values, dependent_launch(x.device)
    (held, hidden, _), width, format = w2.shape, _inner_size(layer), layer.format
    top_k, count = (routing.top_k, choice.logits.shape[1]) if routing else (choice.ids.shape[1], 1)
    shared = 0 if addends.shared is None else addends.shared.shape[1]
    block, rows = max(32, power_of_two(count)), math.gcd(hidden, 64 if interpreted() else _SHARED_ROWS)
    preparing, strides = 1 if addends.shared is None else 1 + hidden // rows, _Strides(0, shared, 1)
    sizes = _RowSizes(hidden, width, shared, strides, rows, preparing, top_k, held, count, block)
    prepared = Prepared(
        x.new_empty(top_k, dtype=torch.float32) if routing else choice.weights,
        x.new_empty(top_k, dtype=torch.int32) if routing else choice.ids,
        addends.residual if addends.shared is None else x.new_empty(hidden, dtype=torch.float32),
    )
    if format is None:
        up, down = for_one_row("up", w13, width, 1), for_one_row("down", w2, hidden, top_k)
        groups = hidden, width
    else:
        up = for_one_quantized_row("up", format, width, hidden)
        down = for_one_quantized_row("down", format, hidden, width)
        groups = format.group_size_of(*layer.w13[:2]), format.group_size_of(*layer.w2[:2])
    inner, out, partials, arrivals = x.new_empty((top_k, width)), x.new_empty(x.shape), None, None
    if down.split:
        partials = x.new_empty((top_k * down.split, hidden), dtype=torch.float32)
        arrivals = x.new_empty(hidden // down.rows, dtype=torch.int64)

    def launches() -> Tensor:
        launch(
            up_kernel, (preparing + top_k * width // up.rows,), x, choice, *layer.w13[:3], layer.bias13,
            inner, addends, prepared, layer.first_expert,
            FORMAT=format, GROUP=groups[0], OFFSETS=layer.w13.offsets_per_row,
            SIZES=sizes, STRIDES=_Strides(*w13.stride()), ROUTING=routing, GATE=layer.gate, TILES=up,
            PDL=pdl, num_warps=up.warps, num_stages=up.stages or 1,
        )  # fmt: skip
        launch(
            down_kernel, (hidden // down.rows, top_k * down.split or 1), inner, choice, *layer.w2[:3],
            layer.bias2, prepared, out, partials, arrivals, layer.first_expert, layer.factor,
            FORMAT=format, GROUP=groups[1], OFFSETS=layer.w2.offsets_per_row,
            SIZES=sizes, STRIDES=_Strides(*w2.stride()), ROUTING=routing, TILES=down,
            SLOTS=1 if down.split else power_of_two(top_k), PDL=pdl, num_warps=down.warps,
            num_stages=down.stages or 1,
        )  # fmt: skip
        return out

    return _side_by_side(launches, sizes, format, groups, routing, x.dtype, x.device)


def _sort(ids: Tensor, held: int, first: int, real: Tensor | None, size: int) -> _Sorted:
    count = ids.numel()
    tiles = min(count, (count + held * (size - 1)) // size)  # each expert may leave one nearly empty
    pairs = _Sorted(
        ids.new_empty(len(ids), dtype=torch.int8),
        ids.new_empty(count, dtype=torch.int8),
        ids.new_empty((tiles, size), dtype=torch.int32),
        ids.new_empty(tiles, dtype=torch.int32),
    )
    launch(
        sort_kernel, (held,), ids, real, *pairs, count, tiles, first,
        E=held, TOP_K=ids.shape[1], BE=max(32, power_of_two(held)), BM=size,
        BLOCK=128 if size <= 16 else 2048, PDL=dependent_launch(ids.device),
        num_warps=4 if size <= 16 else 8,
    )  # fmt: skip
    return pairs


def _product(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    out: Tensor,
    format: WeightFormat | None,
    pairs: _Sorted,
    tiles: ExpertTiles,
    gate: Gate | None,
) -> None:
    (rows, depth), width, count = x.shape, out.shape[1], len(pairs.owners)
    row_stats, group, gated = None, depth, gate is not None and gate.has_up
    if format is not None:
        group = format.group_size_of(weight.values, weight.scales)
    if format is not None and format.prepares_input:
        raw, live = x, pairs.live_tokens if gate else pairs.live_pairs
        x, row_stats = empty_rows(x, format, depth // group)
        launch(
            rows_kernel, (rows,), raw, live, weight.input_scale, x, row_stats, rows,
            FORMAT=format, GROUP=group, K=depth, BK=power_of_two(depth),
            PDL=dependent_launch(x.device), num_warps=_warps(depth),
        )  # fmt: skip
    launch(
        product_kernel, (count * math.ceil(width / (tiles.rows // 2 if gated else tiles.rows)),),
        x, row_stats, weight.values, weight.scales, weight.offsets, bias, pairs.order, pairs.owners, out,
        count, rows, N=width, K=depth, FAN=len(out) // rows, GATE=gate, GATED=gated,
        STRIDES=_Strides(*weight.values.stride()), FORMAT=format, GROUP=group, OFFSETS=weight.offsets_per_row,
        BM=tiles.pairs, BN=tiles.rows, BK=depth_for(tiles, format, depth, group), BAND=tiles.band,
        STAGES=tiles.stages, PDL=dependent_launch(x.device), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _combine(
    results: Tensor, weights: Tensor, pairs: _Sorted, factor: float, *added: Tensor | None
) -> Tensor:
    (tokens, top_k), hidden = weights.shape, results.shape[1]
    out, width = results.new_empty((tokens, hidden)), max(16, 4096 // power_of_two(top_k))
    launch(
        combine_kernel, (tokens, math.ceil(hidden / width)), results, weights, pairs.live_pairs, out, *added,
        factor, H=hidden, TOP_K=top_k, BK=power_of_two(top_k), BH=width,
        PDL=dependent_launch(out.device), num_warps=2,
    )  # fmt: skip
    return out


def _warps(width: int) -> int:
    """For a kernel that holds a whole row in registers."""
    return min(16, max(1, power_of_two(width) // 256))
