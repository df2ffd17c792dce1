"""Call a split op between graphs. It sees exactly the real tokens, as it would with no compiler."""

import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphcomp import _tree
from graphcomp._codegen.loader import copy_of
from graphcomp._errors import GraphcompError, WrongFakeError
from graphcomp._runtime.gaps import close_gaps, has_gaps
from graphcomp._split_op import SplitOp
from graphcomp._splitting.program import Autocasts
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout


@dataclass(frozen=True)
class OpSite:
    """One call of a split op, at one padded size. Its arguments are a flat list of leaves."""

    op: SplitOp
    arguments: _tree.Tree  # of (args, kwargs)
    results: Sequence[Layout]
    tokens: int  # padding included
    dims: Mapping[int, int] = field(default_factory=dict)  # the token dimension of each leaf that has one
    counts: Mapping[int, Callable[[int], Any]] = field(default_factory=dict)  # leaves that follow the tokens
    written: Sequence[int] = ()  # leaves
    result_dims: Sequence[int | None] = ()
    autocasts: Autocasts = ()
    fixed_strides: Collection[int] = ()  # leaves whose strides are known not to follow the tokens

    def call(self, leaves: Sequence[Any]) -> Any:
        args, kwargs = _tree.unflatten(self.arguments, iter(leaves))
        if not self.autocasts:
            return self.op.function(*args, **kwargs)
        with core.only_autocast(self.autocasts):
            return self.op.function(*args, **kwargs)


def real_rows(tensor: Tensor, dim: int | None, tokens: int, padded: int) -> Tensor:
    if dim is None or tokens == padded:
        return tensor
    return tensor.narrow(dim, 0, tensor.shape[dim] // padded * tokens)


def checked_results(op: SplitOp, returned: Any, expected: Sequence[Layout]) -> list[Tensor]:
    """The tensors that an op returned, if they are what its fake promised: compiled code relies on that."""
    items = returned if isinstance(returned, tuple | list) else [returned]
    results = [item for item in items if item is not None]
    found = [
        (list(item.shape), item.dtype, item.device) if isinstance(item, Tensor) else item for item in results
    ]
    promised = [(list(layout.shape), layout.dtype, layout.device) for layout in expected]
    if found != promised:
        raise WrongFakeError(
            f"{op.name} returned {found}, but its fake promised {promised}. Correct the fake."
        )
    return results


class EagerCall:
    def __init__(self, site: OpSite) -> None:
        self._site = site
        self._keeps: bool | None = None  # whether the op holds on to its arguments; None until it has run

    def bind(self, leaves: Sequence[Any], outputs: Sequence[Tensor], tokens: int) -> Callable[[], Any]:
        """A call that reads the real rows of padded `leaves`, and fills those of padded `outputs`."""
        site, fitted = self._site, list(leaves)
        for index, dim in site.dims.items():
            fitted[index] = real_rows(leaves[index], dim, tokens, site.tokens).detach()
        for index, count in site.counts.items():
            fitted[index] = count(tokens)
        targets = [
            real_rows(out, dim, tokens, site.tokens)
            for out, dim in zip(outputs, site.result_dims, strict=True)
        ]
        layouts = list(map(Layout.of, targets))
        following = site.dims.keys() - site.fixed_strides if tokens < site.tokens else ()
        gapped = {index for index in following if has_gaps(leaves[index], site.dims[index])}
        args, kwargs = _tree.unflatten(site.arguments, iter(fitted))
        function, is_plain = site.op.function, not (gapped or site.autocasts)
        views = [fitted[index] for index in site.dims]
        memory = list(map(core.storage_id, views))

        def holders() -> int:
            return sum(map(sys.getrefcount, views)) + sum(map(core.memory_users, memory))

        def call() -> None:
            if is_plain and self._keeps is False:
                before, returned = holders(), function(*args, **kwargs)
                if targets or returned is not None:
                    self._store(returned, targets, layouts)
                    del returned
                if holders() > before:
                    self._keeps = True
                    raise GraphcompError(
                        f"{site.op.name} kept an argument, which the next replay overwrites. Keep a clone."
                    )
            else:
                self._call_on_copies(fitted, gapped, tokens, targets, layouts)

        return call

    def _call_on_copies(
        self, leaves: list[Any], gapped: set[int], tokens: int, targets: list[Tensor], layouts: list[Layout]
    ) -> None:
        """The next replay overwrites the arguments, so an op that keeps them must be given copies."""
        site = self._site
        memory = [core.storage_id(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        tied = {memory[index] for index in site.written if memory.count(memory[index]) > 1}
        chosen = gapped if self._keeps is False else site.dims.keys()
        copies = {i: copy_of(leaves[i]) for i in chosen - gapped if memory[i] not in tied}
        for first in gapped:
            if first not in copies:
                # What the op writes through one view, it must see through the others.
                group = [i for i in site.dims if i == first or memory[i] in tied & {memory[first]}]
                copies |= close_gaps({i: (leaves[i], site.dims[i]) for i in group}, tokens, site.tokens)
        self._store(
            site.call([copies.get(index, leaf) for index, leaf in enumerate(leaves)]), targets, layouts
        )
        for index in copies.keys() & site.written:
            leaves[index].copy_(copies[index])
        if self._keeps is None:
            survivors = [weakref.ref(copy.untyped_storage()) for copy in copies.values()]
            del copies
            self._keeps = any(survivor() is not None for survivor in survivors)

    def _store(self, returned: Any, targets: list[Tensor], layouts: list[Layout]) -> None:
        for target, result in zip(targets, checked_results(self._site.op, returned, layouts), strict=True):
            target.copy_(result)
