"""Place findings at the user's innermost line, and keep one for each line."""

import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx, nn

from graphcomp import _lines
from graphcomp._debug import report
from graphcomp._debug.report import Finding, Site

MAX_PATHS = 3
MAX_GAP = 4  # lines

# These concern a whole function or op, and only borrow a line.
_APART = (report.RETRACE, report.MISS, report.FAKE, report.MUTATION)

Stack = Sequence[tuple[str, int]]  # outermost first


def of_node(node: fx.Node) -> list[Site]:
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    return [Site(file, int(line)) for file, line in frames]


def of_message(message: str) -> tuple[list[Site], str]:
    """Part one of the compiler's messages into the line that it starts with, if any, and the rest."""
    found = re.fullmatch(r"(.+?):(\d+): (.*)", message, re.DOTALL)
    return ([Site(found[1], int(found[2]))], found[3]) if found else ([], message)


def of_function(function: Callable[..., Any]) -> list[Site]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return [Site(code.co_filename, code.co_firstlineno)] if code else []


def innermost(stack: Stack) -> Site | None:
    return next((Site(*frame) for frame in reversed(stack) if not _lines.is_library(frame[0])), None)


def code_at(site: Site) -> str:
    linecache.checkcache(site.file)
    return linecache.getline(*site).strip()


def short(file: str) -> str:
    """A path from the current folder, or from the folder of installed packages."""
    return file.removeprefix(os.path.join(os.getcwd(), "")).rpartition(f"site-packages{os.sep}")[2]


def ranges(sites: Sequence[Site]) -> str:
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

    def __init__(self) -> None:
        self.root: nn.Module | None = None  # whose modules give findings their paths
        self._found: dict[tuple[Any, ...], Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(sorted(self._found.values(), key=lambda finding: (finding.file, finding.line)))

    def __len__(self) -> int:
        return len(self._found)

    def add(self, kind: str, stack: Stack, cause: str, fix: str) -> None:
        site = innermost(stack) or Site(*(stack[-1] if stack else ("<unknown>", 0)))
        key = (*site, kind) if kind in _APART else tuple(site)
        if key not in self._found:
            self._found[key] = Finding(kind, *site, cause, fix, code_at(site), self._module_path(stack))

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
