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


def is_stopped(run: Run, noted_elsewhere: int = 0) -> bool:
    """A stop holds for the attempts that a watcher adds, and ends with the user's next resume."""
    endings = [path.name.removeprefix("stop-") for path in run.folder.glob("stop-*")]
    noted = max(map(int, filter(str.isdecimal, endings)), default=0)
    by_hand = max(attempt.number for attempt in run.attempts if not attempt.recovering_from)
    return max(noted, noted_elsewhere) >= by_hand


class Preparation(Stored):
    """An attempt that is waiting for its pod, or being staged."""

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
        is_under_way = NAME_PATTERN.fullmatch(key) and disk.is_locked(note_path(key, "lock"))
        if not is_under_way:
            return None
        return cls.load_or_warn(note_path(key, "json")) or cls(pod="-", is_cancellable=True)

    def over(self, before: Snapshot) -> Snapshot:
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
    """Of a launch, which has no record until it starts."""
    preparation = Preparation.of(name)
    if preparation is None or name in run_names():
        return None
    return preparation.over(Snapshot.blank(name, preparation.pod, 0))


def first_preparations() -> list[tuple[float, Snapshot]]:
    """Each with the time at which it began."""
    keys = sorted(path.name.removesuffix(".lock") for path in home().glob("preparing/*.lock"))
    found = [(Preparation.of(key), key) for key in set(keys) - set(run_names())]
    return sorted(
        ((each.started, each.over(Snapshot.blank(key, each.pod, 0))) for each, key in found if each),
        key=lambda pair: pair[0],
    )


def note_path(key: str, ending: str) -> Path:
    return home() / "preparing" / f"{key}.{ending}"
