"""Announce an attempt that is being prepared to other commands on this machine, which may cancel it."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from podctl.deploy.progress import READY, Progress
from podctl.remote.worker.system import disk
from podctl.runs.records.presence import Preparation, note_path
from podctl.runs.records.snapshot import State
from trainer.spec.errors import RequestError, WorkError

_SECONDS_BETWEEN_NOTES = 0.5
_POLL_SECONDS = 0.1
_SECONDS_TO_CANCEL = 60


class Cancelled(KeyboardInterrupt):
    """`podctl stop` has cancelled the launch. The cleanup is the same as for Ctrl-C."""


def cancel(key: str) -> bool:
    """End the launch or resume that is preparing this run, if there is one. The run may have just started."""
    if not ((preparation := Preparation.of(key)) and preparation.is_cancellable):
        return False
    note_path(key, "stop").touch()
    deadline = time.monotonic() + _SECONDS_TO_CANCEL
    while disk.is_locked(note_path(key, "lock")):
        if time.monotonic() > deadline:
            raise WorkError(
                f"The launch of {key} does not answer.", hint="If it was suspended, let it go on."
            )
        time.sleep(_POLL_SECONDS)
    return True


@contextlib.contextmanager
def preparing(key: str, pod: str, shown: Progress) -> Iterator["Announcer"]:
    """Call this in the main thread. If another command calls `cancel`, `Cancelled` is raised there."""
    is_over, main = threading.Event(), threading.get_ident()

    def listen() -> None:
        while not is_over.wait(_POLL_SECONDS):
            if note_path(key, "stop").exists():
                signal.pthread_kill(main, signal.SIGUSR1)
                return

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise Cancelled(key)

    with contextlib.closing(Announcer(key, pod, "starting", shown, is_cancellable=True)) as announcer:
        signal.signal(signal.SIGUSR1, interrupt)
        try:
            threading.Thread(target=listen, daemon=True).start()
            yield announcer
        finally:
            is_over.set()


class Announcer:
    """A `Progress` that also saves the run's `Preparation` file. `check` may raise to end a wait."""

    def __init__(
        self,
        key: str,
        pod: str,
        state: State,
        shown: Progress,
        check: Callable[[], None] = lambda: None,
        *,
        is_cancellable: bool = False,
    ) -> None:
        self._shown, self._state, self._check = shown, state, check
        self._note = Preparation(pod=pod, state=state, started=time.time(), is_cancellable=is_cancellable)
        self._path = note_path(key, "json")
        lock = note_path(key, "lock")
        if not disk.is_locked(lock):
            note_path(key, "stop").unlink(missing_ok=True)
        self._held = disk.lock(lock)
        if not self._held:  # Try again, because a command that tests the lock holds it for a moment.
            time.sleep(_POLL_SECONDS)
            self._held = disk.lock(lock)
        if is_cancellable and not self._held:
            raise RequestError(f"Another command is starting '{key}'.", hint=f"`podctl stop {key}` ends it.")
        self._lines: set[str] = set()
        self._writing, self._written_at = threading.Lock(), 0.0
        self._write()

    def close(self) -> None:
        if self._held:
            self._path.unlink(missing_ok=True)
            self._held.close()

    def name_pod(self, pod: str) -> None:
        self._note.pod = pod
        self._write()

    def say(self, line: str) -> None:
        if line not in self._lines:  # The runs of one launch have many lines in common.
            self._lines.add(line)
            self._shown.say(line)
        self._note.state, self._note.line = self._state, None
        self._write()

    def waiting(self, subject: str, state: str) -> None:
        self._check()
        self._shown.waiting(subject, state)
        self._note.state, self._note.line, self._note.activities = "queued", f"{subject}: {state}", {}
        self._write()

    def activity(self, worker: int, text: str) -> None:
        self._shown.activity(worker, text)
        is_important = worker not in self._note.activities or text == READY
        with self._writing:
            if not self._note.activities:
                self._note.staging_since = time.time()
            self._note.activities[worker] = text
        if is_important or time.monotonic() - self._written_at > _SECONDS_BETWEEN_NOTES:
            self._write()

    def _write(self) -> None:
        with self._writing:
            if self._held:
                self._written_at = time.monotonic()
                self._note.save(self._path)
