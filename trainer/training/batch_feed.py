"""Keep the next few batches in view, without being held up by the input or losing a step to its faults."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from trainer.data.stream.batch import HostBatch

_POLL_SECONDS = 0.1
# Until a wait is worth a save. It doubles, so that a merely slow input does not bring one at each step.
_FIRST_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 10, 60
_BATCHES_IN_VIEW = 4


class BatchFeed:
    def __init__(
        self,
        first: HostBatch | None,
        later: Iterator[HostBatch],
        count: int,
        is_interrupted: Callable[[], bool],
    ) -> None:
        """What lies past `count` batches is not asked for, and so no fault there matters."""
        self._arrived, self._is_interrupted = deque([first] if first else []), is_interrupted
        self._room, self._news = threading.Semaphore(_BATCHES_IN_VIEW - 1), threading.Event()
        self._timeout, self._waited_seconds, self._has_ended = _FIRST_TIMEOUT_SECONDS, 0.0, False
        self.fault: Exception | None = None  # where the batch after those in view should be
        threading.Thread(target=self._read, args=(later, count - 1), name="batch-feed", daemon=True).start()

    def peek(self, index: int) -> HostBatch | None:
        """None if it has not arrived. The next batch has index 0."""
        return self._arrived[index] if index < len(self._arrived) else None

    def pop(self) -> HostBatch:
        self._room.release()
        return self._arrived.popleft()

    def wait_a_while_for(self, index: int) -> None:
        if self.wait_for(index, self._timeout) is None:
            self._timeout = min(2 * self._timeout, _MAX_TIMEOUT_SECONDS)

    def wait_for(self, index: int, seconds: float = float("inf")) -> HostBatch | None:
        """None after a fault, a signal or `seconds`."""
        began = time.monotonic()
        while self.peek(index) is None and not self._has_ended:
            self._news.wait(_POLL_SECONDS)
            self._news.clear()
            if self._is_interrupted() or time.monotonic() > began + seconds:
                break
        self._waited_seconds += time.monotonic() - began
        return self.peek(index)

    def take_waited_seconds(self) -> float:
        """Since the last call."""
        seconds, self._waited_seconds = self._waited_seconds, 0.0
        return seconds

    def _read(self, batches: Iterator[HostBatch], count: int) -> None:
        try:
            for _ in range(count):
                self._room.acquire()
                self._arrived.append(next(batches))
                self._news.set()
        except Exception as fault:  # The loop raises it, once every host has saved.
            self.fault = fault
        self._has_ended = True
        self._news.set()
