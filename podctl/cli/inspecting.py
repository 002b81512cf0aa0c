"""The commands that inspect runs: `status`, `logs`, `metrics`, `runs` and `profile`."""

import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.options import AsJson, OptionalRun, Workers, choose_workers
from podctl.views import console
from trainer.spec.errors import RequestError, counted

if TYPE_CHECKING:
    from podctl.runs.records.record import Run
    from podctl.runs.records.snapshot import Snapshot

_POD_TIMEOUT_SECONDS = 3  # This lets `runs` answer within five seconds.


def status(run: OptionalRun = None, as_json: AsJson = False) -> None:
    """Show a dashboard of a run and its workers.

    It is live on a terminal, and one snapshot elsewhere. `goodput` is the share of the time that went into
    steps that were kept, and `saved` is the newest checkpoint's step.

    For each worker, `own` is the time that it spends on a step outside the collectives, `input` its wait for
    data, `device` and `host` its memory, `disk` its free space, and `beat` the age of its last heartbeat.

    A `!` marks a worker that is at fault, slow, silent or unreachable, has under 1 GiB of disk, or has used
    95% of its memory. A worker is slow when its own time, averaged over 15 s, exceeds the median by a quarter
    of a step. A slow chip under a healthy host does not show here: use `profile` or `bench`.

    Examples:
        podctl status first
    """
    from podctl.runs.records.presence import first_preparation
    from podctl.runs.supervisor.importing import is_group
    from podctl.runs.supervisor.scores import with_kept_scores
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.runs.supervisor.survey import snapshots_of
    from podctl.views.dashboard import Dashboard
    from podctl.views.following import follow
    from podctl.views.lists import runs_view

    if run and is_group(run):
        if as_json:
            console.print_json(status_as_json(run))
        else:
            rows = snapshots_of(runs_or_latest(run))
            console.show(runs_view([(record.attempts[0].started, snapshot) for record, snapshot in rows]))
        return
    supervisor: Supervisor | None = None

    def poll() -> "Snapshot":
        nonlocal supervisor
        if supervisor is None and run and (preparation := first_preparation(run)):
            return preparation
        supervisor = supervisor or stack.enter_context(Supervisor(runs_or_latest(run)[0], uses_keeper=True))
        return with_kept_scores(supervisor.update(), supervisor.run)

    with ExitStack() as stack:
        snapshot = poll()
        if as_json:
            console.print_json(snapshot.model_dump())
            return
        if console.out().is_terminal and not snapshot.has_ended:
            try:
                snapshot = follow(poll)
            except KeyboardInterrupt:
                return
        else:
            console.show(Dashboard(snapshot, with_cause=False))
    for line in filter(None, (snapshot.cause, snapshot.hint)):
        console.say(line)


def status_as_json(name: str) -> Any:
    """Return one object for a run, and a list for a sweep or a recipe's stages."""
    from podctl.runs.supervisor.importing import is_group
    from podctl.runs.supervisor.survey import snapshots_of

    statuses = [snapshot.model_dump() for _, snapshot in snapshots_of(runs_or_latest(name))]
    return statuses if is_group(name) else statuses[0]


def logs(
    run: OptionalRun = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    workers: Workers = None,
    errors: Annotated[
        bool,
        typer.Option("--errors", help="Print only errors, warnings and stack traces, and equal ones once."),
    ] = False,
) -> None:
    """Print the workers' logs.

    Each line starts with its worker's number, and control characters are escaped. A worker keeps the last 56
    to 64 MiB of each launch or resume. Logs and metrics are copied here when you read them, and in full when
    a command sees the run end.

    Examples:
        podctl logs first --errors
        podctl logs -f --workers 0
    """
    from podctl.runs.monitor.logs import LogReader
    from podctl.runs.supervisor.supervisor import Supervisor
    from podctl.views.following import print_errors, print_logs

    if errors and follow:
        raise RequestError("--errors folds what has been logged so far, and so cannot follow.")
    records = runs_or_latest(run)
    for record in records:
        if len(records) > 1:
            print(f"=== {record.key} ===", flush=True)
        reader = LogReader(choose_workers(workers, max(attempt.workers for attempt in record.attempts)))
        with Supervisor(record) as supervisor:
            if errors:
                print_errors(supervisor, reader)
            else:
                print_logs(supervisor, reader, supervisor.update, to_the_end=follow)


