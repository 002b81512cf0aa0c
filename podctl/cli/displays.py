"""Displays that change: live on a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Iterator

from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table

from podctl.cli import console
from podctl.remote.ranges import fold_workers
from podctl.runs.snapshot import Snapshot
from podctl.runs.watcher import Watcher
from podctl.views.status import status_line, status_view
from podctl.views.text import plain

POLL_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 5


class LaunchDisplay:
    """A `Progress`."""

    def __init__(self) -> None:
        self._activities: dict[int, str] = {}
        self._lock = threading.RLock()
        self._last_line = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = Live(get_renderable=self._render, console=console.out, transient=True)

    def say(self, line: str) -> None:
        with self._lock:
            self._activities.clear()
        console.say(line)

    def activity(self, worker: int, text: str) -> None:
        with self._lock:
            self._activities[worker] = text
            if console.out.is_terminal:
                self._live.start()
            elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                console.say("; ".join(fold_workers(self._activities)))

    def close(self) -> None:
        self._live.stop()

    def _render(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        for line in fold_workers(self._activities.copy()):
            grid.add_row(self._spinner, plain(line))
        return grid


def follow(watcher: Watcher) -> Snapshot:
    """Show the run until it ends."""
    if console.out.is_terminal:
        with Live(console=console.out, auto_refresh=False) as live:
            for snapshot in _snapshots(watcher):
                live.update(status_view(snapshot), refresh=True)
        return snapshot
    last_states, last_line = None, 0.0
    for snapshot in _snapshots(watcher):
        states = [(worker.state, worker.phase) for worker in snapshot.workers]
        is_due = snapshot.state == "running" and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if states != last_states or is_due:
            last_states, last_line = states, time.monotonic()
            console.say(status_line(snapshot))
    return snapshot


def _snapshots(watcher: Watcher) -> Iterator[Snapshot]:
    while not (snapshot := watcher.snapshot()).has_ended:
        yield snapshot
        time.sleep(POLL_SECONDS)
    yield snapshot
