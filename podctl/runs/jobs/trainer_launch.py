"""Check and stage the bundled trainer."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podctl.deploy.bundle import build_bundle
from podctl.deploy.environment import (
    Facts,
    choose_environment,
    forwarded_variables,
    pythons_of,
    slice_variables,
    trainer_variables,
)
from podctl.deploy.hardware import Hardware, choose_hardware, sections_for
from podctl.deploy.launched_files import (
    NONE_LAUNCHED,
    STAGED_ROOT,
    Input,
    LaunchedFiles,
    code_input,
    inputs_of,
)
from podctl.deploy.stage import Staged, stage
from podctl.deploy.tpu_check import check_tpus
from podctl.deploy.tuning import tuned_variables
from podctl.deploy.uploader import uploader_command
from podctl.pods.gcp.buckets import check_checkpoint_bucket, region_warnings
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.bundle import Bundle
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import Command
from podctl.runs.jobs import stored_inputs
from podctl.runs.jobs.job import UnpackBundle
from podctl.runs.jobs.launch import Launch, LaunchContext, StagedJob, WorkerCommand, uploader_flags
from podctl.runs.jobs.memory_check import check_memory
from podctl.runs.jobs.pinning import pin_checkpoints, withdraw_pins
from podctl.runs.jobs.request_check import check_request, checks_of
from podctl.runs.jobs.storage import check_outlives_pod, check_storage, choose_storage, normalize_storage
from podctl.runs.records.places import final_weights_places, run_at
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot, final_snapshot
from trainer.spec.errors import RequestError, counted, no_checkpoint_error
from trainer.spec.kernel_sizes import SIZES_VARIABLE, parse_sizes
from trainer.spec.parallelism.mesh import describe_mesh, mesh_shape
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe, stored_recipe
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.resuming import check_resumable
from trainer.spec.recipe.schema import Recipe
from trainer.spec.sources.files import is_url
from trainer.spec.storage.claim import another_runs
from trainer.spec.storage.pins import split_checkpoint


def launch_trainer(
    draft: RecipeDraft, context: LaunchContext, unpack_parents: UnpackBundle | None = None
) -> Launch:
    """`unpack_parents` gives the bundle of the run that this is a branch of."""
    return _TrainerLaunch(draft, "never", context, unpack_parents or (lambda: None))


def resume_trainer(context: LaunchContext, last: Snapshot, unpack: UnpackBundle) -> Launch:
    run = context.run
    draft = _stored_draft(run, context.options.overrides)
    if last.state == "succeeded" and last.step >= draft.resolve().recipe.train.steps:
        raise RequestError(
            f"{run.key} has already finished its {counted(last.step, 'step')}.",
            hint=f"To train further: podctl resume {run.key} --set train.steps={2 * last.step}\n"
            "The learning rate goes on from where it ended, unless you set optimizer.learning_rate too.",
        )
    # A run that has saved, or may have, must never quietly start again from step 1.
    mode = "if-saved" if last.has_ended and not last.checkpoint_step else "always"
    return _TrainerLaunch(draft, mode, context, unpack, last.checkpoint_step or 0)


def check_overrides(run: Run, overrides: Sequence[str]) -> None:
    check_resumable(*(_stored_draft(run, each).resolve().recipe for each in ((), overrides)))


def _stored_draft(run: Run, overrides: Sequence[str]) -> RecipeDraft:
    return stored_recipe(run.latest.settings, f"the recipe of {run.key}", overrides)


@dataclass
class _TrainerLaunch:
    draft: RecipeDraft
    resume: str  # the trainer's --resume
    context: LaunchContext
    unpack_earlier_bundle: UnpackBundle = lambda: None
    last_saved_step: int = 0
    _checked: tuple[Hardware, ResolvedRecipe, Bundle] = field(init=False)
    _launched: LaunchedFiles = field(init=False)

    def __post_init__(self) -> None:
        self.run, self.pod = self.context.run, self.context.pod
        self.options, self.progress = self.context.options, self.context.progress
        self._sections = self.options.hardware and sections_for(self.options.hardware)

    def check(self, fleet: Fleet, facts: Facts) -> None:
        hardware = choose_hardware(self.pod, facts, self.options.platform, self.options.cpu_devices)
        sections = self._sections or hardware.section_names
        resolved = self.draft.resolve(sections)
        if not self.run.attempts and not resolved.recipe.checkpoint.branch_from:
            self.context.awaited.extend(
                map(self._live_origin, final_weights_places(resolved.recipe.to_settings()))
            )
        self._announce(hardware, resolved)
        # Refuses a mesh or batch that cannot fit.
        shape = mesh_shape(resolved.recipe, hardware.devices, hardware.slices)
        self.progress.say(f"Mesh: {describe_mesh(shape)}.")
        if hardware.accelerator:
            self.progress.say(check_memory(resolved.recipe, hardware.accelerator, hardware.slices))
        self._checked = hardware, resolved, self._bundle(resolved, sections, fleet)

    def stage(
        self, fleet: Fleet, facts: Facts, variables: Mapping[str, str], *, is_pod_busy: bool
    ) -> StagedJob:
        hardware, resolved, bundle = self._checked
        own_variables = {**forwarded_variables(self.pod), **variables}
        parse_sizes(own_variables.get(SIZES_VARIABLE, ""), None)  # Refuses a mistake before any install.
        if hardware.platform == "tpu" and not is_pod_busy:
            check_tpus(self.pod, fleet, self.progress, must_be_free=True)
        settings = resolved.recipe.to_settings()
        storage, is_to_remember = self._settle_storage(fleet, resolved)
        settings["checkpoint"]["dir"] = storage
        self._check_storage_place(settings["checkpoint"]["dir"], resolved, hardware)
        if isinstance(folder := settings["export"], str):
            settings["export"] = normalize_storage(
                folder, is_local=self.pod.is_local, start=resolved.place_of("export").folder
            )
            if (other := self.context.exports.setdefault(settings["export"], self.run.name)) != self.run.name:
                raise RequestError(
                    f"export: {other} writes to {folder} too.",
                    hint="With `export: true`, each run writes to its own folder.",
                )
        if resolved.follows:
            settings["model"]["from"] = f"{RUN_PREFIX}{self.context.places[str(self.run.follows)]}"
        environment = choose_environment(
            hardware.platform,
            pythons_of(facts),
            with_wandb=bool(settings["tracking"]["wandb"]),
            with_eval=bool(settings["eval"]),
            requirements=settings["requirements"],
        )
        staged = stage(fleet, bundle, environment, facts, self.progress)
        place = f"{settings['checkpoint']['dir']}/{self.run.name}"
        newest = None if self.resume == "never" else self._check_checkpoints(fleet, staged[0], place)
        began = self.run.attempts[0].started if self.run.attempts else None
        tuned = tuned_variables(hardware, environment, own_variables, began, self.progress.say)
        commands = {
            index: self._command(
                index,
                on,
                hardware,
                settings,
                {**slice_variables(self.pod, fleet.workers, index), **tuned, **variables},
            )
            for index, on in staged.items()
        }
        accelerator = hardware.accelerator and hardware.accelerator.name
        recorded = {"accelerator": accelerator, "slices": hardware.slices, "bundle": bundle.name}
        recipe = Recipe.model_validate(settings)
        pins = recipe.pins(self.run.name) if newest is None else []
        undo = functools.partial(withdraw_pins, pins if self.resume == "never" else (), fleet, staged[0])
        try:
            pin_checkpoints(pins, fleet, staged[0])
            if not self.options.recovery:
                mesh = mesh_shape(recipe, hardware.devices, hardware.slices)
                request = {"settings": settings, "place": place, "mesh": mesh, "has_saved": bool(newest)}
                checks = self._open_checks(recipe, newest, is_pod_busy=is_pod_busy)
                check_request(checks, request, fleet, staged[0], variables)
        except BaseException:
            undo()
            raise
        return StagedJob(
            commands,
            {"settings": settings, **recorded},
            undo,
            bundle=bundle,
            storage_to_remember=storage if is_to_remember else None,
            tools=staged,
        )

    def _open_checks(self, recipe: Recipe, newest: int | None, *, is_pod_busy: bool) -> dict[str, str]:
        """The trainer's checks that this request could fail. A run that has saved has passed some."""
        checks = checks_of(recipe)
        sources = [each.files or each.tfds or "" for each in recipe.data.sources_by_key.values()]
        if earlier := self._earlier_recipe(has_saved=bool(newest)):
            # A branch takes today's code, so of its parent's checks only that of the data counts.
            passed = {name: each for name, each in checks_of(earlier).items() if newest or name == "data"}
            inputs = {
                each for each in inputs_of(self._checked[1].files) if each.kind not in ("code", "weights")
            }
            if any(map(is_url, sources)) or not inputs <= self._launched.by_input.keys():
                passed.pop("data", None)  # Files that the bundle does not hold may have changed.
            checks = {name: subject for name, subject in checks.items() if subject != passed.get(name)}
        elif is_pod_busy and any(map(is_url, [*sources, recipe.tokenizer])):
            # A run that is ahead in the queue may have yet to write these files.
            checks = {name: subject for name, subject in checks.items() if name == "reward"}
        is_due = {
            # A folder on a disk has been checked already, before anything was installed.
            "folder": not self.run.attempts and is_url(recipe.checkpoint.dir or ""),
            "export": recipe.export and (newest or 0) < recipe.train.steps,
        }
        return {name: self.run.name for name in is_due if is_due[name]} | checks

    def _earlier_recipe(self, *, has_saved: bool) -> Recipe | None:
        """The recipe that trained up to the checkpoint from which this attempt goes on."""
        checkpoint = self._checked[1].recipe.checkpoint.branch_from
        run = self.run if has_saved else checkpoint and run_at(split_checkpoint(checkpoint)[0])
        return _stored_draft(run, ()).resolve().recipe if run else None

    def _check_checkpoints(self, fleet: Fleet, staged: Staged, place: str) -> int | None:
        """Returns the newest step. A worker is asked now, so that a refusal leaves the run as it was."""
        command = [staged.python, "-P", "-m", "trainer.operations.saved_steps", place]
        answer = fleet.call_on(
            [0], calls.output_of, command=command, variables={"PYTHONPATH": staged.bundle_folder}
        )
        found = json.loads(answer.require_all()[0].splitlines()[-1])
        newest, key = found["newest"], self.run.key
        if newest is None and self.resume == "always":
            raise no_checkpoint_error(place)
        if newest is not None and found["owner"] not in (None, self.run.id):
            raise another_runs(place)
        if newest is not None and newest < self.last_saved_step:
            self.progress.say(
                f"warning: {key} had saved step {self.last_saved_step}, but the newest checkpoint in {place} "
                f"is step {newest}, so it goes back there. `podctl metrics {key} --replaced` keeps the rest."
            )
        return newest

    def _live_origin(self, place: str) -> Run:
        """The run that was still going when `model.from` named it. This one must wait for it on its pod."""
        origin = run_at(place)
        if origin is None:
            raise RequestError(f"There is no run in {place} to wait for.", hint="Name it as run:NAME.")
        key, pod = origin.key, origin.latest.pod
        instead = f"To take one of its checkpoints so far, name the step: run:{key}@STEP"
        if (final := final_snapshot(origin, origin.latest)) and final.is_recoverable:
            raise RequestError(
                f"{key} was interrupted, so its final weights do not exist yet.",
                hint=f"`podctl watch {key}` brings it back. {instead}",
            )
        if not (self.options.is_queued and origin.latest.is_on(self.pod.ref)):
            raise RequestError(
                f"{key} is still going on {pod}, so its final weights do not exist yet.",
                hint=f"To wait for them, add --queue --pod {pod}. {instead}",
            )
        return origin

    def _bundle(self, resolved: ResolvedRecipe, sections: Sequence[str], fleet: Fleet) -> Bundle:
        if self.run.attempts:
            launched = self._files_of_own_launch(resolved, fleet)
        elif parent := resolved.recipe.checkpoint.branch_from:
            launched = self._files_of_parent(resolved, parent)
        else:
            launched = self._files_of_origins(resolved, sections)
        self._launched = launched
        # Once it has saved, the weights that it began with are not read again.
        with_weights = self.resume != "always" and not resolved.recipe.checkpoint.branch_from
        return build_bundle(resolved.files, fleet, with_weights=with_weights, launched=launched)

    def _files_of_own_launch(self, resolved: ResolvedRecipe, fleet: Fleet) -> LaunchedFiles:
        key, before = self.run.key, _stored_draft(self.run, ()).resolve().files
        if not inputs_of(before):
            return NONE_LAUNCHED
        if not (unpacked := self.unpack_earlier_bundle() or stored_inputs.unpack_from_pod(self.run, fleet)):
            self.progress.say(f"No stored bundle of {key} can be read, so it takes today's files.")
            return NONE_LAUNCHED
        launched = stored_inputs.for_resume(unpacked, before, resolved.files)
        if not self.options.recovery and (differences := stored_inputs.describe_differences(launched)):
            self.progress.say(
                f"{key} keeps the files that it was launched with, though {differences}. "
                "`podctl branch` goes on with today's files."
            )
        return launched

    def _files_of_parent(self, resolved: ResolvedRecipe, checkpoint: str) -> LaunchedFiles:
        parent = run_at(split_checkpoint(checkpoint)[0])
        if not (parent and (unpacked := self.unpack_earlier_bundle())):
            return NONE_LAUNCHED
        launched = stored_inputs.for_branch(
            unpacked, _stored_draft(parent, ()).resolve().files, resolved.files
        )
        if differences := stored_inputs.describe_differences(launched):
            self.progress.say(f"The branch takes these files from {parent.key}, though {differences}.")
        return launched

    def _files_of_origins(self, resolved: ResolvedRecipe, sections: Sequence[str]) -> LaunchedFiles:
        """What the recipe inherits from `run:X` is X's copy. A template or layer that it names is today's."""
        recipe, first = resolved.recipe, resolved
        while first.follows:  # A stage inherits through the stages before it.
            first = self.draft.at_stage(first.follows).resolve(sections)

        def is_named(*key: str) -> bool:
            is_in_section = key in first.places and bool(first.hardware_sections or first.stage)
            return is_in_section or bool(self.draft.given(".".join(key)))

        inherited = [Input("tokenizer", recipe.tokenizer)]
        inherited += [] if is_named("chat_template") else [Input("template", recipe.chat_template or "")]
        inherited += [] if is_named("model", "layer") else [code_input(recipe.model.layer)]
        launched = stored_inputs.of_origin(first.recipe.model.origin, inherited)
        if scorer := recipe.reward_model:
            layer = [] if ("rl", "reward_model", "layer") in resolved.places else [code_input(scorer.layer)]
            launched = stored_inputs.of_reward_model(scorer.origin, layer) | launched
        return launched

    def _check_storage_place(self, folder: str, resolved: ResolvedRecipe, hardware: Hardware) -> None:
        pod = self.pod
        if not self.options.recovery:
            peak_flops = hardware.accelerator.peak_flops * hardware.slices if hardware.accelerator else None
            check_checkpoint_bucket(folder, resolved.recipe, peak_flops)
        if pod.ref.zone:
            sources = resolved.recipe.data.sources_by_key.values()
            places = [folder, *(source.files or source.tfds or "" for source in sources)]
            for warning in region_warnings(pod.ref.zone, places):
                self.progress.say(warning)

    def _announce(self, hardware: Hardware, resolved: ResolvedRecipe) -> None:
        pod, recipe, say = self.pod, resolved.recipe, self.progress.say
        say(f"Pod {pod.name}: {pod.size} worker{'s' if pod.size > 1 else ''}, {hardware}.")
        if (parent := recipe.checkpoint.branch_from) and not self.run.attempts:
            say(f"Branching from {parent}.")
        elif self.context.awaited and not self.run.attempts:
            awaited = " and ".join(dict.fromkeys(run.key for run in self.context.awaited))
            say(f"It starts from the final weights of {awaited}, and only after a success there.")
        elif recipe.model.origin and not self.run.attempts and not resolved.follows:
            say(f"Starting from the weights of {recipe.model.origin}.")
        for remark in resolved.remarks:
            say(remark)
        if (
            recipe.accelerator
            and not resolved.hardware_sections
            and recipe.accelerator not in (self._sections or hardware.section_names)
            # A stored recipe, which a resume and a branch have, has had its sections applied.
            and not (self.run.attempts or parent)
        ):
            say(f"The recipe is sized for a {recipe.accelerator}, and has no hardware section for this pod.")

    def _settle_storage(self, fleet: Fleet, resolved: ResolvedRecipe) -> tuple[str, bool]:
        """The folder, and whether the pod is to remember it."""
        pod, options = self.pod, self.options
        if options.storage:
            folder, remember = normalize_storage(options.storage, is_local=pod.is_local), True
        else:
            folder, remember = choose_storage(pod, resolved, options.ask_storage, self.progress)
        check_outlives_pod(self.context, fleet, folder)
        check_storage(fleet, folder, None if self.run.attempts else self.run.name)
        return folder, remember

    def _command(
        self,
        worker: int,
        staged: Staged,
        hardware: Hardware,
        settings: dict[str, Any],
        variables: Mapping[str, str],
    ) -> WorkerCommand:
        flags = {
            "--name": self.run.name,
            "--run-id": self.run.id,
            "--resume": self.resume,
            "--platform": hardware.platform,
            "--devices": hardware.devices,
            "--staged-root": f"{staged.bundle_folder}/{STAGED_ROOT}",
        }
        added = dict(variables)
        search_path = ":".join(filter(None, [staged.bundle_folder, added.pop("PYTHONPATH", None)]))
        command = Command(
            arguments=[staged.python, "-m", "trainer", "recipe.json", *_as_arguments(flags)],
            variables=trainer_variables(hardware.platform, self.options.cpu_devices, search_path) | added,
            user=None,
            uploader=uploader_command(
                staged, None, f"--bundle={staged.bundle_folder}", *uploader_flags(self.context, worker)
            ),
            resume_flags=(
                "--resume=always" if self.resume == "always" else "--resume=if-saved",
                "--resume=always",
            ),
        )
        return WorkerCommand(command, {"recipe.json": json.dumps(settings, indent=1, ensure_ascii=False)})


def _as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags.items()]
