"""The private op that stands for a fused layer in a compiled piece, and the kernels' entry from torch."""

import dataclasses
import functools
import json
import warnings
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen import binaries
from graphcomp._codegen.launch import has_kernels, interpreted
from graphcomp._errors import GraphcompWarning
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands, empty_outputs
from graphcomp.custom_ops._quantized import linear
from graphcomp.custom_ops._quantized.formats import FORMATS


def encode(config: LayerConfig) -> str:
    """As text, since an op's schema has no type for a record."""
    return json.dumps(dataclasses.asdict(config))


@functools.cache
def _decode(text: str) -> LayerConfig:
    fields = json.loads(text)
    return LayerConfig(**fields | {"strides": tuple(fields["strides"])})


def _parse(args: tuple[Any, ...]) -> tuple[Operands, LayerConfig]:
    return Operands(*args[:-1]), _decode(args[-1])


def compute(operands: Operands, config: LayerConfig) -> list[Tensor]:
    from graphcomp.custom_ops._fusion.kernels import run  # it loads Triton

    return run.run(operands, config, tiles.choose(tiles.Shape.of(operands, config)))


def compile_ahead(*args: Any) -> None:
    """Start compiling the kernels for these fake operands, while the compiler goes on to other pieces."""
    if not interpreted():
        with binaries.compiling_ahead():
            compute(*_parse(args))


def quantized_linear(x: Tensor, *args: Any) -> Tensor:
    """A `QuantizedLinear` on a GPU, where no compiler has fused it: a fused layer with nothing around it."""
    values, scales, offsets, input_scale, bias, scheme = args
    stored = [tensor for tensor in (values, scales, offsets) if tensor is not None]
    if has_kernels(x.device) and tiles.fits_quantized(stored, FORMATS[scheme]):
        biases = [] if bias is None else [bias.contiguous()]
        operands = Operands(
            x.contiguous(), [values], biases, scales=[scales], offsets=stored[2:], input_scale=input_scale
        )
        return compute(operands, LayerConfig(strides=(len(values),), scheme=scheme))[0]
    if has_kernels(x.device):
        warnings.warn(
            f"A {scheme} layer of {x.shape[1]} -> {len(values)} channels runs through the slow "
            f"reference. The kernels take up to {tiles.MAX_QUANTIZED_DEPTH} inputs in multiples of "
            f"{tiles.DEPTH_STEP}, and outputs in multiples of {tiles.COLUMN_STEP}. Leave it floating.",
            GraphcompWarning,
            stacklevel=1,
        )
    return linear.reference(x, *args)


_library = torch.library.Library("graphcomp", "FRAGMENT")
_library.define(
    "_fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? gain, Tensor? shift, "
    "Tensor? residual, Tensor[] tables, Tensor[] scales, Tensor[] offsets, Tensor? input_scale, "
    "str config) -> Tensor[]"
)
_library.impl("_fused_linear", lambda *args: compute(*_parse(args)), "CompositeExplicitAutograd")
_library.impl("_fused_linear", lambda *args: empty_outputs(*_parse(args)), "Meta")
_library.impl("_quantized_linear", quantized_linear, "CUDA")
fused_linear = torch.ops.graphcomp._fused_linear.default
