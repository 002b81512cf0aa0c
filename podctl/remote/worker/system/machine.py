"""This worker's machine: its name, hardware and free space, and the lock that gives it to one run.

Nothing here opens the accelerator. Several workers may share one home.
"""

from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import IO

from . import disk


def ssh_endpoint() -> list[str]:
    """The address and port at which this worker took the connection. Behind NAT, that is its internal one."""
    return os.environ.get("SSH_CONNECTION", "").split()[2:] or [socket.gethostname(), "22"]


def name() -> str:
    return os.environ.get("PODCTL_MACHINE") or f"{socket.gethostname()}-{ssh_endpoint()[1]}"


def reserve(run: str) -> IO[str] | None:
    """Until the result is closed. None if the worker is busy."""
    held = disk.lock(_busy_lock())
    if held:
        held.truncate(0)
        held.write(run)
        held.flush()
    return held


def reserved_by() -> str | None:
    path = _busy_lock()
    return path.read_text(encoding="utf-8", errors="replace")[:100] if disk.is_locked(path) else None


def _busy_lock() -> Path:
    return disk.root() / "locks" / name()
