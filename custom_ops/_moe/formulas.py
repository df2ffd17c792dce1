"""Recognise a gate or a router in a graph by running its ops on numbers, in double precision.

Only smooth ops are allowed, apart from the clamps of a gate and the choices of a router.
So a candidate that agrees with a formula on numbers of many scales is the same function.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import core, symbolic
from graphcomp.custom_ops._fusion.patterns.views import Views, is_view
from graphcomp.custom_ops._moe import gates
from graphcomp.custom_ops._moe.layer import MAX_EXPERTS
from graphcomp.custom_ops._moe.routing import ROUTE
from graphcomp.custom_ops._moe.scores import Routing, Scores, route_reference

_IN_GATES = frozenset("add sub rsub mul div neg pow silu gelu relu sigmoid tanh erf clamp".split())
_IN_ROUTERS = frozenset(
    """add mul div sum max amax _softmax sigmoid topk gather index
    scatter zeros_like bitwise_not masked_fill""".split()
)
_TRIAL_TOKENS = 64


def find_gate(result: fx.Node, source: fx.Node, views: Views) -> gates.Gate | None:
    """The gate that computes `result` from `source` alone."""
    if _region([result], _IN_GATES, value_of(source).dtype)[1] != [source]:
        return None
    function = _as_function([result], source, {}, views)
    with _trying():
        return gates.recognise(lambda numbers: function(numbers)[0], value_of(source).shape[1])
    return None


def find_routing(
    weights: fx.Node, ids: fx.Node, dtype: torch.dtype, views: Views
) -> tuple[list[fx.Node | None], Routing] | None:
    """The nodes of the `Scores` that give these weights and ids, in whatever order, and how they do."""
    region, leaves = _region([weights, ids], _IN_ROUTERS, dtype)
    if len(leaves) == 2 and not region and {leaf.target for leaf in leaves} == {operator.getitem}:
        route: Any = weights.args[0]
        if name_of(route) == ROUTE and (weights.args, ids.args) == ((route, 0), (route, 1)):
            return [route.args[0], None, None], Routing(top_k=route.args[1], renormalize=route.args[2])
    vectors = [leaf for leaf in leaves if leaf.op == "placeholder" and value_of(leaf).stride() == (1,)]
    others = [leaf for leaf in leaves if leaf not in vectors]
    if len(others) != 1 or len(vectors) > 2 or value_of(others[0]).dim() != 2:
        return None
    (source,), count, top_k = others, value_of(others[0]).shape[1], value_of(ids).shape[1]
    if not isinstance(count, int) or not isinstance(top_k, int) or not top_k <= count <= MAX_EXPERTS:
        return None
    if not all(value_of(leaf).is_floating_point() and value_of(leaf).shape[-1] == count for leaf in leaves):
        return None

    with _trying():
        generator = torch.Generator().manual_seed(0)
        numbers = torch.randn(
            (_TRIAL_TOKENS + 2, count), dtype=torch.float64, device="cpu", generator=generator
        )
        given = dict(zip(vectors, numbers.abs() / 4, strict=False))
        # The lowest logits show an epsilon in the sum of sigmoids.
        logits = torch.cat((numbers[2:], 4 * numbers[2:], numbers[2:] - 25))
        found = _by_expert(_as_function([weights, ids], source, given, views)(logits), count)
        for routing in _routings(region, top_k, count):
            for bias, scales in itertools.permutations([*vectors, None, None][:2]):
                scores = Scores(logits, given.get(bias), given.get(scales))  # type: ignore[arg-type]
                expected = _by_expert(route_reference(scores, routing, torch.float64), count)
                if found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-9, atol=0):
                    return [source, bias, scales], routing
    return None


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    """An op may fail on our numbers, such as a view that needs other strides. Then nothing matches."""
    with symbolic.real_tensors(), contextlib.suppress(RuntimeError):
        yield


def _routings(region: Sequence[fx.Node], top_k: int, count: int) -> Iterator[Routing]:
    """What a router may be, going by its constants and the shapes that it chooses from."""
    constants: dict[str, list[float]] = {"add": [], "mul": [], "masked_fill": []}
    settings: dict[str, Any] = {"top_k": top_k}
    for node in region:
        if name_of(node) in constants and isinstance(node.args[-1], int | float):
            constants[name_of(node)].append(float(node.args[-1]))
        elif name_of(node) == "topk":
            shape, kept = value_of(node.args[0]).shape, value_of(node)[0].shape[-1]
            if len(shape) == 3:
                settings["group_top"] = kept
            elif kept < shape[-1] < count:
                settings |= {"groups": shape[-1], "top_groups": kept}
    if "groups" not in settings:
        settings.pop("group_top", None)
    elif count % settings["groups"] or settings.get("group_top", 1) > 2:
        return
    if set(constants["masked_fill"]) not in (set(), {0.0}, {-math.inf}):
        return
    settings |= {"eps": math.fsum(constants["add"]), "factor": float(math.prod(constants["mul"]))}
    for is_sigmoid, renormalize in itertools.product((False, True), repeat=2):
        zeroes = 0.0 in constants["masked_fill"]
        yield Routing(**settings, is_sigmoid=is_sigmoid, renormalize=renormalize, zeroes_others=zeroes)


def _by_expert(chosen: Sequence[Tensor], count: int) -> Tensor:
    weights, ids = chosen
    return weights.new_zeros((len(weights), count)).scatter_add(1, ids.long(), weights)


def _region(
    results: Sequence[fx.Node], names: frozenset[str], dtype: torch.dtype
) -> tuple[list[fx.Node], list[fx.Node]]:
    """The views, casts and ops of these names that lead to `results`, and the tensors that they read."""

    def belongs(node: Any) -> bool:
        if node.target is operator.getitem:
            return belongs(node.args[0])
        if name_of(node) == "_to_copy":  # rounding any more than the model does would be part of the function
            return bool(value_of(node).dtype in (dtype, torch.float32, torch.bool))
        # A formula that holds a size may agree at the example size alone.
        uses_sizes = any(
            isinstance(value_of(each), (int, *symbolic.SCALARS)) for each in node.all_input_nodes
        )
        is_named = isinstance(node.target, core.Op) and name_of(node) in names | {"clone"}
        return is_view(node) or (
            is_named and not uses_sizes and node.kwargs.keys().isdisjoint(("rounding_mode", "alpha"))
        )

    region, leaves, pending = [], [], list(results)
    while pending:
        node = pending.pop()
        if node in region or node in leaves or isinstance(value_of(node), (int, *symbolic.SCALARS)):
            continue
        if belongs(node):
            region.append(node)
            pending += node.all_input_nodes
        else:
            leaves.append(node)
    return region, leaves


def _as_function(
    results: Sequence[fx.Node], source: fx.Node, given: Mapping[fx.Node, Tensor], views: Views
) -> Callable[[Tensor], list[Tensor]]:
    """`results` as a function of any number of rows of `source`, with no rounding on the way."""
    rows = views.layout(source).shape[0]

    def evaluate(numbers: Tensor) -> list[Tensor]:
        values: dict[fx.Node, Any] = {**given, source: numbers}

        def value(node: Any) -> Any:
            if node in values:
                return values[node]
            if name_of(node) == "_to_copy":
                result = value(node.args[0]).to(torch.float64 if value_of(node).is_floating_point() else bool)
            elif name_of(node) == "_softmax":  # which on a GPU may also widen its result
                result = value(node.args[0]).softmax(node.args[1])
            else:
                result = views.call(node, value)
            return values.setdefault(node, result)

        return list(map(value, results))

    def function(numbers: Tensor) -> list[Tensor]:
        count = len(numbers)
        filled = numbers[torch.arange(math.ceil(count / rows) * rows, device="cpu") % count]
        return [torch.cat(parts)[:count] for parts in zip(*map(evaluate, filled.split(rows)), strict=True)]

    return function
