"""`podctl branch`: a new run that goes on from another's checkpoint."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path

from podctl.pods.reference import PodRef
from podctl.pods.registry import canonical_name
from podctl.runs.jobs.catalog import new_trainer_job
from podctl.runs.jobs.job import NewJob
from podctl.runs.jobs.launch import Options
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import final_snapshot
from podctl.runs.supervisor.importing import UNKNOWN_POD, open_run
from podctl.runs.supervisor.resuming import unpacking_bundle
from podctl.runs.supervisor.supervisor import Supervisor
from trainer.spec.errors import RequestError
from trainer.spec.recipe.effect import check_effect
from trainer.spec.recipe.loader import RecipeDraft, stored_recipe
from trainer.spec.recipe.resuming import check_branchable
from trainer.spec.storage.store import storage_of


def recipe_of(run: Run) -> RecipeDraft:
    if run.latest.program:
        raise RequestError(f"{run.key} runs your own program, and so has no recipe.")
    return stored_recipe(run.latest.settings, f"the recipe of {run.key}")


def _recipe_to_branch(parent: Run, step: int) -> RecipeDraft:
    """Return the latest recipe, but with the rate that trained this step. A later one may have diverged."""
    finals = ((attempt, final_snapshot(parent, attempt)) for attempt in parent.attempts)
    savers = (attempt for attempt, final in finals if final and (final.checkpoint_step or 0) >= step)
    settings = parent.latest.settings
    rate = next(savers, parent.latest).settings["optimizer"]["learning_rate"]
    if rate != settings["optimizer"]["learning_rate"]:
        optimizer = settings["optimizer"] | {"learning_rate": rate, "from_current_rate": True}
        settings = settings | {"optimizer": optimizer}
    return stored_recipe(settings, f"the recipe of {parent.key}")


@contextlib.contextmanager
def branching(text: str, pod: PodRef | None, options: Options) -> Iterator[tuple[NewJob, PodRef, Options]]:
    """`text` is RUN[@STEP]. On its parent's pod, a branch uses its parent's platform."""
    match = re.fullmatch(r"(.+)@(\d{1,10})", text)
    parent = open_run(match[1] if match else text)
    parent_recipe, attempt = recipe_of(parent), parent.latest
    if pod is None and attempt.pod == UNKNOWN_POD:
        raise RequestError(f"It is not known where {parent.key} ran.", hint="Name a pod with --pod.")
    with Supervisor(parent) as supervisor, unpacking_bundle(supervisor) as unpack:
        step = int(match[2]) if match else supervisor.update().checkpoint_step
        if step is None:
            raise RequestError(
                f"{parent.key} has saved no checkpoint.", hint=f"See `podctl status {parent.key}`."
            )
        place = str(parent.found_at or parent.place)
        branch_keys = {"checkpoint.dir": storage_of(place), "checkpoint.branch_from": f"{place}/{step}"}
        inherited = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in branch_keys.items()]
        if isinstance(attempt.settings.get("export"), str):  # The parent exports to that folder.
            inherited.append("export=false")
        draft = _recipe_to_branch(parent, step).with_overrides(inherited, "the branch's")
        draft = draft.with_overrides(options.overrides)
        check_branchable(parent_recipe.resolve().recipe, draft.resolve().recipe, step)
        check_effect([draft])
        if pod is None or canonical_name(pod.name) == attempt.pod:
            pod = pod or PodRef(attempt.pod, None, attempt.project, attempt.pod_ref.kind)
            options = options.on_platform_of(attempt)
        overridden = {variable.partition("=")[0] for variable in options.variables}
        kept = [
            name if value is None else f"{name}={value}"
            for name, value in attempt.variables.items()
            if name not in overridden
        ]
        options = dataclasses.replace(options, variables=[*kept, *options.variables])
        yield new_trainer_job(Path(parent.name), draft, unpack), pod, options
