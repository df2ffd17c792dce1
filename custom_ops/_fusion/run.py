"""Launch a fused layer's kernels with given tiles."""

import torch
import triton
from torch import Tensor

from graphcomp._torch import core
from graphcomp.custom_ops._fusion.kernels import linear_kernel, norm_kernel
from graphcomp.custom_ops._fusion.layer import Form, Operands, empty_outputs
from graphcomp.custom_ops._fusion.tiles import MAX_SPLIT_TILES, Tiles
from graphcomp.custom_ops._launch import dependent_launch, launch

MAX_STREAMS = 128

_arrivals: dict[torch.device, tuple[Tensor, dict[int, Tensor]]] = {}


def run(operands: Operands, form: Form, tiles: Tiles, outputs: list[Tensor] | None = None) -> list[Tensor]:
    x, weights, biases, gain, shift, residual, tables = operands
    (rows, depth), outputs = x.shape, outputs or empty_outputs(operands, form)
    switches = {"EARLY": form.early, "PDL": dependent_launch(x.device)}
    norm = {"EPS": form.eps, "GAIN_OFFSET": form.gain_offset}
    inner_norm = form.norm == "rms" and shift is None and tiles.rows == 1
    if form.norm and not inner_norm:
        raw, x = x, x.new_empty((rows, depth))
        width = triton.next_power_of_2(depth)
        shape = {
            "K": depth,
            "X_STRIDE": raw.stride(0),
            "BK": width,
            "num_warps": min(16, max(1, width // 256)),
        }
        launch(
            norm_kernel,
            (rows,),
            raw,
            gain,
            shift,
            x,
            CENTRED=form.norm == "layer",
            **shape,
            **norm,
            **switches,
        )

    widths = [output.shape[1] for output in outputs]
    count = sum(widths) // (tiles.columns * (2 if form.rotated else 1))
    partials = arrivals = None
    _set_up(x)
    if tiles.splits > 1:
        partials = x.new_empty(tiles.splits * count * 2 * tiles.columns * tiles.rows, dtype=torch.float32)
        arrivals = _zeroed_counters(x)
    launch(
        linear_kernel,
        (count, tiles.splits),
        x,
        *_three(weights),
        *(_three(biases) if biases else [None] * 3),
        *_three(outputs),
        gain if inner_norm else None,
        residual,
        *(tables if tables else (None,) * 4),
        partials,
        arrivals,
        rows,
        K=depth,
        **dict(zip(("N0", "N1", "N2"), [*widths, 0, 0], strict=False)),
        **dict(zip(("STRIDE0", "STRIDE1", "STRIDE2"), _three(list(form.strides)), strict=True)),
        X_STRIDE=x.stride(0) if rows > 1 else 0,
        RESIDUAL_STRIDE=residual.stride(0) if residual is not None and rows > 1 else 0,
        TABLE_STRIDES=tables[0].stride() if tables else None,
        RMS=inner_norm,
        ACTIVATION=form.activation,
        GATED=form.gated,
        ROTATED=form.rotated,
        HEAD=form.head,
        INTERLEAVED=form.interleaved,
        BM=tiles.rows,
        BN=tiles.columns,
        BK=tiles.depth,
        LANES=tiles.lanes,
        SPLITS=tiles.splits,
        AHEAD=tiles.ahead,
        TRIGGER=tiles.trigger,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **norm,
        **switches,
    )
    return outputs


def _three(items: list) -> list:
    """The kernel always takes three parts, and never touches those of no width."""
    return [*items, items[0], items[0]][:3]


def _set_up(like: Tensor) -> None:
    """Make the counters at the first launch outside a capture, so that no graph's pool holds them."""
    if (
        like.device in _arrivals
        or not like.is_cuda
        or core.is_fake(like)
        or torch.cuda.is_current_stream_capturing()
    ):
        return
    with torch.inference_mode(False):
        table = torch.zeros((MAX_STREAMS, MAX_SPLIT_TILES), dtype=torch.int32, device=like.device)
    torch.cuda.current_stream(like.device).synchronize()  # other streams will count on the zeros
    _arrivals[like.device] = table, {}


def _zeroed_counters(like: Tensor) -> Tensor:
    """Counters that a kernel leaves at zero. Kernels on one stream take turns, so each stream has its own."""
    if like.device not in _arrivals or core.is_fake(like):
        return like.new_zeros(MAX_SPLIT_TILES, dtype=torch.int32)
    table, by_stream = _arrivals[like.device]
    stream = core.raw_stream(like.device.index)
    if stream not in by_stream:
        if len(by_stream) == MAX_STREAMS:
            return like.new_zeros(MAX_SPLIT_TILES, dtype=torch.int32)
        by_stream[stream] = table[len(by_stream)]
    return by_stream[stream]
