"""Launch a fused layer's kernels with given tiles."""

import torch
import triton
from torch import Tensor

from graphcomp.custom_ops._fusion import arrivals
from graphcomp.custom_ops._fusion.kernels import linear_kernel, norm_kernel
from graphcomp.custom_ops._fusion.layer import Form, Operands, empty_outputs
from graphcomp.custom_ops._fusion.tiles import Tiles
from graphcomp.custom_ops._launch import dependent_launch, launch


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
    partials = counters = None
    if tiles.splits > 1:
        partials = x.new_empty(tiles.splits * count * 2 * tiles.columns * tiles.rows, dtype=torch.float32)
        counters = arrivals.counters(x)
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
        counters,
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
