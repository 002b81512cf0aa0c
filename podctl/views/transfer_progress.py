"""One progress bar for a transfer to or from all workers, and a summary at its end."""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from podctl.remote.ranges import fold_workers
from podctl.remote.transfer.bundle import Delivery
from podctl.remote.worker.system.text import printable
from podctl.views import console
from trainer.spec.errors import counted

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5


class TransferDisplay:
    """Rich is imported only once there is progress to show, since an unchanged push has none."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._bytes: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._last_line = time.monotonic()
        self._bar: Progress | None = None

    def advance(self, worker: int, done: int, total: int) -> None:
        with self._lock:
            self._bytes[worker] = done, total
            done, total = map(sum, zip(*self._bytes.values(), strict=True))
            total = total * self._workers // len(self._bytes)  # Assume the same for workers yet to report.
            if sys.stderr.isatty() and total:
                bar = self._bar = self._bar or start_bar(with_speed=True)
                bar.update(bar.task_ids[0], completed=done, total=total)
            elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                print(f"{_size(done)} of {_size(total)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def conclude(
        self,
        deliveries: Mapping[int, Delivery],
        files: int | None = None,
        ignored: int = 0,
        private_keys: Sequence[str] = (),
    ) -> None:
        if not deliveries:
            return

        def outcome(delivery: Delivery) -> str:
            changed = counted(delivery.files_changed, "file")
            if files is not None:
                changed = f"{delivery.files_changed:,} of {counted(files, 'file')}"
            return f"{changed} changed, {_size(delivery.bytes_sent)} sent."

        for line in fold_workers({index: outcome(delivery) for index, delivery in deliveries.items()}):
            print(printable(line))
        if ignored:
            print(f"Left out by .gitignore: {ignored}. --all sends everything.")
        for path in private_keys:
            print(printable(f"Left out as a private key: {path}. Push it by name, or pass --all."))


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**17 else f"{count:,} bytes"


def start_bar(completed: int = 0, *, with_speed: bool) -> "Progress":
    """Start a bar of bytes on standard error. It shows either the speed or its task's description."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    detail = TransferSpeedColumn() if with_speed else "{task.description}"
    columns = (BarColumn(), DownloadColumn(binary_units=True), detail, TimeRemainingColumn())
    bar = Progress(*columns, console=console.err(), transient=True)
    bar.add_task("", completed=completed)
    bar.start()
    return bar
