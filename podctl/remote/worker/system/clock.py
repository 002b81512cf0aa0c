"""A monotonic clock that leaves out the time during which this process was paused."""

from __future__ import annotations

import time

_LONGEST_TICK_SECONDS = 1.0


class Clock:
    """Skips long gaps between reads, so that a runner that was itself paused does not time out others.

    It must be read at least twice a second.
    """

    def __init__(self) -> None:
        self._read_at, self._seconds = time.monotonic(), 0.0

    def now(self) -> float:
        read_at = time.monotonic()
        self._seconds += min(read_at - self._read_at, _LONGEST_TICK_SECONDS)
        self._read_at = read_at
        return self._seconds
