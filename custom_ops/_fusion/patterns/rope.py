"""Recognise RoPE applied to columns of a linear layer, with any norm between them.

Each half of the result is expanded into a sum of terms, `sign * columns * table`. However the code slices,
negates and joins, RoPE comes out as `(a cos - b sin, b cos + a sin)`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import symbolic
from graphcomp._tracing.shapes import Layout
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.formulas import Norm, find_norm
from graphcomp.custom_ops._fusion.patterns.linears import Columns, Linear, has_every_row, up_to_next_product
from graphcomp.custom_ops._fusion.patterns.views import (
    Alias,
    Views,
    ancestors,
    is_copy,
    is_view,
    sole_readers,
)


class Table(NamedTuple):
    node: fx.Node
    channels: slice  # of its last dimension


@dataclass(frozen=True)
class Rope:
    result: fx.Node  # laid out as dense rows of heads
    linear: Linear
    start: int  # the first head's first column
    heads: int
    head_size: int
    head_stride: int
    unrotated: int
    interleaved: bool
    tables: tuple[Table, ...]
    table_key: Any  # equal for tables that hold the same
    norm: Norm | None

    @property
    def columns(self) -> Columns:
        return Columns(
            self.linear, self.start, self.start + (self.heads - 1) * self.head_stride + self.head_size
        )

    @property
    def operands(self) -> list[fx.Node]:
        vectors = (self.norm.gain, self.norm.shift) if self.norm else ()
        return [self.linear.result, *(table.node for table in self.tables), *filter(None, vectors)]

    @property
    def is_across_heads(self) -> bool:
        return self.norm is not None and value_of(self.norm.x).shape[-1] > self.head_size

    @property
    def is_epilogue(self) -> bool:
        """Whether the linear layer's own kernel can do it."""
        is_dense = self.head_stride == self.head_size and self.heads * self.head_size % tiles.COLUMN_STEP == 0
        return self.norm is None and is_dense and self.unrotated % 2 == 0

    @property
    def key(self) -> object:
        """Rotations can share a kernel only if this is equal."""
        norm, settings = self.norm, (self.head_size, self.head_stride, self.unrotated, self.interleaved)
        dtypes = norm and [vector and value_of(vector).dtype for vector in (norm.gain, norm.shift)]
        kind = norm and (norm.kind, norm.eps, norm.gain_offset, self.is_across_heads, *dtypes)  # type: ignore[misc]
        return settings, self.table_key, self.linear.dtype, kind


class _Term(NamedTuple):
    sign: int
    window: Tensor  # on the meta device, as a view of the linear layer's result
    norm: Norm | None  # what that result has gone through
    table: Table | None = None


def find_ropes(linear: Linear, views: Views) -> list[Rope]:
    """The rotations of a linear layer's columns, from left to right."""
    following = up_to_next_product(linear.result)

    @functools.cache
    def norm_at(node: fx.Node) -> Norm | None:
        return find_norm(node, linear.dtype, views) if node in following else None

    ropes = []
    with symbolic.real_tensors():
        for node in following:
            if name_of(node) in ("cat", "add", "stack") and isinstance(value_of(node), Tensor):
                tries = (_Matcher(linear, views, way, norm_at).match(node) for way in (False, True))
                ropes.append(next(filter(None, tries), None))
    return sorted(filter(None, ropes), key=lambda rope: rope.start)


