"""The worker's end of `rm`, `gc`, `checkpoints` and `pod delete`. Only what podctl wrote is ever removed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Iterator

from ..files import outputs
from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.errors import Refusal
from ..protocol.facts import Removal, RunOutputs
from ..system import disk, machine, pod_queue, processes

_CLAIM_VERSION = 1
_BUNDLE = re.compile(r"[0-9a-f]{16}")
_ENVIRONMENT = re.compile(r"(own|(base|train|gpu|tpu)(\+\w+)*-3\.\d+)-[0-9a-f]{12}-\w+")


is_on_own_disk = implements(calls.is_on_own_disk)(outputs.is_on_own_disk)


@implements(calls.list_outputs)
def list_outputs(worker: int, workers: int) -> list[RunOutputs]:
    return outputs.list_outputs(worker, workers)


@implements(calls.rescue_outputs)
def rescue_outputs(command: list[str], worker: int, workers: int) -> dict[str, str]:
    return outputs.rescue(command, worker, workers)


@implements(calls.list_files)
def list_files(folder: str) -> dict[str, int]:
    return disk.files_below(Path(os.path.expanduser(folder)))


@implements(calls.claimed_by)
def claimed_by(path: str) -> str | None:
    return disk.read_versioned(Path(os.path.expanduser(path)), _CLAIM_VERSION).get("run")


@implements(calls.remove_files)
def remove_files(folder: str, names: list[str]) -> None:
    disk.remove_files(Path(os.path.expanduser(folder)), names)


@implements(calls.remove_run)
def remove_run(folder: str, is_dry: bool) -> Removal | None:
    path = disk.root() / "runs" / folder
    if any(map(disk.is_locked, path.glob("attempt-*/worker-*/runner.lock"))):
        raise Refusal("a runner of that run is still there.", "Stop the run first.")
    run = outputs.RunOnWorker(path)
    run.refuse_later_version()
    keeping = (outputs.RECIPE, outputs.PROGRAM) if run.may_have_written_to_home() else ()
    return _remove_podctl_files(path, run.deployed(), is_dry, keeping)


@implements(calls.remove_unused)
def remove_unused(keeping: list[str], only: list[str] | None, is_dry: bool) -> list[Removal]:
    # Operations, and runs of earlier releases, hold no lock, so look for their folders in live processes.
    in_processes = "".join(
        processes.read(pid, name) for pid in processes.all_pids() for name in ("cmdline", "environ")
    )
    in_processes += "".join(pod_queue.stored_rescue_command() or ()) if machine.reserved_by() else ""
    removed = []
    for path in _candidates(keeping):
        if path.name in in_processes or (only is not None and str(path) not in only):
            continue
        if held := disk.lock(disk.use_lock(path)):
            with held:
                if _BUNDLE.fullmatch(path.name):
                    removed.append(_remove_podctl_files(path, outputs.deployed_files(path), is_dry))
                else:
                    removed.append(_remove_environment(path, is_dry))
    return list(filter(None, removed))


def _candidates(keeping: list[str]) -> Iterator[Path]:
    for parent, pattern in (
        (disk.root() / "bundles", _BUNDLE),
        (disk.cache() / "environments", _ENVIRONMENT),
    ):
        for path in sorted(parent.glob("*")):
            if pattern.fullmatch(path.name) and not (
                path.is_symlink() or any(part in path.name for part in keeping)
            ):
                yield path


def _remove_podctl_files(
    path: Path, deployed: set[str], is_dry: bool, keeping: tuple[str, ...] = ()
) -> Removal | None:
    sizes = disk.files_below(path, with_links=True)
    kept = [name for name in sizes if outputs.is_podctl_file(name) and os.path.basename(name) in keeping]
    sizes = {name: size for name, size in sizes.items() if name not in kept}
    removable = [name for name in sizes if name in deployed or outputs.is_podctl_file(name)]
    if removable and not is_dry:
        disk.remove_files(path, removable)
        if len(removable) == len(sizes):
            disk.remove_empty_folders(path)
    size = sum(sizes[name] for name in removable)
    return Removal(path=str(path), size=size, others=len(sizes) - len(removable)) if sizes else None


def _remove_environment(environment: Path, is_dry: bool) -> Removal:
    size = sum(disk.files_below(environment).values())
    if not is_dry:
        with contextlib.suppress(FileNotFoundError):
            (environment / "complete").unlink()  # This goes first, so that a half-removed one is never used.
        shutil.rmtree(environment)
    return Removal(path=str(environment), size=size, others=0)
