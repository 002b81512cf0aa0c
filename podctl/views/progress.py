"""Show the progress of a launch or an operation: live on a terminal, and as plain lines anywhere else."""

import datetime
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table

from podctl.deploy.progress import READY
from podctl.remote.ranges import fold_workers
from podctl.views import console
from podctl.views.console import plain
from podctl.views.transfer_progress import start_bar

if TYPE_CHECKING:  # This module loads slowly, and a launch draws no bar.
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5


class LaunchDisplay:
    """Show a launch's `Progress` on standard output, with a spinner for each distinct activity."""

    def __init__(self) -> None:
        self._activities: dict[int, str] = {}
        self._awaited: tuple[str, float] | None = None  # the line, and when it was first shown
        self._lock = threading.RLock()
        self._last_line = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = Live(get_renderable=self._render, console=console.out(), transient=True)

    def say(self, line: str) -> None:
        with self._lock:
            self._activities.clear()
            self._awaited = None
        console.say(line)

    def waiting(self, subject: str, state: str) -> None:
        """Print a line when the state changes. A terminal also shows how long the state has lasted."""
        line = f"{subject}: {state}"
        if self._awaited is None or self._awaited[0] != line:
            self.say(f"{time.strftime('%H:%M:%S')} {line}")
            self._awaited = line, time.monotonic()
        if console.out().is_terminal:
            self._live.start()

    def activity(self, worker: int, text: str) -> None:
        with self._lock:
            self._activities[worker] = text
            if console.out().is_terminal:
                self._live.start()
            elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                console.say("; ".join(fold_workers(self._activities)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def _render(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        if awaited := self._awaited:
            waited = datetime.timedelta(seconds=int(time.monotonic() - awaited[1]))
            grid.add_row(self._spinner, plain(f"{awaited[0]}, for {waited}"))
        for line in fold_workers(self._activities.copy()):
            grid.add_row(self._spinner, plain(line))
        return grid


class OperationDisplay:
    """Show an `OperationProgress` as lines and a bar on standard error, so that JSON output stays clean."""

    def __init__(self) -> None:
        self._last_line = float("-inf")
        self._last_state = ""
        self._first_advance: float | None = None
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, line: str) -> None:
        console.note(line)

    def waiting(self, subject: str, state: str) -> None:
        if state != self._last_state:
            self._last_state = state
            self.say(f"{subject}: {state}")

    def activity(self, worker: int, text: str) -> None:
        if text != READY and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(text)

    def advance(self, progress: Mapping[str, int]) -> None:
        done, total = progress["bytes"], progress["total_bytes"]
        documents = f"{progress['documents']:,} documents" if "documents" in progress else ""
        if not console.err().is_terminal:
            if self._first_advance is None:
                self._first_advance = time.monotonic()
            if time.monotonic() - self._first_advance > _SECONDS_BETWEEN_LINES:  # Short work needs no line.
                line = f"{done / max(total, 1):.0%} of {total / 2**20:,.1f} MiB, {documents}"
                self.activity(0, line.rstrip(", "))
            return
        self._bar = self._bar or start_bar(done, with_speed=False)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=documents)
