"""The private op that stands for a fused layer in a compiled piece."""

import dataclasses
import functools
import json
from typing import Any

import torch
from torch import Tensor

from graphcomp._compiler import binaries
from graphcomp._compiler.launch import interpreted
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands, empty_outputs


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


_library = torch.library.Library("graphcomp", "FRAGMENT")
_library.define(
    "_fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? gain, Tensor? shift, "
    "Tensor? residual, Tensor[] tables, Tensor[] scales, Tensor[] offsets, Tensor? input_scale, "
    "str config) -> Tensor[]"
)
_library.impl("_fused_linear", lambda *args: compute(*_parse(args)), "CompositeExplicitAutograd")
_library.impl("_fused_linear", lambda *args: empty_outputs(*_parse(args)), "Meta")
fused_linear = torch.ops.graphcomp._fused_linear.default
