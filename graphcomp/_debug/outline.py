"""Describe programs as their distinct pieces and the cuts between them."""

import dataclasses
from collections.abc import Sequence

from graphcomp import _lines
from graphcomp._debug import fusions
from graphcomp._debug.findings import BREAK, Outline, PieceInfo, Place, StepInfo
from graphcomp._options import Options
from graphcomp._runtime.executable import Executable
from graphcomp._splitting import effects
from graphcomp._splitting.build import Built
from graphcomp._splitting.program import PieceStep
from graphcomp._torch import core
from graphcomp._tracing.shapes import Sizes, evaluate


def of_program(name: str, built: Built, executable: Executable, options: Options) -> Outline:
    program, outline = built.program, Outline(name)
    _append(outline, built, {})
    if options.fusion and any(piece.launches for piece in program.pieces):
        sizes = _decode_sizes(built)
        outline.facts["fusion"] = f"as on a GPU, at a token count of {sizes[0]}"
        fusing = dataclasses.replace(options, compiler="inductor")
        for piece, shown in zip(program.pieces, outline.pieces, strict=True):
            if piece.launches:
                shown.fused, unfused = fusions.of(piece, program.condition, sizes, fusing)
                shown.unfused = list(dict.fromkeys(reason.cause for reason in unfused))
    outline.facts["buckets"] = _buckets(built, executable, options)
    return outline


def of_parts(name: str, parts: Sequence[tuple[Built, float]]) -> Outline:
    """The graphs between breaks, in the order in which they ran."""
    outline, places = Outline(name), dict[object, int]()
    for built, seconds in parts:
        if outline.steps:
            outline.steps.append(StepInfo(None, BREAK))
        _append(outline, built, places)
        if len(built.program.steps) == 1:
            outline.steps[-1].seconds = seconds
    outline.facts["times"] = "one run, op by op, of the graphs that have no split op"
    return outline


def lines_of(built: Built, piece: int) -> list[Place]:
    found = map(_lines.of_node, effects.ops_in(built.modules[piece]))
    return sorted(set(filter(None, found)))


def _append(outline: Outline, built: Built, places: dict[object, int]) -> None:
    for step in built.program.steps:
        if isinstance(step, PieceStep):
            if (key := (id(built), step.piece)) not in places:
                places[key] = len(outline.pieces)
                launches = sum(map(effects.launches, effects.ops_in(built.modules[step.piece])))
                outline.pieces.append(PieceInfo(launches, lines_of(built, step.piece)))
            outline.steps.append(StepInfo(places[key]))
        else:
            outline.steps.append(StepInfo(None, core.op_name(core.find_op(step.call.op)), step.place))


def _decode_sizes(built: Built) -> Sizes:
    """Fusion is for few tokens, whatever the example had."""
    hints = built.graph.symbols.hints
    return one if evaluate(built.program.condition, one := (1, *hints[1:])) else hints


def _buckets(built: Built, executable: Executable, options: Options) -> str:
    if options.mode == "none" or not options.capture_sizes:
        return "none, because graphs are off"
    if executable.uncapturable:
        return "none, because it cannot be captured"
    hints = built.graph.symbols.hints
    sizes = [size for size in options.capture_sizes if executable.allows((size, *hints[1:]))]
    if not sizes or options.padding == "never" or (executable.unpaddable and options.padding == "auto"):
        return "none; each token count gets a graph of its own"
    listed = ", ".join(map(str, sizes if len(sizes) <= 8 else [*sizes[:6], "...", sizes[-1]]))
    graphs = "piecewise graphs" if executable.eager_op or options.mode == "piecewise" else "one graph a call"
    where = "" if built.program.device.type == "cuda" or options.mode != "auto" else " on a GPU"
    return f"{listed} tokens ({len(sizes)} sizes); {graphs}{where}"
