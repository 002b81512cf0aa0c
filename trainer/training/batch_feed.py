"""Take batches from the input without being held up by it, or losing a step to its faults."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

from trainer.data.stream.batch import HostBatch

_POLL_SECONDS = 0.1
# Until a wait is worth a save. It doubles, so that a merely slow input does not bring one at each step.
_FIRST_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 10, 60


class BatchFeed:
    def __init__(self, batches: Iterator[HostBatch], is_interrupted: Callable[[], bool]) -> None:
        self._batches, self._is_interrupted = batches, is_interrupted
        self._asked, self._is_asked = threading.Semaphore(0), False
        self._answers: queue.SimpleQueue[HostBatch | Exception] = queue.SimpleQueue()
        self._timeout = _FIRST_TIMEOUT_SECONDS
        self.fault: Exception | None = None
        threading.Thread(target=self._answer, name="batch-feed", daemon=True).start()

    def take_soon(self) -> HostBatch | None:
        """None after a fault, a signal or a long wait. The batch is then still the next to be taken."""
        batch = self.take(self._timeout)
        if batch is None:
            self._timeout = min(2 * self._timeout, _MAX_TIMEOUT_SECONDS)
        return batch

    def take(self, seconds: float = float("inf")) -> HostBatch | None:
        if not (self._is_asked or self.fault):
            self._is_asked = True
            self._asked.release()
        deadline = time.monotonic() + seconds
        while self.fault is None:
            with contextlib.suppress(queue.Empty):
                answer, self._is_asked = self._answers.get(timeout=_POLL_SECONDS), False
                if not isinstance(answer, Exception):
                    return answer
                self.fault = answer
            if self._is_interrupted() or time.monotonic() > deadline:
                break
        return None

    def _answer(self) -> None:
        while self._asked.acquire():
            try:
                self._answers.put(next(self._batches))
            except Exception as fault:  # The loop raises it, once every host has saved.
                self._answers.put(fault)
