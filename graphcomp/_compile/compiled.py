"""Pick a path for each call: a trace, graphs without tracing, `torch.compile` between breaks, or eager.

The fastest path that gives eager's result wins, and a slower one comes with a `Reason`.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphcomp import _clock, _observers
from graphcomp._cache.store import in_use
from graphcomp._compile import copies, warmup
from graphcomp._compile.bound_trace import Match
from graphcomp._compile.shared_state import NEEDS_GRADIENTS, OBSERVED, SharedState, needs_gradients
from graphcomp._compile.trace_cache import TraceCache, module_of
from graphcomp._compile.untraced import Untraced
from graphcomp._errors import FirstUseError, GraphcompError, TraceError
from graphcomp._guards import describe
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._runtime.captured_reads import CapturedReads
from graphcomp._runtime.plan import make_plan
from graphcomp._runtime.run import Run, active
from graphcomp._torch import core, patching
from graphcomp._tracing import dims


class Uncompiled(Run):
    """Inside this `with` block, compiled callables run their own Python, and count nothing."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), 0, 0, CapturedReads())


class Compiled:
    def __init__(
        self, function: Callable[..., Any], options: Options, is_traced: Callable[[nn.Module], bool]
    ) -> None:
        self.function, self.options, self._is_traced = function, options, is_traced
        self.module = module_of(function)
        self.before_new_trace: Callable[[], None] = lambda: None
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._positional = [p.name if p.kind is p.POSITIONAL_OR_KEYWORD else "" for p in parameters]
        self.reset()

    def reset(self) -> None:
        named = self.function if self.module is None else type(self.module)
        self.generation = object()
        self.shared = SharedState(getattr(named, "__qualname__", "callable"), self.options)
        self._traces = TraceCache(self.function, self.shared)
        self._untraced: Untraced | None = None
        if not self.options.compiler:
            self._untraced = Untraced(self.function, self.shared, self._is_traced)
        self._is_disabled = _is_disabled() or (not self.options.compiler and self.options.mode == "none")
        self._broken: dict[Any, Reason] = {}  # why, for each form of call that has a graph break
        self._first_uses: set[Reason] = set()  # refusals that may not come again
        self._started: set[Any] = set()  # forms whose first call filled something in
        self._unsupported: Reason | None = None  # why nothing can be traced with this release of torch
        self._with_breaks: Callable[..., Any] | None = None

    @core.hide_from_dynamo
    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], action: Callable[..., Any] | None = None
    ) -> Any:
        """Make the call, or else do `action`, such as `warm_up`, with its arguments."""
        if kwargs:
            args, kwargs = self._by_position(args, kwargs)
        outer, in_use.store = in_use.store, self.shared.codegen.store
        try:
            return (action or self._call)(args, kwargs)
        finally:
            in_use.store = outer

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (outer := active.run) is not None:
            return self._call_within(outer, args, kwargs)
        ambient = core.ambient_state()
        if ambient is None or self._is_disabled:
            return self._fall_back(None if self._is_disabled else OBSERVED, args, kwargs)
        if self._untraced:
            return self._untraced.call(args, kwargs, ambient)
        known = self._traces.find(args, kwargs, ambient)
        match = known or self._new_match(args, kwargs, ambient)
        if type(match) is not Match:
            return self._fall_back(match, args, kwargs)  # type: ignore[arg-type]
        # Asking torch first spares every inference call a Python frame.
        if torch.is_grad_enabled() and needs_gradients(match.tensors, match.traced.executable.state):
            return self._fall_back(NEEDS_GRADIENTS, args, kwargs)
        outputs = self.shared.execute(match.plan, match.tensors, ambient[0])
        if known is None and (change := self._traces.changed_by_ops(match, args, kwargs)):
            raise GraphcompError(
                f"A split op changed a value that the compiled code reads: {change.cause}. "
                "Read it inside the op, or keep it in a tensor that the op declares in `mutates`."
            )
        return match.traced.result(match, outputs)

    def call_repeatable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launch the graph first, and check the module while it runs. If that has changed, call again."""
        ambient = core.ambient_state()
        is_plain = ambient and active.run is None and not torch.is_grad_enabled()
        if is_plain and (match := self._traces.find_on_trial(args, kwargs, ambient)):
            is_unchanged = match.traced.is_unchanged()
            outputs = self.shared.execute(match.plan, match.tensors, match.traced.ambient[0])
            if is_unchanged():
                return match.traced.result(match, outputs)
        return self._call(args, kwargs)

    def warm_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ambient = core.ambient_state()
        if ambient is None or self._is_disabled or _is_disabled():
            return
        chosen, _ = dims.choose(self.function, args, kwargs, None, self.options, {})
        example = warmup.Example(args, kwargs, chosen)
        with torch.no_grad(), _clock.without_collection():
            if self._untraced:
                record = functools.partial(self._untraced.call, ambient=ambient, warm_up=True)
                warmup.untraced(example, self.shared, record)
            else:
                warmup.traced(example, self.shared, functools.partial(self._match_or_warn, ambient=ambient))

    def compile_for(self, tokens: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ambient = core.ambient_state()
        if ambient is None or self._is_disabled or self._untraced:
            return
        match = self._traces.find(args, kwargs, ambient) or self._new_match(args, kwargs, ambient)
        if isinstance(match, Match):
            executable, sizes = match.traced.executable, (tokens, *match.plan.sizes[1:])
            if executable.allows(sizes):
                executable.compile(make_plan(self.options, executable, sizes, ()).padded)

    def _match_or_warn(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any) -> Match | None:
        match = self._traces.find(args, kwargs, ambient) or self._new_match(args, kwargs, ambient)
        if isinstance(match, Reason):
            self.shared.counters.fall_back(match)
        return match if isinstance(match, Match) else None

    def _by_position(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`model(x)` and `model(x=x)` are the same call."""
        kwargs, moved = dict(kwargs), []
        for name in self._positional[len(args) :]:
            if name not in kwargs:
                break
            moved.append(kwargs.pop(name))
        return (*args, *moved), kwargs

    def _call_within(self, outer: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another callable is being recorded, and our steps become part of its graph."""
        if self._untraced or self._is_disabled or isinstance(outer, Uncompiled):
            return self.function(*args, **kwargs)
        with outer.traced():
            ambient, generation = core.ambient_state(), self.generation
            match: Any = ambient and self._traces.find(args, kwargs, ambient)
            if ambient and not match:
                with outer.unobserved():
                    match = self._new_match(args, kwargs, ambient)
                match = self._traces.find(args, kwargs, ambient) or match  # now its reads are noted
            if type(match) is Match:
                traced = match.traced
                outer.spanned[traced.executable] = match.plan.sizes
                if (id(self), traced) not in outer.checks:
                    is_unchanged = traced.is_unchanged()
                    outer.checks[id(self), traced] = lambda: self.generation is generation and is_unchanged()
                outputs = self.shared.execute(match.plan, match.tensors, traced.ambient[0], outer)
                return traced.result(match, outputs)
        if match:
            cause = f"it calls {self.shared.counters.name}, which a replay cannot check: {match.cause}"
            outer.refuse(cause, match.fix, match.place)
        return self.function(*args, **kwargs)

    def _new_match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any
    ) -> Match | Reason | None:
        """A match, or why there is none, or None for a call that loses nothing by running eagerly."""
        if _is_disabled():
            return None
        weights = self.module.parameters() if self.module is not None else ()
        if needs_gradients(dims.tensors_in((args, kwargs)).values(), weights):
            return NEEDS_GRADIENTS
        self.before_new_trace()
        if self.module is not None:
            copies.bind_all(self.module)
        if self._unsupported:
            return self._unsupported
        form = _form(args, kwargs)
        if form in self._broken:
            return self._broken[form]
        try:
            return self._traces.add(args, kwargs, ambient)
        except (TraceError, patching.UnsupportedTorch, ImportError, AttributeError) as error:
            # With an unsupported torch, even importing the tracer may fail.
            if why := patching.why_unsupported():
                self._unsupported = why
                return why
            if not isinstance(error, TraceError):
                raise
            call = _observers.ObservedCall(self.shared, self.function, args, kwargs)
            for observer in _observers.watching():
                observer.refused(call, error.reason)
            if isinstance(error, FirstUseError):
                self._first_uses.add(error.reason)
            return error.reason

    def _fall_back(self, reason: Reason | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counters = self.shared.counters
        if reason is None or reason.kind is not Kind.BREAK:
            if reason is not None:
                counters.fall_back(reason)
            return self.function(*args, **kwargs)

        form = _form(args, kwargs)
        if form in self._broken or self.options.strict:
            counters.fall_back(reason)
            if self._with_breaks is None:
                from graphcomp._compile.backend import with_graph_breaks

                self._with_breaks = with_graph_breaks(self.function, self.shared)
            # One warning has said that this call is slow, and why.
            with counters.without_warnings():
                return self._with_breaks(*args, **kwargs)
        # If the fault is the call's own, such as a wrong shape, this raises it as eager would.
        result = self.function(*args, **kwargs)
        if reason in self._first_uses and form not in self._started:
            self._started.add(form)
            return result
        self._broken[form] = reason
        counters.fall_back(reason)
        return result


def _is_disabled() -> bool:
    return os.environ.get("GRAPHCOMP_DISABLE", "0") not in ("", "0")


def _form(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call's keywords, flags and argument types: a small key under which to remember a graph break."""
    values = [*args, *kwargs.values()]
    return *kwargs, *(value if isinstance(value, bool) else describe.kind(value) for value in values)
