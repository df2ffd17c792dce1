"""Recognise attention of a few queries over other keys, in a graph that may still write in place.

Torch lowers `scaled_dot_product_attention` to one of its fused ops or to two products around a softmax, by
the device and the arguments. The second form is also how people write attention by hand.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp._splitting import effects
from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import core
from graphcomp.custom_ops._attention.dense.operands import MAX_ROW_STRIDE, MAX_SIZE, MAX_TOKENS, SIZE_STEP
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.editor import emit
from graphcomp.custom_ops._fusion.patterns.formulas import is_moderate
from graphcomp.custom_ops._fusion.patterns.views import Views, is_copy

aten = torch.ops.aten

_RESHAPES = ("view", "_unsafe_view")
_SWALLOWING = -1e20  # adding a score to a lower number changes nothing, so filling with it is adding it


@dataclass(frozen=True)
class Attention:
    """`result = softmax(q @ keys.mT * scale + mask) @ values`, all `[batch, heads, rows, size]`."""

    result: fx.Node
    q: fx.Node
    keys: fx.Node  # without any repeats of its heads
    values: fx.Node
    mask: fx.Node | None  # its first three dimensions may be 1
    scale: float
    is_safe: bool
    steps: list[fx.Node]  # from the scores back to the first product. Some may be in place.


class _Written(NamedTuple):
    """Attention's operands as the code has them."""

    result: fx.Node
    operands: tuple[Any, Any, Any]  # q, keys and values
    are_keys_transposed: bool
    mask: Any
    fill: float | None  # what the scores become where a boolean mask is set
    scale: float
    is_safe: bool
    steps: list[fx.Node]


class Writes:
    """The ops of a graph that write in place, and when."""

    def __init__(self, graph: fx.Graph) -> None:
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        ops = (node for node in self.order if isinstance(node.target, core.Op | core.HigherOrderOp))
        self.memory = {node: memory_of(written) for node in ops if (written := effects.written_by(node))}

    def change(self, nodes: list[fx.Node], after: fx.Node, before: fx.Node) -> bool:
        """Whether any of `nodes` is written to between two others."""
        memory, between = memory_of(nodes), range(self.order[after] + 1, self.order[before])
        return any(self.order[node] in between and memory & written for node, written in self.memory.items())


def memory_of(values: Any) -> set[int]:
    return set(map(core.storage_id, effects.tensors_of(values)))


def find_attention(graph: fx.Graph, views: Views, holds: Callable[[Any], bool]) -> Iterator[Attention]:
    """What the dense kernel takes. `holds` decides a claim about the sizes. It adds views to the graph."""
    writes = Writes(graph)
    candidates = [_fused(node) or _products(node, views) for node in writes.order]
    for written in filter(None, candidates):
        # The products run in float32, between casts, where the tensors have 16 bits.
        casts = [user for user in written.result.users if name_of(user) == "_to_copy"]
        results = [*casts, written.result] if len(written.result.users) == 1 else [written.result]
        for result in results:
            with graph.inserting_before(result):
                attention = _Reader(written, result, views, writes).attention()
            if attention and _fits(attention, views, holds):
                yield attention
                break


def _fused(node: fx.Node) -> _Written | None:
    if name_of(node) not in effects.FUSED_ATTENTION or [user.args[1] for user in node.users] != [0]:
        return None
    named = core.named_arguments(node.target, node.args, node.kwargs)
    operands = named["query"], named["key"], named["value"]
    size = value_of(operands[0]).shape[-1]
    scale = named["scale"] if named["scale"] is not None or not isinstance(size, int) else size**-0.5
    if named["dropout_p"] or named["is_causal"] or not is_moderate(scale):
        return None
    mask = named.get("attn_bias", named.get("attn_mask"))
    return _Written(next(iter(node.users)), operands, False, mask, None, scale, True, [node])


