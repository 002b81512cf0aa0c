"""A runner is told to stop by a signal, or by the agent through a named pipe, which needs no disk space."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from pathlib import Path
from typing import Callable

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
        """Return the seconds that each new request gives the program to save."""
        lines, taken = [], self._folder / "stop.taken"
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                lines = os.read(self._pipe, 1 << 16).splitlines()
        with contextlib.suppress(OSError):
            (self._folder / _FILE).rename(taken)  # This keeps a second request from being removed unread.
            lines.append(taken.read_bytes())
            taken.unlink()
        seconds = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                seconds.append(float(json.loads(line)["seconds"]))
        return seconds


class Signals:
    """A pipe that becomes readable on SIGTERM or SIGCHLD. A process can have only one."""

    def __init__(self, on_sigterm: Callable[[], None]) -> None:
        self._reader, writer = os.pipe()
        for end in (self._reader, writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, lambda *_: on_sigterm())
        # At shutdown systemd follows its SIGTERM with a SIGHUP, to every process of the login session.
        # Everything that the runner starts ignores it too, as under `nohup`, and so has time to save.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only handled signals reach the pipe.

    def fileno(self) -> int:
        return self._reader

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader, 1 << 16)
