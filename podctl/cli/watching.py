"""`status`, `logs`, `metrics`, `runs`, `profile` and `report`."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import AsJson, OptionalRun, Workers, choose_workers
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.runs.metrics import Metrics
    from podctl.runs.record import Run
    from podctl.runs.snapshot import Snapshot
    from podctl.runs.watcher import Watcher

_SECONDS_FOR_PODS = 3  # so that `runs` answers within five


def status(run: OptionalRun = None, as_json: AsJson = False) -> None:
    """Show a run and each of its workers: live on a terminal, once otherwise."""
    from contextlib import ExitStack

    from podctl.cli import console
    from podctl.cli.displays import follow
    from podctl.runs.kept_scores import with_kept_scores
    from podctl.runs.preparation import first_preparation
    from podctl.runs.watcher import Watcher
    from podctl.views.dashboard import Dashboard

    watcher: Watcher | None = None

    def look() -> "Snapshot":
        nonlocal watcher
        if watcher is None and run and (staging := first_preparation(run)):
            return staging
        watcher = watcher or stack.enter_context(Watcher(_run_or_latest(run), uses_keeper=True))
        return with_kept_scores(watcher.snapshot(), watcher.run)

    with ExitStack() as stack:
        snapshot = look()
        if as_json:
            console.print_json(snapshot.model_dump())
            return
        if console.out.is_terminal and not snapshot.has_ended:
            try:
                snapshot = follow(look)
            except KeyboardInterrupt:
                return
        else:
            console.show(Dashboard(snapshot, with_cause=False))
    for line in filter(None, (snapshot.cause, snapshot.hint)):
        console.say(line)


def logs(
    run: OptionalRun = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    workers: Workers = None,
    errors: Annotated[
        bool, typer.Option("--errors", help="Only errors, warnings and stacks, and the same ones once.")
    ] = False,
) -> None:
    """Print the workers' logs, each line after its worker's number."""
    from podctl.cli.displays import print_errors, print_logs
    from podctl.runs.history import LogReader
    from podctl.runs.watcher import Watcher

    if errors and follow:
        raise RequestError("--errors folds what has been logged so far, and so cannot follow.")
    record = _run_or_latest(run)
    reader = LogReader(choose_workers(workers, max(attempt.workers for attempt in record.attempts)))
    with Watcher(record) as watcher:
        if errors:
            print_errors(watcher, reader)
        else:
            print_logs(watcher, reader, watcher.snapshot, to_the_end=follow)


def metrics(
    run: OptionalRun = None,
    replaced: Annotated[
        bool, typer.Option("--replaced", help="Only the earlier results of steps that were done again.")
    ] = False,
) -> None:
    """Print one line of JSON for each step."""
    from podctl.runs.watcher import Watcher

    with Watcher(_run_or_latest(run)) as watcher:
        found = _metrics(watcher, watcher.snapshot())
    # With a buffer of its own, whatever $PYTHONUNBUFFERED says.
    with closing(found), open(sys.stdout.fileno(), "wb", 1 << 16, closefd=False) as output:
        output.writelines(found.replaced_rows() if replaced else found.rows())


def profile(
    run: OptionalRun = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many to trace.")] = 3,
    workers: Annotated[str, typer.Option("--workers", metavar="0,2-3", help="Trace these.")] = "0",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Default: RUN-profile-TIME.")
    ] = None,
) -> None:
    """Capture a JAX trace of a run that is training."""
    from podctl.cli import console
    from podctl.runs.profiling import capture
    from podctl.runs.watcher import Watcher

    record = _run_or_latest(run)
    chosen = choose_workers(workers, record.latest.workers)
    folder = (output or Path(f"{record.key}-profile-{time.strftime('%y%m%d-%H%M%S')}")).expanduser()
    with Watcher(record) as watcher:
        capture(watcher, chosen, steps, folder)
    console.say(f"Traced {steps} step{'s' * (steps > 1)} into {folder}.")
    console.say("Open that folder with XProf or TensorBoard, or its perfetto_trace.json.gz with Perfetto.")


def report(
    run: OptionalRun = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: RUN.html.")
    ] = None,
) -> None:
    """Write one HTML page with a run's figures, plots and restarts."""
    from podctl.cli import console
    from podctl.runs.kept_scores import with_kept_scores
    from podctl.runs.watcher import Watcher
    from podctl.views.report import report_page

    with Watcher(_run_or_latest(run)) as watcher:
        snapshot = with_kept_scores(watcher.snapshot(), watcher.run)
        with closing(_metrics(watcher, snapshot)) as found:
            page = report_page(watcher.run, snapshot, list(map(json.loads, found.rows())))
    path = (output or Path(f"{watcher.run.key}.html")).expanduser()
    path.write_text(page, encoding="utf-8")
    console.say(f"Wrote {path}.")


def runs(as_json: AsJson = False) -> None:
    """List the runs that were launched from this machine, or opened on it by their folders."""
    from podctl.cli import console
    from podctl.runs.kept_scores import with_kept_scores
    from podctl.runs.preparation import first_preparations
    from podctl.runs.survey import survey
    from podctl.views.lists import runs_view

    recorded, problems = survey(seconds=_SECONDS_FOR_PODS)
    found = [(run.attempts[0].started, with_kept_scores(snapshot, run)) for run, snapshot in recorded]
    found += first_preparations()
    for problem in problems:
        console.note(problem.with_hint)
    if as_json:
        console.print_json([{**snapshot.model_dump(), "started": started} for started, snapshot in found])
    elif found:
        console.show(runs_view(found))
    else:
        console.say("There are no runs yet. Start one with `podctl launch --pod local llama`.")


def _metrics(watcher: "Watcher", snapshot: "Snapshot") -> "Metrics":
    from podctl.cli import console
    from podctl.runs.metrics import Metrics

    found = Metrics(watcher, snapshot)
    if found.problem:
        console.note(f"These metrics may be incomplete: {found.problem}")
    return found


def _run_or_latest(name: str | None) -> "Run":
    from podctl.cli import console
    from podctl.runs.importing import open_run
    from podctl.runs.record import latest_run

    if name is not None:
        return open_run(name)
    run = latest_run()
    console.note(f"Showing {run.key}, the latest run.")
    return run
