"""This worker's machine: its name, hardware and free space, and the lock that gives it to one run.

Nothing here opens the accelerator. Several workers may share one home.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING

from . import disk

if TYPE_CHECKING:
    from ..protocol.state import Vitals

_GOOGLE = "0x1ae0"
_TPU_FAMILIES = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}
_V2_OR_V3 = "0x0027"
_V2_SUBSYSTEM = "0x004e"
_FULL_BYTES = 1 << 16


def ssh_endpoint() -> list[str]:
    """Return the address and port at which SSH connected. Behind NAT, that address is the internal one."""
    return os.environ.get("SSH_CONNECTION", "").split()[2:] or [socket.gethostname(), "22"]


def name() -> str:
    return os.environ.get("PODCTL_MACHINE") or f"{socket.gethostname()}-{ssh_endpoint()[1]}"


def reserve(run: str) -> IO[str] | None:
    """Hold the worker until the returned file is closed. Return None if the worker is busy."""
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


def system_root() -> Path:
    """Return the folder that has the machine's /dev, /sys and /tmp. A container may mount them elsewhere."""
    return Path(os.environ.get("PODCTL_SYSTEM_ROOT") or "/")


def find_local_tpus() -> tuple[str | None, int]:
    return find_tpus(system_root() / "sys/bus/pci/devices")


def find_tpus(pci_devices: Path) -> tuple[str | None, int]:
    family, slots = None, set()
    for device in pci_devices.glob("*"):
        if read_setting(device / "vendor") != _GOOGLE:
            continue
        device_family = _TPU_FAMILIES.get(read_setting(device / "device"))
        if read_setting(device / "device") == _V2_OR_V3:
            device_family = "v2" if read_setting(device / "subsystem_device") == _V2_SUBSYSTEM else "v3"
        if device_family:
            family = device_family
            slots.add(device.name.rpartition(".")[0])  # One chip may show several PCI functions.
    return family, len(slots)


def tpu_worker_number() -> int | None:
    """Return the VM's index in its slice, which is its JAX process ID, if its host name ends in that.

    Only names that the Cloud TPU API gave do. An instance group may number its VMs from 1 and in any order.
    """
    name = read_setting(system_root() / "proc/sys/kernel/hostname")
    match = re.match(r"(?:t1v-)?n-[0-9a-f]+-w-(\d+)(\.|$)", name)
    return int(match[1]) if match else None


def read_setting(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def count_gpus() -> int:
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, len([name for name in visible.split(",") if name]))


def find_pythons(versions: list[str]) -> dict[str, str]:
    running = f"{sys.version_info[0]}.{sys.version_info[1]}"
    if running in versions:
        return {running: sys.executable}
    import shutil
    import subprocess  # Transfers import this module too, and need neither.

    paths = {version: shutil.which(f"python{version}") for version in versions}
    # Version managers leave stubs on the path for Pythons that are not enabled.
    return {
        version: path
        for version, path in paths.items()
        if path
        and subprocess.run([path, "-V"], capture_output=True, stdin=subprocess.DEVNULL).returncode == 0
    }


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
