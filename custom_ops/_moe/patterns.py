"""Replace a mixture's ops in a graph by two: the router with its norm, and the experts with all around them.

The experts' op takes in the gate, the routing, a shared expert's result and the residual. Whatever of
these is not recognised stays in the graph.
"""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._errors import GraphcompError
from graphcomp._splitting import effects
from graphcomp._splitting.effects import name_of, value_of
from graphcomp._splitting.program import Piece
from graphcomp._torch import core, symbolic
from graphcomp._tracing.shapes import Sizes, evaluate
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.formulas import find_norm
from graphcomp.custom_ops._fusion.patterns.linears import as_linear
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors, is_copy
from graphcomp.custom_ops._moe import fused, gated
from graphcomp.custom_ops._moe.experts import EXPERT_LINEAR, EXPERTS, checked_layer
from graphcomp.custom_ops._moe.formulas import find_gate, find_routing
from graphcomp.custom_ops._moe.fused import ExpertsConfig, RouterConfig
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._moe.layer import Addends

aten = torch.ops.aten


@dataclass
class _Mixture:
    """The arguments of the fused experts' op, and the node that it replaces."""

    result: fx.Node
    x: Any
    choice: list[Any]
    real: Any
    w13: list[Any]
    w2: list[Any]
    biases: list[Any]
    config: ExpertsConfig
    addends: dict[str, fx.Node] = field(default_factory=dict)  # by the fields of `Addends`


def rewrite(module: fx.GraphModule, piece: Piece, symbols: symbolic.Symbols, sizes: Sizes) -> Counter[str]:
    graph, views, fusions = module.graph, Views(symbols), Counter[str]()
    graph.eliminate_dead_code()
    inputs = graph.find_nodes(op="placeholder")[len(symbols.values) :]
    settled = {inputs[index] for index in piece.settled}
    for node in list(effects.ops_in(module)):
        if (mixture := _find_mixture(node, views)) is None:
            continue
        x = value_of(mixture.x)
        if found := find_routing(mixture.choice[0], mixture.choice[1], x.dtype, views):
            mixture.choice, mixture.config = found[0], replace(mixture.config, routing=found[1])
        _take_addends(mixture, views)
        _take_shared_down(mixture, views, lambda claim: symbols.decide(claim, sizes))
        _replace_experts(mixture, views)
        fusions[_name(mixture)] += 1
        if found and symbols.decide(x.shape[0] <= tiles.most_rows(x.device, x.dtype), sizes):
            fusions.update(_fuse_router(mixture.choice[0], x.dtype, settled, piece.is_first, views))
    graph.eliminate_dead_code()
    return fusions


def _find_mixture(node: fx.Node, views: Views) -> _Mixture | None:
    """The experts whose weighted sum `node` is."""
    args: Any = node.args
    if name_of(node) == gated.GATED_EXPERTS:
        x, weights, ids, real, w13, w2, scheme, biases, text = args
        config = ExpertsConfig(gate=gated.decode(text), scheme=scheme)
        return _Mixture(node, x, [weights, ids], real, w13, w2, biases, config)
    if name_of(node) == EXPERTS:
        x, weights, ids, real, w13, w2, scheme, first, factor = args
        try:
            checked_layer(*fx.node.map_arg((x, weights, ids, w13, w2), value_of), scheme, first, factor)
        except GraphcompError:  # the op is left to report it
            return None
        config = ExpertsConfig(gate=Gate(), scheme=scheme, first_expert=first, factor=float(factor))
        return _Mixture(node, x, [weights, ids], real, w13, w2, [None, None], config)
    if name_of(node) != EXPERT_LINEAR or args[-1] is None:
        return None
    inner, ids, real, w2, bias2, weights = args
    firsts = [other for other in ids.users if name_of(other) == EXPERT_LINEAR and other in ancestors([inner])]
    if len(firsts) != 1 or not (gate := find_gate(inner, firsts[0], views)):
        return None
    x, _, _, w13, bias13, _ = firsts[0].args
    if _shape(x, views) != _shape(node, views):
        return None
    unquantized = [None, None, None]
    stored = [w13, *unquantized], [w2, *unquantized], [bias13, bias2]
    return _Mixture(node, x, [weights, ids], real, *stored, ExpertsConfig(gate=gate))


