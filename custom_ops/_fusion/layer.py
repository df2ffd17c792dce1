"""What a fused layer computes: its operands, its settings, and a reference in plain torch.

The prologue is the previous block's post-norm and residual, a norm, and the quantising of the input. Up to
four linear layers then read that one input, each with any low-rank adapter. The epilogue is a bias, then
an activation, a gate, a scale, a soft cap, a residual or RoPE.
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
    post_eps: float = 0.0  # these two are of the RMS norm in `skip + norm(x)`
    post_gain_offset: float = 0.0
    adapter_scales: tuple[float, ...] = ()  # for each weight, 0 where it has no adapter; or empty
    activation: str = ""
    gated: bool = False  # the two weights give one output: activation(first) * second
    unbiased: tuple[int, ...] = ()  # the weights that have no bias, where others have
    scale: float = 1.0  # of the first output
    cap: float = 0.0  # unless 0, the scaled result y becomes cap * tanh(y / cap)
    rotated: int = 0  # how many of the outputs, from the first, get RoPE
    head_size: int = 0
    unrotated: int = 0  # channels at the end of each head that RoPE leaves alone
    interleaved: bool = False  # RoPE pairs neighbouring channels, not the two halves
    prefetch: bool = False  # read `Operands.stored` early: no kernel in flight can write them

    @property
    def format(self) -> WeightFormat | None:
        return FORMATS.get(self.scheme)


class Operands(NamedTuple):
    x: Tensor  # [rows, K]
    weights: list[Tensor]  # [N, K] each, by rows or by columns; or the values of quantised weights
    biases: Sequence[Tensor] = ()  # [N], for each weight that has one
    gain: Tensor | None = None  # [K]
    shift: Tensor | None = None  # [K]
    residual: Tensor | None = None  # [rows, N]
    tables: Sequence[Tensor] = ()  # [rows or 1, pairs] each: cos and sin for each channel of a pair
    scales: Sequence[Tensor] = ()  # these three complete quantised weights, as in `Packed`
    offsets: Sequence[Tensor] = ()
    input_scale: Tensor | None = None
    skip: Tensor | None = None  # [rows, K]. The input is then `skip + norm(x)`, which is the last output too.
    post_gain: Tensor | None = None  # [K], of that norm
    downs: Sequence[Tensor] = ()  # [rank, K] and [N, rank], for each weight that has an adapter
    ups: Sequence[Tensor] = ()

    @property
    def stored(self) -> list[Tensor]:
        """What a kernel may read before its wait."""
        vectors = [vector for vector in (self.gain, self.shift, self.post_gain) if vector is not None]
        return [*self.weights, *self.scales, *self.offsets, *self.downs, *self.ups, *vectors]


def empty_outputs(operands: Operands, config: LayerConfig) -> list[Tensor]:
    x, widths = operands.x, [weight.shape[0] for weight in operands.weights]
    outputs = [
        x.new_empty_strided((x.shape[0], n), (stride, 1))
        for n, stride in zip(widths, config.strides, strict=False)
    ]
    return outputs if operands.skip is None else [*outputs, x.new_empty(x.shape)]


def normalise(
    x: Tensor, gain: Tensor | None, shift: Tensor | None, norm: str, eps: float, gain_offset: float
) -> Tensor:
    if norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    x = x if gain is None else x * (gain.to(x.dtype) + gain_offset)
    return x if shift is None else x + shift


def rotate(heads: Tensor, tables: Sequence[Tensor], interleaved: bool) -> Tensor:
    """RoPE on as many channels of `[rows, heads, head_size]` as the tables cover."""
    pairs, pairing = tables[0].shape[1], -1 if interleaved else -2
    a, b = heads[..., : 2 * pairs].unflatten(2, (pairs, 2) if interleaved else (2, pairs)).unbind(pairing)
    cos0, sin0, cos1, sin1 = (table[:, None] for table in tables)
    turned = torch.stack((a * cos0 - b * sin0, b * cos1 + a * sin1), pairing).flatten(2)
    return torch.cat((turned, heads[..., 2 * pairs :]), -1)


def reference(operands: Operands, config: LayerConfig) -> list[Tensor]:
    """The outputs, computed in float32."""
    x, offsets, sums = operands.x, operands.offsets, []
    wide = x.float()
    if operands.skip is not None:
        wide = normalise(wide, operands.post_gain, None, "rms", config.post_eps, config.post_gain_offset)
        wide = (operands.skip + wide).to(x.dtype).float()
        sums.append(wide)
    if config.norm:
        wide = normalise(wide, operands.gain, operands.shift, config.norm, config.eps, config.gain_offset)
    results, adapters, biases = [], zip(operands.downs, operands.ups, strict=True), iter(operands.biases)
    for i, weight in enumerate(operands.weights):
        if config.format:
            packed = Packed(weight, operands.scales[i], offsets[i] if offsets else None, operands.input_scale)
            result = linear_reference(wide.to(x.dtype), packed, config.format)
        else:
            result = F.linear(wide, weight.float())
        if config.adapter_scales and config.adapter_scales[i]:
            down, up = next(adapters)
            result = result + wide @ down.float().T @ up.float().T * config.adapter_scales[i]
        results.append(result + next(biases) if operands.biases and i not in config.unbiased else result)
    if config.activation:
        results[0] = ACTIVATIONS[config.activation](results[0])
    if config.gated:
        results = [results[0] * results[1]]
    results[0] = results[0] * config.scale
    if config.cap:
        results[0] = config.cap * torch.tanh(results[0] / config.cap)
    if operands.residual is not None:
        results[0] = results[0] + operands.residual
    for index in range(config.rotated):
        heads = results[index].unflatten(1, (-1, config.head_size))
        results[index] = rotate(heads, operands.tables, config.interleaved).flatten(1)
    outputs = empty_outputs(operands, config)
    return [out.copy_(result) for out, result in zip(outputs, results + sums, strict=True)]
