"""Put a benchmark's table and plot into the docs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

DOCS = Path(__file__).resolve().parent.parent / "docs"
SPEED = DOCS / "speed.md"  # for users: one table and one plot
DETAILS = DOCS / "contributing" / "benchmarks.md"

_STYLE = {
    "axes.grid": True,
    "axes.prop_cycle": cycler(color=["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


def table(name: str, rows: Sequence[Mapping[str, str]], page: Path = DETAILS) -> None:
    """Print ``rows``, whose keys are the headings, and put them between ``<!-- name -->`` and ``<!-- /name -->``."""
    headings = list(rows[0])
    lines = [headings, ["---"] * len(headings), *([row[heading] for heading in headings] for row in rows)]
    markdown = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(markdown)
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} has no place for the table {name!r}. Add the lines {start} and {end} to it.")
    page.write_text(f"{before}{start}\n\n{markdown}\n\n{end}{after}", encoding="utf-8", newline="\n")


@contextmanager
def plot(
    name: str, title: str, rows: int = 1, columns: int = 1, row_height: float = 1.8, **subplots: Any
) -> Iterator[Any]:
    """Give a grid of axes, ``axes[row, column]``, then save it as docs/plots/NAME.png with the first one's legend."""
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(9, 1.4 + row_height * rows), layout="constrained")
        figure.suptitle(title)
        axes = figure.subplots(rows, columns, squeeze=False, **subplots)
        yield axes
        handles, labels = axes[0, 0].get_legend_handles_labels()
        if labels:
            figure.legend(handles, labels, loc="outside lower center", ncols=len(labels))
        figure.savefig(DOCS / "plots" / f"{name}.png", dpi=90, metadata={"Software": None})
