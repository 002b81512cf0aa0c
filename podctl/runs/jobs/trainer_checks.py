"""Refuse, before a run starts, a recipe that would fail or cost too much, so that no run is left behind."""

import json
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace

from podctl.deploy.deployment import Deployed
from podctl.deploy.hardware import Hardware
from podctl.deploy.launched_files import LaunchedFiles, RecipeInput
from podctl.deploy.vocabulary import ASSUMED_VOCABULARY, known_vocabulary
from podctl.pods.gcp.buckets import open_bucket
from podctl.remote.agents.fleet import Fleet
from podctl.runs.jobs.stored_inputs import stored_draft
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import run_at
from trainer.spec import operations
from trainer.spec.accelerators import Accelerator
from trainer.spec.errors import RequestError, UserError
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.memory import estimate_memory
from trainer.spec.estimates.strategies import Devices, choose, resolve
from trainer.spec.estimates.workload import StepWork, Workload
from trainer.spec.operations import Settings, request
from trainer.spec.parallelism.mesh import Shape, describe_mesh
from trainer.spec.recipe.schema import Recipe
from trainer.spec.sources.files import is_url
from trainer.spec.storage.pins import split_checkpoint
from trainer.spec.storage.store import zonal_bucket_error

# This maps each check in `trainer.operations.launch_checks` to the settings that it depends on, as JSON.
Checks = dict[str, str]

# Cache the checks that passed, since a sweep's trials mostly differ in settings that no check depends on.
_passed: weakref.WeakKeyDictionary[Fleet, set[tuple[str, str]]] = weakref.WeakKeyDictionary()
# This maps the name prefix of a multi-region or dual-region to the name prefix of its regions.
_CONTINENTS = {"us": "us-", "nam": "us-", "eu": "europe-", "asia": "asia-"}
_MOST_DELETED_PER_KEPT = 10
_TYPICAL_UTILIZATION = 0.4
_TYPICAL_VOCABULARY = 50_000


def check_strategy(recipe: Recipe, hardware: Hardware, say: Callable[[str], None], *, is_new: bool) -> Shape:
    """Refuse a recipe that suits no mesh of the pod, or cannot fit. Return the mesh of a new run."""
    accelerator, slices = hardware.accelerator, hardware.slices
    work = StepWork(recipe, known_vocabulary(recipe) or ASSUMED_VOCABULARY)
    strategy = choose(work, Devices(hardware.platform, hardware.devices, accelerator, slices))
    if is_new or recipe.mesh or not accelerator:  # Otherwise the checkpoint may hold another mesh.
        say(f"Mesh: {describe_mesh(strategy.mesh)}.")
    if accelerator:
        say(check_memory(strategy.applied_to(recipe), accelerator, slices))
    return strategy.mesh


def check_memory(recipe: Recipe, accelerator: Accelerator, slices: int) -> str:
    """Return what to tell the user. Refuse only what cannot fit however wrong the estimate is."""
    known, limit = known_vocabulary(recipe), accelerator.usable_hbm_bytes
    pod = f"--accelerator {accelerator.name}" + (f" --slices {slices}" if slices > 1 else "")
    advice = f"`podctl plan RECIPE {pod}` asks the compiler, and proposes changes."
    if recipe.model.layer or recipe.optimizer.factory:
        return f"Memory is not estimated for a layer or an optimizer of your own. {advice}"
    work = resolve(Workload(recipe, known or ASSUMED_VOCABULARY, accelerator, slices))
    state = estimate_memory(replace(work, vocab_size=known or 1)).state
    if state > limit:
        raise RequestError(
            f"The model does not fit a {accelerator.name}: its weights and optimizer state alone take "
            f"{state / 2**30:.1f} GiB on each device, which has {limit / 2**30:.1f}.",
            hint=advice,
        )
    total = estimate_memory(work).total
    line = (
        f"Memory, by estimate: {total / 2**30:.1f} of {limit / 2**30:.1f} GiB on each device, "
        f"with remat {work.recipe.model.remat} and accumulation {work.recipe.train.accumulation}."
    )
    return line if total <= limit else f"{line} Warning: the step will probably not fit. {advice}"


def check_buckets(
    folder: str, recipe: Recipe, peak_flops: float | None, zone: str | None = None, *, may_refuse: bool = True
) -> list[str]:
    """Check the bucket of the checkpoint `folder`, and return warnings of buckets outside the pod's region.

    `peak_flops` is the whole pod's, if it has TPUs. A bucket that this machine may not query is skipped,
    since only the workers need it.
    """
    if not (zone or may_refuse):
        return []
    urls = [folder, *_source_patterns(recipe)] if zone else [folder]
    region, warnings = (zone or "").rpartition("-")[0], []
    for bucket in sorted({f"gs://{url.split('/')[2]}" for url in urls if url.startswith("gs://")}):
        try:
            description = open_bucket(bucket).describe()
        except UserError:
            continue
        if may_refuse and f"{folder}/".startswith(f"{bucket}/"):
            if description.is_zonal:
                raise zonal_bucket_error(bucket)
            _check_soft_delete(bucket, description.soft_delete_seconds, recipe, peak_flops)
        locations = description.locations
        if region and locations and not any(_contains_region(location, region) for location in locations):
            warnings.append(
                f"warning: {bucket} is in {' and '.join(locations)}, and the pod is in {region}. "
                "Traffic between regions is slower, and is billed."
            )
    return warnings


