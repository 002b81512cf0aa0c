"""The runner's end of the trainer's heartbeat. The other end is `trainer/pulse.py`."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from typing import Any

from .clock import Clock

# A worker's own time is a mean over at least this much, because single steps are noisy.
_WINDOW_SECONDS, _WINDOW_STEPS = 15, 5


class Pulse:
    """Through a pipe, so that a full or slow disk does not look like a frozen trainer."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._clock = Clock()
        self._heard_at, self._rest = self._clock.now(), b""
        self._totals: collections.deque[dict[str, float]] = collections.deque()
        self.latest: dict[str, Any] = {}

    @property
    def silent_seconds(self) -> float:
        return self._clock.now() - self._heard_at

    def read(self) -> None:
        now = self._clock.now()
        with contextlib.suppress(BlockingIOError, ValueError):
            *lines, self._rest = (self._rest + os.read(self._reader, 1 << 16)).split(b"\n")
            if lines:
                self.latest, self._heard_at = json.loads(lines[-1]), now
                self._slide(self.latest["totals"])

    def step_times(self) -> tuple[float | None, float | None]:
        """The mean step, and this worker's own part of it once there are enough steps to tell."""
        if len(self._totals) < 2:
            return None, None
        steps, seconds, own = (
            self._totals[-1][name] - self._totals[0][name] for name in ("steps", "seconds", "own_seconds")
        )
        return seconds / steps, min(own, seconds) / steps if self._is_full(self._totals[0]) else None

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)

    def _slide(self, totals: dict[str, float]) -> None:
        if not self._totals or totals["steps"] > self._totals[-1]["steps"]:
            self._totals.append(totals)
        while len(self._totals) > 2 and self._is_full(self._totals[1]):
            self._totals.popleft()

    def _is_full(self, first: dict[str, float]) -> bool:
        last = self._totals[-1]
        return (
            last["steps"] - first["steps"] >= _WINDOW_STEPS
            and last["seconds"] - first["seconds"] >= _WINDOW_SECONDS
        )
