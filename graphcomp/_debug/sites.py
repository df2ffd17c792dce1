"""Collect findings, each at the user's innermost source line, and keep one for each line."""

import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from graphcomp import _lines
from graphcomp._debug import findings
from graphcomp._debug.findings import Finding, Place
from graphcomp._reason import MOVE_IT, Kind, Reason

MAX_PATHS = 3
MAX_GAP = 4  # lines

# These concern a whole function or op, and only borrow a line.
_APART = (findings.RETRACE, findings.MISS, findings.FAKE, findings.MUTATION)

# The kinds of finding that docs/debugging.md lists. Any other reason leaves code eager.
LABELS = {
    Kind.BREAK: findings.BREAK,
    Kind.NO_GRAPHS: findings.HAZARD,
    Kind.PINNED: findings.PINNED,
    **dict.fromkeys((Kind.UNPADDABLE, Kind.NO_BUCKET), findings.PADDING),
    **dict.fromkeys((Kind.RETRACE, Kind.NEW_SHAPE), findings.RETRACE),
    Kind.UNSTORABLE: findings.MISS,
}

Stack = Sequence[tuple[str, int]]  # outermost first


def of_function(function: Callable[..., Any]) -> list[Place]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return [Place(code.co_filename, code.co_firstlineno)] if code else []


def code_at(site: Place) -> str:
    linecache.checkcache(site.file)
    return linecache.getline(*site).strip()


def short(file: str) -> str:
    """A path from the current folder, or from the folder of installed packages."""
    return file.removeprefix(os.path.join(os.getcwd(), "")).rpartition(f"site-packages{os.sep}")[2]


def ranges(sites: Sequence[Place]) -> str:
    """`model.py:12-18,40 layers.py:7`, for sorted sites. Small gaps are closed."""
    files = []
    for file in dict.fromkeys(site.file for site in sites):
        runs: list[list[int]] = []
        for line in (site.line for site in sites if site.file == file):
            if not runs or line - runs[-1][-1] > MAX_GAP:
                runs.append([])
            runs[-1].append(line)
        spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        files.append(f"{short(file)}:{','.join(spans)}")
    return " ".join(files)


class Findings:
    """The first finding at a line stands. What follows there is, as a rule, the same fault seen again."""

    def __init__(self, root: nn.Module | None = None) -> None:
        self.root = root  # whose modules give findings their paths
        self._found: dict[tuple[Any, ...], Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(sorted(self._found.values(), key=lambda finding: (finding.file, finding.line)))

    def __len__(self) -> int:
        return len(self._found)

    def add(self, kind: str, stack: Stack, cause: str, fix: str) -> None:
        site = _lines.innermost(stack) or Place(*(stack[-1] if stack else ("<unknown>", 0)))
        key = (*site, kind) if kind in _APART else tuple(site)
        if key not in self._found:
            self._found[key] = Finding(kind, *site, cause, fix, code_at(site), self._module_path(stack))

    def add_reason(self, reason: Reason, stack: Stack, prefix: str = "") -> None:
        """Add one of the compiler's reasons. `stack` leads to its line, or stands in if it has none."""
        if reason.place and reason.place != _lines.innermost(stack):
            stack = [reason.place]
        label = LABELS.get(reason.kind, findings.EAGER)
        self.add(label, stack, prefix + reason.summary, reason.fix or MOVE_IT)

    def extend(self, others: "Findings") -> None:
        self._found = others._found | self._found

    def _module_path(self, stack: Stack) -> str:
        if self.root is None:
            return ""
        modules = list(self.root.named_modules(prefix=type(self.root).__name__))
        spans = {cls: set(_lines_of(cls)) for cls in {type(module) for _, module in modules}}
        for frame in reversed(stack):
            if paths := [path for path, module in modules if frame in spans[type(module)]]:
                if len(paths) > 1:
                    paths = list(dict.fromkeys(re.sub(r"\.\d+\b", ".*", path) for path in paths))
                return ", ".join(paths[:MAX_PATHS] + ["..."] * (len(paths) > MAX_PATHS))
        return ""


def _lines_of(cls: type) -> Iterator[tuple[str, int]]:
    """The lines of the methods that the user wrote for a class."""
    methods = (member for base in cls.__mro__ for member in vars(base).values() if inspect.isfunction(member))
    for method in methods:
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        if not _lines.is_library(code.co_filename):
            last = max((line for *_, line in code.co_lines() if line), default=0)
            yield from ((code.co_filename, line) for line in range(code.co_firstlineno, last + 1))
