"""Start the accelerators, clean up after libtpu, and read their errors.

The trainer imports this module before it may import JAX.
"""

import contextlib
import os
import re
import resource
from pathlib import Path
from typing import Any

from trainer.spec.errors import WorkError, counted

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}

_UNITS = {"": 1, "B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_NEEDED = re.compile(r"(?:required for [\w ]+ \(|Used |Allocation \(size=)([\d.]+)([BKMGT]?)")


def choose_platform(platform: str | None) -> None:
    """Call this before JAX starts. A named platform then raises its own error instead of falling back."""
    import jax

    allow_locked_memory()
    if platform:
        jax.config.update("jax_platforms", _JAX_PLATFORMS[platform])


def find_devices(platform: str | None, expected: int | None) -> list[Any]:
    import jax

    try:
        devices = jax.devices()
    except RuntimeError as error:
        reason = str(error).partition(" (set JAX_PLATFORMS")[0]
        raise WorkError(
            f"JAX finds no {(platform or 'usable').upper()} device: {reason}", hint=hint_for(reason)
        ) from None
    if platform and devices[0].platform != platform:
        raise WorkError(
            f"JAX finds no {platform.upper()} device, only {devices[0].platform.upper()}s.",
            hint=hint_for(""),
        )
    if expected and len(devices) != expected:
        raise WorkError(
            f"JAX finds {counted(len(devices), 'device')}, and the pod should have {expected}.",
            hint="Check that the pod lists all of its workers, and that each sees all of its devices.",
        )
    return devices


def allow_locked_memory() -> None:
    """libtpu pins host memory for transfers."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def hint_for(reason: str) -> str:
    """Suggest what to do about a TPU that did not start."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if "mmap" in reason and limit != resource.RLIM_INFINITY:
        return (
            f"libtpu could not pin memory, of which this process may lock {limit >> 10:,} KiB (`ulimit -l`). "
            "`podctl doctor` says how to raise that."
        )
    return "Check that nothing else holds the accelerator. To train on CPUs on purpose, pass --platform cpu."


def remove_own_lock() -> None:
    """Remove libtpu's lock file. libtpu does that in an exit handler, which `os._exit` skips."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            target = descriptor.readlink()
            fdinfo = Path("/proc/self/fdinfo", descriptor.name)
            # libtpu keeps the file open even when another process has the lock.
            if target.name == "libtpu_lockfile" and "\nlock:" in fdinfo.read_text():
                os.unlink(target)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("RESOURCE_EXHAUSTED: ")[:300]


def is_out_of_device_memory(error: BaseException) -> bool:
    """Match only HBM. A kernel that overflows the chip's small memories is our bug, not the recipe's."""
    return str(error).startswith("RESOURCE_EXHAUSTED") and "hbm" in first_line(error).lower()


def needed_bytes(error: BaseException) -> int | None:
    match = _NEEDED.search(first_line(error))
    return round(float(match[1]) * _UNITS[match[2]]) if match else None
