"""Find the user's innermost line, to start a message with."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable

import torch
from torch import fx

_LIBRARIES = tuple(
    os.path.join(folder, "") for folder in (os.path.dirname(torch.__file__), os.path.dirname(__file__))
)
_STANDARD = sysconfig.get_path("stdlib")


def of_stack(stack: Iterable[traceback.FrameSummary]) -> str:
    return _innermost((frame.filename, frame.lineno) for frame in stack)


def of_node(node: fx.Node) -> str:
    return _innermost(re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or ""))


def _innermost(frames: Iterable[tuple[str, object]]) -> str:
    """`file:line: `, or nothing if no frame is the user's."""
    theirs = [f"{file}:{line}: " for file, line in frames if not is_library(file)]
    return theirs[-1] if theirs else ""


def is_library(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return is_standard or file.startswith(_LIBRARIES) or file.startswith(("<frozen", "<graphcomp"))


def depth_of_caller() -> int:
    """The `stacklevel` at which a warning from our caller points at the user's code."""
    frames = traceback.walk_stack(sys._getframe(1))
    return next(
        (depth for depth, (frame, _) in enumerate(frames, 1) if not is_library(frame.f_code.co_filename)), 1
    )
