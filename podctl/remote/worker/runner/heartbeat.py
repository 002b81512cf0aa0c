"""The runner's end of the trainer's heartbeat. The other end is `trainer.runtime.heartbeat`."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from typing import TypedDict

from ..system.clock import Clock

# A worker's own time is a mean over at least this much, because single steps are noisy.
_WINDOW_SECONDS, _WINDOW_STEPS = 15, 5


class Totals(TypedDict):
    steps: int
    seconds: float
    own_seconds: float


class TrainerBeat(TypedDict, total=False):
    count: int  # of its changes of activity
    activity: str
    is_waiting: bool
    step: int
    device_memory: tuple[int, int] | None
    totals: Totals


class Heartbeat:
    """Through a pipe, so that a full or slow disk does not look like a frozen trainer."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._clock = Clock()
        self._heard_at, self._rest = self._clock.now(), b""
        self._totals: collections.deque[Totals] = collections.deque()
        self.latest: TrainerBeat = {}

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
        first, last = self._totals[0], self._totals[-1]
        steps, seconds = last["steps"] - first["steps"], last["seconds"] - first["seconds"]
        own = last["own_seconds"] - first["own_seconds"]
        return seconds / steps, min(own, seconds) / steps if self._is_full(first) else None

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)

    def _slide(self, totals: Totals) -> None:
        if not self._totals or totals["steps"] > self._totals[-1]["steps"]:
            self._totals.append(totals)
        while len(self._totals) > 2 and self._is_full(self._totals[1]):
            self._totals.popleft()

    def _is_full(self, first: Totals) -> bool:
        last = self._totals[-1]
        return (
            last["steps"] - first["steps"] >= _WINDOW_STEPS
            and last["seconds"] - first["seconds"] >= _WINDOW_SECONDS
        )
