"""A lease that lets only one watcher or resume act on a run at a time.

On one machine it is a file lock. Between machines it is a lease file beside the checkpoints.
"""

import contextlib
import hashlib
import json
import secrets
import socket
import time
import uuid
from typing import IO

from podctl.home import home
from podctl.remote.worker.system import disk
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from trainer.spec.errors import FinalError, RequestError, UserError, WorkError
from trainer.spec.storage.lease import LeaseFile
from trainer.spec.storage.record_folder import LEASE
from trainer.spec.stored import parse_versioned

_VERSION = 1
_SECONDS_BETWEEN_RENEWALS = 10
_SECONDS_TO_LAPSE = 45
_SECONDS_OF_TRUST = 25  # how long a renewal is relied on; the rest is a margin for calls under way


class LeaseLost(WorkError):
    pass


class Lease:
    def __init__(self, run: Run) -> None:
        self._run = run
        machine = f"{socket.gethostname()} {uuid.getnode()} {home()}"
        self._holder = hashlib.sha256(machine.encode()).hexdigest()[:16]
        self._lock: IO[str] | None = None
        self._file: LeaseFile | None = None

    def take(self, folder: RunFolder | None) -> bool:
        """Try once, without waiting. Call it repeatedly to take over from a holder that has died."""
        self._lock = disk.lock(self._run.folder / "acting.lock")
        if folder is None:
            self._file = None
        try:
            is_taken = self._lock is not None and (folder is None or self._take_file(folder))
        except (RequestError, PermissionError):
            is_taken, self._file = True, None  # A control node need not be allowed to write where workers do.
        except (UserError, OSError):
            self._unlock()
            raise
        if not is_taken:
            self._unlock()
        return is_taken

    def check(self) -> None:
        """Call this before each action. A laptop that has slept may no longer be the holder."""
        if self._file and not self._file.renew(unless_within=_SECONDS_OF_TRUST):
            raise LeaseLost(f"Another watcher has taken over {self._run.key}.")

    def release(self) -> None:
        if self._file:
            self._file.release(_encode(None))
        self._file = None
        self._unlock()

    def _take_file(self, folder: RunFolder) -> bool:
        file = self._file = self._file or LeaseFile(
            folder.store,
            LEASE,
            lambda: _encode(self._holder),
            renew_every=_SECONDS_BETWEEN_RENEWALS,
            lapse_after=_SECONDS_TO_LAPSE,
        )
        holder, written_at = _parse(file.read(), folder)
        # This process has the lock, so a holder on this machine is known to be dead.
        return (holder in (None, self._holder) or file.has_lapsed(written_at)) and file.take()

    def _unlock(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None


def seems_held(folder: RunFolder) -> bool:
    """The answer relies on this machine's clock, so it is only for display."""
    with contextlib.suppress(FinalError):  # This podctl cannot tell who holds a lease of a later version.
        holder, written_at = _parse(folder.store.read(LEASE), folder)
        return bool(holder) and time.time() - written_at < _SECONDS_TO_LAPSE
    return False


def _encode(holder: str | None) -> bytes:
    fields = {"version": _VERSION, "holder": holder, "time": time.time(), "nonce": secrets.token_hex(8)}
    return json.dumps(fields).encode()


def _parse(content: bytes | None, folder: RunFolder) -> tuple[str | None, float]:
    match parse_versioned(content, _VERSION, f"{folder.place}/{LEASE}"):
        case {"holder": str(holder), "time": int() | float() as written_at}:
            return holder, written_at
    return None, 0
