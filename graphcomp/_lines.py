"""Find the user's innermost line in a stack, so that a message can point at it."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence

import torch
from torch import fx

from graphcomp._reason import Place

_LIBRARIES = tuple(
    os.path.join(folder, "") for folder in (os.path.dirname(torch.__file__), os.path.dirname(__file__))
)
_STANDARD = sysconfig.get_path("stdlib")


def of_stack(stack: Iterable[traceback.FrameSummary]) -> Place | None:
    return innermost([(frame.filename, frame.lineno or 0) for frame in stack])


def of_node(node: fx.Node) -> Place | None:
    return innermost(stack_of(node))


def stack_of(node: fx.Node) -> list[Place]:
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    return [Place(file, int(line)) for file, line in frames]


def innermost(stack: Sequence[tuple[str, int]]) -> Place | None:
    return next((Place(*frame) for frame in reversed(stack) if not is_library(frame[0])), None)


def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return is_standard or file.startswith(_LIBRARIES) or file.startswith(("<frozen", "<graphcomp"))


def depth_of_caller() -> int:
    """The `stacklevel` at which a warning from our caller points at the user's code."""
    frames = traceback.walk_stack(sys._getframe(1))
    return next(
        (depth for depth, (frame, _) in enumerate(frames, 1) if not is_library(frame.f_code.co_filename)), 1
    )
