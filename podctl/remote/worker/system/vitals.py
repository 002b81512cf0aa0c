"""This machine's memory and disk."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..protocol.state import Vitals

_FULL_BYTES = 1 << 16


def free_bytes(folder: Path) -> int:
    facts = os.statvfs(folder)
    return facts.f_bavail * facts.f_frsize


def is_full(folder: Path) -> bool:
    return free_bytes(folder) < _FULL_BYTES


def measure(folder: Path) -> Vitals:
    vitals: Vitals = {"disk_free_bytes": free_bytes(folder)}
    with contextlib.suppress(OSError, KeyError):  # macOS has no /proc.
        rows = [line.split() for line in Path("/proc/meminfo").read_text().splitlines()]
        sizes = {row[0]: int(row[1]) << 10 for row in rows}
        vitals["host_memory_bytes"] = sizes["MemTotal:"] - sizes["MemAvailable:"]
        vitals["host_memory_limit_bytes"] = sizes["MemTotal:"]
    return vitals
