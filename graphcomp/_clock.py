"""The slow phases of starting up, and where this process's time has gone."""

import contextlib
import gc
import threading
import time
from collections import Counter
from collections.abc import Iterator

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
