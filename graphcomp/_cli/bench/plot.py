"""One chart for every benchmark: a panel for each case, a bar for each contender, a line at the floor."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphcomp._errors import GraphcompError, file_errors
from graphcomp.models._extras import require

_COLUMNS = 3
_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Panel:
    title: str
    seconds: Mapping[str, float]
    floor: float


def check(path: Path) -> None:
    """Fail now, rather than after the measurements."""
    require("matplotlib", "plot")
    if path.suffix not in _FORMATS or not path.parent.is_dir():
        raise GraphcompError(f"The plot must be a {' or '.join(_FORMATS)} file in an existing folder: {path}")


def draw(path: Path, title: str, panels: list[Panel], highlight: Collection[str]) -> None:
    names = list(dict.fromkeys(name for panel in panels for name in panel.seconds))
    columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    size = (2.6 + 2.8 * max(columns, 2), 0.5 + rows * (0.7 + 0.36 * len(names)))
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)

    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        bars = axes.barh(
            [names.index(name) for name in panel.seconds],
            [1e3 * value for value in panel.seconds.values()],
            color=["#1f6feb" if name in highlight else "#b6bec8" for name in panel.seconds],
            height=0.68,
        )
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(bars, fmt="%.2f", padding=4, fontsize=9, bbox=backing)
        axes.axvline(1e3 * panel.floor, color="#24292f", linestyle=(0, (3, 2)), linewidth=1)
        axes.set_xticks([1e3 * panel.floor], [f"floor {1e3 * panel.floor:.2f}"], fontsize=8, ha="left")
        axes.set_yticks(range(len(names)), names if index % _COLUMNS == 0 else [""] * len(names))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_xlim(0, 1.22e3 * max(panel.floor, *panel.seconds.values()))
        axes.set_title(panel.title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with file_errors(f"write the plot to {path}"):
        figure.savefig(path, dpi=160)
