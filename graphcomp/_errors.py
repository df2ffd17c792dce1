"""Our errors and warnings. Each message names the cause and the fix."""

import contextlib
from collections.abc import Iterator

from graphcomp._reason import MOVE_IT, Kind, Place, Reason


class GraphcompError(Exception):
    """The base of every error that graphcomp raises."""


class GraphcompWarning(UserWarning):
    """A call took a slower path to stay correct. `strict=True` raises instead."""


class TraceError(GraphcompError):
    """The code cannot be traced as one graph. Nothing has run yet, so another path may take the call."""

    def __init__(self, cause: str, fix: str = MOVE_IT, place: Place | None = None) -> None:
        self.reason = Reason(Kind.BREAK, cause, fix, place)
        super().__init__(self.reason)


class FirstUseError(TraceError):
    """The code fills an attribute that was empty, such as a lazy table. The next call may well trace."""


class CaptureError(GraphcompError):
    """The code cannot be recorded as a CUDA graph."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason
        super().__init__(reason)


class WrongFakeError(GraphcompError):
    """A split op returned other tensors than its fake promised."""


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Report an `OSError` as "Cannot `action`", with the system's reason."""
    try:
        yield
    except OSError as error:
        raise GraphcompError(f"Cannot {action}: {error.strerror}.") from None


def brief(error: Exception) -> str:
    """Someone else's error, short enough to quote."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"
