"""Assemble a program from a traced graph. Each distinct subgraph is lowered once."""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp import _lines, _split_op, _tree
from graphcomp._errors import TraceError, brief
from graphcomp._reason import Kind, Reason, unpaddable
from graphcomp._splitting import dummy_results, effects, lower, padded_values, padding
from graphcomp._splitting.padding import Proved, Unpaddable
from graphcomp._splitting.program import Expression, OpCall, PieceStep, Program, Slot, SplitStep
from graphcomp._splitting.split import Cut, Split, Subgraph, map_nodes, split
from graphcomp._torch import core, symbolic
from graphcomp._tracing.shapes import TOKENS, Spec, evaluate
from graphcomp._tracing.trace import Graph

_WRAP_IT = "Wrap the call in a custom op."


class Built(NamedTuple):
    """A program, with the graphs that it came from. Its steps are the parts of `split`, in order."""

    program: Program
    graph: Graph
    split: Split
    modules: list[fx.GraphModule]  # by piece; their nodes know their source lines


def build(graph: Graph, split_ops: Collection[str]) -> Built:
    try:
        builder = _Builder(graph, parts := split(graph, split_ops))
        return Built(builder.program, graph, parts, builder.modules)
    except TraceError:
        raise
    except Exception as error:  # lowering runs fake kernels and decompositions, which can fail in any way
        raise TraceError(f"lowering its graph to ATen ops failed with {brief(error)}") from error


