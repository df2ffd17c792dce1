"""Find a trace whose guards pass for a call: in memory, on disk, or else by tracing."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphcomp import _clock, _context, _observers
from graphcomp._cache.facts import weights
from graphcomp._codegen.driver import wake_triton
from graphcomp._compile.bound_trace import UNCHECKED, BoundTrace, Entry, Match, changed, describe_ops, why_not
from graphcomp._compile.shared_state import SharedState
from graphcomp._errors import GraphcompError, TraceError, brief
from graphcomp._guards import describe, paths
from graphcomp._reason import Kind, Reason
from graphcomp._runtime.counters import logger
from graphcomp._tracing import dims

MAX_TRACES = 16
MAX_SPECIAL_SIZES = 2  # values of one dimension that get a trace each, before that is reported


def label_of(name: str) -> str:
    return f"trace of {name}"


def module_of(function: Any) -> torch.nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None


def _unstorable(cause: str) -> Reason:
    return Reason(Kind.UNSTORABLE, cause, "Define its code at the top level of a module.")


@contextlib.contextmanager
def _as_trace_error() -> Iterator[None]:
    """Tracing runs none of the call, so whatever goes wrong in it, another path can still take the call."""
    try:
        yield
    except (GraphcompError, Warning):
        raise
    except Exception as error:
        raise TraceError(f"tracing it failed with {brief(error)}") from error


class TraceCache:
    def __init__(self, function: Callable[..., Any], shared: SharedState) -> None:
        self._function, self._shared, self._store = function, shared, shared.codegen.store
        self._label = label_of(shared.counters.name)
        self._traces: list[BoundTrace] = []  # the most recently used first
        self._attempts = 0
        self._limit: Reason | None = None
        self._shapes: dict[paths.Path, torch.Size] = {}
        self._fixed: dict[tuple[str, int], set[int]] = {}  # by argument and dimension
        self._lock = threading.RLock()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any) -> Match | None:
        context, traces = _context.current.get(), self._traces
        for traced in traces:
            if traced.ambient == ambient and (match := traced.match(args, kwargs, context)):
                if traced is not traces[0]:
                    self._traces = [traced, *(other for other in self._traces if other is not traced)]
                return match
        return None

    def find_on_trial(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any) -> Match | None:
        """A match of the latest trace, with most guards left unchecked, if it has a graph to launch."""
        if not (self._traces and (traced := self._traces[0]).executable.graphs and traced.ambient == ambient):
            return None
        match = traced.match(args, kwargs, _context.current.get(), on_trial=True)
        return match if match and traced.executable.graphs.get(match.plan.padded) else None

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any) -> Match | Reason | None:
        """A match from a new trace. If the call is to run eagerly: why, or None if that is no loss."""
        context, options = _context.current.get(), self._shared.options
        chosen, shapes = dims.choose(self._function, args, kwargs, context, options, self._shapes)
        if any(tensor.shape[dim] == 0 for tensor, dim in chosen.all):
            return None
        with self._lock, _clock.phase("look in the cache"):
            if match := self.find(args, kwargs, ambient):  # another thread has just made it
                return match
            values = {"function": self._function, "args": args, "kwargs": kwargs, "context": context}
            reason = self._why_again(values, ambient)
            if self._attempts >= MAX_TRACES:
                return self._at_limit(reason)
            self._attempts += 1
            self._shapes = self._shapes | shapes
            entry = self._load_or_trace(values, chosen, ambient)
            if reason:
                logger.info("%s: %s", self._shared.counters.name, reason.summary)
                self._shared.counters.retraces.append(reason)
                call = _observers.ObservedCall(self._shared, self._function, args, kwargs)
                for observer in _observers.watching():
                    observer.retraced(call, reason)
            traced = BoundTrace(entry, self._function, ambient, self._shared)
            if not (match := traced.match(args, kwargs, context)):
                problem = self._why_not(entry, values)
                raise TraceError(
                    f"what it reads changes whenever it is looked at: {problem and problem.cause}"
                )
            self._shared.check_cuts(traced.executable)
            self._check_fixed(match, chosen)
            self._traces = [traced, *self._traces]
            return match

    def changed_by_ops(self, match: Match, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reason | None:
        """After a trace's first run: what its split ops changed of the values that it took for fixed."""
        traced, context = match.traced, _context.current.get()
        if not traced.executable.ops or traced.match(args, kwargs, context):
            return None
        self._traces = [other for other in self._traces if other is not traced]
        roots = {"function": self._function, "args": args, "kwargs": kwargs, "context": context}
        return self._why_not(traced.entry, roots)

    def _why_not(self, entry: Entry, roots: dict[str, Any]) -> Reason | None:
        return why_not(entry, paths.Values(held=entry.trace.held, **roots), self._shared.split_ops)

    def _check_fixed(self, match: Match, chosen: dims.Dims) -> None:
        """Report a dimension that was meant to be symbolic, but that one trace after another has fixed."""
        executable, symbolic = match.traced.executable, {(id(tensor), dim) for tensor, dim in chosen.all}
        for name, tensor, spec in zip(
            executable.names, match.tensors, executable.program.specs, strict=False
        ):
            for dim, size in enumerate(spec.shape):
                if isinstance(size, int) and (id(tensor), dim) in symbolic:
                    seen = self._fixed.setdefault((name, dim), set())
                    seen.add(size)
                    if len(seen) > MAX_SPECIAL_SIZES:
                        cause = f"the code fixes dimension {dim} of {name}"
                        fix = "`graphcomp.explain` finds the line that fixes a token count."
                        return self._shared.counters.fall_back(Reason(Kind.PINNED, cause, fix))
        return None

    def _at_limit(self, reason: Reason | None) -> Reason:
        # The first reason stands for all that follow, so that the caller warns once.
        self._limit = self._limit or Reason(
            Kind.EAGER,
            f"it has been traced {MAX_TRACES} times, and this call is new: {reason and reason.cause}",
            "Pass a number that changes as a tensor. `stats(...).retraces` has every reason.",
        )
        return self._limit

    def _why_again(self, values: dict[str, Any], ambient: Any) -> Reason | None:
        if not self._traces or self._limit:
            return None
        latest = self._traces[0]
        if latest.ambient != ambient:
            return changed(
                f"autocast, or a torch default or precision, was {latest.ambient}, and is now {ambient}"
            )
        return self._why_not(latest.entry, values)

    def _load_or_trace(self, values: dict[str, Any], chosen: dims.Dims, ambient: Any) -> Entry:
        store, label, facts = self._store, self._label, self._facts(ambient)
        found = self._load(facts, values)
        if not isinstance(found, Entry):
            with store.building(label, facts):
                found = self._load(facts, values)  # another process may have made it meanwhile
                if not isinstance(found, Entry):
                    miss = Reason(Kind.MISS, found.cause if found else store.why_absent(label, facts))
                    return self._trace(facts, values, chosen, miss)
        if _observers.watching():
            return self._trace(facts, values, chosen, miss=None)
        self._shared.counters.cache_hits += 1
        return found

    def _load(self, facts: dict[str, str], values: dict[str, Any]) -> Entry | Reason | None:
        """A stored trace whose guards pass, or else why those of the latest fail."""
        known, reasons = paths.Values(held=[], **values), []

        def fits(entry: Entry) -> bool:
            reasons.append(why_not(entry, known, self._shared.split_ops))
            return reasons[-1] is None

        return self._store.find(self._label, facts, fits) or next(iter(reasons), None)

    @_clock.with_deep_stack
    def _trace(
        self, facts: dict[str, str], values: dict[str, Any], chosen: dims.Dims, miss: Reason | None
    ) -> Entry:
        shared = self._shared
        shared.check_registered()
        with _clock.without_collection(), _clock.phase("trace"):
            wake_triton()
            with _clock.phase("import Dynamo"):
                from graphcomp._splitting.build import build
                from graphcomp._tracing.tracer import tracing

            traced = tracing(self._function, values["args"], values["kwargs"], chosen)
            with _as_trace_error(), traced as (trace, graph):
                built = build(graph, shared.split_ops)
        program = built.program
        shared.counters.traces += 1
        entry = Entry(trace, program, describe_ops(program, shared.split_ops))

        if miss := self._save(facts, entry) or miss:
            shared.counters.misses.append(miss)
            logger.info("%s: %s", shared.counters.name, miss.summary)
        call = _observers.ObservedCall(shared, self._function, values["args"], values["kwargs"])
        for observer in _observers.watching():
            observer.traced(call, built, entry, miss)
        return entry

    def _save(self, facts: dict[str, str], entry: Entry) -> Reason | None:
        """Save a trace, or give the reason that no other process could check it."""
        trace, program = entry.trace, entry.program
        guards = [*trace.state_guards, *trace.call_guards]
        for path, expected in guards:
            if describe.BY_IDENTITY in str(expected):
                return _unstorable(f"{paths.words(path)} is {expected}, which only this process knows")
        if program.unstorable:
            return program.unstorable
        if unchecked := [op for op in entry.ops if op.endswith(UNCHECKED)]:
            return Reason(Kind.UNSTORABLE, unchecked[0], "Give the op a fake that needs only shapes.")
        if trace.held:
            return _unstorable("it runs code that is in no module, or is under `assume_constant_result`")
        variant = (guards, program.specs[: program.input_count], program.condition, program.groups, entry.ops)
        is_saved = self._store.save(self._label, facts, variant, entry)
        return None if is_saved else _unstorable("it returns a class that cannot be imported by name")

    def _facts(self, ambient: Any) -> dict[str, str]:
        """The key on disk. It only narrows the search: the guards decide."""
        options, module = self._shared.options, module_of(self._function)
        module = torch.nn.Module() if module is None else module
        own = {
            "dynamic": repr(options.dynamic),
            "padding": "assumed" if options.padding == "assume" else "not assumed",  # it decides what is tied
            "split_ops": repr(sorted(options.split_ops)),
            "settings": repr(ambient),
            "dtypes": ", ".join(sorted({f"{each.dtype} on {each.device}" for each in module.parameters()})),
        }
        return self._shared.codegen.facts | weights(module) | own
