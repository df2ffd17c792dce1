"""Look through views and casts to the node that computed a value.

Patterns are matched on where a value's elements lie, so it makes no difference which of `split`, `chunk`,
`view`, `transpose` or indexing put them there.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import core, symbolic
from graphcomp._tracing.shapes import Layout, Spec, evaluate


@dataclass(frozen=True)
class Alias:
    """A value as a view of `base`. The meta tensor has that view's layout, ignoring any casts between."""

    base: fx.Node
    meta: Tensor

    @property
    def key(self) -> tuple[Any, ...]:
        return self.base, self.meta.storage_offset(), self.meta.shape, self.meta.stride()


class Views:
    """Works out layouts on meta tensors. A symbolic size is never taken as 1, where layouts coincide."""

    def __init__(self, symbols: symbolic.Symbols) -> None:
        self.text = symbols.expr
        self.roots: set[fx.Node] = set()  # casts that end a pattern, which `resolve` does not look through
        self._sizes = tuple(3 if hint == 1 else hint for hint in symbols.hints)

    def number(self, value: Any) -> Any:
        return evaluate(self.text(value_of(value)), self._sizes)

    def layout(self, node: fx.Node) -> Layout:
        return Spec.of(value_of(node), self.text).at(self._sizes)._replace(device=torch.device("meta"))

    def call(self, node: fx.Node, tensor_for: Callable[[fx.Node], Any]) -> Any:
        """Run a node's op on other tensors."""

        def argument(source: fx.Node) -> Any:
            return (
                self.number(source)
                if isinstance(value_of(source), (int, *symbolic.SCALARS))
                else tensor_for(source)
            )

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        with symbolic.real_tensors():
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def resolve(self, node: fx.Node, dtype: torch.dtype | None = None, start: Alias | None = None) -> Alias:
        """Follow views back from `node`, as far as `start` if that is given.

        With a `dtype`, also look through copies, and through casts that keep at least its precision.
        """
        if start is not None and node is start.base:
            return start
        if is_view(node) or (is_copy(node, dtype) and node not in self.roots):
            alias = self.resolve(node.args[0], dtype, start)  # type: ignore[arg-type]
            with contextlib.suppress(RuntimeError):  # this view may be possible only of the copy
                if not self._picks_tokens(node, alias.base):
                    return (
                        Alias(alias.base, self.call(node, lambda _: alias.meta)) if is_view(node) else alias
                    )
        with symbolic.real_tensors():
            return Alias(node, self.layout(node).empty() if isinstance(value_of(node), Tensor) else None)  # type: ignore[arg-type]

    def is_contiguous(self, node: Any) -> bool:
        """Whether a value is contiguous, with a fixed last dimension."""
        layout = self.layout(node)
        strides = [math.prod(layout.shape[dim + 1 :]) for dim in range(len(layout.shape))]
        return isinstance(self.text(value_of(node).shape[-1]), int) and layout.matches(layout.shape, strides)

    def have_one_shape(self, *nodes: Any) -> bool:
        """Whether all are tensors, and alike in shape at every size."""
        are_tensors = all(isinstance(node, fx.Node) and isinstance(value_of(node), Tensor) for node in nodes)
        return are_tensors and len({tuple(map(self.text, value_of(node).shape)) for node in nodes}) == 1

    def origin(self, node: fx.Node, dtype: torch.dtype) -> fx.Node | None:
        """The node that computed the elements of `node`, if both hold just the same rows."""
        alias = self.resolve(node, dtype)
        if not isinstance(value_of(alias.base), Tensor) or not value_of(alias.base).dim():
            return None
        sizes = {(self.text(v.numel()), self.text(v.shape[-1])) for v in map(value_of, (node, alias.base))}
        is_whole = len(sizes) == 1 and alias.meta.is_contiguous() and self.is_contiguous(alias.base)
        return alias.base if is_whole else None

    def _picks_tokens(self, view: fx.Node, base: fx.Node) -> bool:
        """Whether a view selects some tokens. `x[7:8]` and `x[-1:]` look the same at one size only."""
        if not isinstance(value_of(view), Tensor):
            return False
        part, whole = (Spec.of(value_of(node), self.text) for node in (view, base))
        is_part = whole.token_dim is not None and (part.token_dim is None or not part.is_rows)
        return is_part or isinstance(self.text(value_of(view).storage_offset()), str)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    is_plain = isinstance(node.target, core.Op) and (node.target.is_view or name_of(node) == "_unsafe_view")
    retypes = (
        is_plain
        and isinstance(value_of(node), Tensor)
        and value_of(node).dtype != value_of(node.args[0]).dtype
    )
    return is_plain and not retypes and name_of(node) != "as_strided"


def is_copy(node: fx.Node, dtype: torch.dtype | None) -> bool:
    """Whether a node copies a floating tensor, at most rounding it to `dtype`."""
    if dtype is None or name_of(node) not in ("_to_copy", "clone"):
        return False
    source, result = value_of(node.args[0]), value_of(node)
    return (
        source.is_floating_point()
        and source.device == result.device
        and result.dtype in (dtype, torch.float32)
    )


def ancestors(nodes: Iterable[fx.Node], stop: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """`nodes` and all that they are computed from, short of `stop`."""
    found, pending, stop = set(), list(nodes), set(stop)
    while pending:
        if (node := pending.pop()) not in found and node not in stop:
            found.add(node)
            pending += node.all_input_nodes
    return found


def sole_readers(node: fx.Node, dtype: torch.dtype | None) -> Iterator[fx.Node]:
    """The views and copies that are the only use of `node`, in turn, and then the first other only use."""
    while len(node.users) == 1 and isinstance(value_of(node := next(iter(node.users))), Tensor):
        yield node
        if not (is_view(node) or is_copy(node, dtype)):
            return


def views_of(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, its views, and theirs."""
    yield node
    for user in filter(is_view, node.users):
        yield from views_of(user)
