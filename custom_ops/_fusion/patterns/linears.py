"""Find the linear layers of a graph that our kernels can take, and the columns of them that others read."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.formulas import is_moderate
from graphcomp.custom_ops._fusion.patterns.views import Alias, Views, is_copy, is_view, sole_readers
from graphcomp.custom_ops._quantized.formats import FORMATS

QUANTIZED = "graphcomp::_quantized_linear"


@dataclass(frozen=True)
class Adapter:
    """A low-rank term, `x @ down.weight @ up.weight * scale`."""

    down: "Linear"
    up: "Linear"
    scale: float

    @property
    def key(self) -> object:
        """Adapters can share a launch only if this is equal."""
        return self.down.width, self.down.dtype, self.up.dtype


@dataclass(frozen=True)
class Linear:
    """`result = x @ weight + bias + adapter`, where `result` has `[rows, width]` elements in order."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node  # [K, N]; with a scheme, the values of a `Packed` [N, K]
    bias: fx.Node | None
    scheme: str = ""
    scales: fx.Node | None = None
    offsets: fx.Node | None = None
    input_scale: fx.Node | None = None
    adapter: Adapter | None = None

    @property
    def width(self) -> int:
        return value_of(self.weight).shape[0 if self.scheme else 1]

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.x).dtype

    @property
    def most_rows(self) -> int:
        return tiles.most_rows(value_of(self.x).device, self.dtype, FORMATS.get(self.scheme))

    @property
    def stored(self) -> list[fx.Node]:
        """The tensors that make up the weight."""
        own = [node for node in (self.weight, self.scales, self.offsets) if node is not None]
        return [*own, self.adapter.down.weight, self.adapter.up.weight] if self.adapter else own

    @property
    def launch_key(self) -> object:
        """Layers can share a launch only if this is equal."""
        layout = value_of(self.scales).shape[1] if self.scales else value_of(self.weight).stride(0)
        return self.scheme, self.input_scale, layout, self.offsets and value_of(self.offsets).shape[1]


@dataclass(frozen=True)
class Columns:
    """Every row of a linear layer's result, from column `start` up to `stop`."""

    linear: Linear
    start: int
    stop: int


def find_linears(graph: fx.Graph, views: Views) -> dict[fx.Node, Linear]:
    linears = {}
    for node in graph.nodes:
        if (linear := as_linear(node)) and not obstacle(linear, views):
            linear = _with_adapter(linear if linear.bias else _with_added_bias(linear), views)
            linears[linear.result] = linear
    adapters = [linear.adapter for linear in linears.values() if linear.adapter]
    inner = {part.result for adapter in adapters for part in (adapter.down, adapter.up)}
    return {result: linear for result, linear in linears.items() if result not in inner}


def as_linear(node: fx.Node) -> Linear | None:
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


def obstacle(linear: Linear, views: Views) -> str | None:
    """Why the kernels do not take a layer, or None if they do."""
    x, stored = value_of(linear.x), [value_of(node) for node in linear.stored]
    if not _is_stored(linear, views):
        return "its weight is computed in each call, or has no fixed size"
    if not all(isinstance(views.text(stride), int) for stride in x.stride()) or x.stride(1) != 1:
        return "the rows of its input are not contiguous"
    if linear.bias is not None and not _is_bias(linear.bias, linear):
        return "its bias is not one contiguous row"
    return (
        tiles.quantized_obstacle(stored, FORMATS[linear.scheme]) if linear.scheme else tiles.obstacle(*stored)
    )


def _is_stored(linear: Linear, views: Views) -> bool:
    """A weight that each call computes is read from the cache, not from memory, so little is to be won."""
    numbers = (
        number for tensor in map(value_of, linear.stored) for number in (*tensor.shape, *tensor.stride())
    )
    is_fixed = all(isinstance(views.text(number), int) for number in numbers)
    return is_fixed and views.resolve(linear.weight).base.op == "placeholder"


def _with_adapter(linear: Linear, views: Views) -> Linear:
    """`linear(x) + up(down(x)) * scale` is a linear layer too. The adapter and the sum may be in float32."""
    dtype, chain = linear.dtype, [linear.result, *sole_readers(linear.result, linear.dtype)]
    if linear.scheme or len(chain) < 2 or name_of(total := chain[-1]) != "add" or total.kwargs:
        return linear
    term: Any = total.args[1] if total.args[0] is chain[-2] else total.args[0]
    if (
        not views.have_one_shape(total, chain[-2], term)
        or views.origin(chain[-2], dtype) is not linear.result
    ):
        return linear
    result = total if value_of(total).dtype == dtype else next(sole_readers(total, dtype), total)
    is_rounded = value_of(result).dtype == dtype and (result is total or is_copy(result, dtype))

    term, scale = views.origin(term, dtype), 1.0
    if term and name_of(term) == "mul" and is_moderate(term.args[1]):
        term, scale = views.origin(term.args[0], dtype), float(term.args[1])
    up = _thin_linear(term, views)
    down = up and _thin_linear(views.origin(up.x, dtype), views)
    if not (up and down and is_rounded and views.is_contiguous(result)):
        return linear
    inputs = {(views.resolve(x, dtype).key, views.text(value_of(x).shape[0])) for x in (down.x, linear.x)}
    fits = down.width <= tiles.MAX_RANK and value_of(linear.weight).shape[0] <= tiles.MAX_ADAPTED_DEPTH
    if len(inputs) > 1 or not fits:
        return linear
    views.roots.add(result)
    return dataclasses.replace(linear, result=result, adapter=Adapter(down, up, scale))


def _thin_linear(node: fx.Node | None, views: Views) -> Linear | None:
    """One half of an adapter: a stored `[N, K]` weight of any size, with no bias."""
    linear = as_linear(node) if node else None
    if not linear or linear.scheme or linear.bias or not _is_stored(linear, views):
        return None
    weight = value_of(linear.weight)
    return linear if weight.dtype in tiles.FLOATS and weight.T.is_contiguous() and weight.numel() else None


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


def up_to_next_product(result: fx.Node) -> dict[fx.Node, None]:
    """A result and what is computed from it, in order, short of all that needs a later product or custom op.

    A piece may hold a whole model, where all the later layers follow through the residual.
    """
    following, beyond = {result: None}, set[fx.Node]()
    for node in result.graph.nodes:
        if not beyond.isdisjoint(node.all_input_nodes):
            beyond.add(node)
        elif not following.keys().isdisjoint(node.all_input_nodes):
            if name_of(node) in ("mm", "addmm") or "::" in name_of(node):
                beyond.add(node)
            else:
                following[node] = None
    return following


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
        fits = count % tiles.COLUMN_STEP == 0 or count == linear.width
        return Columns(linear, start, start + count) if fits else None
    return None


def has_every_row(node: fx.Node, linear: Linear, columns: int, views: Views) -> bool:
    """Whether `node` has `columns` elements for each row of `linear`, at every size, not only this one."""
    return views.text(value_of(node).numel()) == views.text(value_of(linear.x).shape[0] * columns)  # type: ignore[no-any-return]


def column_range(alias: Alias, linear: Linear) -> tuple[int, int]:
    """The first column that a view of a linear layer's result touches, and one past the last."""
    steps = zip(alias.meta.shape, alias.meta.stride(), strict=True)
    start = int(alias.meta.storage_offset()) % linear.width
    return start, start + 1 + sum((size - 1) * (stride % linear.width) for size, stride in steps)
