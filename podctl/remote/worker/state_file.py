"""`state.json`: all that the control node reads at a refresh. See `docs/formats.md`."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from . import disk, processes, vitals

VERSION = 1
_RESERVE_BYTES = 1 << 18


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._folder, self._began = folder, time.time()
        self._runner = [os.getpid(), processes.start_time(os.getpid())]
        # Given up when the disk is full, so that the verdict which says so can still be written.
        self._reserve = folder / "reserve"
        with contextlib.suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def write(self, fields: dict[str, Any]) -> None:
        now = time.time()
        own = {"version": VERSION, "time": now, "seconds": now - self._began, "runner": self._runner}
        with contextlib.suppress(OSError):  # A full disk must not cost the others their verdict.
            os.utime(self._folder / "runner.lock", (now, now))  # the runner's own heartbeat
            state = {**own, "vitals": vitals.measure(self._folder), **fields}
            if fields["verdict"]:
                self._reserve.unlink(missing_ok=True)
            disk.write_atomically(self._folder / "state.json", json.dumps(state).encode())
