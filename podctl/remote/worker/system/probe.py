"""Facts about this worker, gathered without opening its accelerator."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

_GOOGLE = "0x1ae0"
_TPU_FAMILIES = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "tpu7x"}
_V2_OR_V3 = "0x0027"
_V2_SUBSYSTEM = "0x004e"


def system_root() -> Path:
    """Where the machine's /dev, /sys and /tmp are. A container may have them mounted elsewhere."""
    return Path(os.environ.get("PODCTL_SYSTEM_ROOT") or "/")


def find_own_tpus() -> tuple[str | None, int]:
    return find_tpus(system_root() / "sys/bus/pci/devices")


def find_tpus(pci_devices: Path) -> tuple[str | None, int]:
    family, slots = None, set()
    for device in pci_devices.glob("*"):
        if read_setting(device / "vendor") != _GOOGLE:
            continue
        found = _TPU_FAMILIES.get(read_setting(device / "device"))
        if read_setting(device / "device") == _V2_OR_V3:
            found = "v2" if read_setting(device / "subsystem_device") == _V2_SUBSYSTEM else "v3"
        if found:
            family = found
            slots.add(device.name.rpartition(".")[0])  # One chip may show several PCI functions.
    return family, len(slots)


def tpu_worker_number() -> int | None:
    """A name that the Cloud TPU API gave ends in the VM's place in the slice, which is its JAX process id.

    Any other name says nothing: a group may call its VMs `-w-001` and so on, from 1 and in any order.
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
    own = f"{sys.version_info[0]}.{sys.version_info[1]}"
    if own in versions:
        return {own: sys.executable}
    import shutil
    import subprocess  # Transfers import this module too, and need neither.

    paths = {version: shutil.which(f"python{version}") for version in versions}
    # Version managers leave stubs on the path for Pythons that are not switched on.
    return {
        version: path
        for version, path in paths.items()
        if path
        and subprocess.run([path, "-V"], capture_output=True, stdin=subprocess.DEVNULL).returncode == 0
    }
