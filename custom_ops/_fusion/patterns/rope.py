"""Recognise RoPE applied to columns of a linear layer.

Each half of the result is expanded into a sum of terms, `sign * columns * table`. However the code slices,
negates and joins, RoPE comes out as `(a cos - b sin, b cos + a sin)`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import symbolic
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.linears import Columns, Linear, has_every_row
from graphcomp.custom_ops._fusion.patterns.views import Alias, Views, ancestors, is_copy, is_view


class Table(NamedTuple):
    node: fx.Node
    half: int | None  # of its last dimension; None for all of it


@dataclass(frozen=True)
class Rope:
    result: fx.Node  # laid out as dense rows of `columns`
    columns: Columns
    head_size: int
    interleaved: bool
    tables: tuple[Table, ...]
    key: Any  # equal for the rotations that can share a kernel


class _Term(NamedTuple):
    sign: int
    window: Tensor  # on the meta device, as a view of the linear layer's result
    table: Table | None = None


def find_rope(node: fx.Node, linear: Linear, views: Views) -> Rope | None:
    """Whether `node` joins the two halves of a rotation of `linear`."""
    with symbolic.real_tensors():
        return _Matcher(linear, views).match(node)


class _Matcher:
    def __init__(self, linear: Linear, views: Views) -> None:
        self._linear, self._views = linear, views

    def match(self, node: fx.Node) -> Rope | None:
        interleaved = name_of(node) == "stack"
        if name_of(node) not in ("cat", "add", "stack") or not isinstance(value_of(node), Tensor):
            return None
        first, second = (self._terms(node, half, may_stack=True) for half in (0, 1))
        if not first or not second or len(first) != 2:
            return None
        if sorted(term.sign for term in (*first, *second)) != [-1, 1, 1, 1]:
            return None
        b, a = sorted(first, key=lambda term: term.sign)
        by_offset = {term.window.storage_offset(): term for term in second}
        start, half, step = int(a.window.storage_offset()), a.window.shape[-1], 2 if interleaved else 1
        partner = start + (1 if interleaved else half)
        if b.sign > 0 or b.window.storage_offset() != partner or by_offset.keys() != {start, partner}:
            return None
        terms = (a, b, by_offset[partner], by_offset[start])
        layouts = {(term.window.shape, term.window.stride()) for term in terms}
        if len(layouts) > 1 or a.window.stride(-1) != step:
            return None

        # Every other dimension steps through heads or through rows, and the rows come in order.
        width, dims = self._linear.width, [d for d in range(a.window.dim() - 1) if a.window.shape[d] > 1]
        head_dims = [dim for dim in dims if a.window.stride(dim) % width]
        row_dims = [dim for dim in dims if dim not in head_dims]
        row_sizes = [a.window.shape[dim] for dim in row_dims]
        row_strides = [width * math.prod(row_sizes[at + 1 :]) for at in range(len(row_dims))]
        if [a.window.stride(dim) for dim in head_dims] not in ([], [2 * half]):
            return None
        count = 2 * half * math.prod(a.window.shape[dim] for dim in head_dims)
        if [a.window.stride(dim) for dim in row_dims] != row_strides or start + count > width:
            return None
        if count % tiles.COLUMN_STEP or not has_every_row(node, self._linear, count, self._views):
            return None

        shape = [1 if dim in head_dims else size for dim, size in enumerate(a.window.shape)]
        tables = [self._table(term.table, shape) for term in terms]
        if None in tables or len({table[2] for table in tables}) > 1:  # type: ignore[index]
            return None
        strides = [
            stride // width * count if stride % width == 0 else stride for stride in a.window.stride()[:-1]
        ]
        result = self._last_in_layout(node, (*strides, 2, 1) if interleaved else (*strides, 1))
        found = tuple(term.table for term in terms)
        columns = Columns(self._linear, start, start + count)
        return result and Rope(result, columns, 2 * half, interleaved, found, (half, interleaved, *tables))  # type: ignore[return-value, arg-type]

    def _terms(self, node: Any, half: int | None, may_stack: bool = False) -> list[_Term] | None:
        """Expand one half of `node`'s last dimension, or with None all of it, into a sum of terms."""
        if not isinstance(value_of(node), Tensor) or not value_of(node).dim():
            return None
        alias, name = self._views.resolve(node, self._linear.dtype), name_of(node)
        if alias.base is self._linear.result:
            can_halve = half is None or alias.meta.shape[-1] % 2 == 0
            return [_Term(1, _half_of(alias.meta, half))] if can_halve else None
        if is_copy(node, self._linear.dtype):
            return self._terms(node.args[0], half)
        if name == "neg":
            return _scaled(self._terms(node.args[0], half), -1)
        if name in ("add", "sub") and not node.kwargs:
            left = self._terms(node.args[0], half)
            right = _scaled(self._terms(node.args[1], half), 1 if name == "add" else -1)
            return left + right if left and right else None
        if name == "mul":
            for inner, table in (node.args, node.args[::-1]):
                terms, is_table = self._terms(inner, half), isinstance(value_of(table), Tensor)
                if terms and is_table and all(term.table is None for term in terms):
                    return [term._replace(table=Table(table, half)) for term in terms]
        if (name == "cat" or (name == "stack" and may_stack)) and half is not None:
            parts, dim = node.args[0], (*node.args, node.kwargs.get("dim", 0))[1]
            shapes = {self._views.layout(part).shape for part in parts}
            if len(parts) == 2 and len(shapes) == 1 and dim in (-1, value_of(node).dim() - 1):
                return self._terms(parts[half], None)
        return None

    def _table(self, table: Table | None, shape: list[int]) -> tuple[Any, ...] | None:
        """A table's base, offset and strides, if it has an entry for each row and pair that heads share."""
        if table is None or self._linear.result in ancestors([table.node]):
            return None
        if not value_of(table.node).is_floating_point() or not value_of(table.node).dim():
            return None
        own = _half_of(self._views.layout(table.node).empty(), table.half)
        if [*[1] * (len(shape) - own.dim()), *own.shape] != shape:
            return None
        alias = self._views.resolve(table.node)
        try:
            flat = _half_of(alias.meta, table.half).view(-1, shape[-1])
        except RuntimeError:
            return None
        return alias.base, flat.storage_offset(), flat.stride()

    def _last_in_layout(self, node: fx.Node, strides: tuple[int, ...]) -> fx.Node | None:
        """Among `node` and the views and casts after it, the last that an output of these strides fits."""
        views, dtype, found = self._views, self._linear.dtype, None
        start = Alias(node, views.layout(node)._replace(stride=strides).empty())
        while (
            isinstance(value_of(node), Tensor)
            and (alias := views.resolve(node, dtype, start)).base is start.base
        ):
            is_whole = alias.meta.numel() == start.meta.numel() and alias.meta.storage_offset() == 0
            has_layout = views.layout(node).matches(alias.meta.shape, alias.meta.stride())
            if is_whole and has_layout and value_of(node).dtype == dtype:
                found = node
            if len(node.users) != 1 or not (is_view(node := next(iter(node.users))) or is_copy(node, dtype)):
                break
        return found


def _half_of(tensor: torch.Tensor, half: int | None) -> Tensor:
    return (
        tensor if half is None else tensor.narrow(-1, half * (tensor.shape[-1] // 2), tensor.shape[-1] // 2)
    )


def _scaled(terms: list[_Term] | None, sign: int) -> list[_Term] | None:
    return terms and [term._replace(sign=term.sign * sign) for term in terms]