def _check_soft_delete(bucket: str, seconds: int, recipe: Recipe, peak_flops: float | None) -> None:
    """Refuse a bucket that would bill far more checkpoints than are kept."""
    checkpoint = recipe.checkpoint
    kept = checkpoint.keep + (recipe.train.steps // checkpoint.keep_every if checkpoint.keep_every else 0)
    deleted = _saves_within(seconds, recipe, peak_flops) - checkpoint.keep
    if seconds and deleted > _MOST_DELETED_PER_KEPT * kept and not checkpoint.allow_soft_delete:
        raise RequestError(
            f"{bucket} has soft delete on, so it keeps and bills each deleted checkpoint for "
            f"{seconds / 86_400:.0f} days. That would be about {deleted:,} checkpoints, "
            f"where the run keeps {kept}.",
            hint=f"Turn it off: `gcloud storage buckets update {bucket} --clear-soft-delete`. "
            "To pay for them instead, add --set checkpoint.allow_soft_delete=true",
        )


def _saves_within(seconds: float, recipe: Recipe, peak_flops: float | None) -> int:
    """Estimate the largest number of saves in any period of this length."""
    checkpoint, steps = recipe.checkpoint, float(recipe.train.steps)
    by_the_clock = 0.0
    if peak_flops:  # Nothing tells how long a step takes on other hardware.
        work = StepWork(recipe, recipe.model.vocab_size or _TYPICAL_VOCABULARY)
        step_seconds = model_flops(work) / (peak_flops * _TYPICAL_UTILIZATION)
        steps = min(steps, seconds / step_seconds)
        if checkpoint.every_minutes:
            by_the_clock = min(steps * step_seconds / (60 * checkpoint.every_minutes), steps)
    return round(max(steps / checkpoint.every if checkpoint.every else 0, by_the_clock))


def _contains_region(location: str, region: str) -> bool:
    if "-" in location:
        return location == region
    return any(location.startswith(name) and region.startswith(start) for name, start in _CONTINENTS.items())


def due_checks(
    run: Run,
    recipe: Recipe,
    inputs: set[RecipeInput],
    launched: LaunchedFiles,
    newest: int | None,
    *,
    is_pod_busy: bool,
) -> Checks:
    """Return the trainer's checks that this attempt could fail. A run that has saved has passed some."""
    checks, sources = _checks_of(recipe), _source_patterns(recipe)
    # `earlier` is the run that saved the checkpoint from which this attempt starts.
    parent = recipe.checkpoint.branch_from
    earlier = run if newest else parent and run_at(split_checkpoint(parent)[0])
    if earlier:
        passed = _checks_of(stored_draft(earlier).resolve().recipe)
        if not newest:  # A branch takes the current code, so only its parent's data check still holds.
            passed = {name: subject for name, subject in passed.items() if name == "data"}
        read_by_data = {named for named in inputs if named.kind not in ("code", "weights")}
        if any(map(is_url, sources)) or not read_by_data <= launched.by_input.keys():
            passed.pop("data", None)  # Files that the bundle does not hold may have changed.
        checks = {name: subject for name, subject in checks.items() if subject != passed.get(name)}
    elif is_pod_busy and any(map(is_url, [*sources, recipe.tokenizer])):
        # A run that is ahead in the queue may have yet to write these files.
        checks = {name: subject for name, subject in checks.items() if name == "reward"}
    is_due = {
        # A folder on a disk has been checked already, before anything was installed.
        "folder": not run.attempts and is_url(recipe.checkpoint.dir or ""),
        "export": recipe.export and (newest or 0) < recipe.train.steps,
    }
    return {name: run.name for name in is_due if is_due[name]} | checks


def _source_patterns(recipe: Recipe) -> list[str]:
    return [source.files or source.tfds or "" for source in recipe.data.sources_by_key.values()]


def _checks_of(recipe: Recipe) -> Checks:
    """List the checks that could fail for this recipe, from the quickest to the slowest."""
    settings, sources = recipe.to_settings(), list(recipe.data.sources_by_key.values())
    is_built_in = (
        recipe.tokenizer == "bytes" and len(sources) == 1 and sources[0].builtin and not sources[0].transform
    )
    data_keys = ("task", "data", "tokenizer", "chat_template", "chat_template_kwargs")
    step_settings = [settings["model"], recipe.optimizer.options, recipe.train.options, bool(recipe.eval)]
    subjects = {
        "reward": recipe.reward_function,
        "data": None if is_built_in else [*(settings[key] for key in data_keys), recipe.model.vocab_size],
        "code": [*recipe.own_code.values(), *step_settings] if recipe.own_code else None,
        "tasks": settings["eval"],
    }
    return {name: json.dumps([subject, recipe.requirements]) for name, subject in subjects.items() if subject}


def check_on_worker(
    checks: Checks,
    settings: Settings,
    place: str,
    mesh: Mapping[str, int],
    has_saved: bool,
    fleet: Fleet,
    deployed: Deployed,
    variables: Mapping[str, str],
) -> None:
    """Have worker 0 make the trainer's own checks, with the user's `variables`."""
    passed = _passed.setdefault(fleet, set())
    if not (names := [name for name, subject in checks.items() if (name, subject) not in passed]):
        return
    operation = request(
        operations.check_launch, checks=names, recipe=settings, place=place, mesh=mesh, has_saved=has_saved
    )
    devices = math.prod(mesh.values()) if "code" in names else 1
    error = deployed.ask(fleet, operation, {**variables, "JAX_NUM_CPU_DEVICES": str(devices)}).errors.get(0)
    # Any other fault, such as an outage or a time-out, is left for the trainer to report or to get past.
    if isinstance(error, RequestError):
        raise error
    passed.update(checks.items())
