"""Everything before the first step: check, open the data, and create or restore the state."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import jax
from etils import epath

from trainer.checkpoint import Checkpoints, Saved
from trainer.cluster import Cluster
from trainer.compile_cache import CompileCache
from trainer.data.batch import HostBatch, lane_totals
from trainer.data.catalog import build_catalog
from trainer.data.checks import check_kept, survey
from trainer.data.pipeline import LAYOUT, Pipeline
from trainer.data.prefetch import Prefetcher
from trainer.data.python_docs import python_docs
from trainer.data.storage import Storage
from trainer.data.tokenizer import load_tokenizer
from trainer.evaluation.in_training import load_tasks
from trainer.kernels.self_check import check_kernels
from trainer.models.adapters import Weights, trainable
from trainer.models.template import Template
from trainer.placement import BatchPlacement
from trainer.report import Reporter
from trainer.rollouts import RewardFunction
from trainer.sharding import build_mesh, count_slices
from trainer.shared_folder import check_shared_folder
from trainer.spec.claim import Claim
from trainer.spec.errors import RequestError, no_checkpoint_error
from trainer.spec.layout import describe_mesh, mesh_shape
from trainer.spec.recipe import Recipe
from trainer.spec.resuming import check_resumable
from trainer.spec.store import open_store
from trainer.step import Program, State
from trainer.step_folders import list_step_folders
from trainer.weights.loading import check_same_tokenizer, load_weights

if TYPE_CHECKING:
    from trainer.evaluation.tasks import Tasks


@dataclass(frozen=True)
class Job:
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
class Prepared:
    program: Program
    pipeline: Pipeline
    placement: BatchPlacement
    checkpoints: Checkpoints
    saved_step: int  # 0 for a fresh run
    state: State | None  # restored, or made from other weights
    first_batch: HostBatch | None  # None if a resumed run has used up its data
    later_batches: Prefetcher
    held_out: list[HostBatch]
    reward_function: RewardFunction | None
    tasks: "Tasks | None"  # of the recipe's `eval`, on process 0
    compile_cache: CompileCache
    claim: Claim


def prepare(job: Job, cluster: Cluster, report: Reporter) -> Prepared:
    recipe, devices = job.recipe, job.devices
    report.phase("checking")
    shape = mesh_shape(recipe, len(devices), count_slices(devices))
    folder = epath.Path(job.checkpoint_folder)
    check_shared_folder(folder, cluster)
    _claim_folder(job, cluster, report)
    checkpoints = Checkpoints(
        folder, recipe.checkpoint.keep, recipe.checkpoint.keep_every, cluster, report.warn
    )
    saved = _find_checkpoint(job, checkpoints)

    report.phase("reading data")
    pipeline = _open_pipeline(job, saved, cluster)
    for key, files in pipeline.catalog.items():
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        report.say(f"{key}: {files[0]['path']}{more}, {sum(file['size'] for file in files):,} bytes")
    if not saved:
        report.notes(cluster.broadcast(lambda: survey(pipeline)))
    tasks = load_tasks(pipeline, cluster) if recipe.eval else None
    mesh = build_mesh(shape, devices)
    cache = CompileCache(folder.parent, mesh, cluster, report.say)
    program = Program(recipe, pipeline.vocab_size, mesh, cache)
    reward_function = RewardFunction(pipeline) if recipe.reward_function else None
    state = None
    if saved:
        report.phase("restoring")
        saved, state = _restore(saved, checkpoints, program, cache)
        report.phase("reading data")
    saved_step, last_step = saved.step if saved else 0, recipe.train.steps
    checkpoints.check_can_save(
        lambda step: (
            saved_step < step <= last_step and (step == last_step or recipe.checkpoint.is_due_at(step))
        )
    )
    checkpoints.set_damaged_aside()
    placement = BatchPlacement(recipe, program.batch_sharding)
    # On CPUs, another process would only take memory and cores from the step.
    workers = int(devices[0].platform != "cpu") if recipe.data.workers is None else recipe.data.workers
    batches = Prefetcher(pipeline, placement.lanes, saved.data.lanes if saved else None, workers)
    first_batch = next(batches)
    has_data = any(cluster.gather(not first_batch.is_empty))
    if not saved:
        check_kept(pipeline, tallies := lane_totals(cluster.gather(first_batch.tallies)))
        if recipe.task != "pretrain":
            report.data(0, tallies)
    held_out = _held_out_batches(pipeline, placement, cluster)
    if not saved and (recipe.model.origin or recipe.reward_model):
        report.phase("restoring")
        state = _start_from_origins(pipeline, program, cluster, report)

    kernels = recipe.model.kernel_names(devices[0].platform)
    report.events.emit(
        "start",
        step=saved_step,
        steps=recipe.train.steps,
        parameters=program.parameters,
        vocab_size=pipeline.vocab_size,
        mesh=shape,
        lanes=placement.lanes,
        experts=program.local_experts,
        **kernels,
    )
    report.pulse.step = saved_step
    if saved:
        report.events.emit(
            "checkpoint", step=saved_step, path=str(folder / str(saved_step)), is_restored=True
        )
    in_use = "; ".join(f"{key.replace('_', ' ')}: {name}" for key, name in kernels.items())
    if devices[0].platform != "tpu":
        in_use = in_use.replace("pallas", "pallas (interpreted)")
    report.say(
        f"{program.parameters:,} parameters in {recipe.train.precision} on {len(devices)} x "
        f"{devices[0].device_kind}; mesh: {describe_mesh(shape)}; {in_use}"
    )
    if recipe.lora:
        adapted = sum(leaf.size for leaf in jax.tree.leaves(trainable(program.model.abstract, recipe.lora)))
        report.say(f"LoRA trains {adapted:,} of them")
    report.say(f"worker {cluster.worker} reads {len(placement.lanes)} of {recipe.lanes} lanes")
    if held := program.local_experts:
        report.say(f"worker {cluster.worker} holds experts {', '.join(map(str, held))}")
    for line in check_kernels(program.kernels, recipe):
        report.say(line)
    if job.resume != "never":
        report.say(
            f"resuming after step {saved_step}" if saved else "nothing was saved yet: starting at step 1"
        )
    return Prepared(
        program,
        pipeline,
        placement,
        checkpoints,
        saved_step,
        state,
        first_batch if has_data else None,
        batches,
        held_out,
        reward_function,
        tasks,
        cache,
        job.claim,
    )


def _claim_folder(job: Job, cluster: Cluster, report: Reporter) -> None:
    def has_checkpoints() -> bool:
        return bool(list_step_folders(epath.Path(job.checkpoint_folder))[0])

    def take() -> tuple[str, str | None] | None:
        try:
            job.claim.take(job.resume, has_checkpoints, report.say)
        except RequestError as refusal:
            return refusal.message, refusal.hint
        return None

    if refusal := cluster.broadcast(take):
        raise RequestError(refusal[0], hint=refusal[1])


def _find_checkpoint(job: Job, checkpoints: Checkpoints) -> Saved | None:
    saved = checkpoints.latest()
    if not saved and job.resume == "always":
        raise no_checkpoint_error(str(checkpoints.folder))
    if saved:
        check_resumable(saved.recipe, job.recipe)
    return saved


def _restore(
    newest: Saved, checkpoints: Checkpoints, program: Program, cache: CompileCache
) -> tuple[Saved, State]:
    """Goes back as far as it must. All checkpoints of a run pin the same files and tokenizer."""
    saved: Saved | None = newest
    while True:
        assert saved is not None  # `latest` raises once all have proved to be damaged
        if state := checkpoints.restore_state(saved, program.abstract_state, cache):
            return saved, state
        saved = checkpoints.latest()


def _start_from_origins(pipeline: Pipeline, program: Program, cluster: Cluster, report: Reporter) -> State:
    def load(model: Template | None) -> Weights | None:
        if not (model and model.sizes.origin):
            return None
        report.say(f"weights from {model.sizes.origin}")
        return load_weights(model, pipeline.storage, cluster, lambda: report.pulse.doing("restoring"))

    if program.reward_model:
        check_same_tokenizer(
            str(program.reward_model.sizes.origin), pipeline.tokenizer, pipeline.storage, cluster
        )
    return program.create_state(load(program.model), load(program.reward_model))


def _open_pipeline(job: Job, saved: Saved | None, cluster: Cluster) -> Pipeline:
    """The leader pins the files and the tokenizer's revision, so that every worker reads the same."""
    name, template = job.recipe.tokenizer, job.recipe.chat_template
    # The leader's text, because it differs between releases of Python.
    storage = Storage(
        job.staged_root, cluster.broadcast(python_docs).encode() if job.recipe.uses_builtin else b""
    )
    catalog = cluster.broadcast(
        lambda: build_catalog(job.recipe, storage, saved.data.catalog if saved else None)
    )
    revision = saved.data.tokenizer_revision if saved else None
    leaders = load_tokenizer(name, storage, revision, template) if cluster.is_leader else None
    revision = cluster.broadcast(lambda: leaders.revision if leaders else None)
    tokenizer = leaders or load_tokenizer(name, storage, revision, template)
    return Pipeline(job.recipe, catalog, tokenizer, storage, saved.data.layout if saved else LAYOUT)


def _held_out_batches(pipeline: Pipeline, placement: BatchPlacement, cluster: Cluster) -> list[HostBatch]:
    batches = pipeline.held_out_batches(placement.lanes)
    filled = max(cluster.gather(sum(not batch.is_empty for batch in batches)))
    if batches and not filled:
        raise RequestError(
            "data.held_out holds no text.", hint="Raise its fraction, or pass --set data.held_out=null"
        )
    return batches[:filled]
