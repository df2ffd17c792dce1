"""Our errors and warnings. Each message names the cause and the fix."""


class GraphcompError(Exception):
    """The base of every error that graphcomp raises."""


class GraphcompWarning(UserWarning):
    """A call took a slower path to stay correct. `strict=True` raises instead."""


class TraceError(GraphcompError):
    """The code cannot be traced as one graph. Nothing has run yet, so another path may take the call."""


class FirstUseError(TraceError):
    """The code fills an attribute that was empty, such as a lazy table. The next call may well trace."""


class CaptureError(GraphcompError):
    """The code cannot be recorded as a CUDA graph."""
