"""Write `state.json`, which is all that the control node reads at a refresh. See `docs/formats.md`."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path

from ..protocol.state import VERSION, RunnerState
from ..system import disk, machine, processes

_RESERVE_BYTES = 1 << 18


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._folder, self._began = folder, time.time()
        self._runner = os.getpid(), processes.start_time(os.getpid())
        # The final state overwrites this file in place, so that it can be written on a full disk.
        self._reserve = folder / "reserve"
        with contextlib.suppress(OSError):
            disk.write_atomically(self._reserve, os.urandom(_RESERVE_BYTES))

    def begin(self) -> None:
        """Restart the run's clock, so that it does not count the wait in the queue."""
        self._began = time.time()

    def send_heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._folder / "runner.lock")

    def write(self, fields: RunnerState) -> None:
        now = time.time()
        header: RunnerState = {
            "version": VERSION,
            "time": now,
            "seconds": 0 if fields.get("is_waiting") else now - self._began,
            "runner": self._runner,
        }
        with contextlib.suppress(OSError):  # A full disk must not crash the runner.
            os.utime(self._folder / "runner.lock", (now, now))  # the runner's own heartbeat
            state: RunnerState = {**header, "vitals": machine.measure(self._folder), **fields}
            content, path = json.dumps(state).encode(), self._folder / "state.json"
            if fields["verdict"] and self._reserve.exists():
                with contextlib.suppress(OSError), self._reserve.open("r+b") as file:
                    file.write(content)
                    file.truncate()
                    self._reserve.replace(path)
                self._reserve.unlink(missing_ok=True)
            disk.write_atomically(path, content)
