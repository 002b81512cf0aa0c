"""How other commands on this machine learn that a run is being watched, or has been stopped."""

import contextlib
from pathlib import Path

from podctl.remote.worker.system import disk
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import final_snapshot


def watchers_of(run: Run) -> set[Path]:
    return set(filter(disk.is_locked, run.folder.glob("watchers/*")))


def was_interrupted(run: Run) -> bool:
    final = final_snapshot(run, run.latest)
    return final is not None and final.is_recoverable


def is_stopped(run: Run, noted_elsewhere: int = 0) -> bool:
    """A stop holds for the attempts that a watcher adds, and ends with the user's next resume."""
    endings = [path.name.removeprefix("stop-") for path in run.folder.glob("stop-*")]
    noted = max(map(int, filter(str.isdecimal, endings)), default=0)
    with contextlib.suppress(FileNotFoundError, ValueError):  # as run records before version 4 have it
        noted = max(noted, int((run.folder / "stop").read_bytes()))
    by_hand = max(attempt.number for attempt in run.attempts if not attempt.recovering_from)
    return max(noted, noted_elsewhere) >= by_hand
