"""A trace bound to a module's tensors: check its guards against a call, and build that call's result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._compile.shared_state import SharedState
from graphcomp._guards import describe, guards, paths
from graphcomp._guards.guards import Guard
from graphcomp._guards.quick_check import QuickCheck, without_later_layers
from graphcomp._reason import Kind, Reason
from graphcomp._runtime.plan import CallPlan, PlanCache, make_plan, parameters_among
from graphcomp._runtime.run import on_meta
from graphcomp._splitting.program import Program
from graphcomp._torch import core
from graphcomp._tracing.shapes import Sizes, evaluate
from graphcomp._tracing.trace import Trace

UNCHECKED = ", which is missing or has no fake that runs on the meta device"

_REGISTERED: paths.Path = (("root", "modules"), ("item", "graphcomp._split_op"), ("attr", "registered"))


class Entry(NamedTuple):
    """A trace as it is stored."""

    trace: Trace
    program: Program
    ops: list[str]  # how the ops that torch does not define behaved, in the words of `describe_ops`


@dataclass(slots=True)
class Match:
    traced: "BoundTrace"
    plan: CallPlan
    tensors: Sequence[Tensor]
    passed: Sequence[Any]  # older objects that the result holds


def describe_ops(program: Program, split_ops: set[str]) -> list[str]:
    """The schema of each custom op, and what its fake returns. Compiled code is valid only for these."""
    descriptions = []
    for call, examples in program.foreign:
        try:
            op = core.find_op(call.op)
            result = describe.describe(on_meta(op, call.arguments, examples))
            is_split = core.op_name(op) in split_ops
            descriptions.append(f"{core.schema(op)}, giving {result}{', split' * is_split}")
        except Exception:  # it is not registered, or its fake needs more than the meta device
            descriptions.append(f"{call.op}{UNCHECKED}")
    return descriptions


class _DistinctGuard:
    """A guard that counts different objects, of which only the call's own are looked up in each call."""

    def __init__(self, guard: Guard) -> None:
        counted = (guard.path[:-1], *guard.path[-1][1])
        self._read = paths.reader([path for path in counted if paths.is_per_call(path)])
        self._static = [path for path in counted if not paths.is_per_call(path)]
        self._expected = guard.expected
        self._ids: set[int] = set()

    def bind(self, values: paths.Values) -> None:
        self._ids = {id(values[path]) for path in self._static}

    def holds(self, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any) -> bool:
        (given,) = self._read(None, None, args, kwargs, context)
        return len(set(map(id, given)) - self._ids) + len(self._ids) == self._expected


