"""A report's contents as plain data, from which its text, JSON and HTML forms are drawn."""

from dataclasses import dataclass, field

from graphcomp._reason import Place

BREAK = "graph break"
EAGER = "frame left eager"
HAZARD = "capture hazard"
PINNED = "token count pinned"
PADDING = "padding unsound"
RETRACE = "retrace"
MISS = "cache miss"

NUMBERS = "wrong numbers"
FAKE = "wrong fake"
MUTATION = "undeclared mutation"


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    cause: str
    fix: str
    code: str
    """The text of the line."""
    module: str
    """The path of the modules whose code leads to the line, with `*` for any index; or empty."""


@dataclass
class PieceInfo:
    ops: int
    sites: list[Place]
    fused: dict[str, int] = field(default_factory=dict)
    unfused: list[str] = field(default_factory=list)  # what nearly fused, and why it did not


@dataclass
class StepInfo:
    piece: int | None  # None for a cut
    cut: str = ""  # the op's name, or BREAK
    site: Place | None = None
    seconds: float | None = None


@dataclass
class Outline:
    """How one compiled callable runs."""

    name: str
    pieces: list[PieceInfo] = field(default_factory=list)  # the distinct ones
    steps: list[StepInfo] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)


@dataclass(repr=False)
class ReportData:
    findings: list[Finding]
    _title: str
    _outlines: list[Outline]
    _notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.findings
