"""How other commands on this machine learn that a run is being prepared or watched, or has been stopped."""

import time
from pathlib import Path

from podctl.home import NAME_PATTERN, home
from podctl.remote.worker.system import disk
from podctl.runs.records.record import Run, run_names
from podctl.runs.records.snapshot import Snapshot, State, WorkerStatus, final_snapshot
from podctl.stored import Stored


def watchers_of(run: Run) -> set[Path]:
    return set(filter(disk.is_locked, run.folder.glob("watchers/*")))


def was_interrupted(run: Run) -> bool:
    final = final_snapshot(run, run.latest)
    return final is not None and final.is_recoverable


def is_stopped(run: Run, stopped_elsewhere: int = 0) -> bool:
    """A stop also applies to the attempts that a watcher adds later, until the user resumes the run."""
    endings = [path.name.removeprefix("stop-") for path in run.folder.glob("stop-*")]
    stopped_here = max(map(int, filter(str.isdecimal, endings)), default=0)
    last_manual = max(attempt.number for attempt in run.attempts if not attempt.recovering_from)
    return max(stopped_here, stopped_elsewhere) >= last_manual


class Preparation(Stored):
    """The progress of an attempt that is waiting for its pod, or being deployed."""

    FIX = "It is written again as the launch goes on."

    pod: str
    started: float = 0
    is_cancellable: bool = False
    state: State = "starting"
    line: str | None = None
    staging_since: float | None = None
    activities: dict[int, str] = {}  # noqa: RUF012 (pydantic copies defaults)

    @classmethod
    def of(cls, key: str) -> "Preparation | None":
        if not (NAME_PATTERN.fullmatch(key) and disk.is_locked(note_path(key, "lock"))):
            return None
        return cls.load_or_warn(note_path(key, "json")) or cls(pod="-", is_cancellable=True)

    def applied_to(self, before: Snapshot) -> Snapshot:
        seconds = max(time.time() - self.staging_since, 0) if self.staging_since else None
        workers = [
            WorkerStatus(
                worker=index,
                state="starting",
                phase="staging",
                phase_seconds=seconds,
                step=before.step,
                detail=text,
            )
            for index, text in sorted(self.activities.items())
        ]
        now = before.with_changes(pod=self.pod, state=self.state, hint=self.line, workers=workers)
        return now.with_changes(exit_status=None, is_recoverable=False)


def first_preparation(name: str) -> Snapshot | None:
    """Return the state of a launch that is being prepared, and so has no run record yet."""
    preparation = Preparation.of(name)
    if preparation is None or name in run_names():
        return None
    return preparation.applied_to(Snapshot.blank(name, preparation.pod, 0))


def first_preparations() -> list[tuple[float, Snapshot]]:
    """Return the start time and the state of each launch that has no run record yet, oldest first."""
    keys = {path.name.removesuffix(".lock") for path in home().glob("preparing/*.lock")}
    launches = [
        (preparation.started, preparation.applied_to(Snapshot.blank(key, preparation.pod, 0)))
        for key in keys - set(run_names())
        if (preparation := Preparation.of(key))
    ]
    return sorted(launches, key=lambda launch: launch[0])


def note_path(key: str, ending: str) -> Path:
    return home() / "preparing" / f"{key}.{ending}"
