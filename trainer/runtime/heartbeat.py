"""Tell the runner that this process is alive, what it is doing, and how long its part of a step takes."""

import contextlib
import faulthandler
import json
import os
import random
import signal
import threading
import time
from collections.abc import Iterator

from trainer.spec.events import runner_folder

_SECONDS_BETWEEN_BEATS = 0.5
_MEAN_SLEEP_SECONDS = 0.1
_LATE_SECONDS = 0.008  # Python alone may keep a thread waiting for 5 ms.
_IN_A_STEP = ("input", "step")


def enable_stack_dumps() -> None:
    """Dump every thread's stack when the runner signals. That works even while Python is blocked."""
    if folder := runner_folder():
        (folder / "stacks").mkdir(exist_ok=True)
        path = folder / "stacks" / str(os.getpid())
        faulthandler.register(signal.SIGURG, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))


class Heartbeat:
    """This sends nothing if there is no `pipe`."""

    def __init__(self, pipe: int | None = None) -> None:
        self._pipe = pipe
        self._status = (0, "loading", False)  # one tuple, so that the thread never sees half of a change
        self._totals = (0, 0.0, 0.0)
        self._delayed_seconds = 0.0
        self.step = 0
        self.device_memory: tuple[int, int] | None = None
        if pipe is not None:
            os.set_blocking(pipe, False)
            os.set_inheritable(pipe, False)
            threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    @classmethod
    def from_environment(cls) -> "Heartbeat":
        pipe = os.environ.pop("PODCTL_HEARTBEAT_FD", None)
        return cls(int(pipe) if pipe else None)

    def begin(self, activity: str, *, is_waiting: bool = False) -> None:
        """`is_waiting` means that it waits for other workers, so a stall is probably not its fault."""
        self._status = (self._status[0] + 1, activity, is_waiting)
        if activity not in _IN_A_STEP:  # Such work may block the heartbeat thread for a long time.
            self._send()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        activity = self._status[1]
        self.begin(activity, is_waiting=True)
        yield
        self.begin(activity)

    def count_step(self, seconds: float, own_seconds: float) -> None:
        steps, total, own_total = self._totals
        self._totals = (steps + 1, total + seconds, own_total + own_seconds)

    def _beat(self) -> None:
        """Send beats, and measure how long this process is kept from running by how late random sleeps end.

        That delay counts as this worker's own time, since the others wait while it is throttled, paused or
        swapping.
        """
        rng, sent = random.Random(), 0.0
        while True:
            pause = min(rng.expovariate(1 / _MEAN_SLEEP_SECONDS), _SECONDS_BETWEEN_BEATS)
            before, was_in_a_step = time.monotonic(), self._status[1] in _IN_A_STEP
            time.sleep(pause)
            now = time.monotonic()
            if now - before > pause + _LATE_SECONDS and was_in_a_step and self._status[1] in _IN_A_STEP:
                self._delayed_seconds += now - before
            if now - sent > _SECONDS_BETWEEN_BEATS:
                sent = now
                self._send()

    def _send(self) -> None:
        if self._pipe is None:
            return
        (count, activity, is_waiting), (steps, seconds, own_total) = self._status, self._totals
        beat = {
            "count": count,
            "activity": activity,
            "is_waiting": is_waiting,
            "step": self.step,
            "device_memory": self.device_memory,
            "totals": {"steps": steps, "seconds": seconds, "own_seconds": own_total + self._delayed_seconds},
        }
        with contextlib.suppress(OSError):
            os.write(self._pipe, json.dumps(beat).encode() + b"\n")
