"""The calls that every launch makes about a worker's hardware, folders and environments.

Building an environment is in `installing`, which is slow to import.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import time
from pathlib import Path

from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.errors import TRANSIENT_STATUSES, Refusal
from ..protocol.facts import WorkerFacts
from ..system import disk
from ..system.machine import count_gpus, find_local_tpus, find_pythons, tpu_worker_number

_SECONDS_FOR_METADATA = 20


@implements(calls.describe)
def describe(python_versions: list[str]) -> WorkerFacts:
    if fault := disk.home_fault():
        raise fault
    if not os.path.exists(disk.cache()) and (fault := disk.unwritable_cache()):
        raise fault
    disk.cache().mkdir(parents=True, exist_ok=True)
    family, chips = find_local_tpus()
    return {
        "tpu_family": family,
        "tpu_chips": chips,
        "tpu_worker": tpu_worker_number() if chips else None,
        "gpus": count_gpus(),
        "pythons": find_pythons(python_versions),
        "free_bytes": min(shutil.disk_usage(folder).free for folder in (disk.root(), disk.cache())),
    }


@implements(calls.tpu_worker_in_metadata)
def tpu_worker_in_metadata(server: str) -> int | None:
    from ..runner.cloud_vm import FAULTS, read_metadata  # urllib is slow to import

    deadline = time.monotonic() + _SECONDS_FOR_METADATA
    while True:
        try:
            return int(read_metadata(server, "attributes/agent-worker-number"))
        except FAULTS as fault:
            # Treating a transient error as "no such attribute" would number the processes wrongly.
            if isinstance(fault, ValueError) or getattr(fault, "code", 503) not in TRANSIENT_STATUSES:
                return None
            if time.monotonic() > deadline:
                raise Refusal(
                    f"its metadata server does not answer: {fault}.", "Try again in a while."
                ) from None
        time.sleep(0.5)


@implements(calls.why_it_may_not_delete)
def why_it_may_not_delete(permission: str, test_url: str, pod_url: str, server: str) -> str | None:
    from ..runner import cloud_vm  # urllib is slow to import

    return cloud_vm.why_it_may_not_delete(permission, test_url, pod_url, server)


@implements(calls.has_match)
def has_match(pattern: str) -> bool:
    return next(glob.iglob(pattern, recursive=True), None) is not None


@implements(calls.has_checkpoints)
def has_checkpoints(folder: str) -> bool:
    path = Path(folder).expanduser()
    return path.is_dir() and any(entry.name.isdigit() for entry in path.iterdir())


@implements(calls.leave_marker)
def leave_marker(path: str) -> None:
    marker = Path(path).expanduser()
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        raise Refusal(
            f"cannot write to the checkpoint folder {marker.parent}: {error.strerror}.",
            "Check its permissions, or choose another with --storage.",
        ) from None


@implements(calls.sees_marker)
def sees_marker(path: str) -> bool:
    marker = Path(path).expanduser()
    with contextlib.suppress(OSError):
        os.listdir(marker.parent)  # This makes an NFS client refresh its cache.
    return os.path.exists(marker)


@implements(calls.remove_marker)
def remove_marker(path: str) -> None:
    Path(path).expanduser().unlink()


def environment_folder(name: str) -> Path:
    return disk.cache() / "environments" / f"{name}-{os.uname().machine}"


@implements(calls.find_environment)
def find_environment(name: str) -> str | None:
    if fault := disk.noexec_cache():
        raise fault
    disk.mark_in_use(environment_folder(name))
    python = environment_folder(name) / "bin" / "python"
    return str(python) if (environment_folder(name) / "complete").exists() and python.exists() else None


@implements(calls.set_variables)
def set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


@implements(calls.output_of)
def output_of(command: list[str], variables: dict[str, str]) -> str:
    import subprocess

    done = subprocess.run(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise Refusal(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}.")
    return done.stdout
