"""Follow a run's dashboard or logs. The display is live on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator

from rich.live import Live

from podctl.remote.commands.results import STDOUT
from podctl.remote.ranges import name_workers
from podctl.runs.jobs.catalog import job_of
from podctl.runs.monitor.logs import LONGEST_LINE, LogReader, fold_errors
from podctl.runs.records.record import LOG
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor.supervisor import Supervisor
from podctl.views import console
from podctl.views.console import plain
from podctl.views.dashboard import Dashboard, restart_line
from podctl.views.lines import LinePrinter, Screen
from podctl.views.status import remarks, status_line

Poll = Callable[[], Snapshot]

_FAST_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.5, 1
_SECONDS_BETWEEN_LINES = 5


def follow(poll: Poll) -> Snapshot:
    """Show the run until it ends."""
    if console.out().is_terminal:
        with Live(console=console.out(), auto_refresh=False) as live:
            for snapshot in _snapshots(poll):
                # Once the run has ended, the caller prints the cause in full.
                live.update(Dashboard(snapshot, with_cause=not snapshot.has_ended), refresh=True)
        return snapshot
    last_states, last_line, last_text = None, 0.0, ""
    printed: set[str] = set()
    for snapshot in _snapshots(poll):
        restarts = [f"Restarted: {restart_line(restart)}" for restart in snapshot.restart_causes]
        for remark in restarts + remarks(snapshot):
            if remark not in printed:
                printed.add(remark)
                console.say(remark)
        phases = [(worker.state, worker.phase) for worker in snapshot.workers]
        states = snapshot.state, snapshot.stragglers, phases
        is_due = snapshot.state == "running" and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        text = status_line(snapshot)
        if is_due or (states != last_states and text != last_text):
            last_line, last_text = time.monotonic(), text
            console.say(text)
        last_states = states
    return snapshot


def show_attempts(supervisor: Supervisor) -> Callable[[Poll], Snapshot]:
    """Return a function that shows one attempt until it ends, as a dashboard or as logs."""
    attempt = supervisor.run.latest
    if attempt.queue or supervisor.run.staged_as:  # Several runs may be followed in turn, so name this one.
        console.say(f"Following {supervisor.run.key}.")
    if job_of(attempt).has_dashboard:
        return follow
    reader = LogReader(range(attempt.workers), attempt.number)
    return lambda poll: print_logs(supervisor, reader, poll, to_the_end=True)


def print_logs(supervisor: Supervisor, reader: LogReader, poll: Poll, *, to_the_end: bool) -> Snapshot:
    screen, last_problem = Screen(), None
    lines = {worker: LinePrinter(screen, STDOUT, f"[{worker}] ", LONGEST_LINE) for worker in reader.workers}
    sys.stdout.flush()
    try:
        while True:
            snapshot = poll()
            is_last = snapshot.has_ended or not to_the_end
            problem = supervisor.copy_files(LOG, reader.workers)
            if problem and problem != last_problem:
                with screen.lock:
                    screen.erase_bars()
                    console.note(f"These logs may be incomplete: {problem}")
            last_problem = problem
            for worker, data in reader.new_output(supervisor.run, is_last_call=is_last):
                lines[worker].feed(data)
            if is_last:
                return snapshot
            time.sleep(_FAST_POLL_SECONDS)
    finally:
        for printer in lines.values():
            printer.close()


def print_errors(supervisor: Supervisor, reader: LogReader) -> None:
    supervisor.update()
    if problem := supervisor.copy_files(LOG, reader.workers):
        console.note(f"These logs may be incomplete: {problem}")
    folds = fold_errors(reader.remaining_lines(supervisor.run))
    for fold in folds:
        workers = set(fold.workers)
        times = f", {len(fold.workers)} times in all" if len(fold.workers) > len(workers) else ""
        console.show(plain(f"--- {name_workers(workers)}{times}", "bold"))
        console.say("\n".join(fold.lines))
    if not folds:
        console.note("The logs hold no errors.")


def _snapshots(poll: Poll) -> Iterator[Snapshot]:
    while not (snapshot := poll()).has_ended:
        yield snapshot
        is_steady = snapshot.state == "running" and (snapshot.eta_seconds or 0) > _SECONDS_BETWEEN_LINES
        time.sleep(_SLOW_POLL_SECONDS if is_steady else _FAST_POLL_SECONDS)
    yield snapshot
