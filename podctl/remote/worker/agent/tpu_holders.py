"""Find and end the processes that hold this worker's TPU or libtpu's lock."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import resource
import signal
import time
from pathlib import Path

from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.facts import FreeResult, TpuFacts, TpuHolder
from ..system import disk, processes, tpu_lock
from ..system.machine import find_local_tpus, system_root

_SECONDS_TO_END = 5


def find() -> list[TpuHolder]:
    devices, lock = _devices(), str(tpu_lock.path())
    held: dict[int, str] = {}
    for pid in processes.all_pids():
        for descriptor, path in processes.open_files(pid):
            if path in devices or (path == lock and _holds_file(processes.read(pid, f"fdinfo/{descriptor}"))):
                held[pid] = min(held.get(pid, path), path)
    if lock not in held.values():
        held = {**dict.fromkeys(_lockers(), lock), **held}
    described = (_describe(pid, path) for pid, path in sorted(held.items()))
    return [holder for holder in described if holder["started"] is not None]


@implements(calls.examine_tpu)
def examine_tpu() -> TpuFacts:
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    return {
        "tpu_chips": find_local_tpus()[1],
        "has_device_files": bool(_devices()),
        "holders": find(),
        "lock": tpu_lock.describe(),
        "max_locked_bytes": None if hard == resource.RLIM_INFINITY else hard,
    }


@implements(calls.free_accelerator)
def free_accelerator(listed: list[TpuHolder]) -> FreeResult:

    def remaining() -> list[int]:
        known = {(holder["pid"], holder["started"]) for holder in listed}
        return [holder["pid"] for holder in find() if (holder["pid"], holder["started"]) in known]

    before = remaining()
    for number in (signal.SIGTERM, signal.SIGKILL):  # JAX may ignore SIGTERM.
        signalled = False
        for pid in remaining():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
                signalled = True
        deadline = time.monotonic() + _SECONDS_TO_END
        while signalled and remaining() and time.monotonic() < deadline:
            time.sleep(0.1)
    cleared = False
    if not find():
        with contextlib.suppress(FileNotFoundError, PermissionError):
            tpu_lock.path().unlink()
            cleared = True
    return {"ended": sorted(set(before) - set(remaining())), "cleared": cleared}


clear_tpu_lock = implements(calls.clear_tpu_lock)(tpu_lock.clear)


def _devices() -> set[str]:
    folder = Path(os.path.realpath(system_root() / "dev"))
    # On a machine without a TPU, the VFIO devices belong to some other passed-through hardware.
    paths = [*folder.glob("accel[0-9]*"), *(folder.glob("vfio/[0-9]*") if find_local_tpus()[1] else ())]
    return set(map(str, paths))


def _holds_file(fdinfo: str) -> bool:
    """Return whether a descriptor is locked or writable. A process that only reads the file is no holder."""
    flags = re.search(r"^flags:\s*(\d+)", fdinfo, re.MULTILINE)
    return "\nlock:" in fdinfo or bool(flags and int(flags[1], 8) & (os.O_WRONLY | os.O_RDWR))


def _lockers() -> list[int]:
    """Return the pids that lock libtpu's file. Unlike /proc/PID/fd, /proc/locks shows other users too."""
    try:
        info, locks = tpu_lock.path().stat(), Path("/proc/locks").read_text()
    except OSError:
        return []
    file = f"{os.major(info.st_dev):02x}:{os.minor(info.st_dev):02x}:{info.st_ino}"
    return [int(pid) for pid in re.findall(rf"^\d+: \w.* (\d+) {file} ", locks, re.MULTILINE)]


def _describe(pid: int, path: str) -> TpuHolder:
    owner = re.search(r"^Uid:\s*(\d+)", processes.read(pid, "status"), re.MULTILINE)
    uid = int(owner[1]) if owner else 0
    # Leave out the arguments, which may hold other people's secrets.
    program, *arguments = processes.read(pid, "cmdline").split("\0")
    script = next((word for word in arguments[:2] if re.fullmatch(r"[\w./-]+\.(py|sh)", word)), "")
    return {
        "pid": pid,
        "started": processes.start_time(pid),
        "user": user_name(uid),
        "is_endable": os.getuid() in (0, uid),
        "command": f"{os.path.basename(program.partition(' ')[0])} {script}".strip(),
        "path": path,
        "run": _live_run(pid),
    }


def _live_run(pid: int) -> str | None:
    pattern = r"(?:^|\0)PODCTL_EVENTS=([^\0]*/([^/\0]+)-[0-9a-f]+/attempt-\d+/worker-\d+)/events\.jsonl"
    match = re.search(pattern, processes.read(pid, "environ"))
    return match[2] if match and disk.is_locked(Path(match[1], "runner.lock")) else None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
