"""What a fused layer computes: its operands, its settings, and a reference in plain torch.

The prologue is a norm and the quantising of the input. Up to three linear layers then read that one input.
The epilogue is a bias, then an activation, a gate, a residual or RoPE.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp.custom_ops._quantized.formats import FORMATS, Packed, WeightFormat, linear_reference

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda value: F.gelu(value, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """A fused layer's settings. The kernel gets them whole, as a compile-time constant."""

    strides: tuple[int, ...]  # between the rows of each output
    scheme: str = ""  # the name of the weights' format, if they are quantised
    norm: str = ""  # "rms" or "layer"
    eps: float = 0.0
    gain_offset: float = 0.0  # 1 where the norm multiplies by `1 + gain`
    activation: str = ""
    gated: bool = False  # the two weights give one output: activation(first) * second
    rotated: int = 0  # how many of the outputs, from the first, get RoPE
    head_size: int = 0
    interleaved: bool = False  # RoPE pairs channels (2i, 2i + 1), not (i, i + head / 2)
    prefetch: bool = False  # read the weights, gain and shift early: no kernel in flight can write them

    @property
    def format(self) -> WeightFormat | None:
        return FORMATS.get(self.scheme)


class Operands(NamedTuple):
    x: Tensor  # [rows, K]
    weights: list[Tensor]  # [N, K] each, or the values of quantised weights
    biases: Sequence[Tensor] = ()  # [N] each, or none at all
    gain: Tensor | None = None  # [K]
    shift: Tensor | None = None  # [K]
    residual: Tensor | None = None  # [rows, N]
    tables: Sequence[Tensor] = ()  # [rows, head_size / 2] each: cos and sin for each channel of a pair
    scales: Sequence[Tensor] = ()  # these three complete quantised weights, as in `Packed`
    offsets: Sequence[Tensor] = ()
    input_scale: Tensor | None = None


def empty_outputs(operands: Operands, config: LayerConfig) -> list[Tensor]:
    x, widths = operands.x, [weight.shape[0] for weight in operands.weights]
    return [
        x.new_empty_strided((x.shape[0], n), (stride, 1))
        for n, stride in zip(widths, config.strides, strict=False)
    ]


def normalise(
    x: Tensor, gain: Tensor | None, shift: Tensor | None, norm: str, eps: float, gain_offset: float
) -> Tensor:
    if norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    x = x if gain is None else x * (gain.to(x.dtype) + gain_offset)
    return x if shift is None else x + shift


def reference(operands: Operands, config: LayerConfig) -> list[Tensor]:
    """The outputs, computed in float32."""
    x, weights, biases, gain, shift, residual, tables, scales, offsets, input_scale = operands
    wide = x.float()
    if config.norm:
        wide = normalise(wide, gain, shift, config.norm, config.eps, config.gain_offset)
    results = []
    for i, weight in enumerate(weights):
        if config.format:
            packed = Packed(weight, scales[i], offsets[i] if offsets else None, input_scale)
            result = linear_reference(wide.to(x.dtype), packed, config.format)
        else:
            result = F.linear(wide, weight.float())
        results.append(result + biases[i] if biases else result)
    if config.activation:
        results[0] = ACTIVATIONS[config.activation](results[0])
    if config.gated:
        results = [results[0] * results[1]]
    if residual is not None:
        results[0] = results[0] + residual
    for index in range(config.rotated):
        pairing, half = -1 if config.interleaved else -2, config.head_size // 2
        pairs = results[index].unflatten(1, (-1, half, 2) if config.interleaved else (-1, 2, half))
        a, b = pairs.unbind(pairing)
        cos0, sin0, cos1, sin1 = (table[:, None] for table in tables)
        results[index] = torch.stack((a * cos0 - b * sin0, b * cos1 + a * sin1), pairing).flatten(1)
    return [out.copy_(result) for out, result in zip(empty_outputs(operands, config), results, strict=True)]
