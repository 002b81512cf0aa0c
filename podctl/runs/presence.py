"""How other commands on this machine learn that a run is being watched, staged or stopped."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from podctl.home import NAME_PATTERN, Stored, home, write_private
from podctl.remote.worker import disk
from podctl.runs.progress import Progress
from podctl.runs.record import Run, run_names
from podctl.runs.snapshot import Snapshot, State, WorkerStatus, final_snapshot

_SECONDS_BETWEEN_NOTES = 0.5


@contextlib.contextmanager
def watching(run: Run) -> Iterator[None]:
    path = run.folder / "watchers" / secrets.token_hex(8)
    held = disk.lock(path, wait=True)
    assert held is not None
    try:
        with held:
            yield
    finally:
        path.unlink(missing_ok=True)


def watchers_of(run: Run) -> set[Path]:
    return set(filter(disk.is_locked, run.folder.glob("watchers/*")))


def was_interrupted(run: Run) -> bool:
    final = final_snapshot(run, run.latest)
    return final is not None and final.is_recoverable


def note_stop(run: Run) -> None:
    write_private(run.folder / "stop", str(run.latest.number).encode())


def is_stopped(run: Run, noted_elsewhere: int = 0) -> bool:
    """A stop holds for the attempts that a watcher adds, and ends with the user's next resume."""
    try:
        noted = int((run.folder / "stop").read_bytes())
    except (FileNotFoundError, ValueError):
        noted = 0
    by_hand = max(attempt.number for attempt in run.attempts if not attempt.recovering_from)
    return max(noted, noted_elsewhere) >= by_hand


class Preparation(Stored):
    """An attempt that is waiting for its pod, or being staged."""

    pod: str
    state: State = "starting"
    line: str | None = None
    activities: dict[int, str] = {}  # noqa: RUF012 (pydantic copies defaults)

    @classmethod
    def of(cls, key: str) -> "Preparation | None":
        is_under_way = NAME_PATTERN.fullmatch(key) and disk.is_locked(_note_path(key, "lock"))
        return cls.load(_note_path(key, "json")) if is_under_way else None

    def over(self, before: Snapshot) -> Snapshot:
        workers = [
            WorkerStatus(worker=index, state="starting", phase="staging", step=before.step, detail=text)
            for index, text in sorted(self.activities.items())
        ]
        now = {"pod": self.pod, "state": self.state, "hint": self.line, "exit_status": None}
        return before.model_copy(update={**now, "is_recoverable": False, "workers": workers})


def first_preparation(name: str) -> Snapshot | None:
    """Of a launch, which has no record until it starts."""
    preparation = Preparation.of(name)
    if preparation is None or name in run_names():
        return None
    return preparation.over(Snapshot.blank(name, preparation.pod, 0))


class Announcer:
    """A `Progress` that also keeps the run's `Preparation`. `check` may raise, to end a wait."""

    def __init__(
        self, key: str, pod: str, state: State, shown: Progress, check: Callable[[], None] = lambda: None
    ) -> None:
        self.shown, self._state, self._check = shown, state, check
        self._note, self._path = Preparation(pod=pod, state=state), _note_path(key, "json")
        self._held = disk.lock(_note_path(key, "lock"))
        self._writing, self._written_at = threading.Lock(), 0.0
        self._write()

    def close(self) -> None:
        if self._held:
            self._path.unlink(missing_ok=True)
            self._held.close()

    def say(self, line: str) -> None:
        self.shown.say(line)
        self._note.state, self._note.line = self._state, None
        self._write()

    def waiting(self, subject: str, state: str) -> None:
        self._check()
        self.shown.waiting(subject, state)
        self._note.state, self._note.line, self._note.activities = "queued", f"{subject}: {state}", {}
        self._write()

    def activity(self, worker: int, text: str) -> None:
        self.shown.activity(worker, text)
        is_news = worker not in self._note.activities or text == "ready"
        with self._writing:
            self._note.activities[worker] = text
        if is_news or time.monotonic() - self._written_at > _SECONDS_BETWEEN_NOTES:
            self._write()

    def _write(self) -> None:
        with self._writing:
            if self._held:
                self._written_at = time.monotonic()
                self._note.save(self._path)


def _note_path(key: str, ending: str) -> Path:
    return home() / "preparing" / f"{key}.{ending}"
