"""Find the weights that a recipe or a command names."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from podctl.runs.records.record import Run, find_run, run_names, runs_in_group
from podctl.runs.records.run_folder import RunFolder, with_rescued_folder
from trainer.spec.errors import RequestError
from trainer.spec.recipe.loader import RecipeDraft, read_recipe
from trainer.spec.recipe.origins import RUN_PREFIX, Finder, Origin, find_origin
from trainer.spec.storage.pins import FINAL
from trainer.spec.storage.store import Store, open_store


def _run_with_weights(name: str) -> Run:
    """The name of a recipe's stages stands for the last one."""
    stages = [] if name in run_names() else [run for run in runs_in_group(name) if run.staged_as == name]
    return stages[-1] if stages else find_run(name)


def _checkpoint_of(name: str, *, waits_for_the_end: bool) -> tuple[str, dict[str, Any]]:
    """Return the newest checkpoint or, with `waits_for_the_end`, a live run's future final weights."""
    from podctl.runs.monitor.observer import RunObserver

    with RunObserver(_run_with_weights(name)) as observer:
        snapshot, run = observer.update(), observer.run
    if waits_for_the_end and run.latest.settings and (snapshot.is_recoverable or not snapshot.has_ended):
        return f"{run.place}/{FINAL}", run.latest.settings
    if not snapshot.checkpoint:
        raise RequestError(f"the run '{name}' has saved no checkpoint.", hint=f"See `podctl status {name}`.")
    run = with_rescued_folder(run)  # Its folder may have been copied off a deleted pod.
    path = f"{run.found_at}/{snapshot.checkpoint_step}" if run.found_at else snapshot.checkpoint
    return path, run.latest.settings


def _open_store(place: str) -> Store:
    return RunFolder(place).store if place.startswith("gs://") else open_store(place)


def _finder(*, waits_for_the_end: bool) -> Finder:
    """Make a new `Finder` each time, because it caches its answers and a run keeps saving checkpoints."""
    return Finder(functools.partial(_checkpoint_of, waits_for_the_end=waits_for_the_end), _open_store)


def open_recipe(path: Path, overrides: Sequence[str]) -> RecipeDraft:
    return read_recipe(path, overrides, _finder(waits_for_the_end=True))


def run_and_step(text: str, origin: Origin) -> tuple[Run, int] | None:
    """Return the run and the step that a command's MODEL argument names, if it names one."""
    from podctl.runs.supervisor.importing import open_run

    if not origin.name.startswith(RUN_PREFIX):
        return None
    folder, _, step = origin.name.removeprefix(RUN_PREFIX).rpartition("/")
    name = text.removeprefix(RUN_PREFIX).partition("@")[0]
    return find_run(name) if name in run_names() else open_run(folder), int(step)


def models_named(text: str) -> list[str]:
    """Return the MODEL argument itself or, if it names a sweep, each of its trials."""
    members = [] if text in run_names() else runs_in_group(text)
    trials = [run.staged_as or run.key for run in members if run.sweep == text]
    return list(dict.fromkeys(trials)) or [text]


def find_model(text: str, step: int | None) -> Origin:
    """Resolve a command's MODEL argument. A run's bare name is accepted, and wins over a folder's."""
    name = RUN_PREFIX + text if text in run_names() or runs_in_group(text) else text
    if step is not None:
        name = f"{RUN_PREFIX}{name.removeprefix(RUN_PREFIX)}@{step}"
    elif "/" not in name and not name.startswith(RUN_PREFIX) and not os.path.isdir(name):
        find_run(text)  # This raises an error that lists the known runs.
    try:
        return find_origin(name, Path.cwd(), _finder(waits_for_the_end=False))
    except RequestError as error:
        raise RequestError(f"MODEL: {error.message}", hint=error.hint) from None
