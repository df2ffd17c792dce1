"""Recognise norms, activations, scales and soft caps by what they compute.

There are too many ways to spell them to list. So the candidate's ops are run on random numbers, in double
precision, and compared with the formula. Only arithmetic and a few smooth functions are allowed, and
the numbers span many scales, so a candidate that agrees on them all is the same function.

No tolerance is absolute: where the formula gives zero, so must the candidate. A constant such as the one in
`(relu(y) + 1e-8).log()` matters however small it is.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import symbolic
from graphcomp.custom_ops._fusion.layer import ACTIVATIONS, normalise
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors, is_copy, is_view

_ARITHMETIC = frozenset("add sub rsub mul div neg pow square sqrt rsqrt reciprocal".split())
_ELEMENTWISE = _ARITHMETIC | frozenset("silu gelu relu sigmoid tanh erf exp".split())
_REDUCTIONS = frozenset("mean sum var var_mean linalg_vector_norm _fused_rms_norm native_layer_norm".split())
_TOLERANCE = 1e-7  # constants such as sqrt(2 / pi) are often written to eight or ten digits
_TINY = 2.0**-100
_FAR_NEGATIVE = -1e3  # below this every activation is exactly zero, however it is spelled


@dataclass(frozen=True)
class Norm:
    x: fx.Node
    kind: str
    eps: float
    gain: fx.Node | None
    gain_offset: float
    shift: fx.Node | None


@dataclass(frozen=True)
class Elementwise:
    """What an epilogue does to one operand or, with a gate, to two. The fields are those of `LayerConfig`."""

    operands: list[fx.Node]
    activation: str = ""
    scale: float = 1.0
    cap: float = 0.0


def find_elementwise(
    node: fx.Node, dtype: torch.dtype, views: Views, column_of: Callable[[fx.Node], object]
) -> Elementwise | None:
    """Whether `node` is `activation(a)`, `activation(a) * b`, or `a * scale` with any soft cap.

    `column_of` gives the columns of a linear layer that a node holds, or None. Only those can be a or b.
    """
    leaves: dict[fx.Node, object] = {}
    pending, seen = [node], set()
    while pending:
        if (current := pending.pop()) in seen:
            continue
        seen.add(current)
        if (column := column_of(current)) is not None:
            leaves[current] = column
        elif (_is_one_of(current, _ELEMENTWISE) or is_copy(current, dtype)) and not _uses_sizes(current):
            pending += current.all_input_nodes
        else:
            return None
    operands = {column: leaf for leaf, column in leaves.items()}
    if len(operands) > 2 or node in leaves or len({views.layout(leaf).shape for leaf in leaves}) > 1:
        return None

    with symbolic.real_tensors():
        numbers = {column: _at_every_scale(seed) for seed, column in enumerate(operands)}

        def at(given: dict[object, Tensor]) -> Tensor | None:
            return _evaluate(node, {leaf: given[column] for leaf, column in leaves.items()}, dtype, views)

        result = at(numbers)
        for order, (name, activation) in itertools.product(
            itertools.permutations(operands), ACTIVATIONS.items()
        ):
            x, factor = numbers[order[0]], numbers[order[1]] if order[1:] else 1
            # Errors are measured against the input, since `1 + tanh(u)` cancels in the negative tail.
            if _agree(result, activation(x) * factor, scale=x * factor * (x > _FAR_NEGATIVE)):
                return Elementwise([operands[column] for column in order], name)
        # The slope at zero gives the scale, and the value far out gives any cap.
        ends = torch.tensor([_TINY, 1 / _TINY], dtype=torch.float64, device="cpu")
        if len(operands) == 1 and (found := at(dict.fromkeys(operands, ends))) is not None:
            (x,), scale = numbers.values(), found[0].item() / _TINY
            for cap in (0.0, abs(found[1].item())):
                expected = cap * torch.tanh(x * scale / cap) if cap else x * scale
                if (
                    is_moderate(scale)
                    and (not cap or is_moderate(cap))
                    and _agree(result, expected, expected)
                ):
                    return Elementwise(list(operands.values()), scale=scale, cap=cap)
    return None


def is_moderate(factor: object) -> bool:
    """Whether `factor` is a number that a kernel can multiply or divide by in float32."""
    return isinstance(factor, int | float) and 1e-10 < abs(factor) < 1e10


def find_norm(node: fx.Node, dtype: torch.dtype, views: Views) -> Norm | None:
    """Whether `node` is an RMS or layer norm over its last dimension, with any gain and shift."""
    if not isinstance(depth := views.text(value_of(node).shape[-1]), int):
        return None
    order = {other: index for index, other in enumerate(node.graph.nodes)}
    frontier, region, vectors = {node}, list[fx.Node](), list[fx.Node]()
    # Walk back, latest node first. Wherever all paths meet in one node, that node may be the norm's input.
    while frontier and len(vectors) <= 2:
        current = max(frontier, key=order.__getitem__)
        value = value_of(current)
        is_input = len(frontier) == 1 and isinstance(value, Tensor) and value.dtype == dtype
        has_reduced = any(_is_one_of(other, _REDUCTIONS) for other in region)
        if is_input and has_reduced and (norm := _match_norm(node, current, region, vectors, dtype, views)):
            return norm
        op = current.args[0] if current.target is operator.getitem else current
        if not (_is_one_of(op, _ARITHMETIC | _REDUCTIONS) or is_view(current) or is_copy(current, dtype)):
            break
        frontier.remove(current)
        region.append(current)
        for source in current.all_input_nodes:
            tensors = list(filter(_is_tensor, ancestors([source]))) if _is_vector(source, depth) else []
            origins = [other for other in tensors if other.op != "call_function"]
            are_flat = origins and all(value_of(other).dim() == 1 for other in origins)
            if are_flat and all(_is_vector(other, depth) for other in origins):
                region += [other for other in tensors if other not in origins]
                vectors += [other for other in origins if other not in vectors]
            elif not isinstance(value_of(source), (int, *symbolic.SCALARS)):
                frontier.add(source)
    return None


def _match_norm(
    node: fx.Node, x: fx.Node, region: list[fx.Node], vectors: list[fx.Node], dtype: torch.dtype, views: Views
) -> Norm | None:
    """The norm that `region` computes from `x` and `vectors`, which may be its gain and shift."""
    depth, layout = views.text(value_of(node).shape[-1]), views.layout(x)
    smooth = _ARITHMETIC | _REDUCTIONS
    parts = [n for n in region if not (is_view(n) or is_copy(n, dtype) or n.target is operator.getitem)]
    if views.text(value_of(x).numel()) != views.text(value_of(node).numel()) or layout.shape[-1] != depth:
        return None
    if not all(_is_one_of(part, smooth) and not _uses_sizes(part) for part in parts):
        return None
    if not all(
        value_of(vector).is_floating_point() and value_of(vector).stride() == (1,) for vector in vectors
    ):
        return None

    @functools.cache
    def trial(scale: float, *zeroed: fx.Node | None) -> tuple[dict[Any, Tensor], Tensor | None]:
        # The input is dense here whatever its real strides, which may overlap and cannot change the values.
        given = {v: _random((depth,), seed) * (v not in zeroed) for seed, v in enumerate(vectors, 1)}
        given[x] = (_random(layout.shape, 0) + 0.5) * scale
        result = _evaluate(node, given, dtype, views)
        return given, None if result is None else result.reshape(-1, depth)

    def agrees(norm: Norm, scale: float, *zeroed: fx.Node | None) -> bool:
        given, result = trial(scale, *zeroed)
        gain, shift = given.get(norm.gain), given.get(norm.shift)
        expected = normalise(given[x].view(-1, depth), gain, shift, norm.kind, norm.eps, norm.gain_offset)
        return _agree(result, expected, scale=expected.abs().amax(-1, keepdim=True))

    with symbolic.real_tensors():
        for eps, kind, offset, order in itertools.product(
            _epsilons(parts), ("rms", "layer"), (0.0, 1.0), itertools.permutations(vectors)
        ):
            gain, shift = [*order, None, None][:2]
            norm = Norm(x, kind, eps, gain, offset, shift)
            # At the first scale the epsilon matters as much as the values do. Zeros expose added constants.
            trials = (math.sqrt(eps),), (1,), (1e15,), (0, shift), (1, gain, shift)
            if all(agrees(norm, *each) for each in trials):
                return norm
    return None


def _epsilons(parts: list[fx.Node]) -> Iterator[float]:
    for part in parts:
        values = (*part.args, *part.kwargs.values())
        yield from (value for value in values if isinstance(value, float) and 0 < value < 0.1)
        if name_of(part) == "_fused_rms_norm" and part.args[3] is None:
            yield torch.finfo(torch.float32).eps


def _evaluate(node: fx.Node, given: dict[fx.Node, Tensor], dtype: torch.dtype, views: Views) -> Tensor | None:
    """The value of `node` from those given, with no rounding on the way."""
    values: dict[fx.Node, Tensor] = dict(given)

    def value(current: fx.Node) -> Tensor:
        if current not in values:
            if is_copy(current, dtype):
                values[current] = value(current.args[0]).clone(memory_format=torch.contiguous_format)  # type: ignore[arg-type]
            elif name_of(current) == "_fused_rms_norm":  # whose default epsilon would follow our precision
                x, _, gain, eps = fx.node.map_arg(current.args, value)
                eps = torch.finfo(torch.float32).eps if eps is None else eps
                values[current] = (torch.rms_norm(x, current.args[1], gain, eps), None)  # type: ignore[assignment, arg-type]
            else:
                values[current] = views.call(current, value)
        return values[current]

    try:
        return value(node)
    except RuntimeError:  # such as a view that needs the original's strides
        return None


def _agree(result: Tensor | None, expected: Tensor, scale: Tensor) -> bool:
    if result is None or result.shape != expected.shape:
        return False
    return bool(((result - expected).abs() <= _TOLERANCE * scale.abs()).all())


def _at_every_scale(seed: int) -> Tensor:
    """Numbers of both signs, from below the least float32 to 1e5, and zeros, shuffled."""
    powers = torch.linspace(-50, -3, 256, device="cpu"), torch.linspace(-3, 5, 1024, device="cpu")
    scales = torch.cat((torch.zeros(64, device="cpu"), 10 ** torch.cat(powers).double()))
    return (_random(scales.shape, seed) * scales)[_random(scales.shape, seed + 2).argsort()]


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(
        shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(seed)
    )


def _is_one_of(node: Any, names: frozenset[str]) -> bool:
    is_op = node.op == "call_function" and hasattr(node.target, "overloadpacket")
    return is_op and name_of(node) in names and node.kwargs.get("rounding_mode") is None


def _uses_sizes(node: fx.Node) -> bool:
    """A formula that holds a size may agree at the example size alone."""
    return any(isinstance(value_of(source), symbolic.SCALARS) for source in node.all_input_nodes)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value_of(node), Tensor)


def _is_vector(node: fx.Node, depth: int) -> bool:
    return _is_tensor(node) and isinstance(count := value_of(node).numel(), int) and count == depth
