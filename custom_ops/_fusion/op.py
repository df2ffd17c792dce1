"""The private op that stands for a fused layer in a compiled piece, and the pass that puts it there."""

import dataclasses
import functools
import json
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._compiler.launch import has_kernels, interpreted
from graphcomp._compiler.program import Piece
from graphcomp.custom_ops._fusion import tiles
from graphcomp.custom_ops._fusion.layer import Form, Operands, empty_outputs


class Fusion:
    """What the compiler sees of fusion."""

    def applies(self, device: torch.device) -> bool:
        return has_kernels(device) or (device.type == "cpu" and interpreted())

    def rules_out(self, piece: Piece, sizes: tuple[int, ...]) -> str | None:
        if "_quantized_linear.default(" in piece.code.source:
            return None
        if "mm.default(" not in piece.code.source:
            return "True"
        is_gpu = any(spec.device.type == "cuda" for spec in piece.inputs)
        return f"s[0] > {tiles.MAX_ROWS}" if is_gpu and sizes[0] > tiles.MAX_ROWS else None

    def rewrite(
        self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: tuple[int, ...]
    ) -> Counter[str]:
        from graphcomp.custom_ops._fusion.rewrite import rewrite  # it loads sympy

        return rewrite(module, piece, symbols, sizes)


def encode(form: Form) -> str:
    return json.dumps(dataclasses.asdict(form))


@functools.cache
def _decode(text: str) -> Form:
    fields = json.loads(text)
    return Form(**fields | {"strides": tuple(fields["strides"])})


def compute(operands: Operands, form: Form) -> list[Tensor]:
    from graphcomp.custom_ops._fusion import run, tuning  # these load Triton

    return run.run(operands, form, tuning.tiles_for(operands, form))


def compile_ahead(*args: Any) -> None:
    """Start compiling the kernels for these fake operands, while the compiler goes on to other pieces."""
    from graphcomp._compiler import binaries
    from graphcomp.custom_ops._fusion import run

    operands, form = Operands(*args[:-1]), _decode(args[-1])
    if not interpreted():
        with binaries.compiling_ahead():
            run.run(operands, form, tiles.choose(tiles.Shape.of(operands, form)))


_library = torch.library.Library("graphcomp", "FRAGMENT")
_library.define(
    "_fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? gain, Tensor? shift, "
    "Tensor? residual, Tensor[] tables, Tensor[] scales, Tensor[] offsets, Tensor? input_scale, "
    "str form) -> Tensor[]"
)
_library.impl(
    "_fused_linear",
    lambda *args: compute(Operands(*args[:-1]), _decode(args[-1])),
    "CompositeExplicitAutograd",
)
_library.impl("_fused_linear", lambda *args: empty_outputs(Operands(*args[:-1]), _decode(args[-1])), "Meta")
fused_linear = torch.ops.graphcomp._fused_linear.default
