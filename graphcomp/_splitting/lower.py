"""Turn one subgraph of the graph into a piece: ATen ops, and the facts that the runtime needs about them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._cache import facts, store
from graphcomp._splitting import effects, host_tensors
from graphcomp._splitting.code import Code
from graphcomp._splitting.program import Piece
from graphcomp._splitting.split import Subgraph
from graphcomp._splitting.value_checks import CHECKED
from graphcomp._splitting.views import OddView, take_out
from graphcomp._torch import core, symbolic
from graphcomp._tracing.shapes import Spec
from graphcomp._tracing.trace import Graph


@dataclass(frozen=True)
class Lowered:
    module: fx.GraphModule  # with every output, and with fake values
    written: tuple[int, ...]


class _AsInEager(fx.Interpreter):
    """Runs each node under the autocast that it was traced in, and with eager's checks on values."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(CHECKED.get(target, target), args, kwargs)

    def run_node(self, node: fx.Node) -> Any:
        if not (autocasts := node.meta.get("autocasts")):
            return super().run_node(node)
        with core.only_autocast(autocasts):
            return super().run_node(node)


def identity(subgraph: Subgraph, examples: list[Tensor], graph: Graph) -> tuple[Any, ...]:
    """Equal for subgraphs that compute the same from inputs of the same layouts."""
    places = {node: index for index, node in enumerate(subgraph.graph.nodes)}
    nodes = [
        (
            node.op,
            node.target,
            repr(fx.node.map_arg((node.args, node.kwargs), lambda source: ("node", places[source]))),
            node.meta.get("autocasts"),
        )
        for node in places
    ]
    specs = [Spec.of(example, graph.symbols.expr) for example in examples]
    # Lowering takes one tensor that is given twice for one input.
    objects, memory = list(map(id, examples)), list(map(core.storage_id, examples))
    return *nodes, *specs, *map(objects.index, objects), *map(memory.index, memory)


def lower(subgraph: Subgraph, examples: list[Tensor], graph: Graph, device: torch.device) -> Lowered:
    interpreter = _AsInEager(graph.module, graph=subgraph.graph)
    interpreter.extra_traceback = False
    inputs = [*graph.symbols.values, *examples]
    with core.only_autocast(()):
        module = symbolic.lower(interpreter.run, inputs, graph.fake_mode)
        module = host_tensors.made_on(device, module, inputs, graph.fake_mode)
    memory = {
        core.storage_id(tensor) for node in effects.ops_in(module) for tensor in effects.written_by(node)
    }
    return Lowered(
        module, tuple(i for i, tensor in enumerate(_inputs(module)) if core.storage_id(tensor) in memory)
    )


def make_piece(lowered: Lowered, graph: Graph, settled: tuple[int, ...], is_first: bool) -> Piece:
    module, expr = lowered.module, graph.symbols.expr
    ops, inputs = list(effects.ops_in(module)), _inputs(module)
    output = module.graph.output_node()
    outputs: list[fx.Node] = list(output.args[0])  # type: ignore[arg-type]

    sharing = Counter(map(core.storage_id, inputs))
    compilable = not any(sharing[core.storage_id(inputs[index])] > 1 for index in lowered.written)
    compilable = compilable and not any(map(effects.uses_addresses, ops))
    launches = any(map(effects.launches, ops))
    results, views = outputs, None
    if compilable and launches:
        try:
            results, views = take_out(module.graph, outputs, expr)
        except OddView:
            compilable = False

    output.args = (tuple(results),)
    code = Code.of(module)
    output.args = (tuple(outputs),)

    specs = tuple(Spec.of(tensor, expr) for tensor in inputs)
    key = None
    if not any(isinstance(node.target, core.HigherOrderOp) for node in ops):
        constants = list(map(facts.tensor_digest, vars(code.names["self"]).values()))
        foreign = [
            (str(core.schema(node.target)), [Spec.of(tensor, expr) for tensor in effects.tensors_of(node)])
            for node in ops
            if "::" in effects.name_of(node)
        ]
        key = store.digest(code.source, constants, specs, foreign, settled, is_first, compilable)
    return Piece(
        code=code,
        ops=frozenset(map(effects.name_of, ops)),
        inputs=specs,
        results=tuple(Spec.of(effects.value_of(node), expr) for node in results),
        views=views,
        written=lowered.written,
        settled=settled,
        is_first=is_first,
        launches=launches,
        compilable=compilable,
        key=key,
    )


def _inputs(module: fx.GraphModule) -> list[Tensor]:
    return effects.tensors_of(module.graph.find_nodes(op="placeholder"))
