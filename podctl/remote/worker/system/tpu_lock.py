"""libtpu's lock file. It is removed only on a clean exit, and a leftover one blocks other users."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path

from ..protocol.facts import TpuLock
from .machine import system_root

SECONDS_TO_RELEASE = 10  # A killed process first has its device memory unmapped.


def path() -> Path:
    return Path(os.path.realpath(system_root() / "tmp")) / "libtpu_lockfile"


def describe() -> TpuLock | None:
    try:
        owner = path().lstat().st_uid
    except FileNotFoundError:
        return None
    return {"path": str(path()), "is_ours": os.getuid() in (0, owner), "can_open": os.access(path(), os.W_OK)}


def clear(seconds: float = 0) -> None:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError), open(os.open(path(), os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
        while os.fstat(file.fileno()).st_uid == os.getuid():
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                if time.monotonic() >= deadline:
                    return
                time.sleep(0.05)
            else:
                if os.path.samestat(os.fstat(file.fileno()), path().lstat()):
                    path().unlink()
                return
