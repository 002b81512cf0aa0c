"""Find the run whose checkpoints a folder holds, and the runs that another one waits for."""

import contextlib
import os

from podctl.home import NAME_PATTERN
from podctl.runs.records.record import Run, readable_runs
from podctl.runs.records.run_folder import RunFolder
from trainer.spec.errors import RequestError, UserError
from trainer.spec.storage import pins


def run_at(place: str) -> Run | None:
    """This machine's record if it has one, and otherwise the folder's. Nothing is imported."""

    def last_at_place(runs: list[Run]) -> Run | None:
        return next((run for run in reversed(runs) if run.place and place in (run.place, run.found_at)), None)

    runs = readable_runs(named=place.rpartition("/")[2])
    if known := last_at_place(runs):
        return known
    with contextlib.suppress(RequestError, PermissionError):
        stored = RunFolder(place).record()
        if stored and NAME_PATTERN.fullmatch(stored.name):
            namesakes = readable_runs(named=stored.name)  # The folder may have been renamed.
            equal = (
                run for run in reversed(namesakes) if (run.id, run.attempts) == (stored.id, stored.attempts)
            )
            return last_at_place(namesakes) or next(equal, stored)
    # A worker reports a checkpoint's path with its own home in place of `~`.
    in_homes = (run for run in reversed(runs) if run.place and run.place.startswith("~/"))
    return next((run for run in in_homes if place.endswith(str(run.place)[1:])), None)


def rescued_place(run: Run) -> str | None:
    """The folder to which checkpoints that were on a cloud pod's own disk were copied before its deletion."""
    attempt = run.latest
    if attempt.program or not (attempt.machines and run.may_write_to_pod) or "://" in str(run.place):
        return None
    with contextlib.suppress(UserError, OSError):
        folder = RunFolder.of(run.model_copy(update={"found_at": None}))
        if folder and folder.place != run.place and (copied := folder.record()):
            return folder.place if len(copied.attempts) == len(run.attempts) else None
    return None


def where_it_is_now(run: Run) -> Run:
    """The run as if it had been opened by the folder that it was rescued to, if there is one."""
    rescued = None if run.found_at else rescued_place(run)
    return run.model_copy(update={"found_at": rescued}) if rescued else run


def is_same_place(first: str | None, second: str | None) -> bool:
    def spelled_out(place: str) -> str:
        return place if "://" in place else os.path.realpath(os.path.expanduser(place))

    return bool(first and second and spelled_out(first) == spelled_out(second))


def final_weights_places(settings: dict[str, object]) -> list[str]:
    """The folders of the runs whose final weights a recipe starts from."""
    rl, places = settings.get("rl"), []
    for model in (settings.get("model"), rl.get("reward_model") if isinstance(rl, dict) else None):
        origin = str(model.get("from")) if isinstance(model, dict) else ""
        if origin.startswith("run:") and origin.endswith(f"/{pins.FINAL}"):
            places.append(origin.removeprefix("run:").removesuffix(f"/{pins.FINAL}"))
    return places


def awaited_names(run: Run) -> list[str]:
    """The runs that must succeed before this one starts: the stage before it, and its live origins."""
    origins = [place.rpartition("/")[2] for place in final_weights_places(run.latest.settings)]
    return list(dict.fromkeys(filter(None, [run.follows, *origins])))
