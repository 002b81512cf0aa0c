"""`python -m trainer.uploader`, which a runner starts in the attempt's folder.

A byte on standard input asks for an upload now, and the end of it for a last one.
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from trainer.spec.errors import UserError
from trainer.spec.events import EventWriter
from trainer.spec.storage.claim import claim_for, claim_if_free
from trainer.spec.storage.queue_entries import QueueEntry
from trainer.spec.storage.record_folder import SECONDS_BETWEEN_UPLOADS
from trainer.spec.storage.store import open_store, storage_of
from trainer.uploader.record import RecordCopy, parse_state
from trainer.uploader.trackers import NewEvents, TensorBoardFiles, WeightsAndBiases, scalars

_EVENTS = Path("events.jsonl")
# A bucket charges for each write, and the other workers add only their logs.
_SECONDS_BETWEEN_OTHERS_UPLOADS = 120
_MIN_SECONDS_BETWEEN_UPLOADS = 1  # A bucket takes one write a second to a name.
_SECONDS_FOR_TRACKERS = 15
_SECONDS_FOR_RECORD = 35


class _PeriodicUpload(threading.Thread):
    """Calls `work` in its own thread, so that it delays no other upload. If it returns False, retry soon."""

    def __init__(self, subject: str, seconds: float, work: Callable[[], bool | None]) -> None:
        super().__init__(daemon=True)
        self._subject, self._seconds, self._work = subject, seconds, work
        self.requested, self.closing = threading.Event(), threading.Event()
        self.close: Callable[[], None] = lambda: None
        self._is_failing = False

    def run(self) -> None:
        while True:
            is_last = self.closing.is_set()
            self.requested.clear()
            is_done = self._warn_on_error(self._work) is not False
            if is_last:
                self._warn_on_error(self.close)
                return
            if not self.closing.wait(_MIN_SECONDS_BETWEEN_UPLOADS):
                self.requested.wait(self._seconds if is_done else 2)

    def _warn_on_error(self, action: Callable[[], bool | None]) -> bool | None:
        try:
            result = action()
        except Exception as error:  # Each library has errors of its own.
            if not self._is_failing:
                reason = error.message if isinstance(error, UserError) else str(error) or type(error).__name__
                self.warn(reason.partition("\n")[0][:200].rstrip("."))
            self._is_failing = True
            return None
        self._is_failing = False
        return result

    def warn(self, reason: str) -> None:
        message = f"Cannot update {self._subject}: {reason}. Training is not affected."
        with contextlib.suppress(OSError):
            print(f"warning: {message}", flush=True)
            EventWriter(_EVENTS).emit("warning", message=message)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m trainer.uploader")
    for name, kind in (("name", str), ("id", str), ("attempt", int), ("worker", int)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--bundle", type=Path, help="the folder to store as the run's bundle")
    parser.add_argument(
        "--program", metavar="PLACE", help="the folder of a user's own program, which has no recipe"
    )
    parser.add_argument("--pod", help="keep the run's entry in this pod's queue too")
    parser.add_argument("--record-only", action="store_true", help="for a run that has not started")
    return parser.parse_args()


def _uploads(run: argparse.Namespace) -> list[_PeriodicUpload]:
    """Return the uploads to run. The first is that of the run's record."""
    settings = {} if run.program else json.loads(Path("recipe.json").read_bytes())
    place = os.path.expanduser(run.program or f"{settings['checkpoint']['dir']}/{run.name}")
    is_ours, has_steps, events = threading.Event(), threading.Event(), NewEvents(_EVENTS)
    # Opening a bucket can fail, so each of these is created lazily, in the thread that retries.
    store = functools.cache(lambda: open_store(place))
    tensorboard = functools.cache(lambda: TensorBoardFiles(store(), _EVENTS, run.attempt))
    record = functools.cache(lambda: RecordCopy(store(), Path.cwd(), run.attempt, run.worker, run.bundle))
    entry = functools.cache(lambda: QueueEntry(open_store(storage_of(place)), run.pod, run.name, run.id))

    def update_record() -> bool:
        if record().open(run.id, claim_for if run.program else claim_if_free):
            is_ours.set()
            state = record().update()
            if run.pod and run.worker == 0:
                entry().update(parse_state(state, "state.json"))
        else:
            is_ours.clear()
        return is_ours.is_set()

    def update_tensorboard() -> None:
        # Wait for the first step, since importing tensorboardX would slow the trainer's start.
        if is_ours.wait(SECONDS_BETWEEN_UPLOADS / 5) and (has_steps.is_set() or any(map(scalars, events))):
            has_steps.set()
            tensorboard().update()

    seconds = _SECONDS_BETWEEN_OTHERS_UPLOADS if run.worker else SECONDS_BETWEEN_UPLOADS
    uploads = [_PeriodicUpload("the record beside the checkpoints", seconds, update_record)]
    if run.record_only or run.program:
        return uploads
    if run.worker == 0 and settings["tracking"]["tensorboard"]:
        uploads.append(_PeriodicUpload("TensorBoard's files", seconds, update_tensorboard))
    if run.worker == 0 and settings["tracking"]["wandb"]:
        tracker = WeightsAndBiases(_EVENTS, run.name, run.id, settings)
        uploads.append(_PeriodicUpload("Weights & Biases", seconds, tracker.update))
        uploads[-1].close = tracker.close
    return uploads


def main() -> None:
    # A machine that shuts down signals every process, and the last upload then matters most.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    record, *trackers = uploads = _uploads(_parse_arguments())
    for upload in uploads:
        upload.start()
    while os.read(sys.stdin.fileno(), 1024):
        record.requested.set()
    for upload in uploads:
        upload.closing.set()
        upload.requested.set()
    deadline = time.monotonic() + _SECONDS_FOR_TRACKERS
    for tracker in trackers:
        tracker.join(max(deadline - time.monotonic(), 0))
        if tracker.is_alive():
            tracker.warn(f"it did not finish within {_SECONDS_FOR_TRACKERS} s of the run's end")
    record.join(max(deadline - _SECONDS_FOR_TRACKERS + _SECONDS_FOR_RECORD - time.monotonic(), 0))


if __name__ == "__main__":
    main()
    os._exit(0)  # A tracker's exit handler would wait for its server.
