"""Write a run's attempts and their ends, locally and to its folder. Only this package may import it."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from podctl.home import file_lock, write_private
from podctl.runs.records.bundles import BUNDLES
from podctl.runs.records.record import ARCHIVED, COPY, IMPORTED, RANK, Attempt, Run
from podctl.runs.records.run_folder import RunFolder, encode_for_storage, is_same_place
from podctl.runs.records.snapshot import FINAL, LAST_SEEN, Snapshot
from trainer.spec.errors import RequestError, is_disk_full
from trainer.spec.storage.record_folder import RUN, STOP, attempt_name


def save_run(run: Run) -> None:
    """Write a backup too, since a run without its record cannot even be stopped."""
    for name in (COPY, "run.json"):
        run.save(run.folder / name)


@contextlib.contextmanager
def new_attempt(run: Run, attempt: Attempt) -> Iterator[None]:
    """Record `attempt` before it starts, so that nothing runs unrecorded, and undo that on failure."""
    with file_lock(run.folder / "start.lock"):
        stored = run.stored()
        if (stored.attempts if stored else []) != run.attempts:
            raise RequestError(f"Another command has just started a run named '{run.name}'.")
        # A command that was polling when an earlier start was undone may have left snapshots here.
        shutil.rmtree(run.local_folder(attempt), ignore_errors=True)
        found_at, bundles = run.found_at, set(run.folder.glob(f"{BUNDLES}/*"))
        run.attempts.append(attempt)
        if stored:  # The folder in which it was found counts only while the run saves where it did.
            has_moved = not is_same_place(stored.place, run.place) or is_same_place(found_at, run.place)
            run.found_at = None if has_moved else stored.found_at
        try:
            save_run(run)
            yield
        except BaseException:
            run.attempts.pop()
            run.found_at = found_at
            shutil.rmtree(run.local_folder(attempt) if stored else run.folder, ignore_errors=True)
            for added in set(run.folder.glob(f"{BUNDLES}/*")) - bundles:
                added.unlink()
            if stored:
                save_run(stored)
            raise


def mark_imported(run: Run, attempt: Attempt) -> None:
    run.local_folder(attempt).mkdir(exist_ok=True)
    (run.local_folder(attempt) / IMPORTED).touch()


def save_rank(run: Run, rank: float) -> None:
    write_private(run.local_folder(run.latest) / RANK, repr(rank).encode())


def save_last_seen(run: Run, snapshot: Snapshot) -> None:
    snapshot.save(run.local_folder(run.latest) / LAST_SEEN)


def save_final(run: Run, attempt: Attempt, final: Snapshot) -> None:
    (run.local_folder(attempt) / LAST_SEEN).unlink(missing_ok=True)  # This makes room on a full disk.
    final.save(run.local_folder(attempt) / FINAL)


def mark_stopped(run: Run) -> None:
    """Record the stop in an empty file's name, which usually fits even on a full disk."""
    (run.folder / f"stop-{run.latest.number}").touch()


def mark_archived(copies: Path) -> None:
    sizes = {path.name: path.stat().st_size for path in copies.glob("worker-*")}
    write_private(copies / ARCHIVED, json.dumps(sizes).encode())


@contextlib.contextmanager
def marked_as_watched(run: Run) -> Iterator[None]:
    path = run.folder / "watchers" / secrets.token_hex(8)
    try:
        with file_lock(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def upload_run(folder: RunFolder, run: Run) -> None:
    folder.store.write(RUN, encode_for_storage(run))


def upload_final(folder: RunFolder, attempt: Attempt, final: Snapshot) -> None:
    folder.store.write(f"{attempt_name(attempt.number)}/{FINAL}", final.encode())


def upload_stop(folder: RunFolder, run: Run) -> None:
    folder.store.write(STOP, str(run.latest.number).encode())


@contextlib.contextmanager
def unless_disk_is_full() -> Iterator[None]:
    """Ignore a full disk. A run must be stoppable even then, since it may be what fills the disk."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
