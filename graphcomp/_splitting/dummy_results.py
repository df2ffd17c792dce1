"""Find whether a program could fail on dummy results of its split ops, which `warmup` does not run."""

from collections.abc import Collection, Mapping

from torch import fx

from graphcomp._splitting import effects, padded_values
from graphcomp._splitting.split import Split, Subgraph
from graphcomp._torch import core


def could_fail(split: Split, modules: Mapping[Subgraph, fx.GraphModule], slots: Collection[int]) -> bool:
    """Whether an index or a divisor is computed from any of `slots`."""
    memory = {slot: core.storage_id(example) for slot, example in split.examples.items()}
    made_up = {memory[slot] for slot in slots}
    for subgraph, module in modules.items() if made_up else ():
        ends = [*module.graph.find_nodes(op="placeholder"), module.graph.output_node().args]
        tensors = effects.tensors_of(ends)
        outside = [memory[slot] for slot in (*subgraph.inputs, *subgraph.outputs)]
        pairs = list(zip(outside, map(core.storage_id, tensors), strict=True))
        reached = {inside for outer, inside in pairs[: len(subgraph.inputs)] if outer in made_up}
        for node in effects.ops_in(module) if reached else ():
            if any(core.storage_id(tensor) in reached for tensor, _ in padded_values.checked_operands(node)):
                return True
            if not reached.isdisjoint(map(core.storage_id, effects.read_by(node))):
                reached.update(map(core.storage_id, (*effects.tensors_of(node), *effects.written_by(node))))
        made_up.update(outer for outer, inside in pairs if inside in reached)
    return False
