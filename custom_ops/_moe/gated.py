"""Quantised experts with any gate that the kernels know, and with biases, as one split op.

Floating experts of that kind are two products with the model's own gate between them. Quantised ones cannot
be, since the kernels may round the gate's result.
"""

import dataclasses
import functools
import json
from typing import Any

from torch import Tensor

from graphcomp._split_op import inlined, split_op
from graphcomp.custom_ops._moe import experts, padding
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._moe.layer import can_inline, contiguous, reference, uses_kernels
from graphcomp.custom_ops._quantized.weight import QuantizedWeight

GATED_EXPERTS = "graphcomp::experts_with_gate"  # fusion finds mixtures by how their ops' names begin


def encode(gate: Gate) -> str:
    """As text, since an op's schema has no type for a record."""
    return json.dumps(dataclasses.asdict(gate))


@functools.cache
def decode(text: str) -> Gate:
    return Gate(**json.loads(text))


_PLAIN = encode(Gate())


def quantized_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    w13: QuantizedWeight,
    w2: QuantizedWeight,
    biases: list[Tensor | None],
    gate: str,
) -> Tensor:
    """`[tokens, H]`, and `[tokens, k]` twice -> `[tokens, H]`. The gate comes from `encode`."""
    shared = x, weights, ids, padding.traced_real_rows(x), list(w13.packed), list(w2.packed), w13.scheme
    if gate == _PLAIN and biases[0] is None and biases[1] is None:
        return experts._experts(*shared, 0, 1.0)
    return _gated_experts(*shared, biases, gate)


def _empty(x: Tensor, weights: Tensor, ids: Tensor, real: Any, *stored: Any) -> Tensor:
    w13, w2, scheme, *_ = stored
    experts.checked_layer(x, weights, ids, w13, w2, scheme, 0, 1.0)  # fusion trusts what was traced
    return x.new_empty(x.shape)


@split_op(GATED_EXPERTS, fake=_empty, capturable=padding.Hooks())
def _gated_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    real: Tensor | None,
    w13: list[Tensor | None],
    w2: list[Tensor | None],
    scheme: str,
    biases: list[Tensor | None],
    gate: str,
) -> Tensor:
    layer = experts.checked_layer(x, weights, ids, w13, w2, scheme, 0, 1.0)
    layer = layer._replace(gate=decode(gate), bias13=contiguous(biases[0]), bias2=contiguous(biases[1]))
    real = padding.real_rows(len(x), x.device) if real is None else real
    if not ids.numel():
        return x.new_zeros(x.shape)
    if not uses_kernels(x, weights, *biases):
        return reference(x, weights, ids, layer, real)
    from graphcomp.custom_ops._moe import run  # it loads Triton

    return run.experts(x, weights, ids, layer, real)


inlined[GATED_EXPERTS] = can_inline
