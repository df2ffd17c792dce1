"""Graphs without tracing (`compiler=None`): record whatever the Python code launches.

With no trace to say what the code depends on, calls are told apart by their arguments, and any change to the
module drops the graphs. The first call of each kind runs eagerly, to show its split ops and its writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphcomp import _tree
from graphcomp._compile.shared_state import NEEDS_GRADIENTS, SharedState, needs_gradients
from graphcomp._guards import describe
from graphcomp._guards.snapshot import StateGuards
from graphcomp._options import Options
from graphcomp._reason import MOVE_IT, Kind, Reason
from graphcomp._runtime.plan import PlanCache, make_plan, parameters_among
from graphcomp._runtime.recordable import Input, Recordable
from graphcomp._runtime.run import Run
from graphcomp._torch import core
from graphcomp._tracing import dims
from graphcomp._tracing.shapes import Layout, Sizes
from graphcomp._tracing.template import Template

MAX_KINDS = 256  # of call


class _UntracedCall(Recordable):
    """Calls that differ only in their tensors' values and token count."""

    def __init__(
        self, function: Callable[..., Any], call: Any, token_dims: list[int | None], options: Options
    ) -> None:
        super().__init__(torch.device("cpu"))
        self._function, self._options = function, options
        self._arguments, tensors = Template.of(call)
        self._layouts, self._dims = list(map(Layout.of, tensors)), token_dims
        self._is_contiguous = all(
            t.is_contiguous() for t, dim in zip(tensors, token_dims, strict=True) if dim is not None
        )
        self._written: set[int] = set()
        self.checks: dict[Any, Callable[[], bool]] = {}
        self._spanned: dict[Any, Sizes] = {}  # the executables that get its token count
        self.is_observed = False

    def observe(self, tensors: Sequence[Tensor], call: Callable[[], Any], tokens: int, dry: bool) -> Any:
        run = Run(self.device, tokens, tokens, self.reads, dry=dry)
        with run, run.untraced(self._options.split_ops, 0):
            result = call()
        self._result, _ = Template.of(result)
        memory = list(map(core.storage_id, tensors))
        self._written = {index for index, storage in enumerate(memory) if storage in run.written}
        self.set_ops(list(run.ops))
        self.checks, self.uncapturable, self.writes = run.checks, run.obstacle, bool(self._written)
        self.checks |= {op: op.is_current for op in self.ops if op.library}
        self._spanned = {inner: sizes for inner, sizes in run.spanned.items() if sizes[0] == tokens}
        self.is_observed = True
        return result

    def compile(self, sizes: Sizes) -> None:
        # So a model's head has its kernels built beside the body's, and not after them.
        for inner, seen in self._spanned.items():
            inner.start_kernels((sizes[0], *seen[1:]))

    def run(self, tensors: Sequence[Tensor], sizes: Sizes, run: Run | None = None) -> list[Tensor]:
        if run is None:
            raise _RunAsGiven
        args, kwargs = self._arguments.build(tensors)
        with run.untraced(self._options.split_ops, next((dim for dim in self._dims if dim is not None), 0)):
            result = self._function(*args, **kwargs)
        self._latest, outputs = Template.of(result)
        if self._latest != self._result:
            run.refuse("it returns Python values that differ from call to call", "Return tensors.")
        if not set(run.ops) <= set(self.ops):
            run.refuse("it meets other split ops from call to call", "Call the same ones each time.")
        self.checks = run.checks | self.checks
        return outputs

    def result(self, outputs: list[Tensor]) -> Any:
        return (self._latest if self.uncapturable else self._result).build(outputs)

    def allows(self, sizes: Sizes) -> bool:
        return self._options.padding == "assume" and self._is_contiguous

    def inputs(self, sizes: Sizes) -> list[Input]:
        inputs = []
        for index, (layout, dim) in enumerate(zip(self._layouts, self._dims, strict=True)):
            if dim is not None and self._is_contiguous:
                shape = (*layout.shape[:dim], sizes[0], *layout.shape[dim + 1 :])
                layout = layout._replace(shape=shape, stride=torch.empty(shape, device="meta").stride())
            inputs.append(Input(layout, dim, is_written=index in self._written))
        return inputs

    def output_dims(self, outputs: Sequence[Tensor], run: Run) -> list[int | None]:
        return [run.token_dim(output.shape) for output in outputs]

    def shared_writes(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        memory = list(map(core.storage_id, tensors))
        groups = [
            [at for at, other in enumerate(memory) if other == memory[index]] for index in self._written
        ]
        return [group for group in groups if len(group) > 1]


class _RunAsGiven(Exception):
    """No graph is in play, so the function can take the caller's own arguments and return as it likes."""


class Untraced:
    def __init__(
        self, function: Callable[..., Any], shared: SharedState, is_traced: Callable[[nn.Module], bool]
    ) -> None:
        self._function, self._shared, self._is_traced = function, shared, is_traced
        self._kinds: dict[Any, _UntracedCall] = {}
        self._plans = PlanCache()
        self._epoch = shared.epoch
        self._state: StateGuards | None = None
        self._changes = 0  # first calls in a row that changed Python objects
        self._side_effect: Reason | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any, warm_up: bool = False) -> Any:
        shared = self._shared
        if self._side_effect:
            shared.counters.fall_back(self._side_effect)
            return None if warm_up else self._function(*args, **kwargs)
        arguments, leaves = _tree.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if self._state is None or not (
            (shared.options.frozen and self._epoch == shared.epoch) or self._state.holds()
        ):
            # Something has changed, and with no trace there is no telling whether it matters.
            self._state = StateGuards(self._function, self._is_traced)
            self._kinds, self._plans = {}, PlanCache()
        self._epoch = shared.epoch
        if torch.is_grad_enabled():
            if needs_gradients(tensors, self._state.tensors):
                if shared.options.uses_graphs(self._device(tensors)):
                    shared.counters.fall_back(NEEDS_GRADIENTS)
                return self._function(*args, **kwargs)
            with torch.no_grad():
                return self.call(args, kwargs, ambient, warm_up)

        signature = (arguments, ambient, *map(_signature, leaves))
        plan = self._plans.get(signature)
        if plan is not None and not all(check() for check in plan.target.checks.values()):  # type: ignore[attr-defined]
            self._kinds, self._plans, plan = {}, PlanCache(), None
        if plan is None:
            kind, tokens = self._kind(args, kwargs, ambient)
            if kind is None:
                return None if warm_up else self._function(*args, **kwargs)
            if not kind.is_observed:
                result = self._observe(kind, args, kwargs, tokens, dry=warm_up)
                if not warm_up:
                    return result
            shared.check_cuts(kind)
            plan = make_plan(shared.options, kind, (tokens,), parameters_among(tensors))
            self._plans.add(signature, plan)
        if warm_up:
            return shared.replayer.warm_up(plan, tensors)
        try:
            return plan.target.result(shared.replayer.call(plan, tensors))  # type: ignore[attr-defined]
        except _RunAsGiven:
            return self._function(*args, **kwargs)

    def _device(self, tensors: list[Tensor]) -> torch.device:
        devices = (tensor.device for tensor in (*tensors, *(self._state.tensors if self._state else ())))
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def _kind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any
    ) -> tuple[_UntracedCall | None, int]:
        arguments, leaves = _tree.flatten((args, kwargs))
        shared, tensors = self._shared, list(filter(_tree.is_tensor, leaves))
        device = self._device(tensors)
        if not shared.options.uses_graphs(device):
            return None, 0
        if odd := [tensor for tensor in tensors if not describe.is_plain(tensor)]:
            cause = f"it takes {describe.describe(odd[0])}"
            shared.counters.fall_back(Reason(Kind.NO_GRAPHS, cause, "Pass plain tensors."))
            return None, 0
        chosen, _ = dims.choose(self._function, args, kwargs, None, shared.options, {})
        rows = [*(each for each in chosen.guessed if each[1] == 0), *chosen.token_dims]
        found = {id(tensor): dim for tensor, dim in rows}
        token_dims = [found.get(id(tensor)) for tensor in tensors]
        if not 0 < chosen.tokens <= shared.options.capture_sizes[-1]:
            return None, 0

        def but_for_tokens(leaf: Any) -> Any:
            if (dim := found.get(id(leaf))) is None or not leaf.is_contiguous():
                return _signature(leaf)
            return dim, leaf.shape[:dim], leaf.shape[dim + 1 :], leaf.dtype, leaf.device

        key = (arguments, ambient, *map(but_for_tokens, leaves))
        if key not in self._kinds:
            if len(self._kinds) >= MAX_KINDS:
                cause = f"this kind of call is new, and it has seen {MAX_KINDS} others"
                shared.counters.fall_back(Reason(Kind.NO_GRAPHS, cause, "Pass what changes as a tensor."))
                return None, 0
            self._kinds[key] = _UntracedCall(self._function, (args, kwargs), token_dims, shared.options)
            self._kinds[key].device = device
            self._kinds[key].state = self._state.tensors if self._state else []
        return self._kinds[key], chosen.tokens

    def _observe(
        self, kind: _UntracedCall, args: tuple[Any, ...], kwargs: dict[str, Any], tokens: int, dry: bool
    ) -> Any:
        form, leaves = _tree.flatten((args, kwargs))
        tensors = list(filter(_tree.is_tensor, leaves))
        with torch.random.fork_rng([kind.device] if kind.device.type == "cuda" else [], enabled=dry):
            result = kind.observe(tensors, lambda: self._function(*args, **kwargs), tokens, dry)
        after, changed = _tree.flatten((args, kwargs)), None
        if self._state and not self._state.holds():
            changed = self._state.change()
        if after[0] != form or any(ours is not theirs for ours, theirs in zip(leaves, after[1], strict=True)):
            changed = "an argument's contents were replaced"
        if changed:
            # Once may be a lazy start, such as a table that is built on first use.
            self._changes += 1
            self._kinds, self._plans = {}, PlanCache()
            if self._changes > 1:
                cause = f"a replay would not repeat this: {changed}"
                self._side_effect = Reason(Kind.NO_GRAPHS, cause, MOVE_IT)
        else:
            self._changes = 0
        return result


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return describe.is_plain(leaf) and (leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
    return repr(leaf) if describe.is_constant(leaf) else id(leaf)
