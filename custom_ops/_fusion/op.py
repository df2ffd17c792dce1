"""The private ops that stand for fused kernels in a compiled piece, and the kernels' entry from torch."""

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
from graphcomp.custom_ops._attention.dense import op as dense
from graphcomp.custom_ops._fusion import heads
from graphcomp.custom_ops._fusion.heads import HeadsConfig, HeadsOperands
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands, empty_outputs
from graphcomp.custom_ops._quantized import linear
from graphcomp.custom_ops._quantized.formats import FORMATS, Packed


def encode(config: LayerConfig | HeadsConfig) -> str:
    """As text, since an op's schema has no type for a record."""
    return json.dumps(dataclasses.asdict(config))


@functools.cache
def _decode(kind: Any, text: str) -> Any:
    fields = json.loads(text).items()
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields})


def _parse(args: tuple[Any, ...]) -> tuple[Operands, LayerConfig]:
    return Operands(*args[:-1]), _decode(LayerConfig, args[-1])


def _parse_heads(args: tuple[Any, ...]) -> tuple[HeadsOperands, HeadsConfig]:
    return HeadsOperands(*args[:-1]), _decode(HeadsConfig, args[-1])


def compute(operands: Operands, config: LayerConfig) -> list[Tensor]:
    from graphcomp.custom_ops._fusion.kernels import run  # it loads Triton

    return run.run(operands, config, tiles.choose(tiles.Shape.of(operands, config)))


def _compute_heads(*args: Any) -> list[Tensor]:
    from graphcomp.custom_ops._fusion.kernels.heads import run

    return run(*_parse_heads(args))


def _compute_linear(*args: Any) -> list[Tensor]:
    return compute(*_parse(args))


def compile_ahead(target: Any, *args: Any) -> None:
    """Start compiling an op's kernels for these fake operands, while the compiler goes on to other pieces."""
    if not interpreted():
        with binaries.compiling_ahead():
            _KERNELS[target](*args)


def quantized_linear(x: Tensor, *args: Any) -> Tensor:
    """A `QuantizedLinear` on a GPU, where no compiler has fused it: a fused layer with nothing around it."""
    values, scales, offsets, input_scale, bias, scheme = args
    stored = [tensor for tensor in (values, scales, offsets) if tensor is not None]
    obstacle = tiles.quantized_obstacle(stored, FORMATS[scheme])
    if has_kernels(x.device) and not obstacle:
        if len(x) > tiles.most_rows(x.device, x.dtype, FORMATS[scheme]):
            from graphcomp.custom_ops._fusion.kernels import unpacked  # it loads Triton

            return unpacked.linear(x, Packed(values, scales, offsets, None), FORMATS[scheme], bias)
        biases = [] if bias is None else [bias.contiguous()]
        operands = Operands(
            x.contiguous(), [values], biases, scales=[scales], offsets=stored[2:], input_scale=input_scale
        )
        return compute(operands, LayerConfig(strides=(len(values),), scheme=scheme))[0]
    if has_kernels(x.device):
        warnings.warn(
            f"A {scheme} layer of {x.shape[1]} -> {len(values)} channels runs through the slow "
            f"reference, because {obstacle}. Leave it floating.",
            GraphcompWarning,
            stacklevel=1,
        )
    return linear.reference(x, *args)


_library = torch.library.Library("graphcomp", "FRAGMENT")
_library.define(
    "_fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, Tensor? gain, Tensor? shift, "
    "Tensor? residual, Tensor[] tables, Tensor[] scales, Tensor[] offsets, Tensor? input_scale, "
    "Tensor? skip, Tensor? post_gain, Tensor[] downs, Tensor[] ups, str config) -> Tensor[]"
)
_library.define(
    "_fused_heads(Tensor[] inputs, Tensor[] gains, Tensor[] shifts, Tensor[] tables, str config) -> Tensor[]"
)
_library.impl("_fused_heads", _compute_heads, "CompositeExplicitAutograd")
_library.impl("_fused_heads", lambda *args: heads.empty_outputs(*_parse_heads(args)), "Meta")
_library.impl("_fused_linear", _compute_linear, "CompositeExplicitAutograd")
_library.impl("_fused_linear", lambda *args: empty_outputs(*_parse(args)), "Meta")
_library.impl("_quantized_linear", quantized_linear, "CUDA")
fused_linear = torch.ops.graphcomp._fused_linear.default
fused_heads = torch.ops.graphcomp._fused_heads.default
_KERNELS: dict[Any, Any] = {fused_linear: _compute_linear, fused_heads: _compute_heads, **dense.KERNELS}
