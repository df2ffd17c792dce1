"""The report as one HTML page, with no scripts and nothing to fetch.

All markup comes from `_tag`, which escapes whatever is not already markup. So users' text stays text.
"""

import html
import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator

from graphcomp._debug import sites, terminal
from graphcomp._debug.findings import BREAK, Outline, Place, ReportData

CONTEXT = 3  # lines on each side of one that the report names
MAX_LINE = 400  # characters
MAX_STEPS = 1000  # drawn for one callable
COLOURS = 6

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #808893; --bad: #d9480f; --good: #2b8a3e;
  --c0: #3b74c9; --c1: #0f8f7a; --c2: #9256c8; --c3: #b57b0a; --c4: #c2478b; --c5: #5c7f1e }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1400px; margin: 0 auto; padding: 12px 24px 40px }
h1 { font-size: 22px } h2 { font-size: 17px; margin: 20px 0 8px } h3 { font-size: 14px; margin: 12px 0 4px }
p { margin: 3px 0 } a { color: var(--c0) } code, .source { font: 13px/1.5 ui-monospace, monospace }
body, td { overflow-wrap: anywhere }
.dim { color: var(--dim) } .bad { color: var(--bad) } .good { color: var(--good) }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
  gap: 0 28px }
.columns > * { min-width: 0 }
.finding { border: 1px solid var(--line); border-left: 4px solid var(--bad); border-radius: 5px;
  padding: 6px 12px; margin: 8px 0 }
.strip { display: flex; flex-wrap: wrap; gap: 5px 2px; align-items: center; margin: 8px 0 }
.piece { color: #fff; background: var(--colour); border-radius: 4px; padding: 3px 10px;
  text-decoration: none }
