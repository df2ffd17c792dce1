"""Follow the compiler and Dynamo, and turn what they meet into a report.

Nothing here decides what can be compiled: the verdicts are those of the compiler's own stages.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from graphcomp import _clock, _observers
from graphcomp._compile import api
from graphcomp._compile.bound_trace import Entry, changed
from graphcomp._compile.compiled import Uncompiled
from graphcomp._compile.trace_cache import module_of
from graphcomp._debug import advice, checks, outline, sites, subject, timing
from graphcomp._debug.findings import BREAK, EAGER, HAZARD, PINNED, Outline
from graphcomp._debug.graph_breaks import BreakSearch
from graphcomp._debug.report import Report
from graphcomp._debug.sites import Findings, Stack
from graphcomp._debug.state import SavedState, TooMuchState
from graphcomp._errors import TraceError, brief
from graphcomp._observers import ObservedCall
from graphcomp._reason import Kind, Reason
from graphcomp._splitting.build import Built
from graphcomp._torch import debugging


class Inspector(_observers.Observer, debugging.Listener):
    def __init__(self, times: str | None, only: Any = None) -> None:
        """`times` is the compiler whose pieces to time, if any. `only` is the one callable to follow."""
        self.findings = Findings()
        self._times, self._only = times, only
        self._outlines: dict[Any, Outline] = {}  # a callable that is traced again keeps its first
        self._notes: list[str] = []
        self._pins: list[tuple[Stack, int]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _observers.attached(self), debugging.listening(self):
            yield

    def report(self, title: str) -> Report:
        notes = self._notes or ([] if self._outlines or self.findings else ["Nothing was traced."])
        return Report(list(self.findings), title, list(self._outlines.values()), list(dict.fromkeys(notes)))

    def search(self, call: ObservedCall, *, pads: bool, owns_python: bool) -> BreakSearch:
        self.findings.root, name = module_of(call.function), call.shared.counters.name
        search = BreakSearch(call, self.findings, pads=pads, owns_python=owns_python)
        try:
            search.run()
        except TooMuchState as error:
            self._notes.append(f"{name} was not searched for more breaks. {error}")
        if search.error:
            self._notes.append(f"The search of {name} stopped early, at {brief(search.error)}")
        self._outlines.setdefault(call.shared, outline.of_parts(name, search.parts))
        return search

    # What the compiler tells.

    def traced(self, call: ObservedCall, built: Built, entry: Entry, miss: Reason | None) -> None:
        if self._only not in (None, call.shared):
            return
        self.findings.root, pins, self._pins = module_of(call.function), self._pins, []
        symbols = built.graph.symbols
        if isinstance(tokens := symbols.expr(symbols.values[0]), int) and entry.trace.origins[0]:
            for stack in [stack for stack, size in pins if size == tokens][:1]:
                checks.add_pin(self.findings, stack, tokens)
        executable = checks.check(built, call.shared, self.findings)
        if miss and miss.kind is Kind.UNSTORABLE:
            self.findings.add_reason(miss, sites.of_function(call.function))
        if call.shared not in self._outlines:
            shown = outline.of_program(call.shared.counters.name, built, executable, call.shared.options)
            self._outlines[call.shared] = shown
            if self._only is None and not (miss and miss.kind is Kind.UNSTORABLE):
                shown.facts["cache miss" if miss else "cache"] = miss.cause if miss else "hit"
            if self._times:
                self._time(call, entry, shown)

    def retraced(self, call: ObservedCall, reason: Reason) -> None:
        if self._only in (None, call.shared):
            is_explained = any(finding.kind == PINNED for finding in self.findings)
            if not (is_explained and reason.kind is Kind.NEW_SHAPE):
                self.findings.root = module_of(call.function)
                self.findings.add_reason(reason, sites.of_function(call.function))

    def refused(self, call: ObservedCall, reason: Reason) -> None:
        if self._only in (None, call.shared):
            self.find_obstacles(call, reason)

    def find_obstacles(self, call: ObservedCall, reason: Reason) -> BreakSearch:
        """Find all that stands between a call and one graph. `reason` is the first thing that did."""
        self._pins.clear()
        search = self.search(call, pads=True, owns_python=True)
        if not search.has_obstacle:  # one that only our tracer minds
            self.findings.add_reason(reason, sites.of_function(call.function))
        return search

    def fell_back(self, name: str, reason: Reason) -> None:
        if reason.kind is Kind.BREAK or (self._only and name != self._only.counters.name):
            return  # `refused` has told of that
        label = sites.LABELS.get(reason.kind)
        if reason.place or not any(finding.kind == label for finding in self.findings):
            self.findings.add_reason(reason, debugging.live_stack(), f"{name}: ")

    # What Dynamo tells, in calls that no search has seen.

    def pinned(self, stack: Stack, size: int) -> None:
        self._pins.append((stack, size))

    def broke(self, stack: Stack, error: str, loop_in: str | None) -> None:
        if self._only is None:
            kind, cause, fix = advice.for_break(error)
            self.findings.add(kind, stack, cause, fix)

    def skipped(self, stack: Stack, function: str, error: str) -> None:
        _, cause, fix = advice.for_break(error)
        self.findings.add(EAGER, stack, f"All of `{function}` runs eagerly. {cause}", fix)

    def recompiled(self, code: CodeType, reason: str) -> None:
        # Around a break, frames are compiled again for reasons that go away with it.
        if not any(finding.kind in (BREAK, HAZARD, EAGER) for finding in self.findings):
            check = re.sub(r"^\S+: |\s+#.*", "", reason.partition("\n")[0])
            stack = [*debugging.live_stack(), (code.co_filename, code.co_firstlineno)]
            self.findings.add_reason(changed(f"this check of Dynamo's failed: {check}"), stack)

    def _time(self, call: ObservedCall, entry: Entry, shown: Outline) -> None:
        try:
            shared, match = subject.ready(call, entry, compiler=self._times)
            inputs = [*match.tensors, *match.traced.executable.state]
            writes_weights = any(isinstance(inputs[slot], nn.Parameter) for slot in entry.program.written)
            seconds = timing.of_steps(shared, match, SavedState(call, saves_weights=writes_weights))
        except Exception as error:  # a split op may need more than the example gives, such as a context
            shown.facts["times"] = f"none, because running it raised {brief(error)}"
            return
        for step, taken in zip(shown.steps, seconds, strict=True):
            step.seconds = taken
        how = "compiled" if self._times == "inductor" else "op by op"
        shown.facts["times"] = f"{how}, with no graphs, on {match.plan.target.device}"


def explain(call: ObservedCall, runs_inductor: bool) -> Report:
    if call.shared.options.compiler is None:
        return _rehearse(call)
    inspector = Inspector("inductor" if runs_inductor else "eager", call.shared)
    try:
        with debugging.listening(inspector), _clock.without_collection():
            subject.trace(call, inspector)
    except TraceError as error:
        if inspector.find_obstacles(call, error.reason).error:
            with SavedState(call), Uncompiled():
                call.function(*call.args, **call.kwargs)  # if the fault is the call's own, this raises it
    return inspector.report(call.shared.counters.name)


def _rehearse(call: ObservedCall) -> Report:
    """Code that is never traced shows its hazards to a rehearsal."""
    options = dict(vars(call.shared.options))
    options["mode"] = "piecewise" if options["mode"] == "auto" else options["mode"]
    inspector = Inspector(None)
    with SavedState(call), inspector.watching(), warnings.catch_warnings(action="ignore"):
        compiled = api.compile(call.function, **options)
        for _ in range(2):
            compiled(*call.args, **call.kwargs)
    return inspector.report(call.shared.counters.name)