class BoundTrace:
    def __init__(self, entry: Entry, function: Callable[..., Any], ambient: Any, shared: SharedState) -> None:
        self.entry, self.ambient = entry, ambient
        self._trace, self._function, self._shared = entry.trace, function, shared
        trace = entry.trace
        self.executable = shared.executable(entry.program, len(trace.call_tensors))
        self.executable.names = [paths.words(path, function) for path in trace.call_tensors]
        self._plans = PlanCache()
        self._last: Any = None  # the latest plan
        on_tensors = {
            (*path, step): at for at, path in enumerate(trace.call_tensors) for step in guards.TENSOR
        }
        others = [guard for guard in trace.call_guards if guard.path not in on_tensors]
        self._distinct = [_DistinctGuard(guard) for guard in others if guard.path[-1][0] == "distinct"]
        others = [guard for guard in others if guard.path[-1][0] != "distinct"]
        self._tensor_guards = [
            (on_tensors[path], path[-1], expected)
            for path, expected in trace.call_guards
            if path in on_tensors
        ]
        self._read = paths.reader([guard.path for guard in others], trace.call_tensors, trace.passed)
        self._expected = tuple(guard.expected for guard in others)
        self._quick_check: QuickCheck | None = None
        self._early_check: QuickCheck | None = None  # the part of it that `is_safe_to_try` needs
        self._epoch = shared.epoch
        self._addresses: list[int] = []
        self.executable.expose({at for at, path in enumerate(trace.call_tensors) if path[0][1] == "context"})
        self._is_one_output = trace.result.tree is None and trace.result.leaves[0][0] == "output"

    def match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any, on_trial: bool = False
    ) -> Match | None:
        """The outputs of a match `on_trial` count only if the trace then proves to be unchanged."""
        try:
            others, tensors, passed = self._read(self._function, self._trace.held, args, kwargs, context)
        except Exception:  # the arguments are not as the trace saw them, and can fail in any way
            return None
        if others != self._expected or not (self.is_safe_to_try() if on_trial else self.holds()):
            return None
        for distinct in self._distinct:
            if not distinct.holds(args, kwargs, context):
                return None
        # Most calls have the shapes of the one before.
        plan = last if (last := self._last) and last.fits(*tensors) else self._plan_for(tensors)
        if plan is None or (plan.writes and not self.executable.expects_sharing(tensors)):
            return None
        return Match(self, plan, tensors, passed)

    def _plan_for(self, tensors: Sequence[Any]) -> CallPlan | None:
        if not all(
            type(tensor) in describe.PLAIN_TENSORS and tensor.layout is torch.strided for tensor in tensors
        ):
            return None
        form = tuple([(t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg()) for t in tensors])
        if (plan := self._plans.get(form)) is None:
            sizes = sizes_of(self.entry, tensors)
            tests = (
                paths.stepper(*step)(tensors[at]) == expected for at, step, expected in self._tensor_guards
            )
            if sizes is None or not all(tests):
                return None
            plan = make_plan(self._shared.options, self.executable, sizes, parameters_among(tensors))
            plan.fits = core.layout_test(tensors)
            self._plans.add(form, plan)
        self._last = plan
        return plan

    def holds(self) -> bool:
        """Whether the module and the globals are still as the trace saw them."""
        if self._is_trusted():
            return True
        quick_check, self._epoch = self._quick_check, self._shared.epoch
        return (quick_check is not None and quick_check.holds()) or self._bind()

    def is_safe_to_try(self) -> bool:
        """Whether a run can do no harm, even if the module has changed.

        It must write nothing, its tensors must be where they were, and it must not fail on an index that
        only the changed module takes, as after an embedding has grown. A stack's first layer speaks for all.
        """
        if self._is_trusted():
            return True
        if self._early_check is not None:
            return self._early_check.holds()
        is_ours = all(call.op.startswith("graphcomp.") for call, _ in self.entry.program.foreign)
        if self.executable.writes or not is_ours or not self.holds():
            return False
        values = paths.Values(function=self._function, held=self._trace.held)
        early = without_later_layers(self._trace.state_guards, values)
        self._early_check = QuickCheck(early, values, self.executable.state)
        return True

    def is_unchanged(self) -> Callable[[], bool]:
        """A check that a graph made or launched now, with our tensors' addresses in it, is still right."""
        addresses, ops = self._addresses, self.executable.ops
        return lambda: self.holds() and (self._addresses is addresses and self.executable.ops == ops)

    def result(self, match: Match, outputs: list[Tensor]) -> Any:
        if self._is_one_output:
            return outputs[0]
        return self._trace.result.build(outputs, match.passed, match.plan.sizes)

    def release(self) -> None:
        """Drop the module's tensors until the next call, so that those that were replaced can be freed."""
        self._quick_check, self._early_check, self.executable.state = None, None, []

    def _is_trusted(self) -> bool:
        shared = self._shared
        return shared.options.frozen and self._quick_check is not None and self._epoch == shared.epoch

    def _bind(self) -> bool:
        """Check the guards in full, and take the tensors that they lead to."""
        values = paths.Values(function=self._function, held=self._trace.held)
        program, state_guards = self.entry.program, self._trace.state_guards
        failure = guards.first_failure(state_guards, values)
        if failure or describe_ops(program, self._shared.split_ops) != self.entry.ops:
            self.release()
            return False
        state = [values[path] for path in self._trace.state_tensors]
        addresses = [tensor.data_ptr() for tensor in state]
        has_moved = addresses != self._addresses
        for other in list(self._shared.bound) if has_moved and self._addresses else ():
            other.release()
        self._shared.bound.add(self)
        self.executable.bind(state, has_moved)
        self._addresses, self._plans = (addresses if has_moved else self._addresses), PlanCache()
        self._last = self._early_check = None
        if self.executable.writes and not self.executable.expects_sharing(None):
            return False
        for distinct in self._distinct:
            distinct.bind(values)
        names = {op.name for op in self.executable.ops if op.library}
        registrations = [Guard((*_REGISTERED, ("item", name), guards.KIND), None) for name in names]
        self._quick_check = QuickCheck([*state_guards, *registrations], values)
        return True


def sizes_of(entry: Entry, tensors: Sequence[Tensor]) -> Sizes | None:
    """The sizes of a call with these tensors, if the trace covers them."""
    layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
    sizes = tuple(1 if at is None else _size_at(layouts, at) for at in entry.trace.origins)
    if min(sizes) < 1 or not evaluate(entry.program.condition, sizes):
        return None
    pairs = zip(entry.program.specs, layouts, strict=False)
    return sizes if all(spec.at(sizes).matches(*layout) for spec, layout in pairs) else None


def _size_at(layouts: list[Any], at: Any) -> int:
    numbers = layouts[at.tensor][at.is_stride]
    return numbers[at.dim] if at.dim < len(numbers) else 0


def why_not(entry: Entry, values: paths.Values, split_ops: set[str]) -> Reason | None:
    """Why a trace cannot be used for the call whose arguments are in `values`. None if it can."""
    trace, program = entry.trace, entry.program
    if failure := guards.first_failure([*trace.state_guards, *trace.call_guards], values):
        return changed(failure)
    for before, now in zip(entry.ops, describe_ops(program, split_ops), strict=True):
        if before != now:
            return changed(f"an op was {before}, and is now {now}")
    tensors = [values[path] for path in trace.call_tensors]
    if sizes_of(entry, tensors) is None:
        layouts = list(zip(map(values.words, trace.call_tensors), program.specs, tensors, strict=False))
        traced = ", ".join(f"{name} {list(spec.shape)} by {list(spec.stride)}" for name, spec, _ in layouts)
        given = ", ".join(f"{name} {list(now.shape)} by {list(now.stride())}" for name, _, now in layouts)
        condition = "" if program.condition == "True" else f" where {program.condition}"
        cause = f"the shapes and strides were {traced}{condition}, and are now {given}".replace("'", "")
        return changed(cause, Kind.NEW_SHAPE)
    everything = [*tensors, *(values[path] for path in trace.state_tensors)]
    memory = {slot: core.storage_id(everything[slot]) for slot in program.groups}
    for written in program.written:
        if any(
            memory[slot] == memory[written] and program.groups[slot] != program.groups[written]
            for slot in memory
        ):
            return changed("a tensor that it changes now shares memory with another")
    return None


def changed(cause: str, kind: Kind = Kind.RETRACE) -> Reason:
    return Reason(kind, cause, "Pass what changes as a tensor, or declare the size that changes as dynamic.")
