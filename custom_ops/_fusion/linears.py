"""Find the linear layers of a graph that our kernels can take, and the columns of them that others read."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._compiler.effects import name_of, value_of
from graphcomp.custom_ops._fusion import tiles
from graphcomp.custom_ops._fusion.views import Seen, Views, is_view


@dataclass(frozen=True)
class Linear:
    """`result = x @ transposed + bias`, where `result` has `[rows, width]` elements in order."""

    result: fx.Node
    x: fx.Node
    transposed: fx.Node
    bias: fx.Node | None

    @property
    def width(self) -> int:
        return value_of(self.transposed).shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.transposed).dtype


@dataclass(frozen=True)
class Columns:
    """Every row of a linear layer's result, from column `start` up to `stop`."""

    linear: Linear
    start: int
    stop: int


def find_linears(graph: fx.Graph, views: Views) -> dict[fx.Node, Linear]:
    linears = {}
    for node in graph.nodes:
        if name_of(node) in ("mm", "addmm") and node.op == "call_function" and not node.kwargs:
            operands: list[Any] = [None, *node.args]
            bias, x, transposed = operands[-3:]
            linear = Linear(node, x, transposed, bias)
            if _is_regular(linear, views):
                linear = linear if bias else _with_added_bias(linear)
                linears[linear.result] = linear
    return linears


def _is_regular(linear: Linear, views: Views) -> bool:
    x, weight = value_of(linear.x), value_of(linear.transposed)
    numbers = (*weight.shape, *weight.stride(), *x.stride())
    if not all(isinstance(views.text(number), int) for number in numbers):
        return False
    # A weight that is computed in each call is read from the cache, not from memory, so little is to be won.
    is_stored = views.see(linear.transposed).root.op == "placeholder"
    is_dense = weight.stride() == (1, weight.shape[0]) and x.stride(1) == 1
    has_plain_bias = linear.bias is None or _is_bias(linear.bias, linear)
    return is_stored and is_dense and has_plain_bias and tiles.fits(weight)


def _with_added_bias(linear: Linear) -> Linear:
    """`x @ weight.T + bias` is a linear layer too."""
    node = linear.result
    while (
        len(node.users) == 1
        and is_view(user := next(iter(node.users)))
        and isinstance(value_of(user), Tensor)
    ):
        node = user
    if len(node.users) == 1 and name_of(user := next(iter(node.users))) == "add" and not user.kwargs:
        bias = user.args[1] if user.args[0] is node else user.args[0]
        whole, result = value_of(node), value_of(user)
        is_dense = _is_bias(bias, linear) and whole.dim() and whole.is_contiguous() and result.is_contiguous()
        if is_dense and whole.shape[-1] == linear.width and result.numel() == value_of(linear.result).numel():
            return Linear(user, linear.x, linear.transposed, bias)  # type: ignore[arg-type]
    return linear


def _is_bias(node: object, linear: Linear) -> bool:
    bias = value_of(node)
    is_vector = isinstance(bias, Tensor) and bias.dim() == 1 and isinstance(bias.shape[0], int)
    return is_vector and (bias.shape, bias.stride(), bias.dtype) == ((linear.width,), (1,), linear.dtype)


def columns_of(
    node: fx.Node, linears: dict[fx.Node, Linear], dtype: torch.dtype, views: Views
) -> Columns | None:
    """The columns that `node` holds, if it is `[..., columns]` of a linear layer with the rows in order."""
    if not isinstance(value_of(node), Tensor) or not value_of(node).dim():
        return None
    seen = views.see(node, dtype)
    if (linear := linears.get(seen.root)) is None or linear.dtype != dtype:
        return None
    *leading, count = seen.meta.shape
    start = int(seen.meta.storage_offset())
    strides = [linear.width * math.prod(leading[dim + 1 :]) for dim in range(len(leading))]
    in_order = views.layout(node)._replace(stride=(*strides, 1)).matches(seen.meta.shape, seen.meta.stride())
    if in_order and start + count <= linear.width and has_every_row(node, linear, count, views):
        return Columns(linear, start, start + count) if count % tiles.COLUMN_STEP == 0 else None
    return None


def has_every_row(node: fx.Node, linear: Linear, columns: int, views: Views) -> bool:
    """At every size, and not only at the example's."""
    return views.text(value_of(node).numel()) == views.text(value_of(linear.x).shape[0] * columns)  # type: ignore[no-any-return]


def column_range(seen: Seen, linear: Linear) -> tuple[int, int]:
    """The first column that a view of a linear layer's result touches, and one past the last."""
    steps = zip(seen.meta.shape, seen.meta.stride(), strict=True)
    start = int(seen.meta.storage_offset()) % linear.width
    return start, start + 1 + sum((size - 1) * (stride % linear.width) for size, stride in steps)
