"""Time the phases of a cold start, and keep Python's collector and frame stack from slowing them down."""

import contextlib
import functools
import gc
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

seconds: Counter[str] = Counter()  # by phase, without the phases inside it

_open = threading.local()


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    outer, _open.name, start = getattr(_open, "name", None), name, time.perf_counter()
    try:
        yield
    finally:
        _open.name, elapsed = outer, time.perf_counter() - start
        seconds[name] += elapsed  # type: ignore[assignment]
        if outer:
            seconds[outer] -= elapsed  # type: ignore[assignment]


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep scanning all that importing and tracing make."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def with_deep_stack(function: Callable[P, R]) -> Callable[P, R]:
    """Give a compiler's deep recursion one large chunk of CPython's frame stack.

    The usual chunks are 16 KiB. Each call across the end of one maps new memory, and unmaps it on return.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=2**16)  # its chunk is twice that, and half is free
    return functools.wraps(function)(call)
