"""Track where the real rows of a tensor are, along the dimension that follows the token count.

As a rule they come first. Flattening `[batch, tokens]` gives one dimension of `batch` *blocks*, each with its
real rows first and its padding after them. Ops that treat all rows alike keep that order, and a later reshape
can undo it.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx

from graphcomp._splitting import effects
from graphcomp._torch import core
from graphcomp._tracing.shapes import TOKENS, Size, Spec

RESHAPES = frozenset(("view", "_unsafe_view", "reshape", "_reshape_alias"))

# A count as its primes and its symbolic sizes, which can be divided without assuming anything of the sizes.
Factors = Counter[Size]

_PRODUCT = re.compile(r"(\d+|s\[\d+\])(\*(\d+|s\[\d+\]))*")
_KEEP_ROWS = RESHAPES | {"unsqueeze", "expand", "slice", "alias", "clone", "t", "transpose", "permute"}


class RowOrder:
    def __init__(self, expr: Callable[[Any], Size]) -> None:
        self._expr = expr
        self._blocks: dict[fx.Node, Factors] = {}
        self._written: set[int] = set()  # memory that may no longer hold what the op that made it gave

    def is_plain(self, node: fx.Node) -> bool:
        """Whether the real rows of a node's results come first."""
        return not self._blocks_of(node)

    def folded_by(self, node: fx.Node) -> fx.Node:
        """The reshape that gave a node its blocks."""
        while source := next((each for each in node.all_input_nodes if not self.is_plain(each)), None):
            node = source
        return node

    def follow(self, node: fx.Node) -> bool:
        """Note the order of an op's results. False if real rows and padding meet in it."""
        self._written.update(map(core.storage_id, effects.written_by(node)))
        sources = [source for source in node.all_input_nodes if self._rows_of(source)]
        orders = list(map(self._blocks_of, sources))
        if not sources or any(order != orders[0] for order in orders):
            return not sources
        blocks = orders[0]
        if effects.name_of(node) in RESHAPES:
            if not self._rows_of(node):  # it drops a single token's dimension, as assigning to an index may
                return False
            (before, dim), (after, new_dim) = self._rows_of(sources[0])[0], self._rows_of(node)[0]
            total, outer = blocks + self._factors(before.shape[:dim]), self._factors(after.shape[:new_dim])
            blocks = total - outer
            if not outer <= total or not blocks + Counter([TOKENS]) <= self._factors([after.shape[new_dim]]):
                return False
        self._blocks[node] = blocks
        return True

    def numbers_rows(self, index: Any, count: Any) -> bool:
        """Whether `index` is `arange(count)` along its token dimension, so that each row picks itself."""
        while isinstance(index, fx.Node) and isinstance(index.target, core.Op) and self.is_plain(index):
            sizes = [self._expr(tensor.shape[dim]) for tensor, dim in self._rows_of(index)]
            if sizes != [self._expr(count)] or core.storage_id(effects.value_of(index)) in self._written:
                break
            if effects.name_of(index) == "arange":
                named = core.named_arguments(index.target, index.args, index.kwargs)
                return (named.get("start", 0), named.get("step", 1)) == (0, 1)
            index = index.args[0] if effects.name_of(index) in _KEEP_ROWS else None
        return False

    def _blocks_of(self, node: Any) -> Factors:
        return self._blocks.get(node.args[0] if node.target is operator.getitem else node, Counter())

    def _rows_of(self, node: fx.Node) -> list[tuple[Tensor, int]]:
        """Each of its tensors that follows the token count, with the dimension that does."""
        dims = ((tensor, Spec.of(tensor, self._expr).token_dim) for tensor in effects.tensors_of(node))
        return [(tensor, dim) for tensor, dim in dims if dim is not None]

    def _factors(self, sizes: Iterable[Any]) -> Factors:
        factors = Factors()
        for size in map(str, map(self._expr, sizes)):
            for part in size.split("*") if _PRODUCT.fullmatch(size) else [size]:
                factors.update(_primes(int(part)) if part.isdigit() else [part])
        return factors


def _primes(number: int) -> list[int]:
    primes, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            primes.append(divisor)
            number //= divisor
    return primes if number == 1 else [*primes, number]
