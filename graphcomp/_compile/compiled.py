"""A compiled callable: for each call, the fastest path that gives eager's result."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from graphcomp import _observers
from graphcomp._cache.store import in_use
from graphcomp._compile import resize
from graphcomp._compile.host import NEEDS_GRADIENTS, Host
from graphcomp._compile.traced import Match
from graphcomp._compile.traces import Traces
from graphcomp._compile.untraced import Untraced
from graphcomp._errors import GraphcompError, TraceError
from graphcomp._options import Options
from graphcomp._runtime.probes import Probes
from graphcomp._runtime.run import Run, active
from graphcomp._torch import core
from graphcomp._tracing import describe, dims

_OBSERVED = "It runs uncompiled, because a torch mode, a transform or a global module hook must see every op."

_NO_RUN = Run(torch.device("cpu"), 0, 0, Probes())


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """In this thread, compiled callables run their own Python, and count nothing."""
    outer, active.run = active.run, _NO_RUN
    try:
        yield
    finally:
        active.run = outer


class Compiled:
    def __init__(
        self, function: Callable[..., Any], options: Options, is_traced: Callable[[nn.Module], bool]
    ) -> None:
        self.function, self.options, self._is_traced = function, options, is_traced
        owner = getattr(function, "__self__", None)
        self.module = owner if isinstance(owner, nn.Module) else None
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._positional = [p.name if p.kind is p.POSITIONAL_OR_KEYWORD else "" for p in parameters]
        self.reset()

    def reset(self) -> None:
        name = (
            type(self.module).__qualname__
            if self.module is not None
            else getattr(self.function, "__qualname__", "callable")
        )
        self.generation = object()
        self.host = Host(name, self.options)
        self._traces = Traces(self.function, self.module, self.host)
        self._untraced = (
            None if self.options.compiler else Untraced(self.function, self.host, self._is_traced)
        )
        self._is_disabled = _is_disabled() or (not self.options.compiler and self.options.mode == "none")
        self._broken: dict[Any, str] = {}  # why, for each form of call that has a graph break
        self._with_breaks: Callable[..., Any] | None = None

    @core.hide_from_dynamo
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], warm_up: bool = False) -> Any:
        if kwargs:
            args, kwargs = self._by_position(args, kwargs)
        outer, in_use.store = in_use.store, self.host.recipe.store
        try:
            return self._warm_up(args, kwargs) if warm_up else self._call(args, kwargs)
        finally:
            in_use.store = outer

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (outer := active.run) is not None:
            return self._call_within(outer, args, kwargs)
        ambient = core.ambient_state()
        if ambient is None or self._is_disabled:
            return self._fall_back(None if self._is_disabled else _OBSERVED, args, kwargs)
        if self._untraced:
            return self._untraced.call(args, kwargs, ambient)
        match = self._traces.find(args, kwargs, ambient) or self._new_match(args, kwargs, ambient)
        if type(match) is not Match:
            return self._fall_back(match, args, kwargs)
        return self._run(match, args, kwargs)

    def _warm_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ambient = core.ambient_state()
        if ambient is None or self._is_disabled or _is_disabled():
            return
        with torch.no_grad():
            if self._untraced:
                chosen, _ = dims.choose(self.function, args, kwargs, None, self.options, {})
                rows = [*sum(chosen.named[:1], []), *(dim for dim in chosen.guessed if dim[1] == 0)]
                pads = self.options.padding == "assume" and bool(rows)
                self._untraced.call(args, kwargs, ambient, warm_up=True)
            elif (match := self._warm(args, kwargs, ambient)) is not None:
                chosen, _ = dims.choose(self.function, args, kwargs, None, self.options, {})
                specs = match.traced.job.program.specs
                traced = [
                    (t, spec.token_dim)
                    for t, spec in zip(match.tensors, specs, strict=False)
                    if spec.token_dim is not None
                ]
                rows = [*sum(chosen.named[:1], []), *traced]
                job, padding = match.traced.job, self.options.padding
                pads = bool(rows) and (padding == "assume" or (padding == "auto" and not job.unpaddable))
                if not self.host.replayer.uses_graphs(job.device):
                    for size in self.options.capture_sizes:
                        if job.allows(sizes := (size, *match.plan.sizes[1:])):
                            job.compile(sizes)
                    return
            else:
                return
            # Largest first, so that smaller graphs reuse its memory in the pool.
            for size in reversed(self.options.capture_sizes if pads else ()):
                # An op may refuse to prepare for fewer tokens than the example's batch has.
                with (
                    contextlib.suppress(*[GraphcompError] * (size < chosen.tokens)),
                    resize.call_of(size, rows, args, kwargs) as call,
                ):
                    if self._untraced:
                        self._untraced.call(*call, ambient, warm_up=True)
                    elif (match := self._warm(*call, ambient)) and match.traced.job.program.condition.count(
                        f"s[0] == {size}"
                    ):
                        break  # the code fixes the token count, so every size would cost a trace

    def _warm(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any) -> Match | None:
        match = self._traces.find(args, kwargs, ambient) or self._new_match(args, kwargs, ambient)
        if type(match) is not Match:
            if match is not None:
                self.host.counters.fall_back(str(match))
            return None
        with core.only_autocast(()):
            self.host.replayer.warm_up(match.plan, match.tensors)
        return match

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

    def _run(self, match: Match, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traced = match.traced
        if torch.is_grad_enabled() and traced.needs_gradients(match.tensors):
            return self._fall_back(NEEDS_GRADIENTS, args, kwargs)
        return traced.result(match, self.host.execute(match.plan, match.tensors, bool(traced.ambient[0])))

    def _call_within(self, outer: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another callable is being recorded, and our steps become part of its graph."""
        if self._untraced or self._is_disabled or outer is _NO_RUN:
            return self.function(*args, **kwargs)
        with outer.traced():
            ambient, generation = core.ambient_state(), self.generation
            match = ambient and (
                self._traces.find(args, kwargs, ambient) or self._new_match(args, kwargs, ambient)
            )
            if type(match) is Match:
                traced = match.traced
                if (id(self), traced) not in outer.checks:
                    is_unchanged = traced.is_unchanged()
                    outer.checks[id(self), traced] = lambda: self.generation is generation and is_unchanged()
                return traced.result(
                    match, self.host.execute(match.plan, match.tensors, bool(traced.ambient[0]), outer)
                )
        if match:
            outer.refuse(
                f"{self.host.counters.name}, which it calls, cannot be checked before a replay. {match}"
            )
        return self.function(*args, **kwargs)

    def _new_match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any
    ) -> Match | TraceError | str | None:
        """A match, or why there is none, or None for a call that loses nothing by running eagerly."""
        if _is_disabled():
            return None
        tensors = [
            *dims.tensors_in((args, kwargs)).values(),
            *(self.module.parameters() if self.module is not None else ()),
        ]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return NEEDS_GRADIENTS
        form = _form(args, kwargs)
        if form in self._broken:
            return TraceError(self._broken[form])
        try:
            return self._traces.add(args, kwargs, ambient)
        except TraceError as error:
            for observer in _observers.watching():
                observer.refused(_observers.Call(self.host, self.function, args, kwargs), str(error))
            return error

    def _fall_back(self, reason: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counters = self.host.counters
        if not isinstance(reason, TraceError):
            if reason is not None:
                counters.fall_back(reason)
            return self.function(*args, **kwargs)

        message = (
            f"{reason} So it is compiled in parts, with Python between them. Move that code into a split op, "
            "or out of the compiled function."
        )
        form = _form(args, kwargs)
        if form in self._broken or self.options.strict:
            counters.fall_back(message)
            if self._with_breaks is None:
                from graphcomp._compile.subgraphs import with_graph_breaks

                self._with_breaks = with_graph_breaks(self.function, self.host)
            with counters.without_warnings():  # one has said that this call is slow, and why
                return self._with_breaks(*args, **kwargs)
        # If the fault is the call's own, such as a wrong shape, this raises it as eager would.
        result = self.function(*args, **kwargs)
        self._broken[form] = str(reason)
        counters.fall_back(message)
        return result


def _is_disabled() -> bool:
    return os.environ.get("GRAPHCOMP_DISABLE", "0") not in ("", "0")


def _form(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Enough of a call to tell which branches it is likely to take, and not so much that forms are endless."""
    values = [*args, *kwargs.values()]
    return *kwargs, *(value if isinstance(value, bool) else describe.kind(value) for value in values)
