"""What the experts compute, in plain torch. The kernels are held to this.

A *pair* is one token's use of one expert: pair `t * k + j` is entry `[t, j]` of the ids.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._quantized.formats import Packed, WeightFormat, linear_reference

MAX_EXPERTS = 4096  # kernels hold a number for each in their registers


class Layer(NamedTuple):
    w13: Packed  # [E, 2 * I, H]; with no format, floating values of any strides and nothing else
    w2: Packed  # [E, H, I]
    format: WeightFormat | None
    first_expert: int
    factor: float
    gate: Gate = Gate()
    bias13: Tensor | None = None  # [E, 2 * I]
    bias2: Tensor | None = None  # [E, H]


class Addends(NamedTuple):
    """What is added to the experts' sum: `residual + sigmoid(x @ shared_gate.T) * shared @ shared_down.T`."""

    residual: Tensor | None = None  # [T, H]
    shared: Tensor | None = None  # [T, S]: the activations of an expert that every token uses
    shared_down: Tensor | None = None  # [H, S]; without it, `shared` is that expert's result
    shared_gate: Tensor | None = None  # [1, H]

    def shared_result(self) -> Tensor | None:
        if self.shared is None or self.shared_down is None:
            return self.shared
        return F.linear(self.shared, self.shared_down)

    def reference(self, x: Tensor) -> Tensor | float:
        shared = self.shared_result()
        total = 0.0 if shared is None else shared.float()
        if self.shared_gate is not None:
            total = total * F.linear(x, self.shared_gate).float().sigmoid()
        return total if self.residual is None else total + self.residual.float()


NOTHING = Addends()


def uses_kernels(*tensors: Tensor | None) -> bool:
    """The kernels have no gradient, so autograd follows the references."""
    given = [tensor for tensor in tensors if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    return has_kernels(given[0].device) and not needs_gradient


def can_inline(device: torch.device) -> bool:
    """Whether the ops can be recorded with the code around them. A reference reads ids on the host."""
    return device.type == "cpu" or has_kernels(device)


def reference(
    x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: Tensor | None, addends: Addends = NOTHING
) -> Tensor:
    """`[T, H]`, `[T, k]` twice -> `[T, H]`. Only the first `real` rows use any expert."""
    pairs, owners = _live_pairs(ids - layer.first_expert, len(layer.w13.values), real)
    tokens = pairs // ids.shape[1]
    inner = layer.gate.apply(_product(x[tokens], owners, layer.w13, layer.bias13, layer.format))
    results = _product(inner, owners, layer.w2, layer.bias2, layer.format)
    return (_weighted_sum(results, pairs, weights) * layer.factor + addends.reference(x)).to(x.dtype)


def linear_of_pairs(
    x: Tensor, ids: Tensor, real: Tensor | None, weight: Tensor, bias: Tensor | None, weights: Tensor | None
) -> Tensor:
    """The reference of `expert_linear`."""
    pairs, owners = _live_pairs(ids, len(weight), real)
    rows = x[pairs // (ids.numel() // len(x))]
    results = _product(rows, owners, floating(weight), bias, None)
    if weights is not None:
        return _weighted_sum(results, pairs, weights).to(x.dtype)
    return x.new_zeros((ids.numel(), weight.shape[1])).index_copy(0, pairs, results.to(x.dtype))


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def floating(weight: Tensor) -> Packed:
    return Packed(weight, None, None, None)  # type: ignore[arg-type]


def _live_pairs(ids: Tensor, held: int, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The pairs of real tokens and of experts that are held, and those experts."""
    ids = ids[: None if real is None else int(real)].flatten()
    (pairs,) = torch.where((ids >= 0) & (ids < held))
    return pairs, ids[pairs]


def _product(
    rows: Tensor, owners: Tensor, weight: Packed, bias: Tensor | None, format: WeightFormat | None
) -> Tensor:
    """Each of `[pairs, K]` times its owner's `[N, K]`, in float32."""
    values = weight.values
    result = rows.new_empty((len(rows), values.shape[1]), dtype=torch.float32)
    for expert in owners.unique().tolist():
        mine = owners == expert
        if format is None:
            result[mine] = F.linear(rows[mine].to(values.dtype), values[expert]).float()
        else:
            result[mine] = linear_reference(rows[mine], weight.part(expert), format)
    return result if bias is None else result + bias[owners]


def _weighted_sum(results: Tensor, pairs: Tensor, weights: Tensor) -> Tensor:
    total = results.new_zeros((len(weights), results.shape[1]))
    return total.index_add(0, pairs // weights.shape[1], results * weights.flatten()[pairs, None].float())
