"""The HTML pages of `podctl report`, for one run or several, with metrics downsampled for plotting."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from podctl.runs.comparison import caveats, compare
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.views.comparison import tables
from podctl.views.console import left_out_line
from podctl.views.dashboard import restart_line
from podctl.views.page import Points, bullet_list, escaped, figure, page, table
from podctl.views.scores import HEADINGS, conditions, score_cells
from podctl.views.status import format_loss, format_seconds, format_share, format_step, remarks
from trainer.spec.tasks import OWN_METRIC, TASK_METRICS

# Each plot's title maps to the metrics that it draws.
PLOTS = {
    "Loss": ("loss", "held_out_loss"),
    **{name.replace("_", " ").capitalize(): (name, f"held_out_{name}") for name in TASK_METRICS},
    "Tokens per second": ("tokens_per_second",),
    "Seconds a step": ("step_seconds", "input_wait_seconds"),
    "Learning rate": ("learning_rate",),
    "Gradient norm": ("gradient_norm",),
    "Z-loss": ("z_loss",),
    "Steps skipped as spikes": ("skipped_steps",),
    "Load of the busiest expert": ("expert_load_max",),
}
_PLOTTED = [name for names in PLOTS.values() for name in names]
# These metrics are named after a held-out source, a benchmark task or the user's own loss.
_NAMED_BY_THE_RECIPE = ("held_out/", "eval/", OWN_METRIC)
_MAX_POINTS = 500
_LARGEST_VALUE = 1e200  # Sums stay finite below it, and NaN fails the comparison.


class _Series:
    """A metric's means over windows of equal size. The size doubles whenever there are too many windows."""

    def __init__(self) -> None:
        self._size = 1
        self._windows: list[list[Any]] = []  # Each has its last step, its sum and its count.

    def add(self, step: int, value: float) -> None:
        windows = self._windows
        if windows and (last := windows[-1])[2] < self._size:
            last[:] = step, last[1] + value, last[2] + 1
            return
        if len(windows) == _MAX_POINTS:
            self._size *= 2
            pairs = zip(windows[::2], windows[1::2], strict=True)
            windows[:] = [[second[0], first[1] + second[1], self._size] for first, second in pairs]
        windows.append([step, value, 1])

    def points(self) -> Points:
        return [(step, total / count) for step, total, count in self._windows]


class Curves:
    """The plotted metrics of one run, read in one pass over its rows."""

    def __init__(
        self, rows: Iterable[Mapping[str, Any]], names: Iterable[str], prefixes: tuple[str, ...] = ()
    ) -> None:
        """Keep the metrics in `names`, and any other whose name starts with one of `prefixes`."""
        series = {name: _Series() for name in names}
        self.tokens = 0
        for row in rows:
            if isinstance(tokens := row.get("tokens"), int):
                self.tokens += tokens
            for name, value in row.items():
                if name not in series and name.startswith(prefixes):
                    series[name] = _Series()
                if name in series and isinstance(value, int | float) and abs(value) < _LARGEST_VALUE:
                    series[name].add(row["step"], value)
        self.points = {name: values.points() for name, values in series.items()}


def _curves_of(run: Run, rows: Iterable[Mapping[str, Any]]) -> Curves:
    return Curves(rows, _PLOTTED, () if run.latest.program else _NAMED_BY_THE_RECIPE)


def report_page(run: Run, snapshot: Snapshot, rows: Iterable[Mapping[str, Any]]) -> str:
    curves = _curves_of(run, rows)
    facts = "".join(
        f"<tr><th>{name}<td>{escaped(value)}" for name, value in _facts(snapshot, curves.tokens).items()
    )
    marks = [restart["step"] for restart in snapshot.restart_causes]
    restarts = list(map(restart_line, snapshot.restart_causes))
    restarts += map(str, left_out_line(snapshot.restarts - len(marks), "restart", " before these"))
    plots = PLOTS | {name: (name,) for name in curves.points if name not in _PLOTTED}
    figures = "".join(
        figure(heading, {name: curves.points[name] for name in names}, marks, with_legend=len(names) > 1)
        for heading, names in plots.items()
    )
    scores = ((str(score.step), *score_cells(score), conditions(score)) for score in snapshot.scores)
    settings = run.latest.settings or {"command": run.latest.program and run.latest.program.command}
    parts = [
        f"<table>{facts}</table>",
        bullet_list("Remarks", filter(None, [snapshot.cause, snapshot.hint, *remarks(snapshot)])),
        table("Scores", ("step", *HEADINGS, "how"), scores),
        f"<h2>By step</h2><main>{figures}</main>" if figures else "<p>No step has been reported.",
        bullet_list("Restarts (dashed in the plots)", restarts),
        f"<h2>Settings</h2><pre>{escaped(json.dumps(settings, indent=2, ensure_ascii=False))}</pre>",
    ]
    return page(f"{snapshot.run} on {snapshot.pod}: {snapshot.state}", parts)


def _facts(snapshot: Snapshot, tokens: int) -> dict[str, str]:
    facts = {
        "Step": format_step(snapshot.step, snapshot.steps),
        "Loss": format_loss(snapshot.loss),
        "Held-out loss": format_loss(snapshot.held_out_loss),
        "Tokens": f"{tokens:,}" if tokens else "-",
        "Time": format_seconds(snapshot.elapsed_seconds or None),
        "Goodput": format_share(snapshot.goodput),
        "MFU": format_share(snapshot.mfu),
        "Restarts": str(snapshot.restarts),
        "Checkpoint": snapshot.checkpoint or "-",
    }
    return {name: value for name, value in facts.items() if value != "-"}


def comparison_page(
    runs: Sequence[tuple[Run, Snapshot]], metrics: Iterable[Iterable[Mapping[str, Any]]]
) -> str:
    """`metrics` has the rows of each run, in the order of `runs`."""
    plots: dict[str, dict[str, Points]] = {}
    for (run, _), rows in zip(runs, metrics, strict=True):
        for name, points in _curves_of(run, rows).points.items():
            plots.setdefault(name, {})[run.key] = points
    figures = "".join(figure(name, series, with_legend=True) for name, series in plots.items())
    parts = [
        bullet_list("Warnings", caveats(runs)),
        *(table(title, cells[0], cells[1:]) for title, cells in tables(compare(runs)).items()),
        f"<h2>By step</h2><main>{figures}</main>" if figures else "<p>No step has been reported.",
    ]
    return page(f"{len(runs)} runs compared", parts)
