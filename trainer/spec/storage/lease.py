"""A lease: a file in shared storage that gives one process at a time the right to do something.

Its holder rewrites it regularly, and another process takes it over after seeing it stay the same for a while.
So the machines' clocks need not agree. Every write succeeds only if the file has not changed since it was
read. The watcher's lease, the claim on a run's folder and `data prepare` each choose the file's content.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from trainer.spec.errors import UserError
from trainer.spec.storage.store import Store

_POLL_SECONDS = 1
_MAX_CLOCK_SKEW_SECONDS = 600


class LeaseFile:
    """To get the lease, call `read` until the content says that it is free or `has_lapsed`, and then `take`.

    `encode` gives the holder's content, which must differ at every call.
    """

    def __init__(
        self, store: Store, name: str, encode: Callable[[], bytes], *, renew_every: float, lapse_after: float
    ) -> None:
        self._store, self._name, self._encode = store, name, encode
        self._renew_every, self._lapse_after = renew_every, lapse_after
        self._seen: bytes | None = None
        self._seen_since = time.monotonic()
        self._waited_for: bytes | None = None
        # This holds the last successful write, and later ones that may have arrived but got no response.
        self._written: set[bytes] = set()
        self._renewed_at = -math.inf
        self._writing, self._stopped = threading.RLock(), threading.Event()

    def read(self) -> bytes | None:
        content = self._store.read(self._name)
        if content != self._seen:
            self._seen, self._seen_since = content, time.monotonic()
        return content

    def has_lapsed(self, written_at: float = math.inf) -> bool:
        """Return whether the holder that `read` last showed has stopped renewing.

        `written_at` is the time that the file states. It saves the wait for a holder that died long ago.
        """
        is_old = time.time() - written_at > _MAX_CLOCK_SKEW_SECONDS
        return is_old or time.monotonic() - self._seen_since > self._lapse_after

    def wait_for_lapse(self) -> bool:
        """Pause before the next `read`, or return False if the holder has renewed since the last pause."""
        if self._waited_for not in (None, self._seen):
            return False
        self._waited_for = self._seen
        time.sleep(_POLL_SECONDS)
        return True

    def take(self) -> bool:
        """Replace what `read` last returned, and start to renew it. Return False if the file has changed."""
        if not self._replace(self._seen):
            return False
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_renewing, args=(self._stopped,), name="lease", daemon=True).start()
        return True

    def renew(self, unless_within: float = 0) -> bool:
        """Renew the lease unless that was just done, and return whether this process still holds it."""
        with self._writing:
            # This is the wall clock, because the monotonic one stands still while a laptop sleeps.
            if 0 <= time.time() - self._renewed_at < unless_within:
                return True
            current = self._store.read(self._name)
            if current in self._written and self._replace(current):
                return True
            self._renewed_at = -math.inf
            return False

    def stop_renewing(self) -> None:
        self._stopped.set()

    def release(self, content: bytes | None) -> None:
        """Write `content`, or with None remove the file, unless another process has taken over."""
        self.stop_renewing()
        # If the storage cannot be reached, the lease lapses by itself.
        with self._writing, contextlib.suppress(UserError, OSError):
            written, self._written, self._renewed_at = self._written, set(), -math.inf
            if written and (current := self._store.read(self._name)) in written:
                if content is None:
                    self._store.remove(self._name)
                else:
                    self._store.swap(self._name, current, content)

    def _keep_renewing(self, stopped: threading.Event) -> None:
        while not stopped.wait(self._renew_every):
            with self._writing, contextlib.suppress(UserError, OSError):
                if not stopped.is_set():
                    self.renew()

    def _replace(self, expected: bytes | None) -> bool:
        with self._writing:
            began, content = time.time(), self._encode()
            self._written.add(content)
            if not self._store.swap(self._name, expected, content):
                return False
            self._written, self._renewed_at = {content}, began
            return True
