"""Step in front of Dynamo's own functions, for one thread and for the length of a `with` block.

Other threads get the original function, and the last block to end puts it back.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import exc, variables

Place = tuple[Any, str]  # a class or a module, and the name of a function in it
Taps = dict[Place, Callable[..., Any]]  # each takes the original function, then its arguments

_lock = threading.Lock()
_thread = threading.local()
_users: Counter[Place] = Counter()
_originals: dict[Place, Any] = {}  # None where a class inherits the function


def joined(*groups: Taps) -> Taps:
    """Where several tap one place, the later steps in front of the earlier."""
    taps: Taps = {}
    for group in groups:
        for place, tap in group.items():
            taps[place] = functools.partial(_chained, tap, taps[place]) if place in taps else tap
    return taps


def break_graph(cause: str, why: str) -> None:
    exc.unimplemented(gb_type=cause, context="", explanation=why, hints=[])


def builtin_of(function: Any) -> Any:
    """The builtin that one of Dynamo's variables stands for, or None."""
    # By its module, because newer releases give some builtins a class of their own.
    is_builtin = type(function.realize()).__module__ == variables.BuiltinVariable.__module__
    return function.as_python_constant() if is_builtin else None


@contextlib.contextmanager
def tapped(taps: Taps) -> Iterator[None]:
    with _lock:
        for place in taps:
            if not _users[place]:
                _originals[place] = vars(place[0]).get(place[1])
                setattr(*place, _switch(place, getattr(*place)))
            _users[place] += 1
    outer, _thread.taps = getattr(_thread, "taps", {}), taps
    try:
        yield
    finally:
        _thread.taps = outer
        with _lock:
            for place in taps:
                _users[place] -= 1
                if not _users[place]:
                    _restore(place, _originals.pop(place))


def _restore(place: Place, original: Any) -> None:
    if original:
        setattr(*place, original)
    else:
        delattr(*place)


def _chained(
    outer: Callable[..., Any], inner: Callable[..., Any], original: Any, *args: Any, **kwargs: Any
) -> Any:
    return outer(functools.partial(inner, original), *args, **kwargs)


def _switch(place: Place, original: Callable[..., Any]) -> Callable[..., Any]:
    def switch(*args: Any, **kwargs: Any) -> Any:
        tap = getattr(_thread, "taps", {}).get(place)
        return tap(original, *args, **kwargs) if tap else original(*args, **kwargs)

    return switch
