"""Everything before the first step, in phases: check, open the data, restore, and read the first batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import jax
from etils import epath
from flax.traverse_util import flatten_dict

from trainer.checkpoints.checkpoint import Checkpoints, Saved
from trainer.checkpoints.integrity import State
from trainer.checkpoints.own_code import CodeDigests, digests_of, edits
from trainer.checkpoints.step_folders import list_step_folders
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import HostBatch, Positions, lane_totals
from trainer.data.stream.checks import check_kept, survey
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.prefetch import Prefetcher
from trainer.kernels.fallback import Fallback
from trainer.kernels.self_check import check_errors, errors_at
from trainer.models.adapters import Weights, merged, trainable
from trainer.models.decodable import check_decodable
from trainer.models.template import Template
from trainer.runtime.cluster import Cluster
from trainer.runtime.compile_cache import CompileCache
from trainer.sharding import build_mesh, count_slices
from trainer.spec.errors import RequestError, counted, first_few, no_checkpoint_error
from trainer.spec.parallelism.mesh import Shape, describe_mesh, mesh_shape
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
from trainer.training.fallback_steps import StepsWithFallback
from trainer.training.final_export import check_export_folder
from trainer.training.held_out import HeldOutSource, read_held_out
from trainer.training.input import branch_input, open_pipeline
from trainer.training.periodic_eval import load_tasks
from trainer.training.placement import BatchPlacement
from trainer.training.report import Reporter
from trainer.training.rollouts import RewardFunction
from trainer.training.schedule import Schedule
from trainer.training.scheduling import settle_schedule
from trainer.training.shared_folder import check_shared_folder
from trainer.training.spikes import SpikeGuard
from trainer.training.step import StepFunctions
from trainer.weights.loading import check_same_tokenizer, load_weights, open_checkpoint, settled_model
from trainer.weights.vocabulary import with_end_tokens

if TYPE_CHECKING:
    from trainer.evaluation.tasks import Tasks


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
class Prepared:
    recipe: Recipe
    functions: StepFunctions
    pipeline: Pipeline
    placement: BatchPlacement
    checkpoints: Checkpoints
    saved: Saved | None  # the run's own checkpoint or its parent's, if it goes on from one
    saved_step: int  # 0 for a fresh run
    state: State | None  # restored, or made from other weights
    first_batch: HostBatch | None  # None if a resumed run has used up its data
    later_batches: Prefetcher
    held_out: list[HeldOutSource]
    reward_function: RewardFunction | None
    tasks: "Tasks | None"  # of the recipe's `eval`, on process 0
    compile_cache: CompileCache
    claim: Claim
    code: CodeDigests
    spikes: SpikeGuard
    schedule: Schedule


def prepare(setup: RunSetup, cluster: Cluster, report: Reporter) -> Prepared:
    recipe, devices = setup.recipe, setup.devices

    report.phase("checking")
    shape = mesh_shape(recipe, len(devices), count_slices(devices))
    checkpoints = _open_checkpoints(setup, cluster, report)
    saved = _find_checkpoint(setup, checkpoints)
    parent = None  # its checkpoints, until the branch has one of its own
    if not saved and recipe.checkpoint.branch_from:
        parent, saved = open_checkpoint(recipe.checkpoint.branch_from, cluster)
    recipe = _checked_against(saved, recipe, is_parents=bool(parent)) if saved else recipe
    code = digests_of(recipe.own_code, Storage(setup.staged_root))
    if saved:
        _check_code(saved, code, report, is_parents=bool(parent))
    if recipe.export and max(checkpoints.steps, default=0) < recipe.train.steps:
        check_export_folder(recipe, setup.checkpoint_folder, cluster)

    report.phase("reading data")
    notes: list[str] = []
    pipeline = open_pipeline(recipe, setup.staged_root, saved, cluster, notes.append, is_parents=bool(parent))
    _report_sources(pipeline, report)
    # Sampling stops at the model's end tokens too. The batches must not depend on them.
    sampling_tokenizer = with_end_tokens(
        pipeline.tokenizer, recipe.tokenizer, recipe.model, recipe.generation_config
    )
    if not saved:
        recipe = _settled(recipe, replace(pipeline, tokenizer=sampling_tokenizer), cluster, report)
        pipeline = replace(pipeline, spec=recipe.stream)
    if not saved or (parent and saved.recipe.data != recipe.data):
        report.notes(cluster.broadcast(lambda: notes + survey(pipeline)))
    for_generation = replace(pipeline, tokenizer=sampling_tokenizer)
    tasks = load_tasks(recipe.eval, for_generation, cluster) if recipe.eval else None

    mesh = build_mesh(shape, devices)
    cache = CompileCache(checkpoints.folder.parent, mesh, cluster, report.say)
    fallback = Fallback(devices[0], cluster, report.warn)
    functions = StepsWithFallback(fallback, recipe, pipeline.vocab_size, mesh, cache, pipeline.storage)
    functions.check_own_code()
    if recipe.has_rollouts or recipe.eval:
        check_decodable(functions.model)
    reward_function = (
        RewardFunction(recipe.reward_function, for_generation) if recipe.reward_function else None
    )

    state = None
    if saved:
        report.phase("restoring")
        if parent:
            state = parent.restore_exactly(saved, functions.abstract_state, cache)
        else:
            saved, state = _restore(saved, checkpoints, functions, cache)
        if saved.notice:
            report.note(saved.notice)
        report.phase("reading data")
    saved_step = saved.step if saved else 0

    placement = BatchPlacement(recipe, functions.batch_sharding)
    positions = saved.data.lanes if saved else None
    if saved and parent:
        pipeline, positions = branch_input(pipeline, saved, placement.lanes, cluster, report.note)
    schedule = settle_schedule(recipe, saved, pipeline, placement.lanes, positions, cluster, report.say)
    if schedule.steps < recipe.train.steps:
        report.note("The data's epochs end before train.steps, so the run ends with them.")
    _clear_the_way(checkpoints, recipe, saved_step, schedule.steps)
    first_batch, later_batches = _start_input(setup, pipeline, placement, positions, cluster, report)
    if parent and not first_batch:
        raise RequestError(
            f"The branch has no data left after step {saved_step}.",
            hint="Name an earlier step, add a source, or raise data.epochs.",
        )
    held_out = read_held_out(pipeline, placement.lanes, cluster, report.note)
    if not saved and (recipe.model.origin or recipe.reward_model):
        report.phase("restoring")
        state = _start_from_origins(pipeline, functions, cluster, report)

    prepared = Prepared(
        recipe=recipe,
        functions=functions,
        pipeline=replace(pipeline, tokenizer=sampling_tokenizer),
        placement=placement,
        checkpoints=checkpoints,
        saved=saved,
        saved_step=saved_step,
        state=state,
        first_batch=first_batch,
        later_batches=later_batches,
        held_out=held_out,
        reward_function=reward_function,
        tasks=tasks,
        compile_cache=cache,
        claim=setup.claim,
        code=code,
        spikes=SpikeGuard(recipe.train.skip_spikes, saved.spikes if saved else None),
        schedule=schedule,
    )
    _report_start(setup, prepared, shape, cluster.worker, report)
    _check_kernels(recipe, fallback, report)
    if parent:
        report.say(f"branching from {recipe.checkpoint.branch_from}")
    elif setup.resume != "never":
        report.say(
            f"resuming after step {saved_step}" if saved else "nothing was saved yet: starting at step 1"
        )
    return prepared


def _open_checkpoints(setup: RunSetup, cluster: Cluster, report: Reporter) -> Checkpoints:
    folder, rules = epath.Path(setup.checkpoint_folder), setup.recipe.checkpoint
    check_shared_folder(folder, cluster)
    _claim_folder(setup, cluster, report)
    return Checkpoints(folder, rules.keep, rules.keep_every, cluster, report.warn)


def _checked_against(saved: Saved, recipe: Recipe, *, is_parents: bool) -> Recipe:
    if not saved.data.conventions.scales_max_segments:
        recipe = with_former_max_segments(saved.recipe, recipe)
    recipe = recipe if saved.schedule else with_former_defaults(saved.recipe, recipe)
    recipe = with_settled_models(saved.recipe, recipe)
    if is_parents:
        check_branchable(saved.recipe, recipe, saved.step)
    else:
        check_resumable(saved.recipe, recipe)
    return recipe


def _settled(recipe: Recipe, pipeline: Pipeline, cluster: Cluster, report: Reporter) -> Recipe:
    """Every checkpoint stores the result, so the weights that a run began with are never asked again."""
    settle = functools.partial(
        settled_model,
        tokenizer=pipeline.tokenizer,
        storage=pipeline.storage,
        cluster=cluster,
        on_progress=lambda: report.heartbeat.doing("reading data"),
    )
    given, rl = recipe.model, recipe.rl
    model = settle(given, trains="adapters" if recipe.lora else "all")
    if given.tied_embeddings and not model.tied_embeddings:
        report.note(f"The head of {given.origin} differs from its embedding, so the two are not tied.")
    if given.vocab_size not in (None, model.vocab_size):
        report.note(
            f"The embedding has {model.vocab_size:,} rows for this tokenizer, not {given.vocab_size:,}."
        )
    if scorer := recipe.reward_model:
        check_same_tokenizer(scorer, pipeline.tokenizer, pipeline.storage, cluster)
        rl = rl.model_copy(update={"reward_model": settle(scorer)})
    return recipe.model_copy(update={"model": model, "rl": rl})


def _check_code(saved: Saved, code: CodeDigests, report: Reporter, *, is_parents: bool) -> None:
    for edit in edits(saved.code, code):
        if not is_parents:
            hint = "Put it back as it was. Or go on with the new code under a new name, by `podctl branch`."
            raise RequestError(edit, hint=hint)
        report.note(f"{edit} The branch uses the new code.")


def _check_kernels(recipe: Recipe, fallback: Fallback, report: Reporter) -> None:
    if lines := fallback.attempt("The self-check", lambda: check_errors(errors_at(fallback.sizes, recipe))):
        report.say("\n".join([f"kernel sizes: {fallback.sizes}", *lines]))


def _clear_the_way(checkpoints: Checkpoints, recipe: Recipe, saved_step: int, length: int) -> None:
    """For the saves to come."""
    last = recipe.train.steps
    checkpoints.check_can_save(
        lambda step: (
            saved_step < step <= last and (step in (length, last) or recipe.checkpoint.is_due_at(step))
        )
    )
    checkpoints.set_damaged_aside()


def _start_input(
    setup: RunSetup,
    pipeline: Pipeline,
    placement: BatchPlacement,
    positions: Positions | None,
    cluster: Cluster,
    report: Reporter,
) -> tuple[HostBatch | None, Prefetcher]:
    """The first batch, unless no host has any data left, and those that follow."""
    recipe = setup.recipe
    # On CPUs, another process would only take memory and cores from the step.
    workers = int(setup.devices[0].platform != "cpu") if recipe.data.workers is None else recipe.data.workers
    batches = Prefetcher(pipeline, placement.lanes, positions, workers)
    first = next(batches)
    has_data = any(cluster.gather(not first.is_empty))
    if positions is None:
        check_kept(pipeline, tallies := lane_totals(cluster.gather(first.tallies)))
        if recipe.traits.is_post_training:
            report.data(0, tallies, recipe.data.sequence_length)
    return first if has_data else None, batches


def _report_sources(pipeline: Pipeline, report: Reporter) -> None:
    for key, files in pipeline.catalog.items():
        paths = first_few([file["path"] for file in files], most=1)
        report.say(f"{key}: {paths}, {sum(file['size'] for file in files):,} bytes")


def _report_start(setup: RunSetup, run: Prepared, shape: Shape, worker: int, report: Reporter) -> None:
    recipe, functions, device, step = run.recipe, run.functions, setup.devices[0], run.saved_step
    kernels = recipe.model.kernel_names(device.platform)
    in_layers = sum(leaf.size for leaf in jax.tree.leaves(merged(functions.model.abstract, None)["layers"]))
    report.events.emit(
        "start",
        step=step,
        steps=run.schedule.steps,
        parameters=functions.parameters,
        vocab_size=run.pipeline.vocab_size,
        mesh=shape,
        lanes=run.placement.lanes,
        experts=functions.local_experts,
        **kernels,
        **({"layer_parameters": in_layers // recipe.model.layers} if recipe.model.layer else {}),
    )
    report.heartbeat.step = step
    if step in run.checkpoints.steps:  # and not its parent's
        report.events.emit(
            "checkpoint", step=step, path=str(run.checkpoints.folder / str(step)), is_restored=True
        )
    in_use = "; ".join(f"{key.replace('_', ' ')}: {name}" for key, name in kernels.items())
    if device.platform != "tpu":
        in_use = in_use.replace("pallas", "pallas (interpreted)")
    report.say(
        f"{functions.parameters:,} parameters in {recipe.train.precision} on {len(setup.devices)} x "
        f"{device.device_kind}; mesh: {describe_mesh(shape)}; {in_use}"
    )
    if recipe.lora:
        adapted = sum(leaf.size for leaf in jax.tree.leaves(trainable(functions.model.abstract, recipe.lora)))
        report.say(f"LoRA trains {adapted:,} of them")
    streams = counted(recipe.lanes, "data stream")
    report.say(f"worker {worker} reads {len(run.placement.lanes)} of {streams} (data.lanes)")
    if held := functions.local_experts:
        report.say(f"worker {worker} holds experts {', '.join(map(str, held))}")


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


def _find_checkpoint(setup: RunSetup, checkpoints: Checkpoints) -> Saved | None:
    saved = checkpoints.latest()
    if not saved and setup.resume == "always":
        raise no_checkpoint_error(str(checkpoints.folder))
    return saved


def _restore(
    newest: Saved, checkpoints: Checkpoints, functions: StepFunctions, cache: CompileCache
) -> tuple[Saved, State]:
    """Goes back as far as it must. All checkpoints of a run pin the same files and tokenizer."""
    saved: Saved | None = newest
    while True:
        assert saved is not None  # `latest` raises once all have proved to be damaged
        if state := checkpoints.restore_state(saved, functions.abstract_state, cache):
            return saved, state
        saved = checkpoints.latest()


def _start_from_origins(
    pipeline: Pipeline, functions: StepFunctions, cluster: Cluster, report: Reporter
) -> State:
    def load(model: Template | None) -> Weights | None:
        if not (model and model.sizes.origin):
            return None
        report.say(f"weights from {model.sizes.origin}")
        weights = load_weights(model, pipeline.storage, cluster, lambda: report.heartbeat.doing("restoring"))
        new = (
            flatten_dict(merged(model.abstract, None)["layers"]).keys()
            - flatten_dict(weights["layers"]).keys()
        )
        if new:
            names = ", ".join(sorted(".".join(map(str, path)) for path in new))
            report.note(f"model.from lacks these weights of model.layer, which start afresh: {names}.")
        return weights

    return functions.create_state(load(functions.model), load(functions.reward_model))
