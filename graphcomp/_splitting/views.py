"""Keep outputs that share memory, with an input or with each other, out of the code that computes them.

A compiler may turn such a view into a copy, and a later write would then miss it. So the code
returns the bases, and the views are made outside.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from graphcomp._splitting.effects import tensors_of, value_of
from graphcomp._torch import core
from graphcomp._tracing.shapes import Size, Spec, evaluate


class OutputView(NamedTuple):
    base: int  # among the code's tensor inputs followed by its results
    spec: Spec | None  # None for the base itself
    offset: Size


class OddView(Exception):
    """A view that cannot be made again from a base, a layout and an offset."""


def take_out(
    graph: fx.Graph, outputs: list[fx.Node], expr: Callable[[Any], Size]
) -> tuple[list[fx.Node], tuple[OutputView, ...] | None]:
    """Results that share no memory, and how to get the outputs from them, unless they are the outputs."""
    tensors = [node for node in graph.nodes if isinstance(value_of(node), Tensor)]
    owners = {_memory(value_of(node)): node for node in reversed(tensors)}
    bases = [_viewed_input(node) or owners[_memory(value_of(node))] for node in outputs]
    bases = [
        base if base.op == "placeholder" or bases.count(base) > 1 else node
        for node, base in zip(outputs, bases, strict=True)
    ]
    results = [node for node in dict.fromkeys(bases) if node.op != "placeholder"]
    if results == outputs:
        return results, None

    sources, views = [node for node in tensors if node.op == "placeholder"] + results, []
    for node, base in zip(outputs, bases, strict=True):
        view, whole = value_of(node), value_of(base)
        if (view.dtype, view.is_conj(), view.is_neg()) != (whole.dtype, whole.is_conj(), whole.is_neg()):
            raise OddView
        spec, offset = Spec.of(view, expr), expr(view.storage_offset() - whole.storage_offset())
        views.append(OutputView(sources.index(base), None if view is whole else spec, offset))
    return results, tuple(views)


def put_back(
    views: Sequence[OutputView],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    specs: Sequence[Spec],
    sizes: Sequence[int],
) -> list[Tensor]:
    """The outputs. `specs` are the layouts that the results had when their views were taken out."""
    bases = list(inputs)
    for result, spec in zip(results, specs, strict=True):
        layout = spec.at(sizes)
        is_fit = layout.matches(result.shape, result.stride()) or layout.overlaps  # which no base does
        bases.append(result if is_fit else layout.empty().copy_(result))
    outputs = []
    for index, view, offset in views:
        base = bases[index]
        if view is not None:
            layout = view.at(sizes)
            base = (base.detach() if base.requires_grad else base).as_strided(
                layout.shape, layout.stride, base.storage_offset() + evaluate(offset, sizes)
            )
        outputs.append(base)
    return outputs


def _viewed_input(view: fx.Node) -> fx.Node | None:
    """Inputs that share memory now may lie elsewhere in the next call, so only the ops can tell."""
    memory, found, pending = _memory(value_of(view)), set(), [view]
    while pending:
        if (node := pending.pop()) not in found and memory in map(_memory, tensors_of(value_of(node))):
            found.add(node)
            pending += node.all_input_nodes[:1] if node.op == "call_method" else node.all_input_nodes
    inputs = [node for node in found if node.op == "placeholder"]
    if len(inputs) > 1:
        raise OddView
    return inputs[0] if inputs else None


def _memory(tensor: Tensor) -> int:
    try:
        return core.storage_id(tensor)
    except NotImplementedError:  # as inside `vmap`
        return id(tensor)
