"""A run of the bundled trainer on a recipe."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podctl.pods.pod import Pod
from podctl.remote.fleet import Fleet
from podctl.remote.transfer import Bundle
from podctl.runs.buckets import region_warnings
from podctl.runs.bundle import STAGED_ROOT, build_bundle, rebuild_bundle
from podctl.runs.environment import choose_environment, slice_variables, trainer_variables
from podctl.runs.hardware import Hardware, choose_hardware, sections_for
from podctl.runs.job import Facts, Options, Plan
from podctl.runs.memory_check import check_memory
from podctl.runs.progress import Progress
from podctl.runs.record import Run
from podctl.runs.staging import Staged, stage
from podctl.runs.start import Command
from podctl.runs.storage import check_storage, choose_storage, normalize_storage
from podctl.runs.tpu_check import check_tpus
from trainer.spec.claim import another_runs
from trainer.spec.errors import RequestError, no_checkpoint_error
from trainer.spec.layout import describe_mesh, mesh_shape
from trainer.spec.loader import RecipeDraft, ResolvedRecipe, is_url


@dataclass
class TrainerJob:
    draft: RecipeDraft
    resume: str  # the trainer's --resume
    run: Run
    pod: Pod
    options: Options
    progress: Progress
    unpack_earlier_bundle: Callable[[], Path | None] = lambda: None
    last_saved_step: int = 0
    _checked: tuple[Hardware, ResolvedRecipe, Bundle] = field(init=False)

    def __post_init__(self) -> None:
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

    def stage(self, fleet: Fleet, facts: Facts, variables: Mapping[str, str]) -> Plan:
        hardware, resolved, bundle = self._checked
        if hardware.platform == "tpu":
            check_tpus(self.pod, fleet, self.progress, must_be_free=True)
        settings = resolved.recipe.to_settings()
        settings["checkpoint"]["dir"] = self._settle_storage(fleet, resolved)
        self._mind_the_place(settings["checkpoint"]["dir"], resolved)
        environment = choose_environment(
            hardware.platform,
            facts,
            with_wandb=bool(settings["tracking"]["wandb"]),
            with_eval=bool(settings["eval"]),
        )
        staged = stage(fleet, bundle, environment, facts, self.progress)
        if self.resume != "never":
            self._check_checkpoints(fleet, staged[0], f"{settings['checkpoint']['dir']}/{self.run.name}")
        commands = {
            index: self._command(
                index,
                on,
                hardware,
                settings,
                {**slice_variables(self.pod, fleet.workers, index), **variables},
            )
            for index, on in staged.items()
        }
        accelerator = hardware.accelerator and hardware.accelerator.name
        return Plan(
            commands,
            settings,
            None,
            {"accelerator": accelerator, "slices": hardware.slices, "bundle": bundle.name},
        )

    def _check_checkpoints(self, fleet: Fleet, staged: Staged, place: str) -> None:
        """Now, so that a refusal leaves the run as it was. Only a worker is sure to reach the folder."""
        command = [staged.python, "-P", "-m", "trainer.saved_steps", place]
        answer = fleet.call("output_of", [0], command=command, variables={"PYTHONPATH": staged.bundle_folder})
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

    def _bundle(self, resolved: ResolvedRecipe, fleet: Fleet) -> Bundle:
        """The run's folder has the user's files too. A watcher never takes an edit that was made since."""
        is_by_hand = self.options.recovery is None
        try:
            # Once it has saved, the weights that it began with are not read again.
            bundle = build_bundle(resolved, fleet, with_weights=self.resume != "always")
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

    def _mind_the_place(self, folder: str, resolved: ResolvedRecipe) -> None:
        pod = self.pod
        if self.options.policy.get("on_finish") == "delete" and pod.size == 1 and not is_url(folder):
            raise RequestError(
                f"--on-finish delete would delete the checkpoints too: {folder} is on the pod.",
                hint="Save to a bucket, with --storage gs://BUCKET/PATH.",
            )
        if pod.settings.zone:
            sources = resolved.recipe.sources_by_key.values()
            places = [folder, *(source.files or source.tfds or "" for source in sources)]
            for warning in region_warnings(pod.settings.zone, places):
                self.progress.say(warning)

    def _announce(self, hardware: Hardware, resolved: ResolvedRecipe) -> None:
        pod, recipe, say = self.pod, resolved.recipe, self.progress.say
        say(f"Pod {pod.name}: {pod.size} worker{'s' if pod.size > 1 else ''}, {hardware}.")
        if recipe.model.origin and not self.run.attempts:
            say(f"Starting from the weights of {recipe.model.origin}.")
        if resolved.hardware_sections:
            say(f"Applying the recipe's hardware section: {', '.join(resolved.hardware_sections)}.")
        elif (
            recipe.accelerator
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
    ) -> Command:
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
        }
        added = dict(variables)
        search_path = ":".join(filter(None, [staged.bundle_folder, added.pop("PYTHONPATH", None)]))
        return Command(
            [staged.python, "-m", "trainer", "recipe.json", *_spelled(flags)],
            trainer_variables(hardware.platform, self.options.cpu_devices, search_path) | added,
            {"recipe.json": json.dumps(settings, indent=1, ensure_ascii=False)},
            uploader=[staged.python, "-m", "trainer.uploader", *_spelled(of_uploader)],
            resume_flags=(
                "--resume=always" if self.resume == "always" else "--resume=if-saved",
                "--resume=always",
            ),
        )


def _spelled(flags: Mapping[str, object]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags.items()]
