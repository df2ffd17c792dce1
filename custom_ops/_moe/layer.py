"""What the experts compute, in plain torch. The kernels are held to this.

A *pair* is one token's use of one expert: pair `t * k + j` is entry `[t, j]` of the ids.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp.custom_ops._quantized.formats import Packed, WeightFormat, linear_reference

MAX_EXPERTS = 4096  # kernels hold a number for each in their registers


class Layer(NamedTuple):
    w13: Packed  # [E, 2 * I, H]; with no format, floating values and nothing else
    w2: Packed  # [E, H, I]
    format: WeightFormat | None
    first_expert: int
    factor: float


class RealRows(NamedTuple):
    """The first `units * span` rows are real, and the rest are padding."""

    units: Tensor  # int32 [1], on the device
    span: int = 1


def uses_kernels(*tensors: Tensor) -> bool:
    """The kernels have no gradient, so autograd follows the references."""
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return has_kernels(tensors[0].device) and not needs_gradient


def reference(x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: RealRows | None = None) -> Tensor:
    """`[T, H]`, `[T, k]` twice -> `[T, H]`. Padded rows give zeros."""
    total = x.new_zeros(x.shape, dtype=torch.float32)
    count = len(x) if real is None else int(real.units) * real.span
    ids = ids[:count] - layer.first_expert
    tokens, slots = torch.where((ids >= 0) & (ids < len(layer.w13.values)))
    if len(tokens):
        owners, format = ids[tokens, slots], layer.format
        gate, up = _product(x[tokens], owners, layer.w13, format).chunk(2, dim=1)
        inner = F.silu(gate) * up
        down = _product(inner, owners, layer.w2, format)
        total = total.index_add(0, tokens, down * weights[tokens, slots, None].float())
    return (total * layer.factor).to(x.dtype)


def _product(rows: Tensor, owners: Tensor, weight: Packed, format: WeightFormat | None) -> Tensor:
    """Each of `[pairs, K]` times its owner's `[N, K]`, in float32."""
    values = weight.values
    result = rows.new_empty((len(rows), values.shape[1]), dtype=torch.float32)
    for expert in owners.unique().tolist():
        mine = owners == expert
        if format is None:
            result[mine] = F.linear(rows[mine].to(values.dtype), values[expert]).float()
        else:
            result[mine] = linear_reference(rows[mine], weight.of_expert(expert), format)
    return result
