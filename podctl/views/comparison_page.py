"""`podctl report`, of several runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from podctl.runs.comparison import caveats, compare
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.views.comparison import tables
from podctl.views.page import Points, figure, listed, page, points_of, table
from podctl.views.report import PLOTS, evaluation_names


def comparison_page(
    runs: Sequence[tuple[Run, Snapshot]], metrics: Iterable[Sequence[Mapping[str, Any]]]
) -> str:
    """`metrics` are each run's rows. Only one run's are held at a time."""
    plots: dict[str, dict[str, Points]] = {}
    for (run, _), rows in zip(runs, metrics, strict=True):
        for name in [*(name for names in PLOTS.values() for name in names), *evaluation_names(run, rows)]:
            plots.setdefault(name, {})[run.key] = points_of(rows, name)
    figures = "".join(figure(name, series, with_legend=True) for name, series in plots.items())
    parts = [
        listed("Warnings", caveats(runs)),
        *(table(title, cells[0], cells[1:]) for title, cells in tables(compare(runs)).items()),
        f"<h2>By step</h2><main>{figures}</main>" if figures else "<p>No step has been reported.",
    ]
    return page(f"{len(runs)} runs compared", parts)
