"""Time as this process has lived it."""

from __future__ import annotations

import time

_LONGEST_TICK_SECONDS = 1.0


class Clock:
    """Passes over what it did not see, so that a runner which was itself paused blames nobody for that.

    It must be read at least twice a second.
    """

    def __init__(self) -> None:
        self._read_at, self._seconds = time.monotonic(), 0.0

    def now(self) -> float:
        read_at = time.monotonic()
        self._seconds += min(read_at - self._read_at, _LONGEST_TICK_SECONDS)
        self._read_at = read_at
        return self._seconds