class _Builder:
    def __init__(self, graph: Graph, parts: Split) -> None:
        self._graph, self._split = graph, parts
        self._memory = {slot: core.storage_id(example) for slot, example in parts.examples.items()}
        made = [example for slot, example in parts.examples.items() if slot >= len(graph.specs)]
        specs = [*graph.specs, *(Spec.of(example, graph.symbols.expr) for example in made)]
        devices = [specs[slot].device for slot in parts.examples]
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.program = program = Program(specs, len(graph.specs), device, outputs=tuple(parts.outputs))

        self._lowered: dict[Subgraph, lower.Lowered] = {}
        distinct: dict[tuple[Any, ...], lower.Lowered] = {}
        for part in parts.parts:
            if isinstance(part, Subgraph):
                examples = [parts.examples[slot] for slot in part.inputs]
                if (identity := lower.identity(part, examples, graph)) not in distinct:
                    distinct[identity] = lower.lower(part, examples, graph, device)
                self._lowered[part] = distinct[identity]

        program.written = self._inputs_sharing([slot for part in parts.parts for slot in self._written(part)])
        program.written_by_pieces = self._inputs_sharing(
            [s for part in self._lowered for s in self._written(part)]
        )
        groups = {self._memory[slot]: slot for slot in graph.inputs.values()}
        program.groups = {slot: groups[self._memory[slot]] for slot in graph.inputs.values()}
        self._add_steps()
        self.modules = modules = [lowered.module for lowered in distinct.values()]
        hazards = (reason for module in modules for _, reason in effects.capture_hazards(module, device))
        program.uncapturable = next(hazards, None)
        try:
            self._prove_padding()
        except Unpaddable as problem:
            program.unpaddable = unpaddable(*problem.args)
        program.needs_results = self._needs_results()
        self._note_foreign_code(modules)
        program.condition = " and ".join([graph.symbols.condition(), *graph.conditions])

    def _written(self, part: Subgraph | Cut) -> list[int]:
        if isinstance(part, Cut):
            return [slot.index for slot in core.written_arguments(part.op, part.args, part.kwargs)]
        return [list(part.inputs)[index] for index in self._lowered[part].written]

    def _inputs_sharing(self, slots: list[int]) -> frozenset[int]:
        memory = {self._memory[slot] for slot in slots}
        return frozenset(slot for slot in self._graph.inputs.values() if self._memory[slot] in memory)

    def _add_steps(self) -> None:
        program, places = self.program, {}
        unchanged = set(range(program.input_count)) - program.written
        for part in self._split.parts:
            if isinstance(part, Cut):
                call = _op_call(part.op, part.args, part.kwargs)
                inputs = tuple(leaf.index for leaf in call.leaves if isinstance(leaf, Slot))
                written = tuple(self._written(part))
                program.steps.append(
                    SplitStep(call, inputs, tuple(part.outputs), written, part.autocasts, part.place)
                )
                continue
            slots = tuple(part.inputs)
            if (key := id(self._lowered[part])) not in places:
                uses = [tuple(other.inputs) for other, lowered in self._lowered.items() if id(lowered) == key]
                settled = tuple(
                    i for i, given in enumerate(zip(*uses, strict=True)) if unchanged.issuperset(given)
                )
                places[key] = len(program.pieces)
                is_first = not any(piece.launches for piece in program.pieces)
                program.pieces.append(lower.make_piece(self._lowered[part], self._graph, settled, is_first))
            program.steps.append(PieceStep(places[key], slots, tuple(part.outputs)))

    def _prove_padding(self) -> None:
        specs, held = self.program.specs, dict.fromkeys(self._memory.values(), padded_values.COPIES)
        for slot in self._split.examples:
            spec, dim = specs[slot], specs[slot].token_dim
            if slot < self.program.input_count and dim is not None and spec.shape[dim] != TOKENS:
                raise Unpaddable(f"an input of shape {list(spec.shape)} has more than one row for each token")
        proofs: dict[Any, Proved] = {}
        for part in self._split.parts:
            if isinstance(part, Cut):
                if problem := self._harm_of_padding(part, held):
                    raise Unpaddable(problem, part.place)
                after = dict.fromkeys([*self._written(part), *part.outputs], padded_values.ANYTHING)
                after = {slot: values for slot, values in after.items() if specs[slot].token_dim is not None}
            else:
                module = self._lowered[part].module
                before = tuple(held[self._memory[slot]] for slot in part.inputs)
                if (module, before) not in proofs:
                    proofs[module, before] = padding.prove(module, before, self._graph.symbols.expr)
                inputs, outputs, _ = proofs[module, before]
                after = dict(zip([*part.inputs, *part.outputs], [*inputs, *outputs], strict=True))
            for slot, values in after.items():
                held[self._memory[slot]] |= values
        conditions = {condition for proved in proofs.values() for condition in proved.conditions}
        self.program.padding_condition = " and ".join(sorted(conditions)) or "True"

    def _harm_of_padding(self, cut: Cut, held: dict[int, padded_values.PaddedValues]) -> str | None:
        if any(held[self._memory[slot]].kind == padded_values.Holds.STATE for slot in self._written(cut)):
            return "a split op writes to a slice whose length is the token count"
        if core.op_name(cut.op) == _split_op.TORCH_ATTENTION:
            return "attention inside a graph would see the padding"
        given = [
            leaf.index for leaf in _op_call(cut.op, cut.args, cut.kwargs).leaves if isinstance(leaf, Slot)
        ]
        sizes = (size for slot in given for size in self._split.examples[slot].shape)
        if any(map(self._graph.symbols.is_guessed, sizes)):
            return (
                "a split op takes a tensor that may have a row for each token only by chance (see `dynamic`)"
            )
        return None

    def _needs_results(self) -> bool:
        program, cuts = self.program, [part for part in self._split.parts if isinstance(part, Cut)]
        given = [slot for cut in cuts for slot in (*cut.outputs, *self._written(cut))]
        # A proof for padding shows that rows may hold anything, and an input holds real values.
        slots = [
            slot
            for slot in given
            if (program.unpaddable or program.specs[slot].token_dim is None)
            and not self._inputs_sharing([slot])
        ]
        modules = {subgraph: lowered.module for subgraph, lowered in self._lowered.items()}
        return dummy_results.could_fail(self._split, modules, slots)

    def _note_foreign_code(self, modules: list[fx.GraphModule]) -> None:
        """List the ops whose schemas and fakes a later process must check, or say why it could not."""
        program, hints = self.program, self._graph.symbols.hints
        nodes = [
            node for module in modules for node in effects.ops_in(module) if "::" in effects.name_of(node)
        ]
        calls: dict[Any, tuple[OpCall, tuple[Any, ...]]] = {}
        for op, args, kwargs in (
            *((part.op, part.args, part.kwargs) for part in self._split.parts if isinstance(part, Cut)),
            *(map_nodes((node.target, node.args, node.kwargs), lambda source: source) for node in nodes),
        ):
            call = _op_call(op, args, kwargs)
            examples = tuple(self._example_of(leaf, hints) for leaf in call.leaves)
            calls.setdefault(repr((call.op, examples)), (OpCall(call.op, call.arguments, ()), examples))
        program.foreign = list(calls.values())

        opaque = {core.op_name(node.target) for node in nodes}
        for node in (node for part in self._lowered for node in part.copies):
            if node.op == "call_function" and not _is_torch_or_python(node.target, opaque):
                cause = f"the body of `{node.target}` is compiled in unseen"
                program.unstorable = Reason(Kind.UNSTORABLE, cause, _WRAP_IT, _lines.of_node(node))
        if any(piece.key is None for piece in program.pieces):
            program.unstorable = Reason(
                Kind.UNSTORABLE, "it calls a Triton kernel or a control-flow op", _WRAP_IT
            )

    def _example_of(self, leaf: Any, hints: tuple[int, ...]) -> Any:
        expr = self._graph.symbols.expr
        leaf = self._split.examples[leaf.index] if isinstance(leaf, Slot) else effects.value_of(leaf)
        if isinstance(leaf, Tensor):
            return Spec.of(leaf, expr).at(hints)
        if isinstance(leaf, (Expression, *symbolic.SCALARS)):
            return evaluate(leaf.expr if isinstance(leaf, Expression) else expr(leaf), hints)
        return leaf


def _op_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
    arguments, leaves = _tree.flatten((args, kwargs), _tree.is_op_argument)
    return OpCall(str(op), arguments, tuple(leaves))


def _is_torch_or_python(target: Any, opaque: set[str]) -> bool:
    if isinstance(target, core.Op | core.OpPacket):
        return core.op_name(target).startswith(("aten::", "prims::")) or core.op_name(target) in opaque
    package = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names
