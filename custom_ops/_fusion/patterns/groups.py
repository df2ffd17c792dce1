"""Choose the linear layers and the epilogue that share each fused kernel."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.formulas import Elementwise, find_elementwise, is_moderate
from graphcomp.custom_ops._fusion.patterns.linears import (
    Columns,
    Linear,
    column_range,
    columns_of,
    up_to_next_product,
)
from graphcomp.custom_ops._fusion.patterns.rope import Rope, find_ropes
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors, is_view, views_of

MAX_PARTS = 4


@dataclass(frozen=True)
class Output:
    stride: int  # between rows
    replaces: dict[fx.Node, int]  # the nodes that become views of it, each with its offset


@dataclass
class Group:
    """What one kernel computes. Each part is a range of a linear layer's columns, in output order."""

    parts: list[Columns]
    outputs: list[Output]
    activation: str = ""
    scale: float = 1.0
    cap: float = 0.0
    residual: fx.Node | None = None
    ropes: list[Rope] = field(default_factory=list)

    @property
    def linears(self) -> list[Linear]:
        return list(dict.fromkeys(part.linear for part in self.parts))

    @property
    def is_gated(self) -> bool:
        return len(self.parts) > len(self.outputs)

    @property
    def operands(self) -> list[fx.Node]:
        """What the kernel reads, besides its input."""
        found = [self.residual, *(table.node for rope in self.ropes for table in rope.tables)]
        found += [node for linear in self.linears for node in (linear.bias, *linear.stored)]
        return [node for node in found if node is not None]

    def can_replace(self) -> bool:
        """Whether the layers can go: their results must have no other use, even as this kernel's operand."""
        first = self.parts[0].linear
        ends = [node for node in first.result.graph.nodes if not node.users and node.is_impure()]
        needed = ancestors(ends, stop=(node for output in self.outputs for node in output.replaces))
        needed |= ancestors([*self.operands, *(linear.x for linear in self.linears)])
        has_biases = {linear.bias is None for linear in self.linears}
        adapters = {linear.adapter.key for linear in self.linears if linear.adapter}
        are_alike = (len(has_biases) == 1 or not self.is_gated) and len(adapters) <= 1
        return are_alike and not any(linear.result in needed for linear in self.linears)


def next_group(linears: dict[fx.Node, Linear], views: Views) -> Group:
    """The group of the last linear layer. The longest epilogue wins."""
    linear = list(linears.values())[-1]
    shared = _input_of(linear, views)
    siblings = [other for other in linears.values() if _input_of(other, views) == shared]
    near = {node for sibling in siblings for node in up_to_next_product(sibling.result)}
    later = [
        node
        for node in reversed(linear.result.graph.nodes)
        if node in near and isinstance(value_of(node), Tensor)
    ]
    for sibling in reversed(siblings):  # which leaves the plain ones to share a launch
        candidates = (group for node in later for group in _epilogues(node, sibling, siblings, views))
        if group := next((group for group in candidates if group.can_replace()), None):
            return _with_plain(group, siblings[siblings.index(sibling) + 1 :], views)

    group = _with_rope(linear, views)
    for sibling in reversed(siblings[:-1]):
        if (joined := _joined(_with_rope(sibling, views), group)) and joined.can_replace():
            group = joined
    return group


def _with_plain(group: Group, plain: list[Linear], views: Views) -> Group:
    """A layer that is only scaled, as Whisper's q is, shares its launch with plain ones."""
    if group.activation or group.cap or group.residual:
        return group
    for other in (_with_rope(linear, views) for linear in plain):
        joined = Group(group.parts + other.parts, group.outputs + other.outputs, scale=group.scale)
        if not other.ropes and _fits(joined) and joined.can_replace():
            group = joined
    return group


def _input_of(linear: Linear, views: Views) -> object:
    return views.resolve(linear.x).key, views.text(value_of(linear.x).shape[0]), linear.launch_key


