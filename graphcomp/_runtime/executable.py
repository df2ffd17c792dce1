"""Run a `Program` step by step, on a call's tensors and the module's weights."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from graphcomp import _split_op, _tree
from graphcomp._codegen.loader import CodegenConfig, PieceLoader
from graphcomp._reason import Kind, Reason, unpaddable
from graphcomp._runtime.eager_call import OpSite
from graphcomp._runtime.recordable import Input, Recordable
from graphcomp._runtime.run import Run, conformed
from graphcomp._split_op import SplitOp
from graphcomp._splitting.code import Function
from graphcomp._splitting.program import Expression, PieceStep, Program, Slot, SplitStep
from graphcomp._torch import core
from graphcomp._tracing.shapes import Sizes, evaluate, varies

MAX_SIZES = 4096  # for which the pieces are remembered


class Executable(Recordable):
    """The program's first `given` inputs come with each call. The rest are `state`, which stays put."""

    def __init__(self, program: Program, given: int, codegen: CodegenConfig) -> None:
        super().__init__(program.device)
        self.program, self._given = program, given
        self.names: Sequence[str] = ()  # of the given inputs, if they are known
        self._loader = PieceLoader(program, codegen)
        self._functions: dict[Sizes, list[Function]] = {}
        self._ops: dict[str, SplitOp] = {}
        self._state_by_memory: dict[int, list[int]] = {}
        self.uncapturable, self.writes = program.uncapturable, bool(program.written)

        last_use = {
            slot: at for at, step in enumerate(program.steps) for slot in (*step.inputs, *step.outputs)
        }
        self._used = last_use.keys() | set(program.outputs)
        self._frees: list[list[int]] = [[] for _ in program.steps]
        for slot in last_use.keys() - set(program.outputs):
            self._frees[last_use[slot]].append(slot)

    def bind(self, state: list[Tensor], has_moved: bool) -> None:
        """Take the module's tensors, and the split ops as they are registered now."""
        splits = [step for step in self.program.steps if isinstance(step, SplitStep)]
        ops = {step.call.op: _split_op.find(core.find_op(step.call.op)) for step in splits}
        if has_moved or ops != self._ops:
            self.drop_graphs()
        self.state, self._ops = state, ops
        self._state_by_memory = {}
        for slot, tensor in enumerate(state if self.writes else (), self._given):
            if slot in self.program.groups:
                self._state_by_memory.setdefault(core.storage_id(tensor), []).append(slot)
        self.set_ops(list(ops.values()))
        self.unpaddable = self.program.unpaddable
        for step in splits:
            op = ops[step.call.op]
            specs = [self.program.specs[slot] for slot in (*step.inputs, *step.outputs)]
            if not all(spec.is_rows for spec in specs):
                cause = f"{op.name} has a shape that is no plain multiple of the token count"
                self.unpaddable = unpaddable(cause, step.place)
            elif op.capturable and any(
                isinstance(s, str) and not varies(s) for spec in specs for s in spec.shape[:1]
            ):
                cause = f"{op.name} gets rows that are not known to be tokens (see `dynamic`)"
                self.unpaddable = unpaddable(cause, step.place)
            if op.capturable and any(spec.device != self.device for spec in specs):
                cause = f"{op.name} is capturable, but takes a tensor that is not on {self.device}"
                self.uncapturable = Reason(Kind.NO_GRAPHS, cause, "Move the tensor there.", step.place)

    def shared_writes(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for slot, tensor in enumerate(tensors):
            if slot in self.program.groups:
                memory = core.storage_id(tensor)
                groups.setdefault(memory, [*self._state_by_memory.get(memory, ())]).append(slot)
        return self._written_among(groups.values())

    def expects_sharing(self, tensors: Sequence[Tensor] | None) -> bool:
        """Whether inputs share written memory only as they did when traced. None checks the state."""
        in_state = self._state_by_memory.values()
        groups = self._written_among(in_state) if tensors is None else self.shared_writes(tensors)
        return all(len({self.program.groups[slot] for slot in group}) == 1 for group in groups)

    def _written_among(self, groups: Iterable[list[int]]) -> list[list[int]]:
        return [group for group in groups if len(group) > 1 and not self.program.written.isdisjoint(group)]

    def allows(self, sizes: Sizes) -> bool:
        # Even a caller's word is no help if the real rows cannot be told from the padding.
        has_rows = not self.unpaddable or all(spec.is_rows for spec in self.program.specs)
        conditions = self.program.condition, self.program.padding_condition
        return has_rows and all(evaluate(condition, sizes) for condition in conditions)

    def why_untied(self, sizes: Sizes, bucket: int) -> Reason | None:
        if not self.allows(tuple(bucket if size == sizes[0] else size for size in sizes)):
            return None
        alike = [f"s[{index}]" for index, size in enumerate(sizes) if index and size == sizes[0]]
        places = (
            f"dimension {dim} of {name}"
            for name, spec in zip(self.names, self.program.specs, strict=False)
            for dim, size in enumerate(spec.shape)
            if size in alike
        )
        return Reason(
            Kind.NO_BUCKET,
            f"{next(places, 'another size')} has to grow with the token count, but is not known to equal it",
            "Give both one name in `graphcomp.compile(dynamic=...)`, or pass padding='never'.",
        )

    def is_for_one_token(self, sizes: Sizes) -> bool:
        # Such a trace seldom shows which other sizes count tokens, because a size of one broadcasts.
        return sizes[0] == 1 and not evaluate(self.program.condition, (2, *sizes[1:]))

    def inputs(self, sizes: Sizes) -> list[Input]:
        return [
            Input(spec.at(sizes), spec.token_dim, slot in self._used, slot in self.program.written)
            for slot, spec in enumerate(self.program.specs[: self._given])
        ]

    def output_dims(self, outputs: Sequence[Tensor], run: Run) -> list[int | None]:
        return [self.program.specs[slot].token_dim for slot in self.program.outputs]

    def expose(self, slots: set[int]) -> None:
        """Note the inputs that split ops can also reach through the forward context."""
        later = itertools.dropwhile(lambda step: isinstance(step, PieceStep), self.program.steps)
        self.exposed = slots & {slot for step in later for slot in step.inputs}

    def compile(self, sizes: Sizes) -> None:
        if sizes not in self._functions:
            functions = self._loader.at(sizes)
            known = self._functions if len(self._functions) < MAX_SIZES else {}
            self._functions = known | {sizes: functions}

    def start_kernels(self, sizes: Sizes) -> None:
        """For a call that is likely to come. Unlike `compile`, it costs little if none does."""
        if sizes not in self._functions and evaluate(self.program.condition, sizes):
            self._loader.start_kernels(sizes)

    def run(self, tensors: Sequence[Tensor], sizes: Sizes, run: Run | None = None) -> list[Tensor]:
        if (functions := self._functions.get(sizes)) is None:
            self.compile(sizes)
            functions = self._loader.at(sizes)
        program = self.program
        values: list[Any] = [*tensors, *self.state, *[None] * (len(program.specs) - program.input_count)]
        if run:
            for slot in program.written_by_pieces:
                run.will_write(values[slot])
            if any(call.op not in self._ops for call, _ in program.foreign):
                functions = list(map(run.tracking_context, functions))
        for step, frees in zip(program.steps, self._frees, strict=True):
            if isinstance(step, PieceStep):
                args, function = [*sizes, *[values[slot] for slot in step.inputs]], functions[step.piece]
                results = (
                    run.launch(function, args, program.pieces[step.piece].launches) if run else function(args)
                )
            else:
                results = self._split(step, values, sizes, run)
            for slot, result in zip(step.outputs, results, strict=True):
                values[slot] = result
            for slot in frees:
                values[slot] = None
            args = results = result = None  # type: ignore[assignment]  # so that freed memory is free
        return [values[slot] for slot in program.outputs]

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        """Kernels write behind autograd's back, and it must not trust values that it saved."""
        inputs = [*tensors, *self.state]
        increment_version([inputs[slot] for slot in self.program.written])

    def _split(self, step: SplitStep, values: list[Any], sizes: Sizes, run: Run | None) -> Sequence[Tensor]:
        op, template, specs = self._ops[step.call.op], step.call.leaves, self.program.specs
        leaves = [
            values[leaf.index]
            if type(leaf) is Slot
            else evaluate(leaf.expr, sizes)
            if type(leaf) is Expression
            else leaf
            for leaf in template
        ]
        results = [specs[slot].at(sizes) for slot in step.outputs]
        if run is None and not step.autocasts:
            args, kwargs = _tree.unflatten(step.call.arguments, iter(leaves))
            return conformed(op, op.function(*args, **kwargs), results)

        slots = {index: leaf.index for index, leaf in enumerate(template) if isinstance(leaf, Slot)}
        site = OpSite(
            op,
            step.call.arguments,
            results,
            sizes[0],
            dims={index: dim for index, slot in slots.items() if (dim := specs[slot].token_dim) is not None},
            counts={
                index: functools.partial(_at_tokens, leaf.expr, sizes)
                for index, leaf in enumerate(template)
                if isinstance(leaf, Expression) and varies(leaf.expr)
            },
            written=[index for index, slot in slots.items() if slot in step.written],
            result_dims=[specs[slot].token_dim for slot in step.outputs],
            autocasts=step.autocasts,
            fixed_strides=[i for i, slot in slots.items() if not any(map(varies, specs[slot].stride))],
        )
        return run.split(site, leaves) if run else conformed(op, site.call(leaves), results)


def _at_tokens(expr: str, sizes: Sizes, tokens: int) -> Any:
    return evaluate(expr, (tokens, *sizes[1:]))
