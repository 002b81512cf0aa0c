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
    from podctl.runs.records.record import Run
    from podctl.runs.records.snapshot import Snapshot

_SECONDS_FOR_PODS = 3  # so that `runs` answers within five


def status(run: OptionalRun = None, as_json: AsJson = False) -> None:
    """Show a run and each of its workers: live on a terminal, once otherwise."""
    from contextlib import ExitStack

    from podctl.runs.records.kept_scores import with_kept_scores
    from podctl.runs.records.preparation import first_preparation
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views import console
    from podctl.views.dashboard import Dashboard
    from podctl.views.following import follow

    supervisor: Supervisor | None = None

    def look() -> "Snapshot":
        nonlocal supervisor
        if supervisor is None and run and (staging := first_preparation(run)):
            return staging
        supervisor = supervisor or stack.enter_context(Supervisor(_run_or_latest(run), uses_keeper=True))
        return with_kept_scores(supervisor.update(), supervisor.run)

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
    from podctl.runs.monitor.logs import LogReader
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views.following import print_errors, print_logs

    if errors and follow:
        raise RequestError("--errors folds what has been logged so far, and so cannot follow.")
    record = _run_or_latest(run)
    reader = LogReader(choose_workers(workers, max(attempt.workers for attempt in record.attempts)))
    with Supervisor(record) as supervisor:
        if errors:
            print_errors(supervisor, reader)
        else:
            print_logs(supervisor, reader, supervisor.update, to_the_end=follow)


def metrics(
    run: OptionalRun = None,
    replaced: Annotated[
        bool, typer.Option("--replaced", help="Only the earlier results of steps that were done again.")
    ] = False,
) -> None:
    """Print one line of JSON for each step."""
    from podctl.runs.supervisor.supervisor import Supervisor

    with Supervisor(_run_or_latest(run)) as supervisor:
        found = supervisor.metrics(supervisor.update())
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
    from podctl.runs.monitor.profiling import capture
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views import console

    record = _run_or_latest(run)
    chosen = choose_workers(workers, record.latest.workers)
    folder = (output or Path(f"{record.key}-profile-{time.strftime('%y%m%d-%H%M%S')}")).expanduser()
    with Supervisor(record) as supervisor:
        capture(supervisor.watcher, chosen, steps, folder)
    console.say(f"Traced {steps} step{'s' * (steps > 1)} into {folder}.")
    console.say("Open that folder with XProf or TensorBoard, or its perfetto_trace.json.gz with Perfetto.")


def report(
    run: OptionalRun = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: RUN.html.")
    ] = None,
) -> None:
    """Write one HTML page with a run's figures, plots and restarts."""
    from podctl.runs.records.kept_scores import with_kept_scores
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views import console
    from podctl.views.report import report_page

    with Supervisor(_run_or_latest(run)) as supervisor:
        snapshot = with_kept_scores(supervisor.update(), supervisor.run)
        with closing(supervisor.metrics(snapshot)) as found:
            page = report_page(supervisor.run, snapshot, list(map(json.loads, found.rows())))
    path = (output or Path(f"{supervisor.run.key}.html")).expanduser()
    path.write_text(page, encoding="utf-8")
    console.say(f"Wrote {path}.")


def runs(as_json: AsJson = False) -> None:
    """List the runs that were launched from this machine, or opened on it by their folders."""
    from podctl.runs.supervisor.survey import list_runs
    from podctl.views import console
    from podctl.views.lists import runs_view

    found = list_runs(_SECONDS_FOR_PODS)
    if as_json:
        console.print_json([{**snapshot.model_dump(), "started": started} for started, snapshot in found])
    elif found:
        console.show(runs_view(found))
    else:
        console.say("There are no runs yet. Start one with `podctl launch --pod local llama`.")


def _run_or_latest(name: str | None) -> "Run":
    from podctl.runs.records.record import latest_run
    from podctl.runs.supervisor.importing import open_run
    from podctl.views import console

    if name is not None:
        return open_run(name)
    run = latest_run()
    console.note(f"Showing {run.key}, the latest run.")
    return run
