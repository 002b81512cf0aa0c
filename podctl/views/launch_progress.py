"""The progress of a launch: live on a terminal, and plain lines anywhere else."""

import datetime
import threading
import time

from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table

from podctl.remote.ranges import fold_workers
from podctl.views import console
from podctl.views.text import plain

_SECONDS_BETWEEN_LINES = 5


class LaunchDisplay:
    """A `Progress`."""

    def __init__(self) -> None:
        self._activities: dict[int, str] = {}
        self._awaited: tuple[str, float] | None = None  # and since when
        self._lock = threading.RLock()
        self._last_line = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = Live(get_renderable=self._render, console=console.out, transient=True)

    def say(self, line: str) -> None:
        with self._lock:
            self._activities.clear()
            self._awaited = None
        console.say(line)

    def waiting(self, subject: str, state: str) -> None:
        """Each change leaves a line, and a terminal also shows how long the state has lasted."""
        line = f"{subject}: {state}"
        if self._awaited is None or self._awaited[0] != line:
            self.say(f"{time.strftime('%H:%M:%S')} {line}")
            self._awaited = line, time.monotonic()
        if console.out.is_terminal:
            self._live.start()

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
        if awaited := self._awaited:
            waited = datetime.timedelta(seconds=int(time.monotonic() - awaited[1]))
            grid.add_row(self._spinner, plain(f"{awaited[0]}, for {waited}"))
        for line in fold_workers(self._activities.copy()):
            grid.add_row(self._spinner, plain(line))
        return grid
