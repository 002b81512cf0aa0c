"""Retry a server's transient faults, with exponential backoff and jitter."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from trainer.runtime.heartbeat import runner_folder
from trainer.spec.errors import summary
from trainer.spec.events import EventWriter

T = TypeVar("T")

RETRY_SECONDS = 900
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0

_log = logging.getLogger(__name__)
_jitter = random.Random()  # The global one is seeded for transforms.


def with_retries(action: Callable[[], T], subject: str, pause_for: Callable[[Exception], float | None]) -> T:
    """`pause_for` gives the least wait that a fault asks for, or None if trying again cannot help."""
    deadline, backoff = time.monotonic() + RETRY_SECONDS, _FIRST_PAUSE
    while True:
        try:
            return action()
        except Exception as fault:
            asked = pause_for(fault)
            if asked is None or time.monotonic() + asked > deadline:
                raise
            # Jitter, or all hosts of a pod would come back at the same moment.
            pause = asked + backoff * _jitter.uniform(0.5, 1)
            _log.warning("%s: %s; trying again in %.1f s", subject, summary(fault), pause)
            if folder := runner_folder():  # which would otherwise take a long pause for a hang
                EventWriter(folder / "events.jsonl").emit("retry", seconds=pause, reason=summary(fault))
        time.sleep(pause)
        backoff = min(2 * backoff, _LONGEST_PAUSE)