def _products(node: fx.Node, views: Views) -> _Written | None:
    """Follow the weights of a batched product back, through a softmax, a mask and a scale, to another."""
    if name_of(node) != "bmm" or len(node.users) != 1:
        return None
    result, (current, values) = next(iter(node.users)), _factors(node, views)
    steps, softmax, mask, fill, scale = list[fx.Node](), "", None, None, 1.0
    while current and len(current.users) == 1:
        steps.append(current)
        name, (source, *rest) = name_of(current).removesuffix("_"), list[Any](current.args or [None])
        may_mask = softmax and mask is None and scale == 1 and not current.kwargs
        if name in _RESHAPES and name_of(source) == "bmm" and softmax:
            q, keys = _factors(source, views)
            if not q or len(source.users) > 1 or _folded(result, views) != _shape(node, views):
                return None
            if {_shape(each, views)[:2] for each in (result, current, q)} != {_shape(values, views)[:2]}:
                return None
            is_safe = softmax == "_safe_softmax"
            return _Written(result, (q, keys, values), True, mask, fill, scale, is_safe, [*steps, source])
        if not views.have_one_shape(current, source):
            return None
        if name in ("_softmax", "_safe_softmax") and not softmax and rest[0] in (-1, 3):
            softmax = name
        elif name == "add" and may_mask and isinstance(value_of(rest[0]), Tensor):
            mask = rest[0]
        elif name == "masked_fill" and may_mask and isinstance(rest[1], float) and rest[1] < _SWALLOWING:
            mask, fill = rest
        elif softmax and (factor := _factor(name, current)):
            scale *= factor
        elif not (_is_same(current, views) or _is_cast(current)):
            return None
        current = source
    return None


def _factors(product: Any, views: Views) -> tuple[Any, Any]:
    """The four-dimensional operands of `matmul`, which it has folded for `bmm`; or Nones."""
    if not all(name_of(each) in _RESHAPES and len(each.users) == 1 for each in product.args):
        return None, None
    first, second = (each.args[0] for each in product.args)
    are_folded = all(_folded(each.args[0], views) == _shape(each, views) for each in product.args)
    are_alike = _shape(first, views)[:2] == _shape(second, views)[:2]
    return (first, second) if are_folded and are_alike else (None, None)


@dataclass
class _Reader:
    """Looks behind the copies, casts, scales and repeats of attention's operands."""

    written: _Written
    result: fx.Node
    views: Views
    writes: Writes

    def attention(self) -> Attention | None:
        written, straight, steps = self.written, [0, 1, 2, 3], self.written.steps
        others = [node for node in self.writes.memory if node not in steps]
        if any(self.writes.memory[node] & memory_of([*steps, written.result]) for node in others):
            return None
        q = self._operand(written.operands[0], straight, is_repeated=False)
        keys = self._operand(written.operands[1], [0, 1, 3, 2] if written.are_keys_transposed else straight)
        values = self._operand(written.operands[2], straight, is_scaled=False)
        if not (q and keys and values):
            return None
        mask = written.mask and self._mask(written.mask, _shape(keys[0], self.views)[2])
        if written.mask and not mask:
            return None
        scale = written.scale * q[1] * keys[1]
        return Attention(self.result, q[0], keys[0], values[0], mask, scale, written.is_safe, steps)

    def _operand(
        self, node: Any, order: list[int], is_repeated: bool = True, is_scaled: bool = True
    ) -> tuple[fx.Node, float] | None:
        """The earliest form of `node.permute(order)` that the kernel can read, and the factor since."""
        views, dtype = self.views, value_of(self.result).dtype
        path, since, scale, found = list[fx.Node](), self.written.steps[-1], 1.0, None
        while isinstance(value := value_of(node), Tensor) and value.dim() == 4:
            path.append(node)
            if self.writes.change(path, since, self.result):
                break
            if value.dtype == dtype and views.text(value.stride(order[3])) == 1:
                found = node, order, scale
            name, source = name_of(node), next(iter(node.args), None)
            if name in ("transpose", "permute"):
                dims = node.args[1] if name == "permute" else _swapped(*node.args[1:])
                order = [dims[dim] % 4 for dim in order]
            elif is_scaled and (factor := _factor(name, node)):
                scale *= factor
            elif is_repeated and (repeat := self._repeat(node, order[1])):
                source, node = repeat
                path.append(node)
            elif not (_is_same(node, views) or is_copy(node, dtype)):
                break
            since, node = node if effects.launches(node) else since, source
        return found and (emit(aten.permute.default, found[0], found[1]), found[2])

    def _repeat(self, node: Any, dim: int) -> tuple[fx.Node, fx.Node] | None:
        """What `node` repeats head by head along `dim`, and the node that makes the copies."""
        views, shape = self.views, _shape(node, self.views)
        if name_of(node) == "expand" and _shape(node.args[0], views) == (*shape[:dim], 1, *shape[dim + 1 :]):
            return node.args[0], node
        if name_of(node) not in _RESHAPES:
            return None
        copy = spread = node.args[0]
        spread = spread.args[0] if name_of(spread) == "clone" else spread
        wide = _shape(spread, views)
        if name_of(spread) != "expand" or (*wide[:dim], *wide[dim + 2 :]) != (
            *shape[:dim],
            *shape[dim + 1 :],
        ):
            return None
        single = spread.args[0]
        if len(wide) != 5 or _shape(single, views) != (*wide[: dim + 1], 1, *wide[dim + 2 :]):
            return None
        while _is_same(single, views) and not effects.launches(single):
            single = single.args[0]
        if name_of(single) == "unsqueeze" and single.args[1] % 5 == dim + 1:
            return single.args[0], copy
        return emit(aten.select.int, single, dim + 1, 0), copy

    def _mask(self, mask: Any, length: Any) -> fx.Node | None:
        """An additive mask of four dimensions, with no row twice."""
        if self.writes.change([mask], self.written.steps[-1], self.result):
            return None
        while name_of(mask) == "expand" and _shape(mask.args[0], self.views)[-1:] == (length,):
            mask = mask.args[0]
        if _shape(mask, self.views)[-1:] != (length,):
            return None
        if self.written.fill is not None:
            mask = emit(aten.masked_fill.Scalar, emit(aten.mul.Tensor, mask, 0.0), mask, self.written.fill)
        while value_of(mask).dim() < 4:
            mask = emit(aten.unsqueeze.default, mask, 0)
        is_readable = isinstance(self.views.text(value_of(mask).stride(3)), int)
        return mask if is_readable and value_of(mask).dtype in tiles.FLOATS else None


