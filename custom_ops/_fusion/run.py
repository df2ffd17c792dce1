"""Launch a fused layer's kernels with given tiles."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from graphcomp._compiler.launch import dependent_launch, launch, power_of_two
from graphcomp.custom_ops._fusion.input_kernel import input_kernel
from graphcomp.custom_ops._fusion.kernels import linear_kernel
from graphcomp.custom_ops._fusion.layer import Form, Operands, empty_outputs
from graphcomp.custom_ops._fusion.tiles import Tiles

_BAND = 16  # blocks of rows that pass over the weights together


def run(operands: Operands, form: Form, tiles: Tiles, outputs: list[Tensor] | None = None) -> list[Tensor]:
    x, weights, biases, gain, shift, residual, tables, scales, offsets, input_scale = operands
    (rows, depth), outputs = x.shape, outputs or empty_outputs(operands, form)
    groups = scales[0].shape[1] if scales else 1
    shared = {
        "K": depth,
        "SCHEME": form.scheme,
        "GROUP": depth // groups,
        "EPS": form.eps,
        "GAIN_OFFSET": form.gain_offset,
        "EARLY": form.early,
        "PDL": dependent_launch(x.device),
    }
    inner_norm = form.norm == "rms" and shift is None and tiles.rows == 1
    summary = None
    if (form.norm and not inner_norm) or (form.scheme and tiles.rows > 1):
        scheme = form.scheme if tiles.rows > 1 else ""  # one row is quantised where it is multiplied
        raw, x = x, x.new_empty((rows, depth), dtype=x.dtype if scheme in ("", "w8a16") else torch.int8)
        summary = x.new_empty((1 + groups, rows), dtype=torch.float32) if scheme else None
        width = power_of_two(depth)
        launch(
            input_kernel,
            (rows,),
            *(raw, gain, shift, input_scale, x, summary, rows),
            X_STRIDE=raw.stride(0),
            NORM=form.norm,
            BK=width,
            num_warps=min(16, max(1, width // 256)),
            **shared | {"SCHEME": scheme},
        )

    widths = [output.shape[1] for output in outputs]
    blocks = math.ceil(rows / tiles.rows)
    bands = math.ceil(blocks / _BAND) or 1
    count = sum(widths) // (tiles.columns * (2 if form.rotated else 1)) * math.ceil(blocks / bands)
    partials = arrivals = None
    if tiles.splits > 1:
        partials = x.new_empty(tiles.splits * count * 2 * tiles.columns * tiles.rows, dtype=torch.float32)
        arrivals = x.new_empty(count, dtype=torch.int64)
    launch(
        linear_kernel,
        (count, tiles.splits, bands),
        x,
        *(item for items in (weights, scales, offsets, biases, outputs) for item in _three(items)),
        gain if inner_norm else None,
        input_scale,
        summary,
        residual,
        *(tables if tables else (None,) * 4),
        partials,
        arrivals,
        rows,
        **dict(zip(("N0", "N1", "N2"), [*widths, 0, 0], strict=False)),
        **dict(zip(("STRIDE0", "STRIDE1", "STRIDE2"), _three(form.strides), strict=True)),
        X_STRIDE=x.stride(0) if rows > 1 else 0,
        RESIDUAL_STRIDE=residual.stride(0) if residual is not None and rows > 1 else 0,
        TABLE_STRIDES=(tables[0].stride(0) if rows > 1 else 0, tables[0].stride(1)) if tables else None,
        RMS=inner_norm,
        ACTIVATION=form.activation,
        GATED=form.gated,
        ROTATED=form.rotated,
        HEAD=form.head,
        INTERLEAVED=form.interleaved,
        BM=tiles.rows,
        BLOCKS=blocks > 1,
        BN=tiles.columns,
        BK=tiles.depth,
        LANES=tiles.lanes,
        SPLITS=tiles.splits,
        BURST=tiles.burst,
        WARPS=tiles.warps,
        STAGES=tiles.stages,
        AHEAD=tiles.ahead,
        TRIGGER=tiles.trigger,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **shared,
    )
    return outputs


def _three(items: Sequence) -> list:
    """The kernel always takes three parts, and never touches those of no width."""
    return [*items, items[0], items[0]][:3] if items else [None] * 3