@dataclass
class _Matcher:
    """The halves of the last dimension are its front and back or, if `interleaved`, its evens and odds."""

    linear: Linear
    views: Views
    interleaved: bool
    norm_at: Callable[[fx.Node], Norm | None]

    def match(self, node: fx.Node) -> Rope | None:
        """Whether `node` joins the two halves of a rotation."""
        is_stack = name_of(node) == "stack"
        first, second = ((self._joined if is_stack else self._terms)(node, half) for half in (0, 1))
        if not first or not second or len(first) != 2:
            return None
        if sorted(term.sign for term in (*first, *second)) != [-1, 1, 1, 1]:
            return None
        b, a = sorted(first, key=lambda term: term.sign)
        by_offset = {term.window.storage_offset(): term for term in second}
        window, start, half = a.window, int(a.window.storage_offset()), a.window.shape[-1]
        partner = start + (1 if self.interleaved else half)
        if b.sign > 0 or b.window.storage_offset() != partner or by_offset.keys() != {start, partner}:
            return None
        terms = (a, b, by_offset[partner], by_offset[start])
        layouts = {(term.window.shape, term.window.stride(), term.norm) for term in terms}
        if len(layouts) > 1 or window.stride(-1) != 1 + self.interleaved:
            return None
        whole, unrotated = self._with_rest(node, a)
        head_size = 2 * half + unrotated

        # Every other dimension steps through heads or through rows, and the rows come in order.
        width, dims = self.linear.width, [d for d in range(window.dim() - 1) if window.shape[d] > 1]
        head_dims = [dim for dim in dims if window.stride(dim) % width]
        row_dims = [dim for dim in dims if dim not in head_dims]
        row_sizes = [window.shape[dim] for dim in row_dims]
        row_strides = [width * math.prod(row_sizes[at + 1 :]) for at in range(len(row_dims))]
        if len(head_dims) > 1 or [window.stride(dim) for dim in row_dims] != row_strides:
            return None
        heads = window.shape[head_dims[0]] if head_dims else 1
        head_stride = window.stride(head_dims[0]) if head_dims else head_size
        count = heads * head_size
        if head_stride < head_size or start + (heads - 1) * head_stride + head_size > width:
            return None
        if head_size > tiles.MAX_NORM_DEPTH or not has_every_row(whole, self.linear, count, self.views):
            return None
        if a.norm and not self._normalises_heads(a.norm, start, heads, head_size, head_stride):
            return None

        shape = [1 if dim in head_dims else size for dim, size in enumerate(window.shape)]
        keys = [self._table_key(term.table, shape) for term in terms]
        if None in keys or len({key[2:] for key in keys}) > 1:  # type: ignore[index]
            return None
        strides = [
            head_size if dim in head_dims else stride // width * count
            for dim, stride in enumerate(window.stride()[:-1])
        ]
        result = self._last_in_layout(
            whole, (*strides, 2, 1) if is_stack and whole is node else (*strides, 1)
        )
        tables: Any = tuple(term.table for term in terms)
        return result and Rope(
            result, self.linear, start, heads, head_size, head_stride, unrotated, self.interleaved,
            tables, tuple(keys), a.norm,
        )  # type: ignore[return-value] # fmt: skip

    def _with_rest(self, node: fx.Node, first: _Term) -> tuple[fx.Node, int]:
        """The node that joins the rotated channels to the rest of each head, and how many those are."""
        *_, turned, joined = [node, node, *sole_readers(node, self.linear.dtype)]
        parts, (*leading, half) = _parts(joined, "cat"), first.window.shape
        if not parts or parts[0] is not turned or self.views.layout(turned).shape != (*leading, 2 * half):
            return node, 0
        order = self.views.layout(node).shape  # what lies between may only flatten the pairs
        dense = Alias(node, torch.empty(order, device="meta"))
        between = self.views.resolve(turned, self.linear.dtype, dense)
        if between.base is not node or not between.meta.is_contiguous():
            return node, 0
        if not (count := self.views.layout(parts[1]).shape[-1]):
            return joined, 0
        match self._terms(parts[1], None):
            case [_Term(1, rest, norm, None)] if norm == first.norm:
                is_next = rest.storage_offset() == first.window.storage_offset() + 2 * half
                if is_next and Layout.of(rest).matches((*leading, count), (*first.window.stride()[:-1], 1)):
                    return joined, count
        return node, 0

    def _normalises_heads(self, norm: Norm, start: int, heads: int, size: int, stride: int) -> bool:
        """Whether the norm's rows are just these heads, one by one or all together."""
        x, count = self.views.resolve(norm.x, self.linear.dtype).meta, heads * size
        is_across = x.shape[-1] == count <= tiles.MAX_NORM_DEPTH and stride == size
        steps = [step for length, step in zip(x.shape[:-1], x.stride(), strict=False) if length > 1]
        is_aligned = all(step % self.linear.width == 0 or step == stride for step in steps)
        is_whole = x.storage_offset() == start and has_every_row(norm.x, self.linear, count, self.views)
        return all((x.shape[-1] == size or is_across, x.stride(-1) == 1, is_aligned, is_whole))

    def _terms(self, node: Any, half: int | None) -> list[_Term] | None:
        """Expand one half of `node`'s last dimension, or with None all of it, into a sum of terms."""
        if not isinstance(value_of(node), Tensor) or not value_of(node).dim():
            return None
        if found := self._window(node):
            window, norm = found
            can_halve = half is None or window.shape[-1] % 2 == 0
            return [_Term(1, window[..., self._channels(node, half)], norm)] if can_halve else None
        name = name_of(node)
        if is_copy(node, self.linear.dtype):
            return self._terms(node.args[0], half)
        if name == "neg":
            return _scaled(self._terms(node.args[0], half), -1)
        if name in ("add", "sub") and not node.kwargs:
            left = self._terms(node.args[0], half)
            right = left and _scaled(self._terms(node.args[1], half), 1 if name == "add" else -1)
            return left + right if left and right else None
        if name == "mul":
            for inner, factor in (node.args, node.args[::-1]):
                terms, is_table = self._terms(inner, half), isinstance(value_of(factor), Tensor)
                if (
                    terms
                    and is_table
                    and value_of(factor).dim()
                    and all(term.table is None for term in terms)
                ):
                    return [term._replace(table=self._table(factor, half)) for term in terms]
        if name == "cat" and half is not None:
            return self._joined(node, half)
        if half is not None and (pairs := self._unflattened(node)) and name_of(pairs) == "stack":
            return self._joined(pairs, half)
        return None

    def _joined(self, node: fx.Node, half: int) -> list[_Term] | None:
        parts = _parts(node, "stack" if self.interleaved else "cat")
        is_even = parts and len({self.views.layout(part).shape for part in parts}) == 1
        return self._terms(parts[half], None) if is_even else None

    def _window(self, node: fx.Node) -> tuple[Tensor, Norm | None] | None:
        """Where the elements of `node` lie in the linear layer's result, if at most a norm is between."""
        views, dtype = self.views, self.linear.dtype
        alias = views.resolve(node, dtype)
        if alias.base is self.linear.result:
            return alias.meta, None
        if not isinstance(value_of(alias.base), Tensor) or not value_of(alias.base).dim():
            return None
        if (
            not (norm := self.norm_at(alias.base))
            or (x := views.resolve(norm.x, dtype)).base is not self.linear.result
        ):
            return None
        try:
            normed = Alias(alias.base, x.meta.view(views.layout(alias.base).shape))
        except RuntimeError:
            return None
        alias = views.resolve(node, dtype, normed)
        return (alias.meta, norm) if alias.base is normed.base else None

    def _channels(self, node: fx.Node, half: int | None) -> slice:
        size = self.views.layout(node).shape[-1]
        if half is None:
            return slice(0, size, 1)
        return (
            slice(half, size, 2)
            if self.interleaved
            else slice(half * (size // 2), (half + 1) * (size // 2), 1)
        )

    def _unflattened(self, node: fx.Node) -> fx.Node | None:
        """The `[..., pairs, 2]` that `node` is a flat view of."""
        if name_of(node) not in ("view", "_unsafe_view") or not is_view(node):
            return None
        pairs: Any = node.args[0]
        *leading, size = self.views.layout(node).shape
        return pairs if self.views.layout(pairs).shape == (*leading, size / 2, 2) else None

    def _table(self, node: Any, half: int | None) -> Table:
        """Look through `repeat_interleave(2)`, which would cost a kernel in every layer."""
        source: Any = self._unflattened(node) if self.interleaved and half is not None else None
        shape = source and self.views.layout(source).shape[:-1]
        for step in ("clone", "expand", "unsqueeze"):
            source = source.args[0] if source and name_of(source) == step else None
        if source and self.views.layout(source).shape == shape:
            return Table(source, self._channels(source, None))
        return Table(node, self._channels(node, half))

    def _table_key(self, table: Table | None, shape: list[int]) -> tuple[Any, ...] | None:
        """Where a table lies, if heads share it. Its rows repeat if they are fewer than the tokens."""
        if table is None or self.linear.result in ancestors([table.node]):
            return None
        own = self.views.layout(table.node).empty()[..., table.channels]
        padded = [*[1] * (len(shape) - own.dim()), *own.shape]
        if not own.is_floating_point() or padded not in ([1] * n + shape[n:] for n in range(len(shape))):
            return None
        alias = self.views.resolve(table.node)
        try:
            flat = alias.meta[..., table.channels].view(-1, shape[-1])
        except RuntimeError:
            return None
        return alias.base, flat.storage_offset(), Layout.of(flat)

    def _last_in_layout(self, node: fx.Node, strides: tuple[int, ...]) -> fx.Node | None:
        """Among `node` and the views and casts after it, the last that an output of these strides fits."""
        views, dtype, found = self.views, self.linear.dtype, None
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


def _parts(node: Any, name: str) -> Any:
    """The two tensors that a `cat` or `stack` joins along its last dimension; or nothing."""
    if name_of(node) != name:
        return ()
    parts, dim = node.args[0], (*node.args, node.kwargs.get("dim", 0))[1]
    return parts if len(parts) == 2 and dim in (-1, value_of(node).dim() - 1) else ()


def _scaled(terms: list[_Term] | None, sign: int) -> list[_Term] | None:
    return terms and [term._replace(sign=term.sign * sign) for term in terms]
