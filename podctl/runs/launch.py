"""Launch and resume: check, stage, start."""

import re
import time
from pathlib import Path

from podctl.home import check_name
from podctl.pods.pod import Pod
from podctl.pods.registry import remember_as_last
from podctl.remote.fleet import Fleet
from podctl.runs.environment import TRAINER_PYTHONS, forwarded_variables
from podctl.runs.job import Job, Options
from podctl.runs.program_job import ProgramJob
from podctl.runs.progress import Progress
from podctl.runs.record import Attempt, Program, Run, default_run_name, run_names
from podctl.runs.snapshot import Snapshot
from podctl.runs.start import reserve, start
from podctl.runs.trainer_job import TrainerJob
from podctl.runs.variables import settle_variables
from podctl.runs.watcher import Watcher
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.loader import read_recipe, stored_recipe
from trainer.spec.resuming import check_resumable


def launch(pod: Pod, recipe: Path, name: str | None, options: Options, progress: Progress) -> Watcher:
    draft, run = read_recipe(recipe, options.overrides), _new_run(name, recipe)
    return Watcher(
        run, _go(TrainerJob(draft, "never", run, pod, options, progress), run, pod, options, progress)
    )


def launch_program(
    pod: Pod, program: Program, name: str | None, options: Options, progress: Progress
) -> Watcher:
    words = " ".join(program.command).split()
    run = _new_run(name, Path(next((word for word in words if re.search(r"\.(py|sh)$", word)), words[0])))
    return Watcher(run, _go(ProgramJob(program, run, pod, options, progress), run, pod, options, progress))


def resume(run: Run, pod: Pod, options: Options, progress: Progress) -> Watcher:
    job: Job
    if run.latest.program:
        job = ProgramJob(run.latest.program, run, pod, options, progress)
        watcher, last = _last_state(run, pod, progress)
        if last.state == "succeeded":
            raise RequestError(f"{run.name} has already succeeded.", hint="Launch it again as a new run.")
    else:
        label = f"the recipe of {run.name}"
        draft = stored_recipe(run.latest.settings, label, options.overrides)
        recipe = draft.resolve().recipe
        check_resumable(stored_recipe(run.latest.settings, label).resolve().recipe, recipe)
        watcher, last = _last_state(run, pod, progress)
        if last.state == "succeeded" and last.step >= recipe.train.steps:
            raise RequestError(
                f"{run.name} has already finished its {last.step} steps.",
                hint=f"To train further: podctl resume {run.name} --set train.steps={2 * last.step}",
            )
        # A run that has saved, or may have, must never quietly start again from step 1.
        mode = "if-saved" if last.has_ended and not last.checkpoint_step else "always"
        job = TrainerJob(draft, mode, run, pod, options, progress)
    fleet = _go(job, run, pod, options, progress)
    if not last.has_ended:
        watcher.abandon(last)
    return Watcher(run, fleet)


def _new_run(name: str | None, source: Path) -> Run:
    name = default_run_name(source) if name is None else check_name(name, "run")
    if name in run_names():
        raise RequestError(
            f"There is already a run named '{name}'.",
            hint=f"Choose another --name, or `podctl resume {name}`.",
        )
    return Run.new(name)


def _last_state(run: Run, pod: Pod, progress: Progress) -> tuple[Watcher, Snapshot]:
    """Refuses a run that is still going, or may be on `pod`."""
    with Watcher(run) as watcher:
        last = watcher.snapshot()
        if last.has_ended:
            watcher.archive(last)
        elif last.state != "stalled":
            raise RequestError(
                f"{run.name} is still {last.state}.", hint=f"`podctl stop {run.name}` ends it."
            )
        elif (pod.name, pod.settings.zone) == (run.latest.pod, run.latest.zone):
            raise WorkError(
                f"No worker of {pod.name} can be reached.", hint="Resume on another pod with --pod."
            )
        else:
            progress.say(
                f"{run.latest.pod} cannot be reached. Make sure that the run is not still going there."
            )
    return watcher, last


def _go(job: Job, run: Run, pod: Pod, options: Options, progress: Progress) -> Fleet:
    """Returns the open connections, for watching the run."""
    variables, kept = settle_variables(options.variables, run.latest.variables if run.attempts else {})
    pod.wait_until_ready(lambda state: progress.waiting(f"{pod.name} in {pod.settings.zone}", state))
    fleet = Fleet(pod.workers())
    try:
        facts = fleet.call("describe", python_versions=TRAINER_PYTHONS).require_all()
        job.check(fleet, facts)
        reserve(fleet, pod.name, run.name)
        # An install may need the user's variables too, but the agent must keep its own home.
        for_staging = {name: value for name, value in variables.items() if name != "HOME"}
        fleet.call("set_variables", variables=forwarded_variables(pod) | for_staging).require_all()
        plan = job.stage(fleet, facts, variables)
        attempt = Attempt(
            number=len(run.attempts) + 1,
            pod=pod.name,
            workers=len(fleet.workers),
            platform=options.platform,
            cpu_devices=options.cpu_devices,
            settings=plan.settings,
            started=time.time(),
            program=plan.program,
            variables=kept,
            project=pod.settings.project,
            zone=pod.settings.zone,
            machines=pod.machines,
        )
        start(fleet, run, attempt, plan.commands)
        remember_as_last(pod)
    except BaseException:
        fleet.close()
        pod.release()
        raise
    saves = "" if plan.program else f" It saves to {plan.settings['checkpoint']['dir']}/{run.name}."
    progress.say(f"Started {run.name}.{saves}")
    return fleet
