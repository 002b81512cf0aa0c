"""Copy to storage what runs have only on this worker, before the pod is deleted or may be preempted.

This module lists the files. `trainer.uploader.rescue` copies them, since a bucket needs libraries.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Callable

from ..protocol.errors import Refusal
from ..protocol.facts import RunOutputs
from ..system import disk
from . import records, removal
from .outputs import COPIED, RunOnWorker, files_at, is_on_own_disk, runs_on_worker, written_in_home
from .secrets import is_secret_file

_SECONDS_BETWEEN_LOOKS = 0.5


def list_outputs(worker: int, workers: int, only: str | None = None) -> list[RunOutputs]:
    """For every run, or the one whose folder has this name. Files that were copied before are left out."""
    runs = [run for run in runs_on_worker() if only in (None, run.folder.name)]
    return [_outputs_of(run, worker, workers) for run in runs]


def rescue(
    command: list[str],
    worker: int,
    workers: int,
    only: str | None = None,
    meanwhile: Callable[[], object] = bool,
) -> dict[str, str]:
    """Returns where each run's files went, if it had any. `meanwhile` is called often, and may raise."""
    runs = list_outputs(worker, workers, only)
    signatures = [{path: _signature(path) for path in run["files"].values()} for run in runs]
    answer = _run(command, json.dumps(runs), meanwhile)
    for run, copied in zip(runs, signatures):
        if copied:
            note = disk.root() / "runs" / f"{run['name']}-{run['id']}" / COPIED
            before = records.load(str(note)).get("digests", {})
            records.save(str(note), {"digests": {**before, **copied}})
    return json.loads(answer)


def _run(command: list[str], request: str, meanwhile: Callable[[], object]) -> str:
    """Returns the last line of its output."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, errors="replace") as process:
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(process.communicate, request)
            try:
                while wait([ending], _SECONDS_BETWEEN_LOOKS).not_done:
                    meanwhile()
            finally:
                process.kill()
        output, errors = (text.strip().rpartition("\n")[2] for text in ending.result())
    if process.returncode:
        raise Refusal(errors or f"The copy ended with status {process.returncode}.")
    return output


def _outputs_of(run: RunOnWorker, worker: int, workers: int) -> RunOutputs:
    own_places = [place for place in run.places if is_on_own_disk(place, workers)]
    files = {}
    # Its checkpoints keep their names, so that the copy can be resumed.
    for folder in (Path(place).expanduser() for place in own_places):
        prefix = "" if workers == 1 else f"files/worker-{worker}/{folder.name}/"
        files.update({prefix + name: folder / name for name in removal.files_below(folder)})
    loose = [*run.written(), *written_in_home(run)]
    for export in run.exports:
        if is_on_own_disk(export, 1) and not any(export.startswith(f"{at}/") for at in run.places):
            loose += files_at(Path(export).expanduser())
    listed = set(files.values())
    files.update({f"files/worker-{worker}/{name}": path for name, path in loose if path not in listed})
    copied = records.load(str(run.folder / COPIED)).get("digests", {})
    return RunOutputs(
        name=run.name,
        id=run.id,
        places=[os.path.expanduser(place) for place in reversed(run.places) if place not in own_places],
        attempts=list(map(str, run.attempts)),
        files={
            name: str(path)
            for name, path in files.items()
            if copied.get(str(path)) != _signature(str(path)) and not is_secret_file(path)
        },
    )


def _signature(path: str) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError):
        return records.signature(os.stat(path))
    return None
