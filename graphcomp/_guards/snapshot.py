"""Guards for untraced code, on everything that its module, or its globals and closure, can reach."""

import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from graphcomp._guards import describe, guards, paths
from graphcomp._guards.guards import KEYS, KIND, LENGTH, VALUE, Guard
from graphcomp._guards.paths import Path, named_path, named_values
from graphcomp._guards.quick_check import QuickCheck
from graphcomp._guards.reachable import reachable
from graphcomp._torch import core

STATE = "_graphcomp"  # where a module keeps what has been compiled for it


class StateGuards:
    """It notices whatever is replaced, added or removed, and not what is written inside a tensor."""

    def __init__(self, function: Callable[..., Any], checks_itself: Callable[[nn.Module], bool]) -> None:
        self._function, self._checks_itself = function, checks_itself
        self.tensors: list[Tensor] = []
        values = paths.Values(function=function)
        self._guards = [Guard(path, values[path]) for path in self._paths(values)]
        self._quick_check = QuickCheck(self._guards, values)
        self.tensors += [value for value in values.known.values() if isinstance(value, Tensor)]

    def holds(self) -> bool:
        return self._quick_check.holds()

    def change(self) -> str:
        """Why it no longer holds."""
        failure = guards.first_failure(self._guards, paths.Values(function=self._function))
        return failure or "a tensor was replaced"

    def _paths(self, values: paths.Values) -> Iterator[Path]:
        function, root = self._function, (("root", "function"),)
        starts: list[Path]
        if isinstance(function, types.MethodType):
            starts = [(*root, ("attr", "__self__"))]
        elif isinstance(function, types.FunctionType):
            starts = [named_path(root, function, name) for name in named_values(function)]
        else:
            starts = [root]
        seen: set[int] = set()
        for start in starts:
            yield from self._under(start, values, seen)

    def _under(self, path: Path, values: paths.Values, seen: set[int], held: bool = False) -> Iterator[Path]:
        """What a module has `held` is its settings. A function's own objects also hold its runner's state."""
        value = values[path]
        if describe.is_constant(value):
            yield *path, VALUE
        elif not isinstance(value, nn.Module):
            for route, item in reachable(value, path).items():
                if isinstance(item, Tensor):
                    yield *route, VALUE
                elif isinstance(item, nn.Module):
                    yield from self._under(route, values, seen)
                elif held and (describe.is_constant(item) or callable(item)):
                    yield *route, VALUE
                elif held and isinstance(item, dict | list | tuple):
                    yield *route, KEYS if isinstance(item, dict) else LENGTH
        elif id(value) not in seen:
            seen.add(id(value))
            yield *path, KIND
            yield from ((*path, ("attr", hooks), KEYS) for hooks in core.FORWARD_HOOKS)
            if value is not getattr(self._function, "__self__", None) and self._checks_itself(value):
                self.tensors += value.parameters()
                return
            yield *path, ("call", "('forward' in {}.__dict__)")
            for store in core.MODULE_STORES:
                yield *path, ("attr", store), KEYS
                for name in getattr(value, store):
                    yield from self._under((*path, ("attr", store), ("item", name)), values, seen)
            for name in vars(value).keys() - core.MODULE_INTERNALS - {STATE}:
                yield from self._under((*path, ("attr", name)), values, seen, held=True)


class Snapshot(StateGuards):
    """Of a whole module. It also notices weights and buffers that are written in place."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, checks_itself=lambda _: False)
        self._versions = core.versions(self.tensors)

    def holds(self) -> bool:
        return super().holds() and core.versions(self.tensors) == self._versions
