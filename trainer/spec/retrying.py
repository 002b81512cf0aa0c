"""Wait out a server's passing faults, with exponential backoff and jitter.

tenacity would save no code, since most of this is the choice of which errors to retry. Its jitter also draws
from the global `random`, which is seeded for users' transforms.
"""

import contextlib
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from trainer.spec.errors import summary
from trainer.spec.events import EventWriter, runner_folder
from trainer.spec.faults import is_passing

T = TypeVar("T")
# The least wait that a fault asks for, in seconds, or None if trying again cannot help.
PauseFor = Callable[[Exception], float | None]

RETRY_SECONDS = 900
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0

_log = logging.getLogger(__name__)
_jitter = random.Random()  # The global one is seeded for transforms.


def pause_if_passing(fault: Exception) -> float | None:
    return 0 if is_passing(fault) else None


def with_retries(
    action: Callable[[], T],
    subject: str,
    pause_for: PauseFor = pause_if_passing,
    *,
    seconds: float | None = None,
) -> T:
    """Raises the last fault once it is final, or once `seconds` have gone by (default: 15 minutes)."""
    backoff = Backoff(subject, pause_for, seconds)
    while True:
        try:
            return action()
        except Exception as fault:
            if (pause := backoff.pause_after(fault)) is None:
                raise
        time.sleep(pause)


class Backoff:
    """The pauses between the tries of one call."""

    def __init__(
        self, subject: str, pause_for: PauseFor = pause_if_passing, seconds: float | None = None
    ) -> None:
        self._subject, self._pause_for, self._backoff = subject, pause_for, _FIRST_PAUSE
        self._deadline = time.monotonic() + (RETRY_SECONDS if seconds is None else seconds)

    def pause_after(self, fault: Exception) -> float | None:
        """How long to wait before the next try, or None to give up."""
        asked = self._pause_for(fault)
        if asked is None or time.monotonic() + asked > self._deadline:
            return None
        # Jitter, or all hosts of a pod would come back at the same moment.
        pause = asked + self._backoff * _jitter.uniform(0.5, 1)
        self._backoff = min(2 * self._backoff, _LONGEST_PAUSE)
        _log.warning("%s: %s; trying again in %.1f s", self._subject, summary(fault).rstrip("."), pause)
        if folder := runner_folder():  # The runner would otherwise take a long pause for a hang.
            with contextlib.suppress(OSError):
                EventWriter(folder / "events.jsonl").emit("retry", seconds=pause, reason=summary(fault))
        return pause
