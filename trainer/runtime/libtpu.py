"""What libtpu needs of the process that loads it."""

import contextlib
import os
import resource
from pathlib import Path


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
    """libtpu does this in an exit handler, which `os._exit` passes over."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            target = descriptor.readlink()
            if target.name == "libtpu_lockfile" and _is_locked_through(descriptor.name):
                os.unlink(target)


def _is_locked_through(descriptor: str) -> bool:
    """libtpu leaves the file open also when another process has the lock."""
    return "\nlock:" in Path("/proc/self/fdinfo", descriptor).read_text()
