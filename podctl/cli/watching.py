"""`status`, `logs`, `metrics` and `runs`."""

from typing import TYPE_CHECKING, Annotated

import typer

from podctl.cli.options import AsJson, OptionalRun, Workers, choose_workers

if TYPE_CHECKING:
    from podctl.runs.record import Run


def status(run: OptionalRun = None, as_json: AsJson = False) -> None:
    """Show a run and each of its workers: live on a terminal, once otherwise."""
    from podctl.cli import console
    from podctl.cli.displays import follow
    from podctl.runs.watcher import Watcher
    from podctl.views.status import status_view

    with Watcher(_run_or_latest(run)) as watcher:
        if as_json:
            console.print_json(watcher.snapshot().model_dump())
            return
        if console.out.is_terminal:
            try:
                snapshot = follow(watcher)
            except KeyboardInterrupt:
                return
        else:
            snapshot = watcher.snapshot()
            console.show(status_view(snapshot))
    for line in filter(None, (snapshot.cause, snapshot.hint)):
        console.say(line)


def logs(
    run: OptionalRun = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    workers: Workers = None,
) -> None:
    """Print the workers' logs, each line after its worker's number."""
    from podctl.cli.displays import print_logs
    from podctl.runs.history import LogReader
    from podctl.runs.watcher import Watcher

    record = _run_or_latest(run)
    chosen = choose_workers(workers, max(attempt.workers for attempt in record.attempts))
    with Watcher(record) as watcher:
        print_logs(watcher, LogReader(record, chosen), chosen, to_the_end=follow)


def metrics(run: OptionalRun = None) -> None:
    """Print one line of JSON for each step."""
    from podctl.cli import console
    from podctl.runs import history
    from podctl.runs.watcher import EVENTS, Watcher, furthest_worker

    record = _run_or_latest(run)
    with Watcher(record) as watcher:
        snapshot = watcher.snapshot()
        if problem := watcher.refresh(snapshot, EVENTS, [furthest_worker(snapshot)]):
            console.note(f"These metrics may be incomplete: {problem}")
    for row in history.metrics(record):
        console.print_json(row)


def runs(as_json: AsJson = False) -> None:
    """List the runs that were launched from this machine."""
    from podctl.cli import console
    from podctl.runs.survey import survey
    from podctl.views.lists import runs_view

    found, problems = survey()
    for problem in problems:
        console.note(problem.message)
    if as_json:
        console.print_json(
            [{**snapshot.model_dump(), "started": run.attempts[0].started} for run, snapshot in found]
        )
    elif found:
        console.show(runs_view(found))
    else:
        console.say("There are no runs yet. Start one with `podctl launch --pod local llama`.")


def _run_or_latest(name: str | None) -> "Run":
    from podctl.cli import console
    from podctl.runs.record import find_run, latest_run

    if name is not None:
        return find_run(name)
    run = latest_run()
    console.note(f"Showing {run.name}, the latest run.")
    return run
