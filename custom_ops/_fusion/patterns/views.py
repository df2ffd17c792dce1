"""Look through views and casts to the node that computed a value.

Patterns are matched on where a value's elements lie, so it makes no difference which of `split`, `chunk`,
`view`, `transpose` or indexing put them there.
"""

import contextlib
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
        if is_view(node) or is_copy(node, dtype):
            alias = self.resolve(node.args[0], dtype, start)  # type: ignore[arg-type]
            with contextlib.suppress(RuntimeError):  # this view may be possible only of the copy
                if not self._picks_tokens(node, alias.base):
                    return (
                        Alias(alias.base, self.call(node, lambda _: alias.meta)) if is_view(node) else alias
                    )
        with symbolic.real_tensors():
            return Alias(node, self.layout(node).empty() if isinstance(value_of(node), Tensor) else None)  # type: ignore[arg-type]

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


def views_of(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, its views, and theirs."""
    yield node
    for user in filter(is_view, node.users):
        yield from views_of(user)
