"""What the experts compute, in plain torch. The kernels are held to this.

A *pair* is one token's use of one expert: pair `t * k + j` is entry `[t, j]` of the ids.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._compiler.launch import has_kernels
from graphcomp.custom_ops._quantized.schemes import Packed, linear_reference

MAX_EXPERTS = 4096  # kernels hold a number for each in their registers


class Layer(NamedTuple):
    w13: Packed  # [E, 2 * I, H]; with no scheme, floating values and nothing else
    w2: Packed  # [E, H, I]
    scheme: str | None
    first_expert: int
    factor: float


class Real(NamedTuple):
    """The first `units * span` rows are real, and the rest are padding."""

    units: Tensor  # int32 [1], on the device
    span: int = 1


def uses_kernels(*tensors: Tensor) -> bool:
    """The kernels have no gradient, so autograd follows the references."""
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return has_kernels(tensors[0].device) and not needs_gradient


def reference(x: Tensor, weights: Tensor, ids: Tensor, layer: Layer, real: Real | None = None) -> Tensor:
    """`[T, H]`, `[T, k]` twice -> `[T, H]`. Padded rows give zeros."""
    total = x.new_zeros(x.shape, dtype=torch.float32)
    count = len(x) if real is None else int(real.units) * real.span
    ids = ids[:count] - layer.first_expert
    tokens, slots = torch.where((ids >= 0) & (ids < len(layer.w13.values)))
    if len(tokens):
        owners, scheme = ids[tokens, slots], layer.scheme
        gate, up = _product(x[tokens], owners, layer.w13, scheme).chunk(2, dim=1)
        inner = F.silu(gate) * up
        down = _product(inner, owners, layer.w2, scheme)
        total = total.index_add(0, tokens, down * weights[tokens, slots, None].float())
    return (total * layer.factor).to(x.dtype)


def _product(rows: Tensor, owners: Tensor, weight: Packed, scheme: str | None) -> Tensor:
    """Each of `[pairs, K]` times its owner's `[N, K]`, in float32."""
    values, scales, offsets, input_scale = weight
    result = rows.new_empty((len(rows), values.shape[1]), dtype=torch.float32)
    for expert in owners.unique().tolist():
        mine = owners == expert
        if scheme is None:
            result[mine] = F.linear(rows[mine].to(values.dtype), values[expert]).float()
        else:
            one = Packed(
                values[expert], scales[expert], None if offsets is None else offsets[expert], input_scale
            )
            result[mine] = linear_reference(rows[mine], one, scheme)
    return result
