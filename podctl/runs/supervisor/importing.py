"""Import from its checkpoint folder a run that another machine launched, or has since resumed."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from podctl.home import NAME_PATTERN, DamagedFile, file_lock
from podctl.runs.records.record import NAME_IN_KEY, Attempt, Run, find_run, run_names, runs_in_group
from podctl.runs.records.run_folder import RunFolder, is_same_place, rescued_place, with_rescued_folder
from podctl.runs.records.snapshot import Snapshot, WorkerStatus
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.scores import fetch_scores
from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage.checkpoint_files import RECIPE_FILE
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.record_folder import RUN

UNKNOWN_POD = "an unknown pod"


def names_a_folder(text: str) -> bool:
    """A known run wins over a folder of the same name in the current directory."""
    return "/" in text or (text not in run_names() and Path(text, RUN).is_file())


def open_run(text: str) -> Run:
    """Open a command's RUN argument, which is a name or a folder."""
    if not names_a_folder(text):
        return with_rescued_folder(find_run(text))
    if "://" in text and not text.startswith("gs://"):
        raise RequestError(f"{text} is not a run's folder.", hint="Use gs://BUCKET/PATH/RUN, or a folder.")
    place = text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))
    folder = RunFolder(place)
    record = folder.record()
    return adopt(_checked(record, folder), folder) if record else _from_checkpoints(folder)


def open_runs(texts: Sequence[str]) -> list[Run]:
    """The name of a sweep, or of a recipe's stages, stands for its runs."""
    named = (runs_in_group(text) if is_group(text) else [open_run(text)] for text in texts)
    return list({run.key: run for runs in named for run in runs}.values())


def open_sibling(run: Run, name: str) -> Run | None:
    """Open the run called `name` in the same storage as `run`, if this machine can read it."""
    if place := run.found_at or run.place:
        with contextlib.suppress(UserError, OSError):
            folder = RunFolder(f"{place.rpartition('/')[0]}/{name}")
            if NAME_PATTERN.fullmatch(name) and (record := folder.record()):
                return adopt(_checked(record, folder), folder)
    return None


def is_group(text: str) -> bool:
    return text not in run_names() and bool(runs_in_group(text))


def adopt(record: Run, folder: RunFolder) -> Run:
    """Add the attempts that only the folder knows to this machine's record, which is created if needed.

    The returned run reads from `folder`. If that is a copy, the stored record still names the original.
    """
    run = record.model_copy(update={"found_at": folder.place}).filed_under(_key_for(record, folder))
    with file_lock(run.folder / "start.lock"):
        known = run.stored()
        local = known.attempts if known else []
        new = run.attempts[len(local) :]
        run.attempts = [*local, *new]
        if known and not new and not is_own_folder(known, folder.place):
            return run
        for attempt in new:
            recording.mark_imported(run, attempt)
        for attempt in run.attempts[max(len(local) - 1, 0) :]:
            if final := folder.final(attempt):
                recording.save_final(run, attempt, final.with_changes(run=run.key))
        if new:
            as_launched = run.model_copy(update={"found_at": None})
            recording.save_run(as_launched if _is_copy_of_existing(as_launched, folder) else run)
    fetch_scores(run, folder)
    return run


def is_own_folder(run: Run, place: str | None) -> bool:
    """Return whether `place` is the run's own folder, and not a copy of it."""
    is_named = is_same_place(place, run.found_at) or is_same_place(place, run.place)
    return is_named or is_same_place(place, rescued_place(run))


def _is_copy_of_existing(run: Run, folder: RunFolder) -> bool:
    with contextlib.suppress(UserError, OSError):
        return not is_own_folder(run, folder.place) and RunFolder.of(run) is not None
    return False


def _key_for(record: Run, folder: RunFolder) -> str:
    """Add the ID to the name if another run has it, or if a copy was resumed while the original remains."""
    known = find_run(record.name) if record.name in run_names() else None
    is_taken = known and (
        known.id != record.id
        or (len(record.attempts) > len(known.attempts) and _is_copy_of_existing(known, folder))
    )
    return f"{record.name[:NAME_IN_KEY]}-{record.id[:12]}" if is_taken else record.name


def _checked(record: Run, folder: RunFolder) -> Run:
    """Validate a record from a folder, because its name and ID become paths on this machine."""
    from trainer.spec.recipe.loader import stored_recipe

    if not (NAME_PATTERN.fullmatch(record.name) and NAME_PATTERN.fullmatch(record.id) and record.is_valid()):
        raise DamagedFile(f"{folder.place}/{RUN}", Run.FIX)
    if not record.latest.program:
        stored_recipe(record.latest.settings, f"{folder.place}/{RUN}").resolve()
    return record


def _from_checkpoints(folder: RunFolder) -> Run:
    """Build a record from checkpoints alone. The standalone trainer and early releases store no record."""
    parent, _, name = folder.place.rpartition("/")
    for step in reversed(folder.store.steps()):
        try:
            settings = json.loads(folder.store.read(f"{step}/{RECIPE_FILE}") or b"")["settings"]
            settings["checkpoint"]["dir"], steps = parent, settings["train"]["steps"]
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
        if name in run_names() and folder.place in ((known := find_run(name)).place, known.found_at):
            return known
        attempt = Attempt(
            number=1,
            pod=UNKNOWN_POD,
            workers=1,
            platform=None,
            cpu_devices=1,
            settings=settings,
            started=time.time(),
        )
        run_id = owner_of(folder.store) or secrets.token_hex(4)
        run = adopt(_checked(Run(name=name, id=run_id, attempts=[attempt]), folder), folder)
        if run.attempts != [attempt]:  # This machine knows more about the run than its checkpoints tell.
            return run
        state = "succeeded" if step >= steps else "stopped"
        saved = {"step": step, "checkpoint_step": step, "checkpoint": f"{folder.place}/{step}"}
        ending = {"state": state, "exit_status": 0, "workers": [WorkerStatus(worker=0, state="unreachable")]}
        final = Snapshot.blank(run.key, attempt.pod, steps).model_copy(update=saved | ending)
        final.cause = "Its folder holds checkpoints and no record, so nothing more is known."
        recording.save_final(run, attempt, final)
        return run
    raise RequestError(
        f"{folder.place} holds no run.", hint="Name the folder that holds the run's numbered checkpoints."
    )
