"""A worker's log. All output passes through the runner, so that it can rotate without losing a line."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..files.rotating import RotatingFile

PREFIX = "podctl: "
_TAIL_BYTES = 8192
_READ_BYTES = 1 << 16
_MAX_READS_AT_ONCE = 32  # This keeps a flood of output from blocking the runner.


class Log:
    def __init__(self, folder: Path) -> None:
        self._file = RotatingFile(folder / "log")
        self._end = self._file.end()
        self._tail, self._is_line_open = b"", False
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)

    def fileno(self) -> int:
        return self._reader

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_READS_AT_ONCE):
                data = os.read(self._reader, _READ_BYTES)
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                self._append(data)

    def say(self, text: str) -> None:
        self.drain()
        line = f"{PREFIX}{text}\n".encode(errors="replace")
        self._append(b"\n" + line if self._is_line_open else line)

    def forget_tail(self) -> None:
        self.drain()
        self._tail = b""

    def last_lines(self) -> list[str]:
        """Return the last lines from memory, because the disk may be full."""
        self.drain()
        lines = self._tail.decode(errors="replace").splitlines()
        return [line for line in lines if line.strip() and not line.startswith("[Gloo] Rank")][-20:]

    def _append(self, data: bytes) -> None:
        self._is_line_open = not data.endswith(b"\n")
        try:
            self._file.write(self._end, data)
            self._end += len(data)
        except OSError:
            self._end = self._file.end()