def _epilogues(node: fx.Node, linear: Linear, siblings: list[Linear], views: Views) -> Iterator[Group]:
    """Ways to compute `node` in the kernel of `linear`."""
    value, known = value_of(node), {sibling.result: sibling for sibling in siblings}
    if value.dtype != linear.dtype or not value.dim() or is_view(node) or node.op != "call_function":
        return
    if not views.is_contiguous(node):
        return

    def columns(operand: fx.Node) -> Columns | None:
        return columns_of(operand, known, linear.dtype, views)

    def group(found: Elementwise, residual: fx.Node | None = None) -> Iterator[Group]:
        parts: list[Any] = [columns(operand) for operand in found.operands]
        if any(part.linear is linear for part in parts):
            outputs = [Output(value.shape[-1], {node: 0})]
            yield Group(parts, outputs, found.activation, found.scale, found.cap, residual)

    if found := find_elementwise(node, linear.dtype, views, columns):
        yield from group(found)
    if name_of(node) == "add" and views.have_one_shape(node, *node.args):
        first, second = node.args
        alpha: Any = node.kwargs.get("alpha", 1)
        ways: list[Any] = [(first, second), (second, first)] if alpha == 1 else [(second, first)]
        for term, residual in ways if is_moderate(alpha) else ():
            if value_of(residual).dtype == linear.dtype and views.is_contiguous(residual):
                found = (
                    Elementwise([term])
                    if columns(term)
                    else find_elementwise(term, linear.dtype, views, columns)
                )
                if found and not found.activation and not found.cap:
                    yield from group(dataclasses.replace(found, scale=found.scale * alpha), residual)


def _with_rope(linear: Linear, views: Views) -> Group:
    """A group of one linear layer, with any RoPE that follows it."""
    bare = Group([Columns(linear, 0, linear.width)], [Output(linear.width, {linear.result: 0})])
    ropes = [rope for rope in find_ropes(linear, views) if rope.is_epilogue]
    ropes = [rope for rope in ropes if rope.key == ropes[0].key]
    if not ropes:
        return bare
    parts = [rope.columns for rope in ropes]
    outputs = [Output(rope.columns.stop - rope.columns.start, {rope.result: 0}) for rope in ropes]

    # The columns that are read as they are keep their row stride, so that every view of them stays valid.
    ends = [node for node in linear.result.graph.nodes if not node.users and node.is_impure()]
    needed = ancestors(ends, stop=(rope.result for rope in ropes))
    plain = [
        view for view in views_of(linear.result) if any(u in needed and not is_view(u) for u in view.users)
    ]
    if not all(
        isinstance(value_of(view), Tensor) and isinstance(views.text(value_of(view).storage_offset()), int)
        for view in plain
    ):
        return bare
    if plain:
        starts, stops = zip(*(column_range(views.resolve(view), linear) for view in plain), strict=True)
        parts.append(Columns(linear, min(starts), max(stops)))
        outputs.append(
            Output(linear.width, {v: views.resolve(v).meta.storage_offset() - min(starts) for v in plain})
        )
    group = Group(parts, outputs, ropes=ropes)
    reads_once = (
        sum(part.stop - part.start for part in parts) <= linear.width and parts[-1].stop <= linear.width
    )
    return group if reads_once and _fits(group) and group.can_replace() else bare


def _joined(first: Group, second: Group) -> Group | None:
    """One launch for both, with the rotated parts in front."""
    ropes = first.ropes + second.ropes
    if len({rope.key for rope in ropes}) > 1:
        return None
    items = [
        (index >= len(group.ropes), part, output)
        for group in (first, second)
        for index, (part, output) in enumerate(zip(group.parts, group.outputs, strict=True))
    ]
    items.sort(key=lambda item: item[0])
    group = Group([item[1] for item in items], [item[2] for item in items], ropes=ropes)
    return group if _fits(group) else None


def _fits(group: Group) -> bool:
    """Whether the kernel takes these parts. With RoPE, even the unrotated ones must be whole heads."""
    widths = [part.stop - part.start for part in group.parts]
    steps = [step for rope in group.ropes for step in (tiles.COLUMN_STEP, rope.head_size)]
    return len(widths) <= MAX_PARTS and not any(width % step for width in widths for step in steps)
