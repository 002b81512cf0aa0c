"""Do everything before the first step: check, open the data, restore, and read the first batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import Mesh

from trainer.checkpoints.checkpoint import Checkpoints, SavedRun
from trainer.checkpoints.integrity import State
from trainer.checkpoints.own_code import CodeDigests
from trainer.data.stream.batch import HostBatch, Positions, lane_totals
from trainer.data.stream.checks import check_kept, survey
from trainer.data.stream.pipeline import Pipeline
from trainer.data.stream.prefetch import Prefetcher
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.kernels.fallback import Fallback
from trainer.kernels.self_check import check_errors, measure_errors
from trainer.models.adapters import merged, trainable
from trainer.models.decodable import check_decodable
from trainer.models.exchange_check import check_exchange
from trainer.models.stacks import only_stacks
from trainer.runtime.cluster import Cluster
from trainer.runtime.compile_cache import CompileCache
from trainer.sharding import build_mesh, count_slices
from trainer.spec.errors import RequestError, counted, first_few
from trainer.spec.estimates.strategies import Devices, Strategy, check_has_mesh
from trainer.spec.parallelism.mesh import describe_mesh
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.schema import Recipe
from trainer.spec.storage.claim import Claim
from trainer.training.final_export import check_export_folder
from trainer.training.held_out import HeldOutSource, read_held_out
from trainer.training.input import branch_input, open_pipeline
from trainer.training.periodic_eval import load_tasks
from trainer.training.placement import BatchPlacement
from trainer.training.report import Reporter
from trainer.training.rollouts import RewardFunction
from trainer.training.schedule import Schedule, settle_schedule
from trainer.training.spikes import SpikeGuard
from trainer.training.start import RunSetup, Start, find_start, load_origins, restore, settle_models
from trainer.training.step import StepFunctions
from trainer.training.strategy import settle_strategy
from trainer.weights.vocabulary import with_end_tokens

if TYPE_CHECKING:
    from trainer.evaluation.tasks import Tasks


@dataclass(frozen=True)
class PreparedRun:
    recipe: Recipe  # Its `auto` keys stay so, and `strategy` has their values.
    devices: Devices
    strategy: Strategy
    functions: StepFunctions
    functions_for: Callable[[Strategy], StepFunctions]  # for another strategy on the same mesh
    pipeline: Pipeline
    placement: BatchPlacement
    checkpoints: Checkpoints
    saved: SavedRun | None  # the run's own checkpoint or its parent's, if it goes on from one
    saved_step: int  # 0 for a fresh run
    state: State | None  # restored or loaded; None if all weights are to be drawn at random
    first_batch: HostBatch | None  # None if a resumed run has used up its data
    later_batches: Prefetcher
    held_out: list[HeldOutSource]
    reward_function: RewardFunction | None
    tasks: "Tasks | None"  # the benchmarks of the recipe's `eval`, on process 0 only
    compile_cache: CompileCache
    claim: Claim
    code: CodeDigests
    spikes: SpikeGuard
    schedule: Schedule

    @property
    def stored_strategy(self) -> dict[str, Any]:
        return {"devices": self.devices.name, **self.strategy._asdict()}


def prepare(setup: RunSetup, cluster: Cluster, report: Reporter) -> PreparedRun:
    report.phase("checking")
    devices = Devices.like(setup.devices[0], len(setup.devices), count_slices(setup.devices))
    check_has_mesh(setup.recipe, devices)
    start = find_start(setup, cluster, report)
    if start.recipe.export and max(start.checkpoints.steps, default=0) < start.recipe.train.steps:
        check_export_folder(start.recipe, setup.checkpoint_folder, cluster)

    report.phase("reading data")
    recipe, pipeline, sampling_tokenizer = _open_data(start, setup.staged_root, cluster, report)
    for_sampling = replace(pipeline, tokenizer=sampling_tokenizer)
    tasks = load_tasks(recipe.eval, for_sampling, cluster) if recipe.eval else None
    reward_function = RewardFunction(recipe.reward_function, for_sampling) if recipe.reward_function else None

    vocab_size, storage = pipeline.vocab_size, pipeline.storage
    strategy = settle_strategy(
        recipe, vocab_size, devices, start.saved, storage, is_launched=bool(setup.run_id)
    )
    mesh = build_mesh(strategy.mesh, setup.devices)
    cache = CompileCache(start.checkpoints.folder.parent, mesh, cluster, report.say)
    fallback = Fallback(setup.devices[0], cluster, report.warn)

    def functions_for(strategy: Strategy) -> StepFunctions:
        return StepFunctions(strategy.applied_to(recipe), vocab_size, mesh, cache, storage, fallback)

    functions = functions_for(strategy)
    functions.check_own_code()
    if recipe.has_rollouts or recipe.eval:
        check_decodable(functions.model)

    state = None
    if start.saved:
        report.phase("restoring")
        saved, state = restore(start, functions.abstract_state, cache)
        start = replace(start, saved=saved)
        if saved.notice:
            report.note(saved.notice)
        report.phase("reading data")

    placement = BatchPlacement(recipe, functions.batch_sharding)
    positions = start.saved.data.lanes if start.saved else None
    if start.saved and start.parent:
        pipeline, positions = branch_input(pipeline, start.saved, placement.lanes, cluster, report.note)
    schedule = settle_schedule(recipe, start.saved, pipeline, placement.lanes, positions, cluster, report.say)
    if schedule.steps < recipe.train.steps:
        report.note("The data's epochs end before train.steps, so the run ends with them.")
    _prepare_for_saves(start.checkpoints, recipe, start.step, schedule.steps)
    first_batch, later_batches = _start_input(setup, pipeline, placement, positions, cluster, report)
    if start.parent and not first_batch:
        raise RequestError(
            f"The branch has no data left after step {start.step}.",
            hint="Name an earlier step, add a source, or raise data.epochs.",
        )
    held_out = read_held_out(pipeline, placement.lanes, cluster, report.note)
    if not start.saved and any(model.origin for model in recipe.models_by_key.values()):
        report.phase("restoring")
        state = load_origins(functions, cluster, report)

    prepared = PreparedRun(
        recipe=recipe,
        devices=devices,
        strategy=strategy,
        functions=functions,
        functions_for=functions_for,
        pipeline=replace(pipeline, tokenizer=sampling_tokenizer),
        placement=placement,
        checkpoints=start.checkpoints,
        saved=start.saved,
        saved_step=start.step,
        state=state,
        first_batch=first_batch,
        later_batches=later_batches,
        held_out=held_out,
        reward_function=reward_function,
        tasks=tasks,
        compile_cache=cache,
        claim=setup.claim,
        code=start.code,
        spikes=SpikeGuard(recipe.train.skip_spikes, start.saved.spikes if start.saved else None),
        schedule=schedule,
    )
    _report_start(setup, prepared, cluster.worker, report)
    _check_kernels(recipe, mesh, fallback, report)
    if start.parent:
        report.say(f"branching from {recipe.checkpoint.branch_from}")
    elif start.saved:
        report.say(f"resuming after step {start.step}")
    elif setup.resume != "never":
        report.say("nothing was saved yet: starting at step 1")
    return prepared


def _open_data(
    start: Start, staged_root: str | None, cluster: Cluster, report: Reporter
) -> tuple[Recipe, Pipeline, Tokenizer]:
    """Return the recipe with its models settled, the input, and the tokenizer for sampling."""
    recipe, saved = start.recipe, start.saved
    notes: list[str] = []
    pipeline = open_pipeline(recipe, staged_root, saved, cluster, notes.append, is_branch=bool(start.parent))
    for key, files in pipeline.catalog.items():
        paths = first_few([file["path"] for file in files], most=1)
        report.say(f"{key}: {paths}, {sum(file['size'] for file in files):,} bytes")
    # Sampling stops at the model's end tokens too. The batches must not depend on them.
    tokenizer = with_end_tokens(pipeline.tokenizer, recipe.tokenizer, recipe.model, recipe.generation_config)
    if not saved:
        recipe = settle_models(recipe, tokenizer, pipeline.storage, cluster, report)
        pipeline = replace(pipeline, spec=recipe.stream)
    if not saved or (start.parent and saved.recipe.data != recipe.data):
        report.notes(cluster.broadcast(lambda: notes + survey(pipeline)))
    return recipe, pipeline, tokenizer


def _check_kernels(recipe: Recipe, mesh: Mesh, fallback: Fallback, report: Reporter) -> None:
    def check() -> list[str]:
        return check_errors(measure_errors(fallback.sizes, recipe))

    def say(lines: list[str]) -> None:
        if lines:
            report.say("\n".join([f"kernel sizes: {fallback.sizes}", *lines]))

    say(fallback.attempt("The self-check", check))
    # A program that fails to compile later takes the released sizes, which this has not covered.
    fallback.on_falling_back = lambda: say(check())
    for key, model in recipe.models_by_key.items():
        for line in check_exchange(model, mesh, recipe.train.precision, dotted(key)):
            report.say(line)


def _prepare_for_saves(checkpoints: Checkpoints, recipe: Recipe, saved_step: int, length: int) -> None:
    last = recipe.train.steps

    def will_save(step: int) -> bool:
        return saved_step < step <= last and (step in (length, last) or recipe.checkpoint.is_due_at(step))

    checkpoints.check_can_save(will_save)
    checkpoints.set_damaged_aside()


def _start_input(
    setup: RunSetup,
    pipeline: Pipeline,
    placement: BatchPlacement,
    positions: Positions | None,
    cluster: Cluster,
    report: Reporter,
) -> tuple[HostBatch | None, Prefetcher]:
    """Return the first batch, or None if no host has data left, and an iterator over the later ones."""
    recipe = setup.recipe
    # On CPUs, another process would only take memory and cores from the step.
    default_workers = 0 if setup.devices[0].platform == "cpu" else 1
    workers = default_workers if recipe.data.workers is None else recipe.data.workers
    batches = Prefetcher(pipeline, placement.lanes, positions, workers)
    first = next(batches)
    has_data = any(cluster.gather(not first.is_empty))
    if positions is None:
        check_kept(pipeline, tallies := lane_totals(cluster.gather(first.tallies)))
        if recipe.traits.is_post_training:
            report.data(0, tallies, recipe.data.sequence_length)
    return first if has_data else None, batches


def emit_start(run: PreparedRun, report: Reporter) -> None:
    recipe, functions = run.recipe, run.functions
    stacks = only_stacks(merged(functions.model.abstract, None))
    in_layers = sum(leaf.size for leaf in jax.tree.leaves(stacks))
    report.events.emit(
        "start",
        step=run.saved_step,
        steps=run.schedule.steps,
        parameters=functions.parameters,
        vocab_size=run.pipeline.vocab_size,
        **run.strategy._asdict(),
        lanes=run.placement.lanes,
        experts=functions.local_experts,
        **recipe.model.kernel_names(run.devices.platform),
        **({"layer_parameters": in_layers // recipe.model.layers} if recipe.model.layer else {}),
    )


def _report_start(setup: RunSetup, run: PreparedRun, worker: int, report: Reporter) -> None:
    recipe, functions, step = run.recipe, run.functions, run.saved_step
    device = setup.devices[0]
    kernels = recipe.model.kernel_names(device.platform)
    emit_start(run, report)
    report.heartbeat.step = step
    if step in run.checkpoints.steps:  # A branch's first step is in its parent's folder.
        report.events.emit(
            "checkpoint", step=step, path=str(run.checkpoints.folder / str(step)), is_restored=True
        )
    in_use = "; ".join(f"{key.replace('_', ' ')}: {name}" for key, name in kernels.items())
    if device.platform != "tpu":
        in_use = in_use.replace("pallas", "pallas (interpreted)")
    report.say(
        f"{functions.parameters:,} parameters in {recipe.train.precision} on {len(setup.devices)} x "
        f"{device.device_kind}; mesh: {describe_mesh(run.strategy.mesh)}; {in_use}"
    )
    report.say(f"remat: {run.strategy.remat}; accumulation: {run.strategy.accumulation}")
    if recipe.lora:
        adapted = sum(leaf.size for leaf in jax.tree.leaves(trainable(functions.model.abstract, recipe.lora)))
        report.say(f"LoRA trains {adapted:,} of them")
    streams = counted(recipe.lanes, "data stream")
    report.say(f"worker {worker} reads {len(run.placement.lanes)} of {streams} (data.lanes)")
    if held := functions.local_experts:
        report.say(f"worker {worker} holds experts {', '.join(map(str, held))}")