def metrics(
    run: OptionalRun = None,
    replaced: Annotated[
        bool,
        typer.Option("--replaced", help="Print only the earlier results of steps that a restart repeated."),
    ] = False,
) -> None:
    """Print one line of JSON for each step.

    A step that was repeated after a restart appears once, with its latest result.

    Examples:
        podctl metrics first
    """
    from podctl.runs.supervisor.supervisor import Supervisor

    for record in runs_or_latest(run):
        with Supervisor(record) as supervisor:
            history = supervisor.metrics(supervisor.update())
        rows = history.replaced_rows() if replaced else history.rows()
        if run and run in (record.sweep, record.staged_as):
            rows = (b'{"run":"%s",%s' % (record.key.encode(), row[1:]) for row in rows)
        # Reopen standard output, so that it is buffered even if $PYTHONUNBUFFERED is set.
        with closing(history), open(sys.stdout.fileno(), "wb", 1 << 16, closefd=False) as output:
            output.writelines(rows)


def profile(
    run: OptionalRun = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Trace this many steps.")] = 3,
    workers: Annotated[str, typer.Option("--workers", metavar="0,2-3", help="Trace these workers.")] = "0",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="Copy the traces here. Default: RUN-profile-TIME."
        ),
    ] = None,
) -> None:
    """Capture a JAX trace of a run that is training.

    Open the folder with XProf, or its perfetto_trace.json.gz with Perfetto. The other workers wait while a
    trace is written.

    Examples:
        podctl profile first --steps 5
    """
    from podctl.runs.supervisor.profiling import capture
    from podctl.runs.supervisor.supervisor import Supervisor

    record = current_run(runs_or_latest(run))
    chosen = choose_workers(workers, record.latest.workers)
    folder = (output or Path(f"{record.key}-profile-{time.strftime('%y%m%d-%H%M%S')}")).expanduser()
    with Supervisor(record) as supervisor:
        capture(supervisor, chosen, steps, folder)
    console.say(f"Traced {counted(steps, 'step')} into {folder}.")
    console.say("Open that folder with XProf or TensorBoard, or its perfetto_trace.json.gz with Perfetto.")


def runs(as_json: AsJson = False) -> None:
    """List the runs that this machine knows.

    These were launched here, or opened here by their folders. A run whose pod does not answer within 3 s
    shows as stalled, with the figures last seen.

    Examples:
        podctl runs
    """
    from podctl.runs.supervisor.survey import list_runs
    from podctl.views.lists import runs_view

    rows = list_runs(_POD_TIMEOUT_SECONDS)
    if as_json:
        console.print_json([{**snapshot.model_dump(), "started": started} for started, snapshot in rows])
    elif rows:
        console.show(runs_view(rows))
    else:
        console.say("There are no runs yet. Start one with `podctl launch --pod local llama`.")


def runs_or_latest(name: str | None) -> "list[Run]":
    from podctl.runs.records.record import latest_run
    from podctl.runs.supervisor.importing import open_runs

    if name is not None:
        return open_runs([name])
    run = latest_run()
    console.note(f"Showing {run.key}, the latest run.")
    return [run]


def current_run(runs: "list[Run]") -> "Run":
    """Pick one of a sweep's runs: the one that is running, or else the last that started."""
    from podctl.runs.supervisor.survey import snapshots_of

    rows = snapshots_of(runs) if len(runs) > 1 else []
    started = sorted((row for row in rows if row[1].has_started), key=lambda row: not row[1].has_ended)
    return started[-1][0] if started else runs[0]
