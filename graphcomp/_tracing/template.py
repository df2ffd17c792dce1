"""Build a call's result around the tensors that a graph computed, with none of the call's own Python."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from graphcomp import _tree
from graphcomp._tracing.shapes import Sizes, evaluate

# Where one value comes from: an index into the outputs or the inputs, a size expression, or the value itself.
Leaf = tuple[Literal["output", "input", "size", "constant"], Any]


class Template(NamedTuple):
    tree: _tree.Tree
    leaves: list[Leaf]

    @classmethod
    def of(cls, value: Any) -> tuple["Template", list[Tensor]]:
        """A template that takes the tensors in `value` as its outputs, and those tensors."""
        tree, found = _tree.flatten(value)
        places = itertools.count()
        leaves: Any = [("output", next(places)) if _tree.is_tensor(x) else ("constant", x) for x in found]
        return cls(tree, leaves), list(filter(_tree.is_tensor, found))

    def values(self, outputs: Sequence[Tensor], inputs: Sequence[Any] = (), sizes: Sizes = ()) -> list[Any]:
        values = []
        for kind, value in self.leaves:
            if kind == "output":
                value = outputs[value]
            elif kind != "constant":
                value = inputs[value] if kind == "input" else evaluate(value, sizes)
            values.append(value)
        return values

    def build(self, outputs: Sequence[Tensor], inputs: Sequence[Any] = (), sizes: Sizes = ()) -> Any:
        return _tree.unflatten(self.tree, iter(self.values(outputs, inputs, sizes)))
