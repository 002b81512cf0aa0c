"""Decide which of a recipe's files come from a stored bundle: the run's own, its parent's or its origin's."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from podctl.deploy.launched_files import NONE_LAUNCHED, Input, LaunchedFiles, code_input, inputs_of
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.copying import pull
from podctl.runs.records.bundles import unpack_bundle
from podctl.runs.records.places import run_at
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from trainer.spec.errors import WorkError, first_few
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.parts import NamedFiles
from trainer.spec.sources.files import is_url
from trainer.spec.storage.pins import split_checkpoint
from trainer.spec.storage.record_folder import bundle_name

_unpacked: dict[str, Path] = {}  # by the bundle's name, so that the trials of a sweep share one


def for_resume(unpacked: Path, before: NamedFiles, now: NamedFiles) -> LaunchedFiles:
    """Only what `--set` newly names is taken from this machine."""
    return LaunchedFiles.of(unpacked, inputs_of(before) & inputs_of(now), with_others=True)


def for_branch(unpacked: Path, parents: NamedFiles, now: NamedFiles) -> LaunchedFiles:
    """A branch takes today's files, as far as this machine has them.

    The tokenizer stays the parent's, because its weights were trained on those ids.
    """

    def is_todays(each: Input) -> bool:
        if each.kind in ("code", "tasks"):
            return os.path.exists(each.path)
        is_edited = each.files() and any(LaunchedFiles.of(unpacked, [each]).differences())
        return bool(is_edited) and each.kind not in ("tokenizer", "weights")

    shared = inputs_of(parents) & inputs_of(now)
    todays = set(filter(is_todays, shared))
    # The sources that it drops are read once more too.
    dropped = {each for each in inputs_of(parents) - shared if each.kind == "data"}
    launched = LaunchedFiles.of(unpacked, shared - todays | dropped, with_others=True)
    # A data file that has since been deleted must not match the source's pattern again.
    replaced = LaunchedFiles.of(unpacked, (each for each in todays if each.kind == "data")).copies
    return LaunchedFiles(
        launched.by_input, {path: copy for path, copy in launched.others.items() if path not in replaced}
    )


def of_origin(origin: str | None, wanted: Iterable[Input]) -> LaunchedFiles:
    """Those of `wanted` that the run behind a `model.from` was launched with. Any other origin has none."""
    wanted = {each for each in wanted if os.path.isabs(each.path)}
    if not (wanted and (place := _folder_of(origin)) and (run := run_at(place))):
        return NONE_LAUNCHED
    settings, name = run.latest.settings, run.latest.bundle
    wanted &= {
        Input("tokenizer", settings["tokenizer"]),
        Input("template", settings.get("chat_template") or ""),
        code_input(settings["model"].get("layer")),
    }
    if not (wanted and name):
        return NONE_LAUNCHED
    if name not in _unpacked:
        into = _scratch_folder()
        if not unpack_from_anywhere(run, name, into, lambda: RunFolder(place)):
            return NONE_LAUNCHED
        _unpacked[name] = into
    return LaunchedFiles.of(_unpacked[name], wanted)


def of_reward_model(origin: str | None, layer: Iterable[Input]) -> LaunchedFiles:
    """Its tokenizer is sent too, because the trainer compares that with the policy's."""
    run = run_at(place) if (place := _folder_of(origin)) else None
    tokenizer = [Input("tokenizer", run.latest.settings["tokenizer"])] if run else []
    return LaunchedFiles(of_origin(origin, layer).by_input, of_origin(origin, tokenizer).copies)


def unpack_from_anywhere(run: Run, name: str, into: Path, folder: Callable[[], RunFolder | None]) -> bool:
    """The run's folder is opened only if this machine has no sound copy of the bundle."""
    unpack = functools.partial(unpack_bundle, run, name, into, with_links=bool(run.latest.program))
    with contextlib.suppress(WorkError):
        if unpack(None):
            return True
    return unpack(folder())


def unpack_from_pod(run: Run, fleet: Fleet) -> Path | None:
    """For a run of record version 7 or earlier, whose only bundle may lie on a disk of the workers."""
    if not (name := run.latest.bundle) or is_url(str(run.place)):
        return None
    scratch, source = _scratch_folder(), f"{run.place}/{bundle_name(name)}"
    if not pull(fleet, [0], source, scratch, lambda *_: None).values:
        return None
    # Laid out as in the run's folder.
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


def describe_differences(launched: LaunchedFiles) -> str | None:
    return first_few(list(launched.differences()), separator="; ") or None
