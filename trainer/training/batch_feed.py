"""Read batches ahead in a thread, so that a slow or failing input cannot keep the loop from saving."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from trainer.data.stream.batch import HostBatch

_POLL_SECONDS = 0.1
# The loop saves if it waits this long. The timeout doubles, so a slow input does not cause a save every step.
_FIRST_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 10, 60
_BATCHES_AHEAD = 4


class BatchFeed:
    def __init__(
        self,
        first: HostBatch | None,
        later: Iterator[HostBatch],
        count: int,
        is_interrupted: Callable[[], bool],
    ) -> None:
        """Read at most `count` batches in all, so that an error beyond them does not matter."""
        self._batches, self._is_interrupted = deque([first] if first else []), is_interrupted
        self._free_slots, self._changed = threading.Semaphore(_BATCHES_AHEAD - 1), threading.Event()
        self._timeout, self._waited_seconds = _FIRST_TIMEOUT_SECONDS, 0.0
        self._has_ended = False
        self.fault: Exception | None = None  # the error that reading the next batch raised
        threading.Thread(target=self._read, args=(later, count - 1), name="batch-feed", daemon=True).start()

    def peek(self, index: int) -> HostBatch | None:
        """Return a batch, or None if it has not arrived. The next batch has index 0."""
        return self._batches[index] if index < len(self._batches) else None

    def pop(self) -> HostBatch:
        self._free_slots.release()
        return self._batches.popleft()

    def wait_with_backoff(self, index: int) -> None:
        if self.wait_for(index, self._timeout) is None:
            self._timeout = min(2 * self._timeout, _MAX_TIMEOUT_SECONDS)

    def wait_for(self, index: int, seconds: float = float("inf")) -> HostBatch | None:
        """Wait for a batch. Return None after an error, a signal or the timeout."""
        began = time.monotonic()
        while self.peek(index) is None and not self._has_ended:
            self._changed.wait(_POLL_SECONDS)
            self._changed.clear()
            if self._is_interrupted() or time.monotonic() > began + seconds:
                break
        self._waited_seconds += time.monotonic() - began
        return self.peek(index)

    def take_waited_seconds(self) -> float:
        seconds, self._waited_seconds = self._waited_seconds, 0.0
        return seconds

    def _read(self, batches: Iterator[HostBatch], count: int) -> None:
        try:
            for _ in range(count):
                self._free_slots.acquire()
                self._batches.append(next(batches))
                self._changed.set()
        except Exception as fault:  # The loop raises it, once every host has saved.
            self.fault = fault
        self._has_ended = True
        self._changed.set()