def _fits(attention: Attention, views: Views, holds: Callable[[Any], bool]) -> bool:
    q, keys, values = (_shape(node, views) for node in (attention.q, attention.keys, attention.values))
    tensors = effects.tensors_of([attention.q, attention.keys, attention.values, attention.mask])
    sizes, steps = (q[3], values[3]), [views.text(tensor.stride(2)) for tensor in tensors[1:3]]
    if not all(isinstance(number, int) and number for number in (q[1], keys[1], *sizes, *steps)):
        return False
    is_one_device = {tensor.device for tensor in tensors} == {value_of(attention.result).device}
    if not is_one_device or tensors[0].dtype not in tiles.FLOATS or not is_moderate(attention.scale):
        return False
    if keys[:3] != values[:3] or keys[0] != q[0] or q[1] % keys[1] or 0 in (*q, *keys):
        return False
    if any(size % SIZE_STEP or size > MAX_SIZE for size in sizes) or max(steps) > MAX_ROW_STRIDE:
        return False
    # A sequence that attends to itself is seldom short, and a choice by its length would compile twice.
    batch, _, tokens, _ = tensors[0].shape
    return q[2] != keys[2] and holds(batch * tokens <= tiles.MAX_ROWS) and holds(tokens <= MAX_TOKENS)


def _shape(node: Any, views: Views) -> tuple[Any, ...]:
    return tuple(map(views.text, value.shape)) if isinstance(value := value_of(node), Tensor) else ()


def _folded(node: Any, views: Views) -> tuple[Any, ...] | None:
    """A four-dimensional shape, with the batch and the heads as one."""
    if len(shape := _shape(node, views)) != 4:
        return None
    return views.text(value_of(node).shape[0] * value_of(node).shape[1]), *shape[2:]


def _is_same(node: Any, views: Views) -> bool:
    """Whether `node` holds just what its first argument does."""
    is_plain = name_of(node) in ("clone", "alias", "detach", "expand", "slice", *_RESHAPES)
    is_alike = is_plain and views.have_one_shape(node, node.args[0])
    return is_alike and value_of(node).dtype == value_of(node.args[0]).dtype


def _is_cast(node: Any) -> bool:
    return is_copy(node, value_of(node).dtype) and value_of(node).dtype in tiles.FLOATS


def _factor(name: str, node: Any) -> float | None:
    """The constant that `node` multiplies by, if that is all it does."""
    if name not in ("mul", "div") or node.kwargs or not is_moderate(node.args[1]):
        return None
    return float(node.args[1] if name == "mul" else 1 / node.args[1])


def _swapped(first: int, second: int) -> list[int]:
    dims = [0, 1, 2, 3]
    dims[first], dims[second] = dims[second], dims[first]
    return dims
