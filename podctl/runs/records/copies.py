"""The control node's copies of the workers' logs and events."""

import contextlib
import json
from pathlib import Path

from podctl.notices import notify
from podctl.remote.worker.files.rotating import RotatingFile
from podctl.runs.records.record import Attempt, Run

LOG, EVENTS = "log", "events.jsonl"
ARCHIVED = "archived"


def copy_path(run: Run, attempt: Attempt, worker: int, name: str) -> Path:
    return run.local_folder(attempt) / f"worker-{worker}.{name}"


def copy_of(run: Run, attempt: Attempt, worker: int, name: str) -> RotatingFile:
    return RotatingFile.named(copy_path(run, attempt, worker, name))


def is_archived(folder: Path) -> bool:
    """Whether an attempt's copies are complete. The mark notes their sizes, by which damage shows."""
    try:
        content = (folder / ARCHIVED).read_bytes()
    except FileNotFoundError:
        return False
    with contextlib.suppress(ValueError, AttributeError):  # An earlier release left it empty.
        for name, size in json.loads(content).items():
            path = folder / name
            if name.startswith("worker-") and not (path.is_file() and path.stat().st_size == size):
                notify(
                    f"{path} is damaged: it had {size} bytes. Remove it and {folder / ARCHIVED}, "
                    "and it is copied again if the pod or the run's folder still has it."
                )
    return True
