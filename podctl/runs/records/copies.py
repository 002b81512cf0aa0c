"""The control node's copies of the workers' logs and events."""

from pathlib import Path

from podctl.remote.worker.files.rotating import RotatingFile
from podctl.runs.records.record import Attempt, Run

LOG, EVENTS = "log", "events.jsonl"


def copy_path(run: Run, attempt: Attempt, worker: int, name: str) -> Path:
    return run.local_folder(attempt) / f"worker-{worker}.{name}"


def copy_of(run: Run, attempt: Attempt, worker: int, name: str) -> RotatingFile:
    return RotatingFile.named(copy_path(run, attempt, worker, name))
