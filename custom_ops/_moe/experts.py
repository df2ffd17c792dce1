"""The experts of one layer, and the ops that stand for experts in a trace.

The weights are arguments of the ops, so the pieces of equal layers compare equal.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp._split_op import inlined, split_op
from graphcomp.custom_ops._checks import FLOATS, positive_number, whole_number
from graphcomp.custom_ops._gradients import without_gradient
from graphcomp.custom_ops._moe import padding
from graphcomp.custom_ops._moe.layer import (
    MAX_EXPERTS,
    Layer,
    can_inline,
    linear_of_pairs,
    reference,
    uses_kernels,
)
from graphcomp.custom_ops._quantized.formats import Packed, check_device, format_named
from graphcomp.custom_ops._quantized.weight import QuantizedWeight

EXPERTS, EXPERT_LINEAR = "graphcomp::experts", "graphcomp::expert_linear"

_NO_GRADIENT = "Quantised experts have no gradient. Train floating ones, and quantise them afterwards."


class Experts(nn.Module):
    """Gated SiLU feed-forward networks, of which each token uses a few. The weights start uninitialised.

    Args:
        experts: E, how many this module holds.
        hidden_size: H, the channels of a token.
        intermediate_size: I, the channels inside an expert.
        first_expert: The id of the first one held. Ids of experts held elsewhere count as -1.
        routed_scaling_factor: Multiplies the result.
        scheme: Makes each weight a `QuantizedWeight`, with `group_size` and `static_input`.

    Attributes:
        w13: `[E, 2 * I, H]`: each expert's gate rows, then its up rows.
        w2: `[E, H, I]`.
    """

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        first_expert: int = 0,
        routed_scaling_factor: float = 1.0,
        scheme: str | None = None,
        group_size: int | None = None,
        static_input: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.experts = whole_number("experts", experts)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.intermediate_size = whole_number("intermediate_size", intermediate_size)
        self.first_expert = whole_number("first_expert", first_expert, least=0)
        self.routed_scaling_factor = positive_number("routed_scaling_factor", routed_scaling_factor)
        if experts > MAX_EXPERTS:
            raise GraphcompError(
                f"A layer may have at most {MAX_EXPERTS} experts, got {experts}. "
                "Add up several Experts, each with its own first_expert."
            )
        if scheme is None and (group_size is not None or static_input):
            raise GraphcompError("group_size and static_input describe quantised weights. Pass a scheme too.")
        if scheme is not None and (hidden_size % 64 or intermediate_size % 64):
            raise GraphcompError(
                f"Quantised experts need sizes that are multiples of 64, got {hidden_size} and "
                f"{intermediate_size} channels. Leave these weights floating."
            )

        def weight(*shape: int) -> nn.Parameter | QuantizedWeight:
            if scheme is None:
                return nn.Parameter(torch.empty(shape, device=device, dtype=dtype), requires_grad=False)
            return QuantizedWeight(
                shape, scheme, group_size=group_size, static_input=static_input, device=device
            )

        self.w13 = weight(experts, 2 * intermediate_size, hidden_size)
        self.w2 = weight(experts, hidden_size, intermediate_size)

    @property
    def scheme(self) -> str | None:
        return self.w13.scheme if isinstance(self.w13, QuantizedWeight) else None

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Take `[tokens, H]`, and `[tokens, k]` twice; return `[tokens, H]`. Id -1 contributes nothing."""
        layer = _tensors(self.w13), _tensors(self.w2), self.scheme, self.first_expert
        arguments = x, topk_weights, topk_ids, padding.traced_real_rows(x), *layer, self.routed_scaling_factor
        if self.scheme is None or not torch.is_grad_enabled():
            return _experts(*arguments)
        output = x.new_empty(x.shape)
        without_gradient(_NO_GRADIENT, lambda: output.copy_(_experts(*arguments)), output, x, topk_weights)
        return output

    def extra_repr(self) -> str:
        return (
            f"{self.experts}, {self.hidden_size}, {self.intermediate_size}, first_expert={self.first_expert}"
        )


def _tensors(weight: Tensor | QuantizedWeight) -> list[Tensor | None]:
    return [weight, None, None, None] if isinstance(weight, Tensor) else list(weight.packed)


def _run(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    real: Tensor | None,
    w13: list[Tensor | None],
    w2: list[Tensor | None],
    scheme: str | None,
    first_expert: int,
    factor: float,
) -> Tensor:
    layer = checked_layer(x, weights, ids, w13, w2, scheme, first_expert, factor)
    real = padding.real_rows(len(x), x.device) if real is None else real
    if not ids.numel():
        return x.new_zeros(x.shape)
    if not uses_kernels(x, weights, layer.w13.values, layer.w2.values):
        return reference(x, weights, ids, layer, real)
    from graphcomp.custom_ops._moe import run  # it loads Triton

    return run.experts(x, weights, ids, layer, real)


