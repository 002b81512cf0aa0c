"""The progress of one of `trainer.operations`. It goes to standard error, so that `--json` stays clean."""

import time
from collections.abc import Mapping

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from podctl.deploy.progress import READY
from podctl.views import console

_SECONDS_BETWEEN_LINES = 5


class ToolDisplay:
    """A `ToolProgress`: lines while the environment is set up, and then a bar."""

    def __init__(self) -> None:
        self._last_line = float("-inf")
        self._last_state = ""
        self._first_advance: float | None = None
        columns = (BarColumn(), DownloadColumn(binary_units=True), TextColumn("{task.description}"))
        self._bar = Progress(*columns, TimeRemainingColumn(), console=console.err, transient=True)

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
        if not console.err.is_terminal:
            if self._first_advance is None:
                self._first_advance = time.monotonic()
            if time.monotonic() - self._first_advance > _SECONDS_BETWEEN_LINES:  # Short work needs no line.
                self.activity(
                    0, f"{done / max(total, 1):.0%} of {total / 2**20:,.1f} MiB, {documents}".rstrip(", ")
                )
            return
        if not self._bar.task_ids:
            self._bar.add_task("", completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=documents)

    def close(self) -> None:
        if self._bar.task_ids:
            self._bar.stop()
