"""Count what a compiled callable does, for `stats`, and warn once for each reason to take a slower path."""

import contextlib
import logging
import warnings
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from graphcomp import _context, _lines, _observers
from graphcomp._codegen.variant import Variant
from graphcomp._errors import GraphcompError, GraphcompWarning
from graphcomp._reason import Kind, Reason

logger = logging.getLogger("graphcomp")

MAX_WARNINGS = 64

_quiet = ContextVar("graphcomp.quiet", default=False)


@dataclass(frozen=True)
class Stats:
    """What a compiled callable has done since it was made or reset."""

    traces: int = 0
    """Times that Dynamo traced it."""
    pieces: int = 0
    """Subgraphs between split ops, equal ones included."""
    compiled: int = 0
    """Pieces that were really compiled: each distinct one, once for each kernel regime in use."""
    fused: int = 0
    """Fused kernels in the distinct pieces."""
    cache_hits: int = 0
    """Traces and compiled pieces that came from the disk."""
    graphs: int = 0
    """Recordings made. One covers a whole call at one size, however many pieces it has."""
    replays: int = 0
    fallbacks: int = 0
    """Calls that took a slower path."""
    fusions: dict[str, int] = field(default_factory=dict)
    """`fused`, by what was fused."""
    retraces: tuple[str, ...] = ()
    """Why each trace after the first was needed."""
    misses: tuple[str, ...] = ()
    """Why each trace was not found on the disk."""
    stock_loops: dict[str, int] = field(default_factory=dict)
    """Under `graphcomp.hf`, the calls of `generate` that did not decode in our loop, by their reason."""


class Counters:
    def __init__(self, name: str, strict: bool) -> None:
        self.name, self._strict = name, strict
        self.traces = self.pieces = self.compiled = self.cache_hits = 0
        self.graphs = self.replays = self.fallbacks = 0
        self.fusions: Counter[str] = Counter()
        self.stock_loops: Counter[str] = Counter()
        self.retraces: list[Reason] = []
        self.misses: list[Reason] = []
        self._warned: set[Reason] = set()

    def fall_back(self, reason: Reason) -> None:
        if reason not in self._warned and not _quiet.get():
            for observer in _observers.watching():
                observer.fell_back(self.name, reason)
        if self._strict:
            raise GraphcompError(f"{self.name}: {reason} (This is an error because strict=True.)")
        self.fallbacks += not _quiet.get()
        self.warn(reason)

    def warn(self, reason: Reason) -> None:
        if not _quiet.get() and reason not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(reason)
            warnings.warn(f"{self.name}: {reason}", GraphcompWarning, stacklevel=_lines.depth_of_caller())

    def without_warnings(self) -> contextlib.AbstractContextManager[Any]:
        return _context.setting(_quiet, True)

    def count_variant(self, variant: Variant, was_stored: bool) -> None:
        if variant.failure:
            self.fall_back(variant.failure)
            return
        self.cache_hits += was_stored
        self.compiled += not was_stored
        self.fusions += variant.fusions

    def snapshot(self) -> Stats:
        own = {name: getattr(self, name) for name in vars(Stats()).keys() & vars(self).keys()}
        spelled: dict[str, Any] = {
            "fused": self.fusions.total(),
            "fusions": dict(self.fusions),
            "stock_loops": dict(self.stock_loops),
            "retraces": tuple(reason.cause for reason in self.retraces),
            "misses": tuple(map(_spell_miss, self.misses)),
        }
        return Stats(**own | spelled)


def _spell_miss(reason: Reason) -> str:
    place = f"{reason.place}: " if reason.place else ""
    return "it cannot be stored: " * (reason.kind is Kind.UNSTORABLE) + place + reason.cause