def checked_layer(
    x: Tensor, weights: Tensor, ids: Tensor, w13: Any, w2: Any, scheme: str | None, first: int, factor: float
) -> Layer:
    """The kernels trust every shape, and no id."""
    format = None if scheme is None else format_named(scheme)
    layer = Layer(Packed._make(w13), Packed._make(w2), format, first, factor)
    w13, w2 = layer.w13.values, layer.w2.values
    if x.dim() != 2 or x.shape[1] != w2.shape[1] or x.dtype not in FLOATS:
        raise GraphcompError(
            f"These experts take [tokens, {w2.shape[1]}] in bfloat16, float16 or float32, "
            f"got {list(x.shape)} in {x.dtype}."
        )
    if ids.dim() != 2 or ids.shape != weights.shape or ids.shape[0] != x.shape[0]:
        raise GraphcompError(
            f"topk_weights and topk_ids must both be [{len(x)}, k], "
            f"got {list(weights.shape)} and {list(ids.shape)}."
        )
    if weights.dtype not in FLOATS or ids.dtype not in (torch.int32, torch.int64):
        raise GraphcompError(
            f"Experts take floating topk_weights, then int32 or int64 topk_ids, "
            f"got {weights.dtype} and {ids.dtype}."
        )
    if not x.device == weights.device == ids.device == w13.device == w2.device:
        raise GraphcompError(
            f"The experts are on {w13.device}, but got x on {x.device}, topk_weights on {weights.device} "
            f"and topk_ids on {ids.device}. Move them to one device."
        )
    if layer.format is not None and not (w13.is_contiguous() and w2.is_contiguous()):
        raise GraphcompError(
            f"Quantised experts must be contiguous, got strides {w13.stride()} and {w2.stride()}. "
            "Fill them with copy_."
        )
    if layer.format is not None:
        check_device(layer.format, x.device)
    elif not x.dtype == w13.dtype == w2.dtype:
        raise GraphcompError(f"The experts are {w13.dtype}, but got x as {x.dtype}. Convert one of them.")
    elif w13.shape != (w2.shape[0], 2 * w2.shape[2], w2.shape[1]):
        raise GraphcompError(
            f"w13 must be [E, 2 * I, H] and w2 [E, H, I], got {list(w13.shape)} and {list(w2.shape)}."
        )
    return layer


def _empty(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _check_product(x: Tensor, ids: Tensor, weight: Tensor, bias: Any, weights: Any) -> None:
    fits = x.shape[1] == weight.shape[2] and (bias is None or bias.shape == weight.shape[:2])
    if not fits or x.dtype != weight.dtype or (weights is not None and weights.shape != ids.shape):
        raise GraphcompError(
            f"Experts of {list(weight.shape)} in {weight.dtype} do not fit their bias, their routing, or "
            f"rows of {x.shape[1]} channels in {x.dtype}."
        )


def _empty_product(x: Tensor, ids: Tensor, real: Any, weight: Tensor, bias: Any, weights: Any) -> Tensor:
    _check_product(x, ids, weight, bias, weights)  # fusion trusts what was traced
    return x.new_empty((ids.numel() if weights is None else ids.shape[0], weight.shape[1]))


@split_op(EXPERT_LINEAR, fake=_empty_product, capturable=padding.Hooks())
def expert_linear(
    x: Tensor, ids: Tensor, real: Tensor | None, weight: Tensor, bias: Tensor | None, weights: Tensor | None
) -> Tensor:
    """One of the experts' two products, for a model that has its own code between them.

    Args:
        x: `[tokens, K]`, or a row for each pair, `[tokens * k, K]`.
        ids: `[tokens, k]`. A pair whose id is out of range gives zeros.
        real: From `traced_real_rows`.
        weight: `[E, N, K]`, with any strides.
        bias: `[E, N]`.
        weights: `[tokens, k]`. They turn a row for each pair into a weighted sum for each token.
    """
    real = padding.real_rows(len(ids), x.device) if real is None else real
    _check_product(x, ids, weight, bias, weights)
    if not ids.numel():
        return _empty_product(x, ids, real, weight, bias, weights).zero_()
    if not uses_kernels(x, weight, bias, weights):
        return linear_of_pairs(x, ids, real, weight, bias, weights)
    from graphcomp.custom_ops._moe import run  # it loads Triton

    return run.expert_linear(x, ids, real, weight, bias, weights)


_experts = split_op(EXPERTS, fake=_empty, capturable=padding.Hooks())(_run)
inlined[EXPERTS] = inlined[EXPERT_LINEAR] = can_inline
