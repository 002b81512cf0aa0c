"""Find what a run starts from: its own checkpoint, its parent's, `model.from`, or random weights."""

import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from etils import epath
from flax.traverse_util import flatten_dict

from trainer.checkpoints.checkpoint import Checkpoints, SavedRun
from trainer.checkpoints.integrity import State
from trainer.checkpoints.own_code import CodeDigests, digests_of, edits
from trainer.checkpoints.step_folders import list_step_folders
from trainer.data.sources.storage import Storage
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.models.adapters import merged
from trainer.models.stacks import only_stacks
from trainer.runtime.cluster import Cluster
from trainer.runtime.compile_cache import CompileCache
from trainer.spec.errors import RequestError, TransientError, no_checkpoint_error, unshared_folder_error
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.resuming import (
    check_branchable,
    check_resumable,
    with_former_defaults,
    with_former_max_segments,
    with_settled_models,
)
from trainer.spec.recipe.schema import Recipe
from trainer.spec.storage.claim import Claim
from trainer.spec.storage.store import open_store
from trainer.spec.tasks import FROZEN_MODELS
from trainer.training.report import Reporter
from trainer.training.step import StepFunctions
from trainer.weights.loading import check_same_tokenizer, load_weights, open_checkpoint, settled_model
from trainer.weights.published import Rounding


@dataclass(frozen=True)
class RunSetup:
    recipe: Recipe
    checkpoint_folder: str
    staged_root: str | None
    resume: Literal["never", "if-saved", "always"]
    devices: Sequence[Any]
    run_id: str | None = None

    @functools.cached_property
    def claim(self) -> Claim:
        return Claim(open_store(self.checkpoint_folder), self.checkpoint_folder, self.run_id)


@dataclass(frozen=True)
class Start:
    recipe: Recipe  # including the values that `saved` has fixed
    checkpoints: Checkpoints
    saved: SavedRun | None  # the run's own checkpoint or its parent's, if it goes on from one
    parent: Checkpoints | None  # a branch's parent's, until the branch has a checkpoint of its own
    code: CodeDigests

    @property
    def step(self) -> int:
        return self.saved.step if self.saved else 0


def find_start(setup: RunSetup, cluster: Cluster, report: Reporter) -> Start:
    """Claim the folder, find the checkpoint to go on from, and check the recipe and code against it."""
    recipe, folder = setup.recipe, epath.Path(setup.checkpoint_folder)
    check_shared_folder(folder, cluster)
    _claim_folder(setup, cluster, report)
    checkpoints = Checkpoints(
        folder, recipe.checkpoint.keep, recipe.checkpoint.keep_every, cluster, report.warn
    )
    saved, parent = checkpoints.latest(), None
    if not saved and setup.resume == "always":
        raise no_checkpoint_error(str(folder))
    if not saved and recipe.checkpoint.branch_from:
        parent, saved = open_checkpoint(recipe.checkpoint.branch_from, cluster)
    if saved:
        recipe = _checked_against(saved, recipe, is_branch=bool(parent))
    code = digests_of(recipe.own_code, Storage(setup.staged_root))
    for edit in edits(saved.code if saved else {}, code):
        if not parent:
            hint = "Put it back as it was. Or go on with the new code under a new name, by `podctl branch`."
            raise RequestError(edit, hint=hint)
        report.note(f"{edit} The branch uses the new code.")
    return Start(recipe, checkpoints, saved, parent, code)


def _claim_folder(setup: RunSetup, cluster: Cluster, report: Reporter) -> None:
    def has_checkpoints() -> bool:
        return bool(list_step_folders(epath.Path(setup.checkpoint_folder))[0])

    def take() -> tuple[str, str | None] | None:
        try:
            setup.claim.take(setup.resume, has_checkpoints, report.say)
        except RequestError as refusal:
            return refusal.message, refusal.hint
        return None

    if refusal := cluster.broadcast(take):
        raise RequestError(refusal[0], hint=refusal[1])


def _checked_against(saved: SavedRun, recipe: Recipe, *, is_branch: bool) -> Recipe:
    if not saved.data.conventions.scales_max_segments:
        recipe = with_former_max_segments(saved.recipe, recipe)
    if not saved.schedule:
        recipe = with_former_defaults(saved.recipe, recipe)
    recipe = with_settled_models(saved.recipe, recipe)
    if is_branch:
        check_branchable(saved.recipe, recipe, saved.step)
    else:
        check_resumable(saved.recipe, recipe)
    return recipe


