"""Set up the call that `explain` or `verify` examines, with its own state, so the target is untouched."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphcomp import _observers
from graphcomp._compile import api
from graphcomp._compile.bound_trace import BoundTrace, Entry, Match
from graphcomp._compile.shared_state import SharedState
from graphcomp._compile.trace_cache import TraceCache, module_of
from graphcomp._context import current
from graphcomp._errors import GraphcompError
from graphcomp._observers import ObservedCall
from graphcomp._options import Options
from graphcomp._torch import core, debugging
from graphcomp._tracing import dims


@contextlib.contextmanager
def of(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, given: Mapping[str, Any]
) -> Iterator[ObservedCall]:
    if not callable(target) or isinstance(target, type):
        raise GraphcompError(f"Pass a module or a function, got {target!r}.")
    api.check_arguments(args)
    if core.ambient_state() is None:
        raise GraphcompError(
            "A torch mode, a transform or a global module hook is active, so nothing would be compiled. "
            "Make this call outside it."
        )
    target = debugging.without_torch_compile(target)
    function, options = target.forward if isinstance(target, nn.Module) else target, Options()
    if compiled := api.find(target):
        # A subclass may have overridden the compiled `forward`.
        function = compiled.function if hasattr(function, "__wrapped__") else function
        options = compiled.options
    parsed = Options.parse(given)
    options = dataclasses.replace(options, **{name: getattr(parsed, name) for name in given})
    dims.check_names(function, options)
    with tempfile.TemporaryDirectory(prefix="graphcomp-") as folder, torch.no_grad():
        shared = SharedState(name_of(function), dataclasses.replace(options, cache_dir=folder, strict=False))
        yield ObservedCall(shared, function, tuple(args), dict(kwargs or {}))


def name_of(function: Any) -> str:
    module = module_of(function)
    return getattr(function, "__name__", "callable") if module is None else type(module).__name__


def trace(call: ObservedCall, observer: _observers.Observer) -> None:
    """Trace the call as the compiler does, running none of it. Raises a TraceError if it is not one graph."""
    with _observers.attached(observer):
        match = TraceCache(call.function, call.shared).add(call.args, call.kwargs, core.ambient_state())
    if match is None:
        raise GraphcompError("The call has no tokens, so nothing would be compiled. Pass at least one.")


def ready(call: ObservedCall, entry: Entry, **options: Any) -> tuple[SharedState, Match]:
    """The traced call under other options, with no graphs."""
    changed = dataclasses.replace(call.shared.options, mode="none", strict=False, **options)
    shared = SharedState(call.shared.counters.name, changed)
    trace = BoundTrace(entry, call.function, core.ambient_state(), shared)
    if (match := trace.match(call.args, call.kwargs, current.get())) is None:
        raise GraphcompError(
            f"Running {shared.counters.name} changed what its trace depends on, irreversibly. "
            "Keep such state in the module, the arguments or the forward context."
        )
    return shared, match
