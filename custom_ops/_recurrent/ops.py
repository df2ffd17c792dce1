"""The split ops of recurrent layers. They take packed tokens, and find their state in the forward context.

The arguments are the fields of `Convolution` and `DeltaRule`. In a graph, rows past the batch's tokens are
padding: they touch no slot, and their results are undefined.
"""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from graphcomp._context import get_forward_context
from graphcomp._errors import GraphcompError
from graphcomp._split_op import split_op
from graphcomp.custom_ops._gradients import without_gradient
from graphcomp.custom_ops._recurrent import reference
from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.operands import Convolution, DeltaRule
from graphcomp.custom_ops._recurrent.slots import Recurrent


class _Hooks:
    rows_are_tokens = True

    def key(self, context: Any) -> Hashable | None:
        return _batch(context).graph_key()

    def prepare(self, context: Any, padded_tokens: int) -> None:
        _batch(context).prepare(padded_tokens, for_graph=True)


_HOOKS = _Hooks()


def _like_input(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _like_values(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((x.shape[0], others[-2]))


@split_op("graphcomp::causal_convolution", fake=_like_input, capturable=_HOOKS)
def causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, layer_id: int) -> Tensor:
    """A short convolution over each request's tokens. Gives `[tokens, channels]`."""
    return _run(layer_id, _like_input(x), Convolution(x, weight, bias, silu), None)


@split_op("graphcomp::gated_delta_net", fake=_like_values, capturable=_HOOKS)
def gated_delta_net(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    rates: Tensor,
    gate: Tensor | None,
    gain: Tensor | None,
    eps: float,
    out_channels: int,
    layer_id: int,
) -> Tensor:
    """The convolution, which gives q, k and v, and then the gated delta rule.

    Gives `[tokens, out_channels]`, which is `heads * value_size`.
    """
    out = x.new_empty((x.shape[0], out_channels))
    return _run(layer_id, out, Convolution(x, weight, bias, silu), DeltaRule(rates, gate, gain, eps))


def _run(layer_id: int, out: Tensor, conv: Convolution, rule: DeltaRule | None) -> Tensor:
    batch = _batch(get_forward_context(required=False))
    layer = batch.cache.layers.get(layer_id)
    if layer is None or bool(layer.heads) != bool(rule):
        raise GraphcompError(f"The slots have no such layer {layer_id}. Build them from this model.")
    _check(batch, layer, out, conv, rule)
    if batch.rows != len(out):
        batch.prepare(len(out), for_graph=False)
    run = reference.run
    if batch.cache.has_kernels:
        from graphcomp.custom_ops._recurrent.kernels.run import run  # this imports Triton

    why = "A recurrent layer has no gradient: its slots keep no history."
    fill = functools.partial(run, batch, layer, out, conv, rule)
    without_gradient(why, fill, out, *conv[:3], *(rule[:3] if rule else ()))
    return out


def _check(
    batch: SlotBatch, layer: Recurrent, out: Tensor, conv: Convolution, rule: DeltaRule | None
) -> None:
    rows, values = len(out), layer.heads * layer.value_size
    wanted: list[tuple[str, Tensor | None, tuple[int, ...]]] = [
        ("x", conv.x, (rows, layer.channels)),
        ("weight", conv.weight, (layer.channels, layer.width)),
        ("bias", conv.bias, (layer.channels,)),
    ]
    if rule:
        if (rule.gate is None) != (rule.gain is None):
            raise GraphcompError(f"Recurrent layer {layer.layer_id} needs a gate and a gain, or neither.")
        wanted += [
            ("rates", rule.rates, (rows, layer.heads, 2)),
            ("gate", rule.gate, (rows, values)),
            ("gain", rule.gain, (layer.value_size,)),
            ("a result", out, (rows, values)),
        ]
    for name, tensor, shape in wanted:
        if tensor is not None and (tensor.shape != shape or tensor.device != batch.cache.storage.device):
            raise GraphcompError(
                f"Recurrent layer {layer.layer_id} needs {name} of shape {list(shape)} on "
                f"{batch.cache.device}, got {list(tensor.shape)} on {tensor.device}."
            )


def _batch(context: Any) -> SlotBatch:
    batch = getattr(context, "slots", None)
    if not isinstance(batch, SlotBatch):
        raise GraphcompError("A recurrent layer needs a SlotBatch as the forward context's `slots`.")
    return batch
