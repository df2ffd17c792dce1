"""The fusion pass over one graph: find each pattern, and have it replaced by one call of a fused op."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from graphcomp._splitting import effects
from graphcomp._splitting.effects import value_of
from graphcomp._splitting.program import Piece
from graphcomp._torch import symbolic
from graphcomp._tracing.shapes import Sizes, Spec
from graphcomp.custom_ops._attention.dense.op import dense_plan
from graphcomp.custom_ops._fusion import op
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns import dense
from graphcomp.custom_ops._fusion.patterns.duplicates import merge_duplicates
from graphcomp.custom_ops._fusion.patterns.editor import Call, GraphEditor
from graphcomp.custom_ops._fusion.patterns.formulas import Norm
from graphcomp.custom_ops._fusion.patterns.groups import MAX_PARTS, Group, next_group
from graphcomp.custom_ops._fusion.patterns.linears import Linear, find_linears
from graphcomp.custom_ops._fusion.patterns.prologues import PostNorm, find_prologue
from graphcomp.custom_ops._fusion.patterns.rope import Rope, find_ropes
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors


def prepare(module: fx.GraphModule, symbols: symbolic.Symbols, sizes: Sizes) -> None:
    if dense.place_attention(module.graph, Views(symbols), lambda claim: symbols.decide(claim, sizes)):
        module.recompile()


def rewrite(module: fx.GraphModule, piece: Piece, symbols: symbolic.Symbols, sizes: Sizes) -> Counter[str]:
    """Fuse all that can be fused in `module`, start compiling the kernels, and count them by name."""
    graph, views = module.graph, Views(symbols)
    attention = dense.complete_attention(graph)
    editor, fusions, calls = GraphEditor(graph, views, len(symbols.values)), Counter[str](), list[Call]()
    editor.replace_complex_products()
    if attention:  # a piece then holds many layers
        merge_duplicates(graph, views)

    def is_worth_fusing(linear: Linear) -> bool:
        most = linear.most_rows
        return most == tiles.ANY_ROWS or symbols.decide(value_of(linear.x).shape[0] <= most, sizes)

    def linears() -> dict[fx.Node, Linear]:
        return {
            node: linear for node, linear in find_linears(graph, views).items() if is_worth_fusing(linear)
        }

    searched = set[fx.Node]()
    while ropes := _next_heads(linears().values(), views, searched):
        calls.append(editor.replace_heads(ropes))
        fusions[f"{ropes[0].norm.kind} norm + rope" if ropes[0].norm else "rope"] += 1
    while left := linears():
        group = next_group(left, views)
        post, norm = find_prologue(group, views)
        calls.append(editor.replace_group(group, post, norm))
        fusions[" + ".join(_steps(group, post, norm))] += 1
    fusions.update(
        "cache write + attention" if effects.written_by(node) else "attention" for node in attention
    )
    if fusions:
        editor.replace_outer_products()
        editor.store_shared_tables(calls)
    if attention:
        merge_duplicates(graph, views)

    settled = {graph.find_nodes(op="placeholder")[len(symbols.values) + index] for index in piece.settled}
    ops = set(effects.ops_in(module))

    def is_settled(node: fx.Node, stored: Iterable[Any]) -> bool:
        # A program's first kernel cannot know what the caller has just launched, so it waits first.
        follows_a_kernel = not piece.is_first or any(
            map(effects.launches, ancestors(node.all_input_nodes) & ops)
        )
        return follows_a_kernel and all(views.resolve(item).base in settled for item in stored)

    for node in attention:
        dense.allow_prefetch(node, attention, is_settled(node, node.args[1:3]), views)
    for node in (*graph.find_nodes(op="call_function", target=dense_plan), *attention):
        op.compile_ahead(node.target, *_examples(node, views, sizes))
    for node, kind, config in calls:
        operands = kind(*node.args[:-1])
        may_prefetch = is_settled(node, operands.stored)
        node.args = (*node.args[:-1], op.encode(dataclasses.replace(config, prefetch=may_prefetch)))
        # A quantised piece serves a single token too, with kernels of its own.
        serves_one = getattr(config, "scheme", "") and views.text(value_of(operands.x).shape[0]) == "s[0]"
        for each in (sizes, (1, *sizes[1:])) if serves_one else (sizes,):
            op.compile_ahead(node.target, *_examples(node, views, each))
    return fusions


def _next_heads(linears: Iterable[Linear], views: Views, searched: set[fx.Node]) -> list[Rope]:
    """Rotations that no linear layer's kernel can do, and that can share a kernel of their own.

    It adds the layers that have none to `searched`, so that a piece of many layers is searched once.
    """
    ropes = list[Rope]()
    for linear in (linear for linear in linears if linear.result not in searched):
        if ropes and ropes[0].result in ancestors([linear.result]):
            break
        found = [rope for rope in find_ropes(linear, views) if not rope.is_epilogue]
        ropes += found
        if not found:
            searched.add(linear.result)
    alike = [rope for rope in ropes if rope.key == ropes[0].key]
    # One that reads another's result must run after it.
    return [rope for rope in alike if ancestors(rope.operands).isdisjoint(r.result for r in alike)][
        :MAX_PARTS
    ]


def _examples(node: fx.Node, views: Views, sizes: Sizes) -> Any:
    return fx.node.map_arg(node.args, lambda source: Spec.of(value_of(source), views.text).at(sizes).empty())


def _steps(group: Group, post: PostNorm | None, norm: Norm | None) -> Iterator[str]:
    kind, count = f"{group.linears[0].scheme} linear".lstrip(), len(group.linears)
    steps = (
        post and "post norm",
        norm and f"{norm.kind} norm",
        kind if count == 1 else f"{count} {kind}s",
        any(linear.adapter for linear in group.linears) and "lora",
        group.activation and f"{'gated ' * group.is_gated}{group.activation}",
        "soft cap" if group.cap else group.scale != 1 and "scale",
        group.residual is not None and "residual",
        group.ropes and "rope",
    )
    return (step for step in steps if isinstance(step, str) and step)