def settle_models(
    recipe: Recipe, tokenizer: Tokenizer, storage: Storage, cluster: Cluster, report: Reporter
) -> Recipe:
    """Fill in the keys that depend on the weights and the tokenizer. Checkpoints then store the result."""
    settle = functools.partial(
        settled_model,
        tokenizer=tokenizer,
        storage=storage,
        cluster=cluster,
        on_progress=lambda: report.heartbeat.begin("reading data"),
    )
    written, frozen = recipe.model, recipe.frozen_models_by_key
    model = settle(written, trains="adapters" if recipe.lora else "all")
    if written.tied_embeddings and not model.tied_embeddings:
        report.note(f"The head of {written.origin} differs from its embedding, so the two are not tied.")
    if written.vocab_size not in (None, model.vocab_size):
        report.note(
            f"The embedding has {model.vocab_size:,} rows for this tokenizer, not {written.vocab_size:,}."
        )
    for key in frozen:
        check_same_tokenizer(dotted(key), frozen[key], tokenizer, storage, cluster)
    return recipe.with_models({("model",): model, **{key: settle(frozen[key]) for key in frozen}})


def restore(start: Start, abstract: State, cache: CompileCache) -> tuple[SavedRun, State]:
    """Restore `start.saved`. A resume passes over damaged checkpoints, but a branch needs the named one."""
    saved = start.saved
    while True:
        assert saved is not None  # `latest` raises once all have proved to be damaged.
        if start.parent:
            return saved, start.parent.restore_exactly(saved, abstract, cache)
        if state := start.checkpoints.restore_state(saved, abstract, cache):
            return saved, state
        saved = start.checkpoints.latest()  # All checkpoints of a run pin the same files and tokenizer.


def load_origins(functions: StepFunctions, cluster: Cluster, report: Reporter) -> State:
    """Create the state of a fresh run, with the weights that the `from` of each of its models names."""
    others = {name: model for name, model in functions.frozen.items() if FROZEN_MODELS[name].key}
    loaded = {}
    for name, model in {"weights": functions.model, **others}.items():
        if not model.settings.origin:
            continue
        report.say(f"weights from {model.settings.origin}")
        on_progress = functools.partial(report.heartbeat.begin, "restoring")
        rounding = Rounding()
        loaded[name] = load_weights(model, model.storage, cluster, on_progress, rounding)
        if any(cluster.gather(rounding.has_happened)) and name == "weights":
            report.note(
                f"LoRA holds and saves the matrices of {model.settings.origin} rounded to bfloat16, in "
                "which it computes. An export or a model.from of this run gets the rounded matrices too. To "
                "keep them exact, launch with --set train.precision=float32"
            )
        needed = flatten_dict(only_stacks(merged(model.abstract, None)))
        if lacking := needed.keys() - flatten_dict(loaded[name]).keys():
            names = ", ".join(sorted({".".join(map(str, path[1:])) for path in lacking}))
            report.note(f"model.from lacks these weights of model.layer, which start afresh: {names}.")
    return functions.create_state(loaded)


def check_shared_folder(folder: epath.Path, cluster: Cluster) -> None:
    """Every process writes a file, and must then see the leader's."""
    token = cluster.broadcast(lambda: secrets.token_hex(8))

    def marker(worker: int) -> epath.Path:
        # The file goes beside the run's folder, so that a refused run does not create that folder.
        return folder.parent / f".podctl-check-{token}-{worker}"

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        marker(cluster.worker).write_text("")
    except TransientError:
        raise
    except Exception as error:  # Each storage back end has errors of its own.
        raise RequestError(
            f"Cannot write to the checkpoint folder {folder.parent}: {error}",
            hint="Check its permissions, or choose another with --storage.",
        ) from None
    workers = cluster.gather(cluster.worker)
    cannot_see = cluster.gather(not marker(workers[0]).exists())
    marker(cluster.worker).unlink(missing_ok=True)  # The removal may be retried after it succeeded.
    if any(cannot_see):
        raise unshared_folder_error(str(folder.parent), workers[cannot_see.index(True)], workers[0])
