"""Track what captured code reads besides its arguments, so that a change there selects another graph.

Code under capture reads the forward context and its globals only once, and the graph bakes in what it saw.
So the numbers and tensor addresses that it read become part of the graph's key.
"""

import types
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from graphcomp._context import ForwardContext
from graphcomp._guards import describe, paths
from graphcomp._guards.paths import Path, named_path, named_values
from graphcomp._guards.reachable import reachable
from graphcomp._split_op import SplitOp


def state_of(value: Any) -> Hashable:
    """What a graph would bake in of one value, short of the values inside it."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if describe.is_constant(value):
        return repr(value)
    return len(value) if isinstance(value, list | tuple | dict) else describe.kind(value)


class TrackedContext(ForwardContext):
    """A forward context that tells `notify` of each field that is looked for."""

    __slots__ = ("__notify",)

    def __init__(self, context: ForwardContext, notify: Callable[[str], None]) -> None:
        self.__dict__ = context.__dict__
        self.__notify = notify

    def __getattribute__(self, name: str) -> Any:
        get = super().__getattribute__
        if name == "__dict__":
            for field in list(get(name)):
                get("_TrackedContext__notify")(field)
        elif not name.startswith("__"):
            get("_TrackedContext__notify")(name)
        return get(name)


class CapturedReads:
    """The paths that one callable's graphs depend on. They are learned as it runs, and only grow."""

    def __init__(self) -> None:
        self.keyed: set[str] = set()  # fields that an op's own `key` or `prepare` takes care of
        self._paths: dict[Path, None] = {}
        self._held: list[Any] = []
        self._ignored: set[Path] = set()
        self._pending: dict[Path, Hashable] = {}
        self._read: Callable[..., tuple[Any, ...]] | None = None

    def values(self, context: ForwardContext | None) -> tuple[Any, ...]:
        if self._read is None:
            return ()
        try:
            return self._read(None, self._held, None, None, context)[0]
        except Exception:  # some path leads nowhere now, and its owner can fail in any way
            found = paths.Values(held=self._held, context=context)
            return tuple(found[path] for path in self._paths)

    def key(self, context: ForwardContext | None) -> Hashable:
        return self._read and tuple(map(state_of, self.values(context)))

    def notice_field(
        self, context: ForwardContext | None, name: str | None, *, is_keyed: bool = False
    ) -> None:
        path: Path = (("root", "context"), ("attr", name)) if name else (("root", "context"),)
        value = paths.Values(context=context)[path]
        if path not in self._pending and (not is_keyed or isinstance(value, Tensor)):
            self._notice(reachable(value, path) if name else {path: value})

    def notice_globals(self, op: SplitOp) -> None:
        """The tensors, and the bare numbers, that an op's function names."""
        function = op.function
        if not isinstance(function, types.FunctionType) or function in self._held:
            return
        self._held.append(function)
        root: Path = (("root", "held"), ("item", len(self._held) - 1))
        for name, value in named_values(function).items():
            if value is not op.capturable:
                found = reachable(value, path := named_path(root, function, name))
                bare = {path: value} if describe.is_constant(value) else {}
                self._notice(
                    {route: item for route, item in found.items() if isinstance(item, Tensor)} | bare
                )

    def learn(self, context: ForwardContext | None) -> None:
        """After a run. What the run itself changed is its own bookkeeping, and would never repeat."""
        found = paths.Values(held=self._held, context=context)
        self._ignored |= {path for path, before in self._pending.items() if state_of(found[path]) != before}
        known = [*self._paths, *self._pending]
        fresh = [
            path for path in known if not any(path[:end] in self._ignored for end in range(1, len(path) + 1))
        ]
        self._pending = {}
        if (learned := dict.fromkeys(fresh)).keys() != self._paths.keys():
            self._paths, self._read = learned, paths.reader(list(learned))

    def _notice(self, values: dict[Path, Any]) -> None:
        self._pending = {path: state_of(value) for path, value in values.items()} | self._pending
