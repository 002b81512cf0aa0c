"""Check and deploy the bundled trainer, and build its command for each worker."""

import functools
import json
from collections.abc import Mapping

from podctl.deploy.bundle import build_bundle
from podctl.deploy.deployment import Deployed, deploy, uploader_command
from podctl.deploy.environment import (
    Facts,
    choose_environment,
    forwarded_variables,
    pythons_of,
    slice_variables,
    trainer_variables,
)
from podctl.deploy.hardware import Hardware, choose_hardware, sections_for
from podctl.deploy.launched_files import inputs_of
from podctl.deploy.reservation import check_tpus
from podctl.deploy.tuning import choose_settings
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol.orders import Command
from podctl.runs.jobs import stored_inputs
from podctl.runs.jobs.job import UnpackBundle
from podctl.runs.jobs.launch import DeployedJob, Launch, LaunchContext, WorkerCommand, uploader_flags
from podctl.runs.jobs.start_checkpoints import awaited_run, newest_step, pin_checkpoints, withdraw_pins
from podctl.runs.jobs.storage import check_outlives_pod, check_storage, choose_storage, claim_export_folder
from podctl.runs.jobs.trainer_checks import check_buckets, check_on_worker, check_strategy, due_checks
from podctl.runs.records.run_folder import final_weights_places
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.errors import RequestError, counted, no_checkpoint_error
from trainer.spec.kernel_sizes import SIZES_VARIABLE, parse_sizes
from trainer.spec.operations import Settings
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.schema import Recipe


def resume_trainer(context: LaunchContext, last: Snapshot, unpack: UnpackBundle) -> Launch:
    run = context.run
    draft = stored_inputs.stored_draft(run, context.options.overrides)
    if last.state == "succeeded" and last.step >= draft.resolve().recipe.train.steps:
        raise RequestError(
            f"{run.key} has already finished its {counted(last.step, 'step')}.",
            hint=f"To train further: podctl resume {run.key} --set train.steps={2 * last.step}\n"
            "The learning rate goes on from where it ended, unless you set optimizer.learning_rate too.",
        )
    # A run that has saved, or may have, must never quietly start again from step 1.
    mode = "if-saved" if last.has_ended and not last.checkpoint_step else "always"
    return TrainerLaunch(draft, context, unpack, mode, last.checkpoint_step or 0, last.refused_flags)