.cut { width: 6px; height: 32px; border-radius: 3px; background: var(--dim) }
.cut.break { background: var(--bad) }
table { border-collapse: collapse; width: 100% } th { text-align: left; color: var(--dim); font-weight: 500 }
td, th { padding: 6px 14px 6px 0; border-bottom: 1px solid var(--line); vertical-align: top }
td:nth-child(n+2):nth-child(-n+4), th { white-space: nowrap }
td:first-child { min-width: 150px } td:last-child { width: 28% }
.bar { display: inline-block; height: 10px; margin-right: 8px; background: var(--colour, var(--dim)) }
.source { border: 1px solid var(--line); border-radius: 5px; padding: 4px 0 }
.row { display: flex; white-space: pre-wrap; border-left: 4px solid var(--colour, transparent) }
.number { flex: 0 0 42px; text-align: right; padding-right: 12px; color: var(--dim); user-select: none }
.row.marked { background: #d9480f22 } :target { outline: 2px solid var(--c0) }
.remark { display: block; padding: 0 0 3px 58px; font: 13px system-ui, sans-serif; color: var(--bad) }
"""


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    pairs = "".join(
        f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items() if value
    )
    inner = "".join(c if isinstance(c, _Markup) else html.escape(terminal.printable(c)) for c in children)
    return _Markup(f"<{name}{pairs}>{inner}</{name}>")


def render(report: ReportData) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width">{_tag("title", f"graphcomp: {report._title}")}'
        f"<style>{_STYLE}</style>{_tag('body', *_Page(report).body())}</html>\n"
    )


def embedded(report: ReportData) -> str:
    """For a notebook. A frame keeps its styles and ours apart, and the base keeps links inside the frame."""
    page = render(report).replace("<style>", '<base href="about:srcdoc"><style>', 1)
    return _tag(
        "iframe", srcdoc=page, style="width: 100%; height: 640px; border: 0", title="graphcomp report"
    )


def _colour(piece: int) -> str:
    return f"--colour: var(--c{piece % COLOURS})"


class _Page:
    def __init__(self, report: ReportData) -> None:
        self._report = report
        self._remarks: dict[Place, list[_Markup]] = defaultdict(list)
        self._pieces: dict[Place, int] = {}
        self._ids: dict[Place, str] = {}  # every line that the page links to

    def body(self) -> Iterator[_Markup]:
        report = self._report
        verdict = _tag("span", terminal.headline(report), class_="good" if report.ok else "bad")
        yield _tag("h1", f"{report._title}: ", verdict)
        yield from (_tag("p", note, class_="dim") for note in report._notes)
        for outline in report._outlines:
            yield from self._outline(outline)
        findings = [_tag("section", _tag("h2", "Findings"), *self._findings())] if report.findings else []
        source = [_tag("section", _tag("h2", "Source"), *self._source())] if self._ids else []
        yield _tag("div", *findings, *source, class_="columns")

    def _anchor(self, site: Place | None) -> str:
        return f"#{self._ids.setdefault(site, f'line-{len(self._ids)}')}" if site else ""

    def _link(self, where: list[Place]) -> _Markup:
        anchors = [self._anchor(site) for site in where]
        return _tag("a", sites.ranges(where), href="".join(anchors[:1]))

    def _findings(self) -> Iterator[_Markup]:
        for number, finding in enumerate(self._report.findings, 1):
            site, name = Place(finding.file, finding.line), f"finding-{number}"
            label = f"{number}. {finding.kind}"
            self._remarks[site].append(_tag("a", label, href=f"#{name}", class_="remark"))
            module = _tag("span", f" in {finding.module}" if finding.module else "", class_="dim")
            yield _tag(
                "div",
                _tag("p", _tag("b", label, class_="bad"), " at ", self._link([site]), module),
                _tag("p", _tag("code", finding.code)),
                _tag("p", finding.cause),
                _tag("p", _tag("b", "Fix: ", class_="good"), finding.fix),
                class_="finding",
                id=name,
            )

    def _outline(self, outline: Outline) -> Iterator[_Markup]:
        yield _tag("h2", terminal.summary(outline))
        if outline.steps:
            yield _tag("div", *self._strip(outline), class_="strip")
            heads = _tag(
                "tr", *(_tag("th", head) for head in ("Step", "Runs", "Ops", "Time", "Source", "Fusion"))
            )
            table = _tag("table", heads, *self._table(outline))
            is_broken = any(step.cut == BREAK for step in outline.steps)
            yield _tag(
                "details", _tag("summary", "Time for each piece"), table, open="" if is_broken else "open"
            )
        yield from (_tag("p", f"{name}: {fact}", class_="dim") for name, fact in outline.facts.items())

    def _strip(self, outline: Outline) -> Iterator[_Markup]:
        for step in outline.steps[:MAX_STEPS]:
            time = terminal.duration(step.seconds)
            if step.piece is None:
                kind = "cut break" if step.cut == BREAK else "cut"
                yield _tag("a", class_=kind, title=f"{step.cut} {time}", href=self._anchor(step.site))
            else:
                first = self._anchor(next(iter(outline.pieces[step.piece].sites), None))
                yield _tag(
                    "a", str(step.piece), class_="piece", style=_colour(step.piece), title=time, href=first
                )
        if len(outline.steps) > MAX_STEPS:
            yield _tag("span", f"and {len(outline.steps) - MAX_STEPS} more steps", class_="dim")

    def _table(self, outline: Outline) -> Iterator[_Markup]:
        total = sum(step.seconds or 0 for step in outline.steps)

        def row(
            name: str, runs: int, ops: str, seconds: float | None, *rest: str, style: str = ""
        ) -> _Markup:
            bar = _tag("span", class_="bar", style=f"width: {1 + 120 * (seconds or 0) / (total or 1):.0f}px")
            time = _tag("span", bar, terminal.duration(seconds)) if seconds is not None else ""
            return _tag(
                "tr", *(_tag("td", cell) for cell in (name, str(runs), ops, time, *rest)), style=style
            )

        for index, piece in enumerate(outline.pieces):
            self._pieces = dict.fromkeys(piece.sites, index) | self._pieces
            fusion = _tag(
                "div",
                *(_tag("p", name) for name in terminal.fusions_of(piece)),
                *(_tag("p", f"Not fused: {why}", class_="dim") for why in piece.unfused),
            )
            name = _tag("span", str(index), class_="piece")
            runs = sum(step.piece == index for step in outline.steps)
            seconds = terminal.seconds_of(outline, index)
            yield row(
                name, runs, str(piece.ops), seconds, self._link(piece.sites), fusion, style=_colour(index)
            )
        cuts = defaultdict(list)
        for step in outline.steps:
            if step.piece is None and step.cut != BREAK:
                cuts[step.cut, step.site].append(step.seconds)
        for (op, site), times in cuts.items():
            seconds = None if None in times else sum(filter(None, times))
            yield row(op, len(times), "", seconds, self._link([site] if site else []), "")

    def _source(self) -> Iterator[_Markup]:
        for file in dict.fromkeys(site.file for site in (*self._remarks, *self._ids)):
            named = [site.line for site in self._ids if site.file == file]
            yield _tag("h3", sites.short(file))
            yield _tag("div", *self._lines(file, named), class_="source")

    def _lines(self, file: str, named: Iterable[int]) -> Iterator[_Markup]:
        last, previous = len(linecache.getlines(file)), 0
        near = {n for line in named for n in range(max(1, line - CONTEXT), min(last, line + CONTEXT) + 1)}
        for number in sorted({*near, *named}):
            if previous and number > previous + 1:
                yield _tag("div", _tag("span", "⋮", class_="number"), class_="row")
            site, previous = Place(file, number), number
            yield _tag(
                "div",
                _tag("span", str(number), class_="number"),
                _tag("span", linecache.getline(*site).rstrip().expandtabs(4)[:MAX_LINE]),
                class_="row marked" if site in self._remarks else "row",
                id=self._ids.get(site, ""),
                style=_colour(self._pieces[site]) if site in self._pieces else "",
            )
            yield from self._remarks.get(site, ())
