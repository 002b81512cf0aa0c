"""`status`, `logs`, `metrics` and `runs`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from podctl.runs.record import Run

OptionalRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="Default: the latest.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]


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
    workers: Annotated[str | None, typer.Option(metavar="0,2-3", help="Only these workers.")] = None,
) -> None:
    """Print the workers' logs, each line after its worker's number."""
    from podctl.cli import console
    from podctl.cli.displays import POLL_SECONDS
    from podctl.remote.ranges import parse_workers
    from podctl.runs.history import LogReader
    from podctl.runs.watcher import LOG, Watcher
    from podctl.views.text import printable

    record = _run_or_latest(run)
    count = max(attempt.workers for attempt in record.attempts)
    chosen = list(range(count)) if workers is None else parse_workers(workers, count)
    reader, last_problem = LogReader(record, chosen), None
    with Watcher(record) as watcher:
        while True:
            snapshot = watcher.snapshot()
            is_last = snapshot.has_ended or not follow
            problem = watcher.refresh(
                snapshot, LOG, [index for index in chosen if index < record.latest.workers]
            )
            if problem and problem != last_problem:
                console.note(f"These logs may be incomplete: {problem}")
            last_problem = problem
            for worker, line in reader.new_lines(is_last_call=is_last):
                print(f"[{worker}] {printable(line)}", flush=follow)
            if is_last:
                return
            time.sleep(POLL_SECONDS)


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
