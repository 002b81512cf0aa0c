"""The `compare`, `report` and `show` commands."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.inspecting import runs_or_latest
from podctl.cli.options import AsJson, RunName, RunNames, run_argument
from podctl.views import console

if TYPE_CHECKING:
    from podctl.runs.records.record import Run
    from podctl.runs.records.snapshot import Snapshot


def compare(runs: RunNames, as_json: AsJson = False) -> None:
    """Compare runs: settings, results and loss curves.

    It shows only the settings that differ. Runs that succeeded and differ only in train.seed also get their
    mean and sample standard deviation. It warns if the runs were scored on different text or have different
    tokenizers.

    Examples:
        podctl compare first cool
    """
    from podctl.runs import comparison
    from podctl.runs.supervisor.importing import open_runs
    from podctl.runs.supervisor.survey import snapshots_of
    from podctl.views.comparison import ComparisonView

    rows = snapshots_of(open_runs(runs))
    compared = comparison.compare(rows)
    if as_json:
        console.print_json([run.model_dump() for run in compared])
    else:
        console.show(ComparisonView(compared, [_curve_of(*row) for row in rows]))
    for line in comparison.caveats(rows):
        console.note(line)


def report(
    runs: Annotated[
        list[str] | None,
        run_argument("[RUN]...", "Names of runs or sweeps, or runs' folders. Default: the latest run."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write this file. Default: RUN.html."),
    ] = None,
) -> None:
    """Write an HTML page about one run or several.

    The page has figures, scores, plots, restarts and settings, and needs no script or network. A plot has up
    to 500 points, each a mean over steps.

    Examples:
        podctl report first cool --output cooldown.html
    """
    from podctl.runs.supervisor.importing import is_group, open_runs
    from podctl.runs.supervisor.survey import snapshots_of
    from podctl.views.report import comparison_page, report_page

    rows = snapshots_of(open_runs(runs) if runs else runs_or_latest(None))
    if len(rows) > 1:
        page = comparison_page(rows, (_metrics_of(*row) for row in rows))
        name = runs[0] if runs and len(runs) == 1 and is_group(runs[0]) else "comparison"
    else:
        run, snapshot = rows[0]
        page, name = report_page(run, snapshot, _metrics_of(run, snapshot)), run.key
    path = (output or Path(f"{name}.html")).expanduser()
    path.write_text(page, encoding="utf-8")
    console.say(f"Wrote {path}.")


def _curve_of(run: "Run", snapshot: "Snapshot") -> list[tuple[int, float]]:
    """Return the loss curve. An earlier release kept none in a run's status, so then read the metrics."""
    from podctl.views.report import Curves

    if snapshot.loss_curve or not snapshot.step:
        return list(snapshot.loss_curve)
    return Curves(_metrics_of(run, snapshot), ["loss"]).points["loss"]


def _metrics_of(run: "Run", snapshot: "Snapshot") -> Iterator[dict[str, Any]]:
    from podctl.runs.supervisor.supervisor import Supervisor

    with Supervisor(run) as supervisor, closing(supervisor.metrics(snapshot)) as metrics:
        yield from map(json.loads, metrics.rows())


def show(run: RunName) -> None:
    """Print a run's resolved recipe, ready to launch.

    The recipe of a branch names its parent's checkpoint, so launching it branches again.

    Examples:
        podctl show first
    """
    from podctl.runs.branches import recipe_of
    from podctl.runs.supervisor.importing import open_runs
    from trainer.spec.recipe.yaml_file import dump_yaml

    texts = (
        f"# The recipe of {record.key}\n{dump_yaml(recipe_of(record).resolve().recipe.to_short_settings())}"
        for record in open_runs([run])
    )
    # A file or a pipe gets the exact text, which must launch the same run.
    print("---\n".join(map(console.printable, texts) if sys.stdout.isatty() else texts), end="")