class TrainerLaunch:
    def __init__(
        self,
        draft: RecipeDraft,
        context: LaunchContext,
        unpack: UnpackBundle,
        resume: str = "never",  # the trainer's --resume
        last_saved_step: int = 0,
        refused_flags: str | None = None,
    ) -> None:
        """`unpack` gives the bundle of the last attempt, or of a branch's parent."""
        self.draft, self.context, self.unpack = draft, context, unpack
        self.resume, self.last_saved_step, self.refused_flags = resume, last_saved_step, refused_flags
        self.run, self.pod = context.run, context.pod
        self.options, self.progress = context.options, context.progress
        self._sections = sections_for(self.options.hardware) if self.options.hardware else None

    def check(self, fleet: Fleet, facts: Facts) -> None:
        hardware = self._hardware = choose_hardware(
            self.pod, facts, self.options.platform, self.options.cpu_devices
        )
        sections = self._sections or hardware.section_names
        resolved = self._resolved = self.draft.resolve(sections)
        context, recipe, parent = self.context, resolved.recipe, resolved.recipe.checkpoint.branch_from
        if not self.run.attempts and not parent:
            context.awaited.extend(
                awaited_run(context, place) for place in final_weights_places(recipe.to_settings())
            )
        self._announce(hardware, resolved)
        is_new = not (self.run.attempts or parent)
        self._mesh = check_strategy(recipe, hardware, self.progress.say, is_new=is_new)
        if self.run.attempts:
            self._launched = stored_inputs.for_resume(context, resolved.files, self.unpack, fleet)
        elif parent:
            self._launched = stored_inputs.for_branch(context, resolved.files, self.unpack, parent)
        else:
            self._launched = stored_inputs.for_new_run(self.draft, resolved, sections)
        # Once the run has saved, its initial weights are not read again.
        with_weights = self.resume != "always" and not parent
        self._bundle = build_bundle(resolved.files, fleet, with_weights=with_weights, launched=self._launched)

    def deploy(
        self, fleet: Fleet, facts: Facts, variables: Mapping[str, str], *, is_pod_busy: bool
    ) -> DeployedJob:
        hardware, run = self._hardware, self.run
        user_variables = {**forwarded_variables(self.pod), **variables}
        parse_sizes(user_variables.get(SIZES_VARIABLE, ""), None)  # Refuse a mistake before any install.
        if hardware.platform == "tpu" and not is_pod_busy:
            check_tpus(self.pod, fleet, self.progress, must_be_free=True)
        storage, should_remember = choose_storage(self.context, self._resolved)
        self._check_storage(fleet, storage)
        settings, place = self._settings_with_folders(storage), f"{storage}/{run.name}"
        recipe = Recipe.model_validate(settings)
        environment = choose_environment(
            hardware.platform,
            pythons_of(facts),
            with_wandb=bool(recipe.tracking.wandb),
            with_eval=bool(recipe.eval),
            requirements=recipe.requirements,
        )
        deployed = deploy(fleet, self._bundle, environment, facts, self.progress)
        newest = None
        if self.resume != "never":
            newest = newest_step(self.context, fleet, deployed[0], place, self.last_saved_step)
        if newest is None and self.resume == "always":
            raise no_checkpoint_error(place)
        began = run.attempts[0].started if run.attempts else None
        chosen = choose_settings(
            hardware, environment, user_variables, began, self.refused_flags, self.progress.say
        )
        files, commands = {"recipe.json": json.dumps(settings, indent=1, ensure_ascii=False)}, {}
        for index in deployed:
            added = {**slice_variables(self.pod, fleet.workers, index), **chosen.kernel_sizes, **variables}
            commands[index] = WorkerCommand(
                self._command(index, deployed[index], added, chosen.xla_flags), files
            )
        pins = recipe.pins(run.name) if newest is None else []
        undo = functools.partial(withdraw_pins, pins if self.resume == "never" else (), fleet, deployed[0])
        try:
            pin_checkpoints(pins, fleet, deployed[0])
            if not self.options.recovery:
                inputs = inputs_of(self._resolved.files)
                checks = due_checks(run, recipe, inputs, self._launched, newest, is_pod_busy=is_pod_busy)
                check_on_worker(
                    checks, settings, place, self._mesh, bool(newest), fleet, deployed[0], variables
                )
        except BaseException:
            undo()
            raise
        accelerator = hardware.accelerator.name if hardware.accelerator else None
        recorded = {"accelerator": accelerator, "slices": hardware.slices, "bundle": self._bundle.name}
        remembered = storage if should_remember else None
        return DeployedJob(
            commands, {"settings": settings, **recorded}, undo, self._bundle, remembered, deployed
        )

    def _announce(self, hardware: Hardware, resolved: ResolvedRecipe) -> None:
        pod, recipe, say = self.pod, resolved.recipe, self.progress.say
        say(f"Pod {pod.name}: {counted(pod.size, 'worker')}, {hardware}.")
        if (parent := recipe.checkpoint.branch_from) and not self.run.attempts:
            say(f"Branching from {parent}.")
        elif self.context.awaited and not self.run.attempts:
            awaited = " and ".join(dict.fromkeys(run.key for run in self.context.awaited))
            say(f"It starts from the final weights of {awaited}, and only after a success there.")
        elif recipe.model.origin and not self.run.attempts and not resolved.follows:
            say(f"Starting from the weights of {recipe.model.origin}.")
        for remark in resolved.remarks:
            say(remark)

    def _check_storage(self, fleet: Fleet, folder: str) -> None:
        hardware, recipe = self._hardware, self._resolved.recipe
        check_outlives_pod(self.context, fleet, folder)
        check_storage(fleet, folder, None if self.run.attempts else self.run.name)
        peak_flops = hardware.accelerator.peak_flops * hardware.slices if hardware.accelerator else None
        for warning in check_buckets(
            folder, recipe, peak_flops, self.pod.ref.zone, may_refuse=not self.options.recovery
        ):
            self.progress.say(warning)

    def _settings_with_folders(self, storage: str) -> Settings:
        settings = self._resolved.recipe.to_settings()
        settings["checkpoint"]["dir"] = storage
        if isinstance(folder := settings["export"], str):
            settings["export"] = claim_export_folder(self.context, self._resolved, folder)
        if self._resolved.follows:
            settings["model"]["from"] = f"{RUN_PREFIX}{self.context.places[str(self.run.follows)]}"
        return settings

    def _command(
        self, worker: int, deployed: Deployed, variables: Mapping[str, str], xla_flags: dict[str, str]
    ) -> Command:
        platform, search_path = self._hardware.platform, deployed.search_path(variables)
        flags = [
            f"--name={self.run.name}",
            f"--run-id={self.run.id}",
            f"--resume={self.resume}",
            f"--platform={platform}",
            f"--devices={self._hardware.devices}",
            f"--staged-root={deployed.files_root}",
        ]
        defaults = trainer_variables(platform, self.options.cpu_devices, search_path)
        for_uploader = [f"--bundle={deployed.bundle_folder}", *uploader_flags(self.context, worker)]
        before_first_save = "--resume=always" if self.resume == "always" else "--resume=if-saved"
        return Command(
            arguments=[deployed.python, "-m", "trainer", "recipe.json", *flags],
            variables={**defaults, **variables, "PYTHONPATH": search_path},
            xla_flags=xla_flags,
            user=None,
            uploader=uploader_command(deployed, None, *for_uploader),
            resume_flags=(before_first_save, "--resume=always"),
        )
