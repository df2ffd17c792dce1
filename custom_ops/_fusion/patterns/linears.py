"""Find the linear layers of a graph that our kernels can take, and the columns of them that others read."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.views import Alias, Views, is_view
from graphcomp.custom_ops._quantized.formats import FORMATS

QUANTIZED = "graphcomp::_quantized_linear"


@dataclass(frozen=True)
class Linear:
    """`result = x @ weight + bias`, where `result` has `[rows, width]` elements in order."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node  # [K, N]; with a scheme, the values of a `Packed` [N, K]
    bias: fx.Node | None
    scheme: str = ""
    scales: fx.Node | None = None
    offsets: fx.Node | None = None
    input_scale: fx.Node | None = None

    @property
    def width(self) -> int:
        return value_of(self.weight).shape[0 if self.scheme else 1]

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.x).dtype

    @property
    def stored(self) -> list[fx.Node]:
        """The tensors that make up the weight."""
        return [node for node in (self.weight, self.scales, self.offsets) if node is not None]

    @property
    def launch_key(self) -> object:
        """Layers can share a launch only if this is equal."""
        return self.scheme, self.input_scale, self.scales and value_of(self.scales).shape[1]


@dataclass(frozen=True)
class Columns:
    """Every row of a linear layer's result, from column `start` up to `stop`."""

    linear: Linear
    start: int
    stop: int


def find_linears(graph: fx.Graph, views: Views) -> dict[fx.Node, Linear]:
    linears = {}
    for node in graph.nodes:
        if (linear := _as_linear(node)) and _is_supported(linear, views):
            linear = linear if linear.bias else _with_added_bias(linear)
            linears[linear.result] = linear
    return linears


def _as_linear(node: fx.Node) -> Linear | None:
    operands: list[Any] = [None, *node.args]
    if node.op != "call_function" or node.kwargs:
        return None
    if name_of(node) in ("mm", "addmm"):
        bias, x, weight = operands[-3:]
        return Linear(node, x, weight, bias)
    if name_of(node) == QUANTIZED:
        x, values, scales, offsets, input_scale, bias, scheme = operands[1:]
        return Linear(node, x, values, bias, scheme, scales, offsets, input_scale)
    return None


def _is_supported(linear: Linear, views: Views) -> bool:
    x, stored = value_of(linear.x), [value_of(node) for node in linear.stored]
    numbers = (*(number for tensor in stored for number in (*tensor.shape, *tensor.stride())), *x.stride())
    if not all(isinstance(views.text(number), int) for number in numbers):
        return False
    # A weight that is computed in each call is read from the cache, not from memory, so little is to be won.
    is_stored = views.resolve(linear.weight).base.op == "placeholder"
    has_plain_bias = linear.bias is None or _is_bias(linear.bias, linear)
    if linear.scheme:
        fits = tiles.fits_quantized(stored, FORMATS[linear.scheme])
    else:
        fits = stored[0].stride() == (1, stored[0].shape[0]) and tiles.fits(stored[0])
    return is_stored and x.stride(1) == 1 and has_plain_bias and fits


def _with_added_bias(linear: Linear) -> Linear:
    """`x @ weight.T + bias` is a linear layer too."""
    node = linear.result
    while len(node.users) == 1 and is_view(user := next(iter(node.users))):
        if not isinstance(value_of(user), Tensor):
            break
        node = user
    if len(node.users) == 1 and name_of(user := next(iter(node.users))) == "add" and not user.kwargs:
        bias = user.args[1] if user.args[0] is node else user.args[0]
        whole, result = value_of(node), value_of(user)
        is_dense = _is_bias(bias, linear) and whole.dim() and whole.is_contiguous() and result.is_contiguous()
        if is_dense and whole.shape[-1] == linear.width and result.numel() == value_of(linear.result).numel():
            return dataclasses.replace(linear, result=user, bias=bias)  # type: ignore[arg-type]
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
    alias = views.resolve(node, dtype)
    if (linear := linears.get(alias.base)) is None or linear.dtype != dtype:
        return None
    *leading, count = alias.meta.shape
    start = int(alias.meta.storage_offset())
    strides = [linear.width * math.prod(leading[dim + 1 :]) for dim in range(len(leading))]
    in_order = (
        views.layout(node)._replace(stride=(*strides, 1)).matches(alias.meta.shape, alias.meta.stride())
    )
    if in_order and start + count <= linear.width and has_every_row(node, linear, count, views):
        return Columns(linear, start, start + count) if count % tiles.COLUMN_STEP == 0 else None
    return None


def has_every_row(node: fx.Node, linear: Linear, columns: int, views: Views) -> bool:
    """Whether `node` has `columns` elements for each row of `linear`, at every size, not only this one."""
    return views.text(value_of(node).numel()) == views.text(value_of(linear.x).shape[0] * columns)  # type: ignore[no-any-return]


def column_range(alias: Alias, linear: Linear) -> tuple[int, int]:
    """The first column that a view of a linear layer's result touches, and one past the last."""
    steps = zip(alias.meta.shape, alias.meta.stride(), strict=True)
    start = int(alias.meta.storage_offset()) % linear.width
    return start, start + 1 + sum((size - 1) * (stride % linear.width) for size, stride in steps)
