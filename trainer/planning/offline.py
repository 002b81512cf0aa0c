"""Set this process up to compile for a TPU that it lacks, within limits on memory and time."""

import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.spec.accelerators import Accelerator
from trainer.spec.errors import UserError, WorkError

# Without these variables, libtpu would ask the cloud's metadata server what it is running on, write logs to
# /tmp, and lock out a second process. The accelerator named here is never used.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_PLATFORMS": "cpu",
}


def keep_offline() -> None:
    """Replace this machine's JAX variables, which a pod would not have. Call this before importing JAX."""
    for name in [name for name in os.environ if name.startswith(("JAX_", "XLA_", "TPU_", "MEGASCALE_"))]:
        del os.environ[name]
    os.environ.update(_OFFLINE)


def abstract_devices(accelerator: Accelerator, slices: int = 1) -> list[Any]:
    from jax.experimental import topologies

    family, grid = accelerator.family, accelerator.topology
    assert grid
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    if family.units_per_chip > family.devices_per_chip:
        options["chip_config_name"] = "megacore"  # A chip's two cores are one device.
    if accelerator.hosts == 1:
        options["chips_per_host_bounds"] = (*map(int, grid.split("x")), 1)[:3]
    name = "v5" if family.name == "v5p" else family.name
    return topologies.get_topology_desc(f"{name}:{grid}", "tpu", **options).devices


_SHARE_OF_FREE_MEMORY = 0.9
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_INSTEAD = "or compile on a worker with --pod, or pass --quick for an estimate."


def enforce_limits(seconds: float, max_bytes: int | None, give_up: Callable[[UserError], None]) -> None:
    """`give_up` is called from another thread, since a compile cannot be interrupted. It must not return."""
    limit = max_bytes or int(_SHARE_OF_FREE_MEMORY * _free_bytes())
    deadline, parent = time.monotonic() + seconds, os.getppid()

    def monitor() -> None:
        while os.getppid() == parent:
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT > limit:
                message = f"The compile ran out of host memory: it passed {limit / 2**30:.3g} GiB."
                give_up(WorkError(message, hint=f"Raise --max-memory or free some, {_INSTEAD}"))
            if time.monotonic() > deadline:
                message = f"The compile ran out of time: it passed {seconds:g} s."
                give_up(WorkError(message, hint=f"Raise --timeout, {_INSTEAD}"))
            time.sleep(0.1)
        os._exit(1)  # The parent process is gone, so nobody needs the result.

    threading.Thread(target=monitor, daemon=True).start()


def _free_bytes() -> int:
    """Return the free memory, or the container's limit if that is lower. Only Linux tells either."""
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([int(fields["MemAvailable:"]) << 10, *map(int, filter(str.isdigit, limits))])
