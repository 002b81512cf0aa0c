"""The worker's end of `rm`, `gc`, `checkpoints` and `pod delete`. Only what podctl wrote is ever removed."""

from __future__ import annotations

import contextlib
import json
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
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        claim = json.loads(Path(os.path.expanduser(path)).read_bytes())
        if claim["version"] > 1:
            raise Refusal(f"{path} was written by a newer podctl.", "Upgrade podctl.")
        return claim["run"]
    return None


@implements(calls.remove_files)
def remove_files(folder: str, names: list[str]) -> None:
    disk.remove_files(Path(os.path.expanduser(folder)), names)


@implements(calls.remove_run)
def remove_run(folder: str, is_dry: bool) -> Removal | None:
    path = disk.root() / "runs" / folder
    if any(map(disk.is_locked, path.glob("attempt-*/worker-*/runner.lock"))):
        raise Refusal("a runner of that run is still there.", "Stop the run first.")
    run = outputs.RunOnWorker(path)
    notes = (outputs.RECIPE, outputs.PROGRAM) if run.may_have_written_to_home() else ()
    return _remove_own(path, run.staged(), is_dry, notes)


@implements(calls.remove_unused)
def remove_unused(keeping: list[str], only: list[str] | None, is_dry: bool) -> list[Removal]:
    # A run of an earlier release, and an operation, hold no lock.
    in_processes = "".join(
        processes.read(pid, name) for pid in processes.all_pids() for name in ("cmdline", "environ")
    )
    in_processes += "".join(pod_queue.kept_rescue_command() or ()) if machine.reserved_by() else ""
    removed = []
    for path in _candidates(keeping):
        if path.name in in_processes or (only is not None and str(path) not in only):
            continue
        if held := disk.lock(disk.use_lock(path)):
            with held:
                removed.append(
                    _remove_bundle(path, is_dry)
                    if _BUNDLE.fullmatch(path.name)
                    else _remove_whole(path, is_dry)
                )
    return list(filter(None, removed))


def _candidates(keeping: list[str]) -> Iterator[Path]:
    for parent, pattern in (
        (disk.root() / "bundles", _BUNDLE),
        (disk.cache() / "environments", _ENVIRONMENT),
    ):
        for path in sorted(parent.glob("*")):
            if pattern.fullmatch(path.name) and not (
                path.is_symlink() or any(each in path.name for each in keeping)
            ):
                yield path


def _remove_bundle(path: Path, is_dry: bool) -> Removal | None:
    return _remove_own(path, outputs.staged_files(path), is_dry)


def _remove_own(path: Path, staged: set[str], is_dry: bool, keeping: tuple[str, ...] = ()) -> Removal | None:
    sizes = disk.files_below(path, with_links=True)
    kept = [name for name in sizes if outputs.is_podctls_own(name) and os.path.basename(name) in keeping]
    sizes = {name: size for name, size in sizes.items() if name not in kept}
    own = [name for name in sizes if name in staged or outputs.is_podctls_own(name)]
    if own and not is_dry:
        disk.remove_files(path, own)
        if len(own) == len(sizes):
            disk.remove_empty_folders(path)
    size = sum(sizes[name] for name in own)
    return Removal(path=str(path), size=size, others=len(sizes) - len(own)) if sizes else None


def _remove_whole(environment: Path, is_dry: bool) -> Removal:
    size = sum(disk.files_below(environment).values())
    if not is_dry:
        with contextlib.suppress(FileNotFoundError):
            (environment / "complete").unlink()  # first, so that what a fault leaves is never used
        shutil.rmtree(environment)
    return Removal(path=str(environment), size=size, others=0)
