"""`verify`: run a call stage by stage, and stop at the first whose numbers differ from eager's.

A compiled piece is compared with its plain ATen ops on the same inputs, so an error shows in the piece that
makes it, and rounding from earlier pieces does not count against it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphcomp import _observers, _split_op, _tree
from graphcomp._codegen.loader import PieceLoader
from graphcomp._compile import api
from graphcomp._compile.bound_trace import Entry, Match
from graphcomp._compile.compiled import Uncompiled
from graphcomp._compile.shared_state import SharedState
from graphcomp._compile.trace_cache import module_of
from graphcomp._debug import numbers, ops, outline, sites, subject
from graphcomp._debug.findings import FAKE, NUMBERS, Outline, Place
from graphcomp._debug.report import Report
from graphcomp._debug.state import SavedState
from graphcomp._debug.timing import Stepper
from graphcomp._errors import TraceError, WrongFakeError
from graphcomp._observers import ObservedCall
from graphcomp._reason import Reason
from graphcomp._runtime import eager_call
from graphcomp._splitting import effects
from graphcomp._splitting.build import Built
from graphcomp._splitting.code import Function
from graphcomp._splitting.program import PieceStep, SplitStep
from graphcomp._torch import core

Outcome = dict[str, Any]  # what a call returned, and the tensors that it can change, by name

_FIXES = {
    "split": "Tracing changed what this code does. Move the lines into a split op.",
    "compiled": "Pass compiler='eager', or move the lines into a split op.",
    "fused": "Correct the pass, if it is yours. Otherwise pass fusion=False.",
    "replayed": "Pass padding='never' or mode='piecewise' to tell padding from capture, or mode='none'.",
}


class _Wrong(Exception):
    def __init__(self, problem: str, piece: int | None = None, site: Place | None = None) -> None:
        self.problem, self.piece, self.site = problem, piece, site


class Verifier(_observers.Observer):
    def __init__(self, call: ObservedCall) -> None:
        self._call, self._options, self._saved = call, call.shared.options, SavedState(call)
        self._findings = sites.Findings(module_of(call.function))
        self._checker = ops.OpChecker(call.shared.split_ops, self._findings)
        self._shown = Outline(call.shared.counters.name)
        self._built: Built | None = None
        self._failures: list[str] = []  # to compile a piece, in this stage
        self._latest: Outcome = {}  # of the last stage that passed

    def traced(self, call: ObservedCall, built: Built, entry: Entry, miss: Reason | None) -> None:
        if call.shared is self._call.shared:
            self._built, self._entry = built, entry

    def compiled(self, piece: Any, variant: Any) -> None:
        if variant.failure:
            self._failures.append(f"a piece ran op by op, because {variant.failure.cause}")

    def run(self) -> Report:
        for check in (self._eager, self._split, self._compiled, self._fused, self._replayed):
            stage = check.__name__.removeprefix("_")
            try:
                verdict = "not run" if self._findings else check()
            except _Wrong as wrong:
                self._blame(stage, wrong)
                verdict = "wrong"
            self._shown.facts[stage] = verdict
        return Report(list(self._findings), self._shown.name, [self._shown], [])

    def _eager(self) -> str:
        call = self._call

        def run() -> Any:
            with Uncompiled(), core.DispatchMode(self._checker.handle):
                return call.function(*call.args, **call.kwargs)

        try:
            self._expected = self._outcome(run)
        except Exception:
            if not self._findings:  # or it only follows from the op's lie
                raise
        return "a split op breaks its word" if self._findings else "the split ops do as they declare"

    def _split(self) -> str:
        if self._options.compiler is None:
            return "not run, because compiler=None"
        try:
            subject.trace(self._call, self)
        except TraceError as error:
            return f"not run, because it is not one graph (see explain): {error.reason.cause}"
        shared, match = subject.ready(self._call, self._entry, compiler="eager", passes=())
        self._plain = PieceLoader(self._entry.program, shared.codegen).at(match.plan.sizes)
        run = _AgainstEager(shared, match, self._checker.calls)
        try:
            self._latest = self._outcome(run.result)
        except WrongFakeError as error:
            self._findings.add(FAKE, [run.site] if run.site else [], str(error), "Correct the fake.")
            return "wrong"
        if problem := _difference(self._latest, self._expected):
            raise _Wrong(problem, run.piece)
        return "matches"

    def _compiled(self) -> str:
        if not self._built or self._options.compiler != "inductor":
            return "not run"
        return self._by_piece(fusion=False, passes=())

    def _fused(self) -> str:
        options, fusion = self._options, self._call.shared.codegen.fusion
        if not self._built:
            return "not run"
        fuses = options.fusion and options.compiler == "inductor"
        fuses = fuses and fusion.applies(self._built.program.device)
        return self._by_piece() if fuses or options.passes else "not run, because nothing fuses here"

    def _by_piece(self, **options: Any) -> str:
        shared, match = subject.ready(self._call, self._entry, **options)
        self._failures.clear()
        run = _AgainstPlain(shared, match, self._built, self._plain)  # type: ignore[arg-type]
        with _observers.attached(self):
            self._latest = self._outcome(run.result)
        unchecked = [
            f"piece {piece} draws random numbers, and is not compared" for piece in sorted(run.random)
        ]
        fused = [f"fused kernels: {shared.counters.fusions.total()}"] if shared.options.fusion else []
        return "; ".join(["matches", *fused, *unchecked, *dict.fromkeys(self._failures)])

    def _replayed(self) -> str:
        call, options = self._call, dict(vars(self._options))
        if self._built and self._options.mode == "none":
            return "not run, because mode='none'"
        if self._checker.is_random:
            return "not run, because it draws random numbers"
        if options["mode"] == "auto":  # on a CPU that would record nothing
            executable = self._built and subject.ready(call, self._entry)[1].plan.target
            options["mode"] = "full" if executable and not executable.eager_op else "piecewise"
        compiled = api.compile(call.function, **options)
        for attempt in ("the rehearsal", "the recording", "a replay"):
            found = self._outcome(lambda: compiled(*call.args, **call.kwargs))
            if problem := _difference(found, self._expected, self._latest):
                raise self._suspect(f"in {attempt}, {problem}")
        return "matches" if api.stats(compiled).replays else "matches, but this call is never replayed"

    def _suspect(self, problem: str) -> _Wrong:
        """The pieces were right unpadded and uncaptured, which leaves the padding and the captured ops."""
        if not self._built:
            return _Wrong(problem)
        program, executable = self._built.program, subject.ready(self._call, self._entry)[1].plan.target
        if executable.unpaddable and self._options.padding == "assume":
            why, pieces = executable.unpaddable, range(len(program.pieces))
            piece = next((i for i in pieces if why.place in outline.lines_of(self._built, i)), None)
            return _Wrong(f"{problem}. Padding was assumed sound, but {why.cause}", piece, why.place)
        captured = {op.name for op in executable.ops if op.capturable}
        for step in program.steps:
            if isinstance(step, SplitStep) and (name := core.op_name(core.find_op(step.call.op))) in captured:
                return _Wrong(f"{problem}. The first op that sees padded rows is {name}", None, step.place)
        return _Wrong(problem)

    def _outcome(self, run: Callable[[], Any]) -> Outcome:
        call, module = self._call, self._findings.root
        with self._saved:
            outcome = _named("result", run()) | _named("argument", (call.args, call.kwargs))
            if module:
                outcome |= {f"buffer {name}": buffer for name, buffer in module.named_buffers()}
            return {name: v.clone() if isinstance(v, Tensor) else v for name, v in outcome.items()}

    def _blame(self, stage: str, wrong: _Wrong) -> None:
        lines = outline.lines_of(self._built, wrong.piece) if self._built and wrong.piece is not None else []
        where = "" if wrong.piece is None else f", in piece {wrong.piece} ({sites.ranges(lines)})"
        stack = [wrong.site] if wrong.site else lines[:1] or sites.of_function(self._call.function)
        cause = f"The {stage} stage is the first to go wrong{where}: {wrong.problem}."
        self._findings.add(NUMBERS, stack, cause, _FIXES[stage])


class _AgainstEager(Stepper):
    """Compares what reaches each cut with what reached it in the eager run."""

    def __init__(self, shared: SharedState, match: Match, calls: list[list[Tensor]]) -> None:
        super().__init__(shared, match)
        self.piece: int | None = None  # the latest
        self.site: Place | None = None
        self._steps, self._calls = iter(match.traced.entry.program.steps), iter(calls)

    def launch(self, function: Function, args: list[Any], launches: bool = True) -> Any:
        self.piece = next(self._steps).piece  # type: ignore[union-attr]
        return function(args)

    def split(self, site: eager_call.OpSite, leaves: list[Any]) -> list[Tensor]:
        step: SplitStep = next(self._steps)  # type: ignore[assignment]
        self.site = step.place
        read = ops.read_by(core.find_op(step.call.op), *_tree.unflatten(site.arguments, iter(leaves)))
        read = [(name, tensor) for name, tensor in read if tensor.nbytes <= ops.MAX_KEPT_BYTES]
        in_eager = () if site.op.name in _split_op.hoisted else next(self._calls, ())
        for (name, found), expected in zip(read, in_eager, strict=False):
            if problem := numbers.difference(found, expected, deep=True):
                raise _Wrong(f"`{name}` of {site.op.name} {problem}", self.piece)
        return super().split(site, leaves)


class _AgainstPlain(Stepper):
    """Compares each piece with its plain ATen ops."""

    def __init__(self, shared: SharedState, match: Match, built: Built, plain: list[Any]) -> None:
        super().__init__(shared, match)
        self.random = {
            index
            for index, module in enumerate(built.modules)
            if any(ops.draws(node.target) for node in effects.ops_in(module))
        }
        self._pieces, self._plain, self._uses = built.program.pieces, plain, itertools.count(1)
        self._order = (step.piece for step in built.program.steps if isinstance(step, PieceStep))

    def launch(self, function: Function, args: list[Any], launches: bool = True) -> Any:
        index, use = next(self._order), next(self._uses)
        if not launches or index in self.random:
            return function(args)
        piece, plain = self._pieces[index], self._plain[index]
        written = [len(args) - len(piece.inputs) + place for place in piece.written]
        expected = numbers.on_copies(plain, args, written, blank=0)
        try:
            second, is_wide = numbers.on_copies(plain, args, written, blank=torch.nan, wide=True), True
        except RuntimeError:  # an op has no float64 form, so a loose bound must stand in for its rounding
            second, is_wide = numbers.on_copies(plain, args, written, blank=torch.nan), False
        results = function(list(args))
        found = [*results, *(args[place] for place in written)]
        for place, (value, right) in enumerate(zip(found, expected, strict=True)):
            if problem := numbers.difference(value, right, second[place], deep=not is_wide):
                name = f"output {place}" if place < len(results) else "an input that it changes"
                raise _Wrong(f"in subgraph {use} of the call, {name} {problem}", index)
        return results


def _named(name: str, value: Any) -> Outcome:
    kept = [leaf for leaf in _tree.flatten(value)[1] if isinstance(leaf, Tensor | int | str | None)]
    return {f"{name} {index}": leaf for index, leaf in enumerate(kept)}


def _difference(found: Outcome, expected: Outcome, other: Outcome | None = None) -> str | None:
    if found.keys() != expected.keys():
        return f"{min(found.keys() ^ expected.keys())} exists in only one of the runs"
    for name, right in expected.items():
        if isinstance(right, torch.Tensor) and isinstance(found[name], torch.Tensor):
            problem = numbers.difference(found[name], right, (other or {}).get(name), deep=True)
        else:
            is_same = type(found[name]) is type(right) and found[name] == right
            problem = None if is_same else f"is {found[name]!r}, and should be {right!r}"
        if problem:
            return f"{name} {problem}"
    return None
