"""How the agent asks a runner to stop: through a named pipe, which needs no room on the disk."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from ..system import disk

_PIPE = "stop.pipe"
_FILE = "stop.json"  # for a runner of an earlier release, and a file system that has no pipes


def request_stop(folder: Path, seconds: float) -> None:
    request = json.dumps({"seconds": seconds}).encode()
    try:
        pipe = os.open(folder / _PIPE, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        if disk.is_locked(folder / "runner.lock"):
            disk.write_atomically(folder / _FILE, request)
        return
    with open(pipe, "wb") as file:
        file.write(request + b"\n")


class StopRequests:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pipe = folder, None
        with contextlib.suppress(OSError):
            os.mkfifo(folder / _PIPE, 0o600)
            self._pipe = os.open(folder / _PIPE, os.O_RDWR | os.O_NONBLOCK)

    def take(self) -> list[float]:
        """For each new one, the seconds that the program has to save."""
        lines, taken = [], self._folder / "stop.taken"
        with contextlib.suppress(BlockingIOError):
            lines += [] if self._pipe is None else os.read(self._pipe, 1 << 16).splitlines()
        with contextlib.suppress(OSError):
            (self._folder / _FILE).rename(taken)  # first, so that a second request is not removed unread
            lines.append(taken.read_bytes())
            taken.unlink()
        seconds = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                seconds.append(float(json.loads(line)["seconds"]))
        return seconds
