"""Read this machine's processes from /proc. Any of them may end while it is being read."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

_STATE, _PARENT, _SESSION, _THREADS, _START_TIME = 0, 1, 3, 17, 19


class ProcessIds(NamedTuple):
    parent: int
    group: int
    session: int


def command_for(module: str, *arguments: str) -> list[str]:
    """Return a command that runs `main` in a module of the worker package, such as `runner.main`."""
    return [sys.executable, "-I", "-X", "utf8", str(Path(__file__).parents[2]), module, *arguments]


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if os.path.isdir("/proc") else []


def read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""


def _fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat that follow the name, or none if the process has ended."""
    fields = read(pid, "stat").rpartition(")")[2].split()
    # A zombie's other threads may still be alive and hold its devices.
    return fields if fields and (fields[_STATE] != "Z" or int(fields[_THREADS]) > 1) else []


def table() -> dict[int, ProcessIds]:
    ids = {pid: _fields(pid)[_PARENT : _SESSION + 1] for pid in all_pids()}
    return {pid: ProcessIds(*map(int, fields)) for pid, fields in ids.items() if fields}


def is_stopped(pid: int) -> bool:
    return _fields(pid)[:1] == ["T"]


def start_time(pid: int) -> int | None:
    """Return the start time, which identifies a process even after its pid is reused."""
    fields = _fields(pid)
    return int(fields[_START_TIME]) if fields else None


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Yield each descriptor and its path. Yield nothing for another user's process."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield descriptor, os.readlink(f"/proc/{pid}/fd/{descriptor}")
