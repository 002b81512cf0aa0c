"""The right to act on a run, which one watcher or resume has at a time.

On one machine a lock decides. Between machines it is a file beside the checkpoints, which is written only
if it has not changed. Its holder renews it, and another takes over after seeing it stay the same.
"""

import contextlib
import hashlib
import json
import secrets
import socket
import threading
import time
import uuid
from typing import IO, Any

from podctl.home import home
from podctl.remote.worker.system import disk
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from trainer.spec.errors import RequestError, UserError, WorkError, refuse_newer
from trainer.spec.storage.record_folder import LEASE

_VERSION = 1
_SECONDS_BETWEEN_RENEWALS = 10
_SECONDS_TO_LAPSE = 45
_SECONDS_BEYOND_ANY_CLOCK = 600  # so that a resume, which asks only once, gets past a long dead holder
_SECONDS_OF_TRUST = 25  # after a renewal; the rest is the margin for a call that is under way


class LeaseLost(WorkError):
    pass


class Lease:
    def __init__(self, run: Run) -> None:
        self._run = run
        machine = f"{socket.gethostname()} {uuid.getnode()} {home()}"
        self._holder = hashlib.sha256(machine.encode()).hexdigest()[:16]
        self._lock: IO[str] | None = None
        self._folder: RunFolder | None = None
        self._content: bytes | None = None  # as last seen or written
        self._since = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def take(self, folder: RunFolder | None) -> bool:
        """Does not wait. Call it again and again to take over from a holder that has died."""
        self._lock, self._folder = disk.lock(self._run.folder / "acting.lock"), folder
        try:
            is_taken = self._lock is not None and (folder is None or self._take_shared(folder))
        except (UserError, OSError) as error:
            # A control node need not be allowed to write where the workers do.
            is_taken, self._folder = True, None
            if not isinstance(error, RequestError | PermissionError):
                self._unlock()
                raise
        if not is_taken:
            self._unlock()
        return is_taken

    def check(self) -> None:
        """Call before each act. A laptop that has slept may no longer be the holder."""
        with self._renewing:
            if self._folder and not 0 <= time.time() - self._since < _SECONDS_OF_TRUST:
                self._renew()

    def release(self) -> None:
        self._released.set()
        with self._renewing, contextlib.suppress(UserError, OSError):
            if self._folder and self._lock:
                self._swap(None)
        self._unlock()

    def _take_shared(self, folder: RunFolder) -> bool:
        content = folder.store.read(LEASE)
        refuse_newer(content, _VERSION, f"{folder.place}/{LEASE}")
        if content != self._content:
            self._content, self._since = content, time.time()
        # With the lock in hand, a holder on this machine is known to be dead.
        is_free = _parse(content).get("holder") in (None, self._holder)
        is_old = time.time() - _parse(content).get("time", 0) > _SECONDS_BEYOND_ANY_CLOCK
        has_lapsed = is_old or time.time() - self._since > _SECONDS_TO_LAPSE
        if not (is_free or has_lapsed) or not self._swap(self._holder):
            return False
        self._released = threading.Event()
        threading.Thread(target=self._keep, args=(self._released,), daemon=True).start()
        return True

    def _keep(self, released: threading.Event) -> None:
        while not released.wait(_SECONDS_BETWEEN_RENEWALS):
            with self._renewing, contextlib.suppress(UserError, OSError):
                if not released.is_set():
                    self._renew()

    def _renew(self) -> None:
        if not self._swap(self._holder):
            self._since = 0
            raise LeaseLost(f"Another watcher has taken over {self._run.key}.")

    def _swap(self, holder: str | None) -> bool:
        assert self._folder is not None
        now = time.time()
        fields = {"version": _VERSION, "holder": holder, "time": now, "nonce": secrets.token_hex(8)}
        content = json.dumps(fields).encode()
        if is_written := self._folder.store.swap(LEASE, self._content, content):
            self._content, self._since = content, now
        return is_written

    def _unlock(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None


def seems_held(folder: RunFolder) -> bool:
    """By this machine's clock, and so only for showing."""
    lease = _parse(folder.store.read(LEASE))
    return bool(lease.get("holder")) and time.time() - lease.get("time", 0) < _SECONDS_TO_LAPSE


def _parse(content: bytes | None) -> dict[str, Any]:
    try:
        fields = json.loads(content or b"")
        return {"holder": fields["holder"], "time": float(fields["time"])}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
