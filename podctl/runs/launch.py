"""Launch and resume: check, stage, start."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podctl.home import check_name
from podctl.pods.pod import Pod
from podctl.pods.registry import remember_as_last
from podctl.remote.fleet import Fleet
from podctl.runs.bundle import STAGED_ROOT, build_bundle
from podctl.runs.environment import (
    TRAINER_PYTHONS,
    choose_environment,
    forwarded_variables,
    trainer_variables,
)
from podctl.runs.hardware import Hardware, choose_hardware
from podctl.runs.progress import Progress
from podctl.runs.record import Attempt, Run, default_run_name, run_names
from podctl.runs.staging import Staged, stage
from podctl.runs.start import Command, reserve, start
from podctl.runs.storage import check_storage, choose_storage, normalize_storage
from podctl.runs.watcher import Watcher
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.layout import describe_mesh, mesh_shape
from trainer.spec.loader import RecipeDraft, ResolvedRecipe, read_recipe, stored_recipe
from trainer.spec.resuming import check_resumable


@dataclass(frozen=True)
class Options:
    overrides: Sequence[str] = ()
    storage: str | None = None
    platform: str | None = None
    cpu_devices: int = 1
    ask_storage: Callable[[], str | None] = lambda: None


def launch(pod: Pod, recipe: Path, name: str | None, options: Options, progress: Progress) -> Watcher:
    draft = read_recipe(recipe, options.overrides)
    name = default_run_name(recipe) if name is None else check_name(name, "run")
    if name in run_names():
        raise RequestError(
            f"There is already a run named '{name}'.",
            hint=f"Choose another --name, or `podctl resume {name}`.",
        )
    run = Run.new(name)
    return Watcher(run, _Launch(run, pod, options, "never", progress).go(draft))


def resume(run: Run, pod: Pod, options: Options, progress: Progress) -> Watcher:
    label = f"the recipe of {run.name}"
    draft = stored_recipe(run.latest.settings, label, options.overrides)
    recipe = draft.resolve().recipe
    check_resumable(stored_recipe(run.latest.settings, label).resolve().recipe, recipe)
    with Watcher(run) as watcher:
        last = watcher.snapshot()
        if last.has_ended:
            watcher.archive(last)
        elif last.state == "stalled" and pod.name != run.latest.pod:
            progress.say(
                f"{run.latest.pod} cannot be reached. Make sure that the run is not still going there."
            )
        elif last.state == "stalled":
            raise WorkError(
                f"No worker of {pod.name} can be reached.", hint="Resume on another pod with --pod."
            )
        else:
            raise RequestError(
                f"{run.name} is still {last.state}.", hint=f"`podctl stop {run.name}` ends it."
            )
    if last.state == "succeeded" and last.step >= recipe.train.steps:
        raise RequestError(
            f"{run.name} has already finished its {last.step} steps.",
            hint=f"To train further: podctl resume {run.name} --set train.steps={2 * last.step}",
        )
    # A run that has saved, or may have, must never quietly start again from step 1.
    mode = "if-saved" if last.has_ended and not last.checkpoint_step else "always"
    fleet = _Launch(run, pod, options, mode, progress).go(draft)
    if not last.has_ended:
        watcher.abandon(last)
    return Watcher(run, fleet)


@dataclass(frozen=True)
class _Launch:
    run: Run
    pod: Pod
    options: Options
    resume: str  # the trainer's --resume
    progress: Progress

    def go(self, draft: RecipeDraft) -> Fleet:
        """Returns the open connections, for watching the run."""
        fleet = Fleet(self.pod.workers())
        try:
            self._check_stage_and_start(fleet, draft)
        except BaseException:
            fleet.close()
            self.pod.release()
            raise
        return fleet

    def _check_stage_and_start(self, fleet: Fleet, draft: RecipeDraft) -> None:
        pod, run, options = self.pod, self.run, self.options
        facts = fleet.call("describe", python_versions=TRAINER_PYTHONS).require_all()
        hardware = choose_hardware(pod, facts, options.platform, options.cpu_devices)
        resolved = draft.resolve(hardware.section_names)
        self._announce(hardware, resolved)
        shape = mesh_shape(resolved.recipe, hardware.devices)  # refuses a mesh or batch that cannot fit
        self.progress.say(f"Mesh: {describe_mesh(shape)}.")
        bundle = build_bundle(resolved, fleet)
        reserve(fleet, pod.name, run.name)
        settings = resolved.recipe.to_settings()
        settings["checkpoint"]["dir"] = self._settle_storage(fleet, resolved)

        fleet.call("set_variables", variables=forwarded_variables(pod)).require_all()
        staged = stage(fleet, bundle, choose_environment(hardware.platform, facts), facts, self.progress)

        attempt = Attempt(
            number=len(run.attempts) + 1,
            pod=pod.name,
            workers=pod.size,
            platform=options.platform,
            cpu_devices=options.cpu_devices,
            settings=settings,
            started=time.time(),
        )
        start(
            fleet,
            run,
            attempt,
            {index: self._command(on, hardware, settings) for index, on in staged.items()},
        )
        remember_as_last(pod)
        self.progress.say(f"Started {run.name}. It saves to {settings['checkpoint']['dir']}/{run.name}.")

    def _announce(self, hardware: Hardware, resolved: ResolvedRecipe) -> None:
        pod, recipe, say = self.pod, resolved.recipe, self.progress.say
        say(f"Pod {pod.name}: {pod.size} worker{'s' if pod.size > 1 else ''}, {hardware}.")
        if resolved.hardware_sections:
            say(f"Applying the recipe's hardware section: {', '.join(resolved.hardware_sections)}.")
        elif (
            recipe.accelerator and recipe.accelerator not in hardware.section_names and not self.run.attempts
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

    def _command(self, staged: Staged, hardware: Hardware, settings: dict[str, Any]) -> Command:
        flags = {
            "--name": self.run.name,
            "--resume": self.resume,
            "--platform": hardware.platform,
            "--devices": hardware.devices,
            "--staged-root": f"{staged.bundle_folder}/{STAGED_ROOT}",
        }
        return Command(
            [
                staged.python,
                "-m",
                "trainer",
                "recipe.json",
                *(f"{flag}={value}" for flag, value in flags.items()),
            ],
            trainer_variables(hardware.platform, self.options.cpu_devices, staged.bundle_folder),
            {"recipe.json": json.dumps(settings, indent=1, ensure_ascii=False)},
        )
