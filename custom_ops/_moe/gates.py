"""What an expert does between its two products, and how to tell that from a function's results."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp.custom_ops._fusion.layer import ACTIVATIONS

_ACTIVATIONS = ACTIVATIONS | {"relu2": lambda value: F.relu(value).square()}
_TOLERANCE = 1e-6  # some gates compute in float32, whatever they are given
_FAR_NEGATIVE = -1e3  # below this every activation is exactly zero, however it is spelled
_HUGE = 1e30
_SAMPLES = 4096


@dataclass(frozen=True, kw_only=True)
class Gate:
    """`activation(gate) * (up + up_offset)`. The kernels get it whole, as a compile-time constant."""

    activation: str = "silu"
    has_up: bool = True  # if not, the first product gives only the activation's input
    interleaved: bool = False  # gate and up channels alternate; otherwise all gates come first
    slope: float = 1.0  # "silu" is `gate * sigmoid(slope * gate)`
    limit: float = 0.0  # if set, gate is at most this, and up at most this in size
    limits_activation: bool = False  # the gate's limit applies after the activation
    up_offset: float = 0.0

    def split(self, both: Tensor) -> tuple[Tensor, Tensor]:
        if not self.has_up:
            return both, torch.ones_like(both)
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
        if self.limit:
            gate = gate if self.limits_activation else gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        return gate, up

    def apply(self, both: Tensor) -> Tensor:
        """`[pairs, 2 * I]`, or `[pairs, I]` with no up -> `[pairs, I]`."""
        gate, up = self.split(both)
        gate = _ACTIVATIONS[self.activation](gate * self.slope) / self.slope
        return (gate.clamp(max=self.limit) if self.limits_activation else gate) * (up + self.up_offset)


def recognise(function: Callable[[Tensor], Tensor], width: int) -> Gate | None:
    """The gate that `function` computes, if any. It is given float64 `[rows, width]` on the CPU."""
    numbers = _at_every_scale(math.ceil(_SAMPLES / width), width)
    result = function(numbers.clone())
    for gate in _candidates(function, width, has_up=result.shape[-1] != width):
        expected, (x, up) = gate.apply(numbers), gate.split(numbers)
        # Errors are measured against the input too, since `1 + tanh(u)` cancels in the negative tail.
        x = x.clamp(max=gate.limit) if gate.limit else x
        scale = expected.abs() + x.abs() * (x > _FAR_NEGATIVE) * (up.abs() + abs(gate.up_offset))
        if result.shape == expected.shape and ((result - expected).abs() <= _TOLERANCE * scale).all():
            return gate
    return None


def _candidates(function: Callable[[Tensor], Tensor], width: int, has_up: bool) -> Iterator[Gate]:
    """The constants are read off three results, in each of which the gate is 1."""
    if not has_up:
        yield from (Gate(activation=name, has_up=False) for name in _ACTIVATIONS)
        return
    for interleaved in (False, True) if width % 2 == 0 else ():
        probes = torch.ones((3, width), dtype=torch.float64, device="cpu")
        Gate(interleaved=interleaved).split(probes)[1][:] = probes.new_tensor([[0], [0.5], [_HUGE]])
        at_zero, at_half, at_most = function(probes)[:, 0].double()
        activated = 2 * (at_half - at_zero)
        offset, slope = _rounded(at_zero / activated), _rounded(activated.logit())
        limit = _rounded((at_most - at_zero) / activated)
        limit = limit if 0 < limit < _HUGE / 2 else 0.0
        forms = [(name, 1.0) for name in _ACTIVATIONS] + [("silu", slope)] * (0 < slope < math.inf)
        for (name, slope), is_after in itertools.product(forms, (False, True) if limit else (False,)):
            yield Gate(
                activation=name,
                interleaved=interleaved,
                slope=slope,
                limit=limit,
                limits_activation=is_after,
                up_offset=offset,
            )


def _rounded(number: Tensor) -> float:
    return float(f"{number.item():.5g}")


def _at_every_scale(*shape: int) -> Tensor:
    """Mostly numbers such as a model has, but also zeros, and sizes from 1e-12 to 1e12."""
    generator = torch.Generator().manual_seed(0)
    numbers, spread, kind = torch.randn((3, *shape), dtype=torch.float64, device="cpu", generator=generator)
    return numbers * 10 ** torch.where(kind > 0.5, 12 * spread.erf(), spread) * (kind > -1.5)