def _take_addends(mixture: _Mixture, views: Views) -> None:
    """Extend the mixture over the additions that follow it, for as long as nothing else reads their sums."""
    node, rows = mixture.result, _shape(mixture.result, views)
    while len(node.users) == 1:
        previous, node = node, next(iter(node.users))
        if _is_reshape(node, views):
            continue
        terms: Any = [arg for arg in node.args if arg is not previous]
        if (
            name_of(node) != "add"
            or node.kwargs
            or len(terms) != 1
            or not isinstance(value_of(terms[0]), Tensor)
        ):
            return
        kinds = {(_shape(each, views), value_of(each).dtype) for each in (node, previous, terms[0])}
        is_dense = value_of(node).is_contiguous() and value_of(terms[0]).is_contiguous()
        if len(kinds) != 1 or not is_dense or _shape(node, views)[-1] != rows[-1]:
            return
        if "shared" not in mixture.addends and (shared := _find_shared(terms[0], mixture.x, views)):
            mixture.addends |= shared
        elif "residual" not in mixture.addends:
            mixture.addends["residual"] = terms[0]
        else:
            return
        mixture.result = node


def _find_shared(term: fx.Node, x: fx.Node, views: Views) -> dict[str, fx.Node] | None:
    """Whether `term` is a linear layer with no other use, perhaps times a sigmoid of another on `x`."""
    term, found = _unreshaped(term, views), {}
    if name_of(term) == "mul" and len(term.users) == 1 and len(term.all_input_nodes) == 2:
        sigmoid, term = sorted(term.all_input_nodes, key=lambda each: name_of(each) != "sigmoid")
        logit: Any = sigmoid.args[0] if name_of(sigmoid) == "sigmoid" else sigmoid
        gate = _stored_weight(logit, None, views) if name_of(logit) == "mm" and logit is not sigmoid else None
        if (
            not gate
            or value_of(gate).shape[0] != 1
            or views.resolve(logit.args[0]).key != views.resolve(x).key
        ):
            return None
        found["shared_gate"] = gate
    is_linear = as_linear(term) is not None and len(term.users) == 1
    return found | {"shared": term} if is_linear and _shape(term, views) == _shape(x, views) else None


def _take_shared_down(mixture: _Mixture, views: Views, decide: Callable[[Any], bool]) -> None:
    """One row's kernel reads the shared expert's down projection too. For more, a fused layer does better."""
    result: Any = mixture.addends.get("shared")
    down = result and name_of(result) == "mm" and _stored_weight(result, None, views)
    if down and decide(value_of(result).shape[0] <= 1):
        mixture.addends |= {"shared": result.args[0], "shared_down": down}


def _replace_experts(mixture: _Mixture, views: Views) -> None:
    result = mixture.result
    with result.graph.inserting_before(result):
        addends = [mixture.addends.get(name) for name in Addends._fields]
        operands = mixture.x, mixture.choice, mixture.real, mixture.w13, mixture.w2, mixture.biases, addends
        node = _emit(result.graph, fused.fused_experts, *operands, fused.encode(mixture.config))
        node.meta["fused"] = True
        _substitute(result, node, views)
    result.graph.eliminate_dead_code()


