"""Dynamo's reasons for a graph break, in plain words and with a fix."""

import re
from typing import NamedTuple

from graphcomp._debug.findings import BREAK, EAGER, HAZARD
from graphcomp._reason import MOVE_IT


class Advice(NamedTuple):
    kind: str
    cause: str
    fix: str


# The first pattern wins that matches the title of Dynamo's message, or the start of its explanation.
_KNOWN = {
    r"Data-dependent (branching|assertion)|[Dd]ata.dependent (jump|expression)": Advice(
        BREAK,
        "Python branches on a tensor's value, which is not known while tracing.",
        "Compute both sides and choose with torch.where. Move a mere check out of the compiled function.",
    ),
    r"Dynamic shape operator|[Dd]ynamic slicing": Advice(
        HAZARD,
        "The result's shape depends on the data, so the host must wait for the device.",
        "Keep the shape: mask with torch.where or masked_fill instead of selecting. Or use a split op.",
    ),
    r"Tensor\.item\(\)|Tensor\.tolist\(\)|Data dependent operator|non-Tensor|_local_scalar_dense": Advice(
        HAZARD,
        "It reads a tensor's value into Python, so the host must wait for the device.",
        "Keep the value as a tensor. If Python must have it, read it in a split op.",
    ),
    r"operator `print`|logging\.Logger|_warnings\.warn": Advice(
        BREAK,
        "Printing and logging cannot be part of a graph.",
        "Remove it, or put it under `if not torch.compiler.is_compiling():`.",
    ),
    r"(compiler|_dynamo)\.disable": Advice(
        EAGER,
        "It calls a function that is marked with torch.compiler.disable.",
        "Remove the mark, or register the function with graphcomp.split_op.",
    ),
    r"graph_break\(\)": Advice(BREAK, "It asks for a graph break.", "Remove the call."),
    r"[Rr]ecompile limit": Advice(
        EAGER,
        "Dynamo compiled it so often that it has stopped trying.",
        "Pass what changes as a tensor, or mark the size that changes as dynamic.",
    ),
}


def for_break(error: str) -> Advice:
    title = error.strip().partition("\n")[0]
    explanation = "".join(re.findall(r"Explanation: (.*?)(?:\.`? |$)", error, re.MULTILINE)[:1])
    for pattern, advice in _KNOWN.items():
        if re.search(pattern, f"{title} {explanation}"):
            return advice
    if "marked as skipped" in title and (name := re.search(r"`([^`]+?)\.?(`|$)", explanation)):
        return Advice(BREAK, f"It calls `{name[1]}`, which Dynamo cannot look into.", MOVE_IT)
    return Advice(BREAK, f"Dynamo cannot trace this: {(explanation or title).rstrip('. ')}.", MOVE_IT)
