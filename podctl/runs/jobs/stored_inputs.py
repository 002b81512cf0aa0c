"""Decide which of a recipe's files come from a stored bundle: the run's own, its parent's or its origin's."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from podctl.deploy.launched_files import NO_LAUNCHED_FILES, LaunchedFiles, RecipeInput, code_input, inputs_of
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.copying import pull
from podctl.runs.jobs.job import UnpackBundle
from podctl.runs.jobs.launch import LaunchContext
from podctl.runs.records.bundles import unpack_bundle
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder, run_at
from trainer.spec.errors import WorkError, first_few
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe, stored_recipe
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.parts import NamedFiles
from trainer.spec.sources.files import is_url
from trainer.spec.storage.pins import split_checkpoint
from trainer.spec.storage.record_folder import bundle_name

_unpacked: dict[str, Path] = {}  # by the bundle's name, so that the trials of a sweep share one


def stored_draft(run: Run, overrides: Sequence[str] = ()) -> RecipeDraft:
    return stored_recipe(run.latest.settings, f"the recipe of {run.key}", overrides)


def for_resume(
    context: LaunchContext, named: NamedFiles, unpack: UnpackBundle, fleet: Fleet
) -> LaunchedFiles:
    """A resume takes from this machine only the files that `--set` newly names."""
    run, say = context.run, context.progress.say
    if not (before := inputs_of(stored_draft(run).resolve().files)):
        return NO_LAUNCHED_FILES
    if not (unpacked := unpack() or _unpack_from_pod(run, fleet)):
        say(f"No stored bundle of {run.key} can be read, so it takes today's files.")
        return NO_LAUNCHED_FILES
    launched = LaunchedFiles.of(unpacked, before & inputs_of(named), with_others=True)
    if not context.options.recovery and (differences := _describe_differences(launched)):
        say(
            f"{run.key} keeps the files that it was launched with, though {differences}. "
            "`podctl branch` goes on with today's files."
        )
    return launched


def for_branch(
    context: LaunchContext, named: NamedFiles, unpack: UnpackBundle, checkpoint: str
) -> LaunchedFiles:
    """A branch uses this machine's current files where they exist, and otherwise its parent's.

    The tokenizer stays the parent's, because its weights were trained on those ids.
    """
    parent = run_at(split_checkpoint(checkpoint)[0])
    if not (parent and (unpacked := unpack())):
        return NO_LAUNCHED_FILES

    def takes_current(item: RecipeInput) -> bool:
        if item.kind in ("code", "tasks"):
            return os.path.exists(item.path)
        is_edited = item.files() and any(LaunchedFiles.of(unpacked, [item]).differences())
        return bool(is_edited) and item.kind not in ("tokenizer", "weights")

    parents = inputs_of(stored_draft(parent).resolve().files)
    shared = parents & inputs_of(named)
    current = set(filter(takes_current, shared))
    # The branch also reads the sources that it drops, one last time.
    dropped = {item for item in parents - shared if item.kind == "data"}
    launched = LaunchedFiles.of(unpacked, shared - current | dropped, with_others=True)
    # A data file that has since been deleted must not match the source's pattern again.
    replaced = LaunchedFiles.of(unpacked, (item for item in current if item.kind == "data")).copies
    if differences := _describe_differences(launched):
        context.progress.say(f"The branch takes these files from {parent.key}, though {differences}.")
    others = {path: copy for path, copy in launched.others.items() if path not in replaced}
    return LaunchedFiles(launched.by_input, others)


def for_new_run(draft: RecipeDraft, resolved: ResolvedRecipe, sections: Sequence[str]) -> LaunchedFiles:
    """Files inherited from `run:X` come from X's bundle, unless the recipe names them itself."""
    recipe, first = resolved.recipe, resolved
    while first.follows:  # A stage inherits through the stages before it.
        first = draft.at_stage(first.follows).resolve(sections)

    def is_named(*key: str) -> bool:
        is_in_section = key in first.places and bool(first.hardware_sections or first.stage)
        return is_in_section or bool(draft.raw_value(".".join(key)))

    inherited = [RecipeInput("tokenizer", recipe.tokenizer)]
    inherited += [] if is_named("chat_template") else [RecipeInput("template", recipe.chat_template or "")]
    inherited += [] if is_named("model", "layer") else [code_input(recipe.model.layer)]
    launched = origin_files(first.recipe.model.origin, inherited)
    for key, model in recipe.frozen_models_by_key.items():
        layer = [] if (*key, "layer") in resolved.places else [code_input(model.layer)]
        launched = _frozen_model_files(model.origin, layer) | launched
    return launched


def origin_files(origin: str | None, inputs: Iterable[RecipeInput]) -> LaunchedFiles:
    """Return the `inputs` that the run in a `model.from` was launched with. Other origins have none."""
    inputs = {named for named in inputs if os.path.isabs(named.path)}
    if not (inputs and (place := _folder_of(origin)) and (run := run_at(place))):
        return NO_LAUNCHED_FILES
    settings, name = run.latest.settings, run.latest.bundle
    inputs &= {
        RecipeInput("tokenizer", settings["tokenizer"]),
        RecipeInput("template", settings.get("chat_template") or ""),
        code_input(settings["model"].get("layer")),
    }
    if not (inputs and name):
        return NO_LAUNCHED_FILES
    if name not in _unpacked:
        into = _scratch_folder()
        if not unpack_from_anywhere(run, name, into, lambda: RunFolder(place)):
            return NO_LAUNCHED_FILES
        _unpacked[name] = into
    return LaunchedFiles.of(_unpacked[name], inputs)


def _frozen_model_files(origin: str | None, layer: Iterable[RecipeInput]) -> LaunchedFiles:
    """Include the model's tokenizer, because the trainer compares it with the policy's."""
    run = run_at(place) if (place := _folder_of(origin)) else None
    tokenizer = [RecipeInput("tokenizer", run.latest.settings["tokenizer"])] if run else []
    return LaunchedFiles(origin_files(origin, layer).by_input, origin_files(origin, tokenizer).copies)


def unpack_from_anywhere(run: Run, name: str, into: Path, folder: Callable[[], RunFolder | None]) -> bool:
    """The run's folder is opened only if this machine has no intact copy of the bundle."""
    unpack = functools.partial(unpack_bundle, run, name, into, with_links=bool(run.latest.program))
    with contextlib.suppress(WorkError):
        if unpack(None):
            return True
    return unpack(folder())


def _unpack_from_pod(run: Run, fleet: Fleet) -> Path | None:
    """Fetch the bundle from worker 0. A run of record version 7 or earlier may have its only copy there."""
    if not (name := run.latest.bundle) or is_url(str(run.place)):
        return None
    scratch, source = _scratch_folder(), f"{run.place}/{bundle_name(name)}"
    if not pull(fleet, [0], source, scratch, lambda *_: None).values:
        return None
    # Arrange the file as it is in the run's folder.
    os.renames(scratch / "worker-0" / os.path.basename(source), scratch / bundle_name(name))
    into = scratch / "unpacked"
    return into if unpack_bundle(run, name, into, RunFolder(str(scratch))) else None


def _scratch_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="podctl-bundle-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _folder_of(origin: str | None) -> str | None:
    if not (origin and origin.startswith(RUN_PREFIX)):
        return None
    return split_checkpoint(origin.removeprefix(RUN_PREFIX))[0]


def _describe_differences(launched: LaunchedFiles) -> str | None:
    return first_few(list(launched.differences()), separator="; ") or None
