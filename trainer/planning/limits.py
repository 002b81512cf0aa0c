"""End this process if a compile takes too much memory or time."""

import os
import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path

from trainer.spec.errors import UserError, WorkError

_SHARE_OF_FREE_MEMORY = 0.9
_INSTEAD = "or compile on a worker with --pod, or pass --quick for an estimate."


def enforce_limits(seconds: float, max_bytes: int | None, give_up: Callable[[UserError], None]) -> None:
    """`give_up` is called from another thread, since a compile cannot be interrupted. It must not return."""
    limit = max_bytes or int(_SHARE_OF_FREE_MEMORY * _free_bytes())
    deadline, parent = time.monotonic() + seconds, os.getppid()

    def monitor() -> None:
        while os.getppid() == parent:
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 > limit:
                message = f"The compile ran out of host memory: it passed {limit / 2**30:.3g} GiB."
                give_up(WorkError(message, hint=f"Raise --max-memory or free some, {_INSTEAD}"))
            if time.monotonic() > deadline:
                message = f"The compile ran out of time: it passed {seconds:g} s."
                give_up(WorkError(message, hint=f"Raise --timeout, {_INSTEAD}"))
            time.sleep(0.1)
        os._exit(1)  # The parent process is gone, so nobody needs the result.

    threading.Thread(target=monitor, daemon=True).start()


def _free_bytes() -> int:
    """Return the free memory, or the container's limit if that is lower. libtpu runs only on Linux."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([int(fields["MemAvailable:"]) << 10, *map(int, filter(str.isdigit, limits))])