def _fuse_router(
    logits: fx.Node, dtype: torch.dtype, settled: set[fx.Node], is_first: bool, views: Views
) -> list[str]:
    """Unlike a fused linear layer, it takes any width, can give float32, and stores its norm's result."""
    if name_of(logits) not in ("mm", "addmm") or logits.kwargs:
        return []
    bias, x, _ = [None, *logits.args][-3:]
    weight, x = _stored_weight(logits, dtype, views), _uncast(x, dtype)
    if not weight or value_of(x).dtype != dtype or not tiles.can_normalise(value_of(x)):
        return []
    if bias:
        bias = _uncast(bias, dtype)
        is_vector = (value_of(bias).shape, value_of(bias).stride()) == (value_of(weight).shape[:1], (1,))
        if bias.op != "placeholder" or not is_vector:
            return []
    norm, normed = find_norm(x, dtype, views), _unreshaped(x, views)
    if (
        not norm
        or norm.kind != "rms"
        or norm.shift
        or not all(value_of(n).is_contiguous() for n in (norm.x, normed))
    ):
        norm = None
    source, gain = (norm.x, norm.gain) if norm else (x, None)
    # A program's first kernel cannot know what the caller has just launched, so it waits first.
    ops = [node for node in ancestors([source]) if isinstance(node.target, core.Op)]
    follows_a_kernel = not is_first or any(map(effects.launches, ops))
    config = RouterConfig(
        prefetch=follows_a_kernel and settled.issuperset(filter(None, (weight, bias, gain)))
    )
    if norm:
        config = replace(config, has_norm=True, eps=norm.eps, gain_offset=norm.gain_offset)
    graph = logits.graph
    with graph.inserting_before(normed if norm else logits):
        rows = _emit(graph, aten.view.default, source, [-1, value_of(x).shape[1]]) if norm else source
        arguments = rows, gain, weight, bias, value_of(logits).dtype, fused.encode(config)
        node = _emit(graph, fused.fused_router, *arguments)
        node.meta["fused"] = True
        for index, old in enumerate([logits, normed] if norm else [logits]):
            _substitute(old, _emit(graph, operator.getitem, node, index), views)
    return ["rms norm + router" if norm else "router"]


def _name(mixture: _Mixture) -> str:
    config, addends = mixture.config, mixture.addends
    steps = (
        config.routing and "routing",
        f"{config.scheme or ''} experts".lstrip(),
        "shared" in addends and "shared expert",
        "residual" in addends and "residual",
    )
    return " + ".join(step for step in steps if isinstance(step, str))


def _stored_weight(product: Any, dtype: torch.dtype | None, views: Views) -> fx.Node | None:
    """The contiguous `[N, K]` input of the graph that a product multiplies by. With `dtype`, also if cast."""
    alias = views.resolve(product.args[-1], dtype)
    weight = value_of(alias.base)
    if (
        alias.base.op != "placeholder"
        or weight.dim() != 2
        or not all(isinstance(n, int) for n in weight.shape)
    ):
        return None
    is_transpose = alias.meta.shape == weight.shape[::-1] and alias.meta.t().is_contiguous()
    return alias.base if is_transpose and weight.is_contiguous() else None


def _shape(node: Any, views: Views) -> tuple[Any, ...]:
    return tuple(map(views.text, value_of(node).shape))


def _is_reshape(node: Any, views: Views) -> bool:
    """Of one contiguous tensor into another with the same rows."""
    if name_of(node) not in ("view", "_unsafe_view") or value_of(node).dtype != value_of(node.args[0]).dtype:
        return False
    shapes = _shape(node, views), _shape(node.args[0], views)
    return shapes[0][-1:] == shapes[1][-1:] and value_of(node.args[0]).is_contiguous()


def _unreshaped(node: Any, views: Views) -> Any:
    return _unreshaped(node.args[0], views) if _is_reshape(node, views) else node


def _uncast(node: Any, dtype: torch.dtype) -> Any:
    """What `node` is a float32 copy of, if anything."""
    is_widened = is_copy(node, dtype) and value_of(node.args[0]).dtype == dtype
    return node.args[0] if is_widened else node


def _emit(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*fx.node.map_arg(args, value_of))
    return node


def _substitute(old: fx.Node, rows: fx.Node, views: Views) -> None:
    """Have the readers of a contiguous `old` read `rows` instead, in the shape that they expect."""
    graph = old.graph
    if value_of(old).dim() != 2:
        sizes = tuple(node for node in graph.find_nodes(op="placeholder") if not effects.tensors_of(node))
        texts = _shape(old, views)
        shape = [_emit(graph, evaluate, text, sizes) if isinstance(text, str) else text for text in texts]
        rows = _emit(graph, aten.view.default, rows, shape)
    old.replace_all_uses_with(rows)
