"""Callbacks through which the debugger follows the compiler, which cannot import it.

Only slow paths call them, so a replay pays nothing.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from graphcomp._reason import Reason


class ObservedCall(NamedTuple):
    shared: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Observer:
    """While any observer watches, traces are made afresh: the cache does not hold their graphs."""

    wants_kernels = False  # pieces are compiled afresh too

    def traced(self, call: ObservedCall, built: Any, entry: Any, miss: Reason | None) -> None:
        """A call became one program. `miss` is why the cache did not have it."""

    def retraced(self, call: ObservedCall, reason: Reason) -> None:
        """No earlier trace stood for a call."""

    def refused(self, call: ObservedCall, reason: Reason) -> None:
        """A call cannot be one program. None of it has run yet."""

    def transformed(self, original: CodeType, code: CodeType) -> None:
        """Dynamo rewrote a frame's bytecode."""

    def built_part(self, built: Any) -> None:
        """A graph that Dynamo handed over became a program."""

    def generated(self, piece: Any, source: str) -> None:
        """Inductor wrote a piece's kernels."""

    def compiled(self, piece: Any, variant: Any) -> None:
        """A piece got a form that can run."""

    def fell_back(self, name: str, reason: Reason) -> None:
        """A call took a slower path."""


_attached: list[Observer] = []
dump_to: Callable[[str], Observer] | None = None  # set by the debugger, for `GRAPHCOMP_DUMP`


def watching() -> list[Observer]:
    folder = os.environ.get("GRAPHCOMP_DUMP")
    return list(dict.fromkeys([*_attached, *([dump_to(folder)] if folder and dump_to else [])]))


@contextlib.contextmanager
def attached(observer: Observer) -> Iterator[None]:
    """Let `observer` watch every thread."""
    _attached.append(observer)
    try:
        yield
    finally:
        _attached.remove(observer)
