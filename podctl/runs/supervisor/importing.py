"""Take in a run from its checkpoint folder: one that another machine launched, or has since resumed."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from podctl.home import NAME_PATTERN, DamagedFile, exclusively
from podctl.runs.records.record import NAME_IN_KEY, Attempt, Run, find_run, run_names, runs_in
from podctl.runs.records.run_folder import RunFolder, is_same_place, rescued_place, where_it_is_now
from podctl.runs.records.snapshot import Snapshot, WorkerStatus
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.scores import fetch_scores
from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage.checkpoint_files import RECIPE_FILE
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.record_folder import RUN

UNKNOWN_POD = "an unknown pod"


def names_a_folder(text: str) -> bool:
    """A run of that name wins over a folder in the current one."""
    return "/" in text or (text not in run_names() and Path(text, RUN).is_file())


def open_run(text: str) -> Run:
    """RUN, as a command takes it."""
    if not names_a_folder(text):
        return where_it_is_now(find_run(text))
    if "://" in text and not text.startswith("gs://"):
        raise RequestError(f"{text} is not a run's folder.", hint="Use gs://BUCKET/PATH/RUN, or a folder.")
    place = text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))
    folder = RunFolder(place)
    found = folder.record()
    return adopt(_checked(found, folder), folder) if found else _from_checkpoints(folder)


def open_runs(texts: Sequence[str]) -> list[Run]:
    """The name of a sweep, or of a recipe's stages, stands for its runs."""
    named = ((runs_in(text) if text not in run_names() else None) or [open_run(text)] for text in texts)
    return list({run.key: run for runs in named for run in runs}.values())


def open_beside(run: Run, name: str) -> Run | None:
    """The run of this name in the same storage, if this machine can read it."""
    if place := run.found_at or run.place:
        with contextlib.suppress(UserError, OSError):
            folder = RunFolder(f"{place.rpartition('/')[0]}/{name}")
            if NAME_PATTERN.fullmatch(name) and (found := folder.record()):
                return adopt(_checked(found, folder), folder)
    return None


def is_group(text: str) -> bool:
    return text not in run_names() and bool(runs_in(text))


def adopt(found: Run, folder: RunFolder) -> Run:
    """Add to this machine's record, or make one with, the attempts that only the folder knows.

    The run that is returned reads from `folder`. If that is a copy, the record goes on naming the original.
    """
    run = found.model_copy(update={"found_at": folder.place}).filed_under(_key_for(found, folder))
    with exclusively(run.folder / "start.lock"):
        known = run.stored()
        own = known.attempts if known else []
        new = run.attempts[len(own) :]
        run.attempts = [*own, *new]
        if known and not new and not is_kept_in(known, folder.place):
            return run
        for attempt in new:
            recording.mark_imported(run, attempt)
        for attempt in run.attempts[max(len(own) - 1, 0) :]:
            if final := folder.final(attempt):
                recording.save_final(run, attempt, final.with_changes(run=run.key))
        if new:
            as_launched = run.model_copy(update={"found_at": None})
            recording.save_run(as_launched if _is_also_elsewhere(as_launched, folder) else run)
    fetch_scores(run, folder)
    return run


def is_kept_in(run: Run, place: str | None) -> bool:
    """Whether this folder is the run's own. Any other that holds the run is a copy."""
    is_named = is_same_place(place, run.found_at) or is_same_place(place, run.place)
    return is_named or is_same_place(place, rescued_place(run))


def _is_also_elsewhere(run: Run, folder: RunFolder) -> bool:
    """Whether `folder` is a copy, and the run's own folder is still there."""
    with contextlib.suppress(UserError, OSError):
        return not is_kept_in(run, folder.place) and RunFolder.of(run) is not None
    return False


def _key_for(found: Run, folder: RunFolder) -> str:
    """Another run may have the name, or a copy may have been resumed elsewhere while the original stays."""
    known = find_run(found.name) if found.name in run_names() else None
    is_taken = known and (
        known.id != found.id
        or (len(found.attempts) > len(known.attempts) and _is_also_elsewhere(known, folder))
    )
    return f"{found.name[:NAME_IN_KEY]}-{found.id[:12]}" if is_taken else found.name


def _checked(found: Run, folder: RunFolder) -> Run:
    """Its names become paths on this machine."""
    from trainer.spec.recipe.loader import stored_recipe

    if not (NAME_PATTERN.fullmatch(found.name) and NAME_PATTERN.fullmatch(found.id) and found.is_valid()):
        raise DamagedFile(f"{folder.place}/{RUN}", Run.FIX)
    if not found.latest.program:
        stored_recipe(found.latest.settings, f"{folder.place}/{RUN}").resolve()
    return found


def _from_checkpoints(folder: RunFolder) -> Run:
    """Of the trainer on its own, or of a release that kept no record there."""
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
