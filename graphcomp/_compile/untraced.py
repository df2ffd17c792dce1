"""Graphs without tracing (`compiler=None`): record whatever the Python code launches.

With no graph to read, a call is told apart by its arguments, and by a observe of the module's attributes.
The first call of each kind runs as it is, to see which split ops it meets and what it writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphcomp import _tree
from graphcomp._compile.shared_state import NEEDS_GRADIENTS, SharedState
from graphcomp._guards import describe
from graphcomp._guards.snapshot import StateGuards
from graphcomp._reason import MOVE_IT, Kind, Reason
from graphcomp._runtime.recordable import Input, Recordable
from graphcomp._runtime.replayer import CallPlan
from graphcomp._runtime.run import Run
from graphcomp._torch import core
from graphcomp._tracing import dims
from graphcomp._tracing.shapes import Layout, Sizes

MAX_KINDS = 256  # of call
MAX_PLANS = 4096


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


class _UntracedCall(Recordable):
    """Calls that differ only in their tensors' values and token count."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: _tree.Tree,
        leaves: list[Any],
        token_dims: list[int | None],
        shared: SharedState,
    ) -> None:
        tensors = list(filter(_is_tensor, leaves))
        super().__init__(torch.device("cpu"), [])
        self._function, self._arguments, self._shared = function, arguments, shared
        self._leaves = [Tensor if _is_tensor(leaf) else leaf for leaf in leaves]
        self._layouts, self._dims = list(map(Layout.of, tensors)), token_dims
        self._is_contiguous = all(
            t.is_contiguous() for t, dim in zip(tensors, token_dims, strict=True) if dim is not None
        )
        self._written: set[int] = set()
        self.checks: dict[Any, Callable[[], bool]] = {}
        self.is_observed = False

    def observe(self, tensors: Sequence[Tensor], call: Callable[[], Any], tokens: int, dry: bool) -> Any:
        with (
            Run(self.device, tokens, tokens, self.reads, dry=dry) as run,
            run.untraced(self._shared.options.split_ops, 0),
        ):
            result = call()
        outputs: list[Any] = []
        self._result = _tree.flatten(result, outputs, _is_tensor)
        memory = list(map(core.storage_id, tensors))
        self._written = {index for index, storage in enumerate(memory) if storage in run.written}
        self._outputs = [Tensor if _is_tensor(leaf) else leaf for leaf in outputs]
        self.set_ops(list(run.ops))
        self.checks, self.uncapturable, self.writes = run.checks, run.obstacle, bool(self._written)
        self.checks |= {op: op.is_current for op in self.ops if op.library}
        self.is_observed = True
        return result

    def run(self, tensors: Sequence[Tensor], sizes: Sizes, run: Run | None = None) -> list[Tensor]:
        given = iter(tensors)
        args, kwargs = _tree.unflatten(
            self._arguments, (next(given) if leaf is Tensor else leaf for leaf in self._leaves)
        )
        if run is None:
            raise _RunAsGiven
        with run.untraced(
            self._shared.options.split_ops, next((dim for dim in self._dims if dim is not None), 0)
        ):
            result = self._function(*args, **kwargs)
        outputs: list[Any] = []
        form = _tree.flatten(result, outputs, _is_tensor)
        self._latest = form, [Tensor if _is_tensor(leaf) else leaf for leaf in outputs]
        if form != self._result or any(
            ours is not theirs and ours != theirs
            for ours, theirs in zip(self._latest[1], self._outputs, strict=True)
        ):
            run.refuse("it returns Python values that differ from call to call", "Return tensors.")
        if not set(run.ops) <= set(self.ops):
            run.refuse("it meets other split ops from call to call", "Call the same ones each time.")
        self.checks = run.checks | self.checks
        return list(filter(_is_tensor, outputs))

    def result(self, outputs: list[Tensor]) -> Any:
        form, leaves = self._latest if self.uncapturable else (self._result, self._outputs)
        given = iter(outputs)
        return _tree.unflatten(form, (next(given) if leaf is Tensor else leaf for leaf in leaves))

    def allows(self, sizes: Sizes) -> bool:
        return self._shared.options.padding == "assume" and self._is_contiguous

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
        self._plans: dict[Any, CallPlan] = {}
        self._epoch = shared.epoch
        self._state: StateGuards | None = None
        self._changes = 0  # first calls in a row that changed Python objects
        self._side_effect: Reason | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], ambient: Any, warm_up: bool = False) -> Any:
        shared, leaves = self._shared, list[Any]()
        if self._side_effect:
            shared.counters.fall_back(self._side_effect)
            return None if warm_up else self._function(*args, **kwargs)
        arguments = _tree.flatten((args, kwargs), leaves, _is_tensor)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if self._state is None or not (
            (shared.options.frozen and self._epoch == shared.epoch) or self._state.holds()
        ):
            # Something has changed, and with no trace there is no telling whether it matters.
            self._state = StateGuards(self._function, self._is_traced)
            self._kinds, self._plans = {}, {}
        self._epoch = shared.epoch
        if torch.is_grad_enabled():
            if any(tensor.requires_grad for tensor in (*tensors, *self._state.tensors)):
                if shared.options.uses_graphs(self._device(tensors)):
                    shared.counters.fall_back(NEEDS_GRADIENTS)
                return self._function(*args, **kwargs)
            with torch.no_grad():
                return self.call(args, kwargs, ambient, warm_up)

        signature = (arguments, ambient, *map(_signature, leaves))
        plan = self._plans.get(signature)
        if plan is not None and not all(check() for check in plan.target.checks.values()):  # type: ignore[attr-defined]
            self._kinds, self._plans, plan = {}, {}, None
        if plan is None:
            kind, tokens = self._kind(args, kwargs, arguments, leaves, ambient)
            if kind is None:
                return None if warm_up else self._function(*args, **kwargs)
            if not kind.is_observed:
                result = self._observe(kind, args, kwargs, tokens, dry=warm_up)
                if not warm_up:
                    return result
            shared.check_cuts(kind)
            if len(self._plans) >= MAX_PLANS:
                self._plans = {}
            static = [index for index, tensor in enumerate(tensors) if isinstance(tensor, nn.Parameter)]
            plan = self._plans[signature] = shared.replayer.plan(kind, (tokens,), static)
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
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: _tree.Tree,
        leaves: list[Any],
        ambient: Any,
    ) -> tuple[_UntracedCall | None, int]:
        shared, tensors = self._shared, list(filter(_is_tensor, leaves))
        device = self._device(tensors)
        if not shared.options.uses_graphs(device):
            return None, 0
        if odd := [tensor for tensor in tensors if not describe.is_plain(tensor)]:
            cause = f"it takes {describe.describe(odd[0])}"
            shared.counters.fall_back(Reason(Kind.NO_GRAPHS, cause, "Pass plain tensors."))
            return None, 0
        chosen, _ = dims.choose(self._function, args, kwargs, None, shared.options, {})
        found = {
            id(tensor): dim
            for tensor, dim in (*(d for d in chosen.guessed if d[1] == 0), *next(iter(chosen.named), []))
        }
        token_dims = [found.get(id(tensor)) for tensor in tensors]
        if not 0 < chosen.tokens <= shared.options.capture_sizes[-1]:
            return None, 0

        def but_for_tokens(leaf: Any) -> Any:
            if not _is_tensor(leaf) or (dim := found.get(id(leaf))) is None or not leaf.is_contiguous():
                return _signature(leaf)
            return dim, leaf.shape[:dim], leaf.shape[dim + 1 :], leaf.dtype, leaf.device

        key = (arguments, ambient, *map(but_for_tokens, leaves))
        if key not in self._kinds:
            if len(self._kinds) >= MAX_KINDS:
                cause = f"this kind of call is new, and it has seen {MAX_KINDS} others"
                shared.counters.fall_back(Reason(Kind.NO_GRAPHS, cause, "Pass what changes as a tensor."))
                return None, 0
            self._kinds[key] = _UntracedCall(self._function, arguments, leaves, token_dims, shared)
            self._kinds[key].device = device
            self._kinds[key].state = self._state.tensors if self._state else []
        return self._kinds[key], chosen.tokens

    def _observe(
        self, kind: _UntracedCall, args: tuple[Any, ...], kwargs: dict[str, Any], tokens: int, dry: bool
    ) -> Any:
        def contents() -> tuple[Any, ...]:
            leaves: list[Any] = []
            return _tree.flatten((args, kwargs), leaves, _is_tensor), leaves

        form, leaves = contents()
        with torch.random.fork_rng([kind.device] if kind.device.type == "cuda" else [], enabled=dry):
            result = kind.observe(
                list(filter(_is_tensor, leaves)), lambda: self._function(*args, **kwargs), tokens, dry
            )
        after, changed = contents(), None
        if self._state and not self._state.holds():
            changed = self._state.change()
        if after[0] != form or any(ours is not theirs for ours, theirs in zip(leaves, after[1], strict=True)):
            changed = "an argument's contents were replaced"
        if changed:
            # Once may be a lazy start, such as a table that is built on first use.
            self._changes += 1
            self._kinds, self._plans = {}, {}
            if self._changes > 1:
                self._side_effect = Reason(
                    Kind.NO_GRAPHS, f"a replay would not repeat this: {changed}", MOVE_IT
                )
        else:
            self._changes = 0
        return result


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return describe.is_plain(leaf) and (leaf.shape, leaf.stride(), leaf.dtype, leaf.device)
    return repr(leaf) if describe.is_constant(leaf) else id(leaf)
