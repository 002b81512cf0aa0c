"""This machine's processes, as /proc tells of them. Any of them may end while it is being read."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

_STATE, _PARENT, _SESSION, _THREADS, _START_TIME = 0, 1, 3, 17, 19


class Place(NamedTuple):
    parent: int
    group: int
    session: int


def command_for(module: str, *arguments: str) -> list[str]:
    """Runs the `main` of one of the worker package's modules, such as `runner.main`."""
    return [sys.executable, "-I", "-X", "utf8", str(Path(__file__).parents[2]), module, *arguments]


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if os.path.isdir("/proc") else []


def read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""


def _fields(pid: int) -> list[str]:
    """Those after the name, which may hold anything. Empty for a process that has ended."""
    fields = read(pid, "stat").rpartition(")")[2].split()
    # Its first thread may be gone while others still hold its devices.
    return fields if fields and (fields[_STATE] != "Z" or int(fields[_THREADS]) > 1) else []


def table() -> dict[int, Place]:
    found = {pid: _fields(pid)[_PARENT : _SESSION + 1] for pid in all_pids()}
    return {pid: Place(*map(int, fields)) for pid, fields in found.items() if fields}


def is_stopped(pid: int) -> bool:
    return _fields(pid)[:1] == ["T"]


def start_time(pid: int) -> int | None:
    """With the pid, it names one process for good."""
    fields = _fields(pid)
    return int(fields[_START_TIME]) if fields else None


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Each descriptor and its path. Another user's are hidden."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield descriptor, os.readlink(f"/proc/{pid}/fd/{descriptor}")
