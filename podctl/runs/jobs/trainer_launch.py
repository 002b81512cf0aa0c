"""Check and stage the bundled trainer."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podctl.pods.google.buckets import region_warnings
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.bundle import Bundle
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.orders import Command
from podctl.runs.jobs.job import UnpackBundle
from podctl.runs.jobs.launch import Launch, LaunchContext, StagedJob, WorkerCommand
from podctl.runs.jobs.memory_check import check_memory
from podctl.runs.jobs.pinning import pin_checkpoints, unpin
from podctl.runs.jobs.storage import check_storage, choose_storage, normalize_storage
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.staging.bundle import STAGED_ROOT, build_bundle, rebuild_bundle
from podctl.staging.environment import (
    Facts,
    choose_environment,
    forwarded_variables,
    pythons_of,
    slice_variables,
    trainer_variables,
)
from podctl.staging.hardware import Hardware, choose_hardware, sections_for
from podctl.staging.stage import Staged, stage
from podctl.staging.tpu_check import check_tpus
from podctl.staging.tuning import tuned_variables
from trainer.spec.errors import RequestError, no_checkpoint_error
from trainer.spec.kernel_sizes import SIZES_VARIABLE, parse_sizes
from trainer.spec.parallelism.mesh import describe_mesh, mesh_shape
from trainer.spec.recipe.loader import RecipeDraft, ResolvedRecipe, stored_recipe
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.recipe.resuming import check_resumable
from trainer.spec.recipe.schema import Recipe
from trainer.spec.sources.files import is_url
from trainer.spec.storage.claim import another_runs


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
            f"{run.key} has already finished its {last.step} steps.",
            hint=f"To train further: podctl resume {run.key} --set train.steps={2 * last.step}",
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

    def __post_init__(self) -> None:
        self.run, self.pod = self.context.run, self.context.pod
        self.options, self.progress = self.context.options, self.context.progress
        self._sections = self.options.hardware and sections_for(self.options.hardware)

    def check(self, fleet: Fleet, facts: Facts) -> None:
        hardware = choose_hardware(self.pod, facts, self.options.platform, self.options.cpu_devices)
        resolved = self.draft.resolve(self._sections or hardware.section_names)
        self._announce(hardware, resolved)
        # Refuses a mesh or batch that cannot fit.
        shape = mesh_shape(resolved.recipe, hardware.devices, hardware.slices)
        self.progress.say(f"Mesh: {describe_mesh(shape)}.")
        if hardware.accelerator:
            self.progress.say(check_memory(resolved.recipe, hardware.accelerator, hardware.slices))
        self._checked = hardware, resolved, self._bundle(resolved, fleet)

    def stage(
        self, fleet: Fleet, facts: Facts, variables: Mapping[str, str], *, is_pod_busy: bool
    ) -> StagedJob:
        hardware, resolved, bundle = self._checked
        own_variables = {**forwarded_variables(self.pod), **variables}
        parse_sizes(own_variables.get(SIZES_VARIABLE, ""), None)  # Refuses a mistake before any install.
        if hardware.platform == "tpu" and not is_pod_busy:
            check_tpus(self.pod, fleet, self.progress, must_be_free=True)
        settings = resolved.recipe.to_settings()
        settings["checkpoint"]["dir"] = self._settle_storage(fleet, resolved)
        self._check_storage_place(settings["checkpoint"]["dir"], resolved)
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
        has_saved = self.resume != "never" and self._check_checkpoints(fleet, staged[0], place)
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
        pins = [] if has_saved else Recipe.model_validate(settings).pins(self.run.name)
        pin_checkpoints(pins, fleet, staged[0], self.progress)
        undo = functools.partial(unpin, pins if self.resume == "never" else ())
        return StagedJob(commands, {"settings": settings, **recorded}, undo)

    def _check_checkpoints(self, fleet: Fleet, staged: Staged, place: str) -> bool:
        """Whether there is one. Asked now, so that a refusal leaves the run as it was, and of a worker."""
        command = [staged.python, "-P", "-m", "trainer.tools.saved_steps", place]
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
        return newest is not None

    def _bundle(self, resolved: ResolvedRecipe, fleet: Fleet) -> Bundle:
        """The run's folder has the user's files too. A watcher never takes an edit that was made since."""
        is_by_hand = self.options.recovery is None
        is_branch = resolved.recipe.checkpoint.branch_from and self.resume != "always"
        # Once it has saved, the weights that it began with are not read again.
        with_weights = (
            self.resume != "always"
            and not is_branch
            and not (resolved.follows or self._follows_a_stage(resolved))
        )
        try:
            # A branch reads its parent's sources once more, also those that it drops.
            parents = self.unpack_earlier_bundle() if is_branch else None
            bundle = build_bundle(resolved.files, fleet, with_weights=with_weights, beside=parents)
        except RequestError:
            if not (earlier := self.unpack_earlier_bundle()):
                raise
            self.progress.say("Some of the recipe's files are not here, and come from the run's folder.")
            return rebuild_bundle(earlier, prefer_local=is_by_hand)
        if (
            not is_by_hand
            and bundle.name != self.run.latest.bundle
            and (earlier := self.unpack_earlier_bundle())
        ):
            return rebuild_bundle(earlier, prefer_local=False)
        return bundle

    def _follows_a_stage(self, resolved: ResolvedRecipe) -> bool:
        """Whose folder need not exist yet."""
        return bool(self.run.follows) and str(resolved.recipe.model.origin).endswith(f"/{self.run.follows}")

    def _check_storage_place(self, folder: str, resolved: ResolvedRecipe) -> None:
        pod = self.pod
        if self.options.policy.get("on_finish") == "delete" and pod.size == 1 and not is_url(folder):
            raise RequestError(
                f"--on-finish delete would delete the checkpoints too: {folder} is on the pod.",
                hint="Save to a bucket, with --storage gs://BUCKET/PATH.",
            )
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
        elif recipe.model.origin and not self.run.attempts and not resolved.follows:
            say(f"Starting from the weights of {recipe.model.origin}.")
        for remark in resolved.remarks:
            say(remark)
        if (
            recipe.accelerator
            and not resolved.hardware_sections
            and recipe.accelerator not in (self._sections or hardware.section_names)
            and not self.run.attempts
        ):
            say(f"The recipe is sized for a {recipe.accelerator}, and has no hardware section for this pod.")

    def _settle_storage(self, fleet: Fleet, resolved: ResolvedRecipe) -> str:
        pod, options = self.pod, self.options
        if options.storage:
            folder, remember = normalize_storage(options.storage, is_local=pod.is_local), True
        else:
            folder, remember = choose_storage(pod, resolved, options.ask_storage, self.progress)
        check_storage(fleet, folder, None if self.run.attempts else self.run.name)
        if remember:
            pod.settings.storage = folder
            pod.save()
        return folder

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
        of_uploader = {
            "--name": self.run.name,
            "--id": self.run.id,
            "--attempt": len(self.run.attempts) + 1,
            "--worker": worker,
            "--bundle": staged.bundle_folder,
            **({"--pod": self.pod.name} if self.options.is_queued else {}),
        }
        added = dict(variables)
        search_path = ":".join(filter(None, [staged.bundle_folder, added.pop("PYTHONPATH", None)]))
        command = Command(
            arguments=[staged.python, "-m", "trainer", "recipe.json", *_as_arguments(flags)],
            variables=trainer_variables(hardware.platform, self.options.cpu_devices, search_path) | added,
            user=None,
            uploader=[staged.python, "-m", "trainer.uploader", *_as_arguments(of_uploader)],
            resume_flags=(
                "--resume=always" if self.resume == "always" else "--resume=if-saved",
                "--resume=always",
            ),
        )
        return WorkerCommand(command, {"recipe.json": json.dumps(settings, indent=1, ensure_ascii=False)})


def _as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags.items()]
