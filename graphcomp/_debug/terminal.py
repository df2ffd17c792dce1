"""The report as a few lines of text, and as JSON. Users' text is never read as markup or as control codes."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from graphcomp._debug import sites
from graphcomp._debug.findings import BREAK, Outline, PieceInfo, ReportData

MAX_CODE = 160  # characters of a source line
MAX_ROWS = 8  # pieces, and cuts, of one callable


def render(report: ReportData) -> Text:
    rows = [_row((f"{report._title}: {headline(report)}", "bold green" if report.ok else "bold red"))]
    for number, finding in enumerate(report.findings, 1):
        place = f"{sites.short(finding.file)}:{finding.line}"
        module = f"  in {finding.module}" if finding.module else ""
        rows += [
            _row(),
            _row((f"{number}. {finding.kind}", "bold yellow"), (f"  {place}", "bold"), (module, "dim")),
        ]
        if code := finding.code:
            rows.append(_row(("     " + code[:MAX_CODE] + "..." * (len(code) > MAX_CODE), "cyan")))
        rows += [_row((f"   {finding.cause}", "")), _row(("   Fix: ", "green"), (finding.fix, ""))]
    for outline in report._outlines:
        rows += [
            _row(),
            _row((summary(outline), "bold")),
            *(_row((f"  {row}", "")) for row in _rows(outline)),
        ]
    rows += [_row((f"Note: {note}", "dim")) for note in report._notes]
    return Text("\n").join(rows)


def as_json(report: ReportData, failure: str | None = None) -> str:
    programs = [dataclasses.asdict(outline) for outline in report._outlines]
    findings = [dataclasses.asdict(finding) for finding in report.findings]
    fields = {"ok": report.ok and not failure, "error": failure, "findings": findings, "programs": programs}
    return json.dumps(fields | {"notes": report._notes}, indent=2)


def headline(report: ReportData) -> str:
    return count(len(report.findings), "finding") if report.findings else "no findings"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def summary(outline: Outline) -> str:
    """As in `stats`, a piece that only allocates does not count."""
    uses = [step.piece for step in outline.steps if step.piece is not None and outline.pieces[step.piece].ops]
    cuts = count(sum(step.piece is None for step in outline.steps), "cut")
    counts = f": {count(len(uses), 'piece')}, {len(set(uses))} distinct; {cuts}"
    return outline.name + (counts if outline.steps else "")


def seconds_of(outline: Outline, piece: int) -> float | None:
    """All its uses together."""
    times = [step.seconds for step in outline.steps if step.piece == piece]
    return None if None in times else sum(times)  # type: ignore[arg-type]


def duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"


def fusions_of(piece: PieceInfo) -> list[str]:
    return [name + f" (x{times})" * (times > 1) for name, times in piece.fused.items()]


def _rows(outline: Outline) -> Iterator[str]:
    if any(step.cut == BREAK for step in outline.steps):
        yield "Pieces, fusions and buckets are listed once it is one graph."
        return
    for index, piece in enumerate(outline.pieces[:MAX_ROWS]):
        uses = sum(step.piece == index for step in outline.steps)
        facts = (
            count(piece.ops, "op") if piece.ops else "only allocates",
            duration(seconds_of(outline, index)),
            sites.ranges(piece.sites),
        )
        yield f"piece {index} x{uses}: {', '.join(filter(None, facts))}"
        if piece.fused:
            yield f"  fused: {'; '.join(fusions_of(piece))}"
        if piece.unfused:
            yield f"  not fused: {'; '.join(piece.unfused)}"
    cuts = Counter((step.cut, step.site) for step in outline.steps if step.piece is None)
    for (op, site), times in list(cuts.items())[:MAX_ROWS]:
        yield f"cut x{times}: {op}" + (f" at {sites.ranges([site])}" if site else "")
    if max(len(outline.pieces), len(cuts)) > MAX_ROWS:
        yield "The JSON and HTML reports list the other pieces and cuts."
    yield from (f"{name}: {fact}" for name, fact in outline.facts.items())


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _row(*parts: tuple[str, str]) -> Text:
    return Text.assemble(*((printable(text), style) for text, style in parts))
