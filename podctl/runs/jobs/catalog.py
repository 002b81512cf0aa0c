"""The two kinds of job: the bundled trainer on a recipe, and the user's own program."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from podctl.remote.worker.protocol.state import RunnerState
from podctl.remote.worker.protocol.verdict import Outcome
from podctl.runs.jobs.job import DEFAULT_RESTARTS, Job, NewJob, UnpackBundle
from podctl.runs.records.record import Attempt, Run
from podctl.runs.records.runner_state import States, newest_event, oldest_runner
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.errors import RequestError
from trainer.spec.tasks import shown_metrics

if TYPE_CHECKING:
    from podctl.runs.jobs.launch import Launch, LaunchContext
    from trainer.spec.recipe.loader import RecipeDraft


def job_of(attempt: Attempt) -> Job:
    return ProgramJob() if attempt.program else TrainerJob()


def new_trainer_job(
    source: Path, draft: "RecipeDraft", unpack_parent_bundle: UnpackBundle = lambda: None
) -> NewJob:
    from podctl.runs.jobs.trainer_launch import TrainerLaunch

    def stages(sections: Sequence[str]) -> dict[str, NewJob]:
        return {name: new_trainer_job(source, draft.at_stage(name)) for name in draft.stage_names(sections)}

    launch = functools.partial(TrainerLaunch, draft, unpack=unpack_parent_bundle)
    has_stages = draft.may_have_stages and not draft.stage
    return NewJob(TrainerJob(), source, launch, stages if has_stages else None, draft)


def new_program_job(
    command: list[str], code: Path | None, requirements: str | None, setup: str | None, *, with_trainer: bool
) -> NewJob:
    from podctl.runs.jobs.program_launch import describe_program, launch_program

    program = describe_program(command, code, requirements, setup, with_trainer=with_trainer)
    words = " ".join(command).split()
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    return NewJob(ProgramJob(), Path(script), functools.partial(launch_program, program))


class ProgramJob(Job):
    """The user's own program: `launch -- CMD`."""

    default_restarts = 0  # A program may not be safe to run twice, so restarts are opt-in.
    has_dashboard = False

    def check_can_profile(self, run: Run) -> None:
        raise RequestError(f"{run.key} runs your own program, and only the trainer can be asked for a trace.")

    def check_secrets(self, run: Run) -> None:
        from podctl.runs.jobs.program_code import dotenv_files_of
        from podctl.runs.jobs.program_launch import program_to_resume

        program_to_resume(run)
        dotenv_files_of(run)

    def resume(self, context: "LaunchContext", last: Snapshot, unpack: UnpackBundle) -> "Launch":
        from podctl.runs.jobs.program_launch import resume_program

        if last.state == "succeeded":
            raise RequestError(
                f"{context.run.key} has already succeeded.", hint="Launch it again as a new run."
            )
        return resume_program(context, unpack)

    def has_begun(self, state: RunnerState) -> bool:
        return bool("step" in state.get("latest", {}) or state.get("pid") or state.get("outcome"))

    def figures(
        self, attempt: Attempt, states: States, earlier: Snapshot, *, goodput: float | None
    ) -> dict[str, Any]:
        return {"steps": 0}


class TrainerJob(Job):
    default_restarts, has_dashboard = DEFAULT_RESTARTS, True

    def check_heartbeat(self) -> None:
        raise RequestError("--heartbeat is for your own program.", hint="The trainer has --hang-timeout.")

    def check_overrides(self, run: Run, overrides: Sequence[str]) -> None:
        from podctl.runs.jobs.stored_inputs import stored_draft
        from trainer.spec.recipe.resuming import check_resumable

        check_resumable(stored_draft(run).resolve().recipe, stored_draft(run, overrides).resolve().recipe)

    def resume(self, context: "LaunchContext", last: Snapshot, unpack: UnpackBundle) -> "Launch":
        from podctl.runs.jobs.trainer_launch import resume_trainer

        return resume_trainer(context, last, unpack)

    def has_begun(self, state: RunnerState) -> bool:
        return "step" in state.get("latest", {})

    def figures(
        self, attempt: Attempt, states: States, earlier: Snapshot, *, goodput: float | None
    ) -> dict[str, Any]:
        step, state = newest_event(states, "step"), oldest_runner(states)
        steps = _planned_steps(attempt, states)
        task_metrics = earlier.task_metrics | _task_metrics(step, newest_event(states, "held_out"))
        figures = {"steps": steps, "goodput": goodput, "task_metrics": task_metrics}
        figures["skipped_steps"] = step.get("skipped_steps", 0) if step else earlier.skipped_steps
        if (pace := state.get("pace")) and step:
            figures["eta_seconds"] = pace * (steps - step["step"])
        if attempt.accelerator and step and "vocab_size" in (start := newest_event(states, "start")):
            ideal = _seconds_at_peak(
                json.dumps(attempt.settings),
                start["vocab_size"],
                start.get("layer_parameters"),
                attempt.accelerator,
                attempt.slices,
            )
            figures["mfu"] = ideal / (state.get("step_seconds") or step["step_seconds"])
        return figures

    def input_wait_seconds(self, step_event: Mapping[str, Any]) -> float | None:
        return step_event.get("input_wait_seconds")

    def describe_unsaved_work(self, snapshot: Snapshot) -> str | None:
        is_unsaved = snapshot.step > (snapshot.checkpoint_step or 0)
        return f"It was ended before it could save step {snapshot.step}." if is_unsaved else None

    def exit_status(self, culprit: Outcome) -> int:
        """A request that the trainer refused gives the same exit status as one that podctl refused."""
        return RequestError.exit_status if culprit.get("exit_code") == RequestError.exit_status else 1


def check_overrides_have_effect(runs: Sequence[Run], overrides: Sequence[str]) -> None:
    """Refuse a resume with an override that affects none of the runs."""
    if not overrides or any(run.latest.program for run in runs):
        return
    from podctl.runs.jobs.stored_inputs import stored_draft
    from trainer.spec.recipe.effect import check_effect

    check_effect([stored_draft(run, overrides) for run in runs])


def _planned_steps(attempt: Attempt, states: States) -> int:
    """Return the planned steps. The trainer's first estimate of where the data ends may prove too low."""
    if finished := newest_event(states, "finished"):
        return int(finished["step"])
    asked = attempt.settings["train"]["steps"]
    expected = newest_event(states, "start").get("steps", asked)
    return int(min(max(expected, newest_event(states, "step").get("step", 0)), asked))


def _task_metrics(step: dict[str, Any], held_out: dict[str, Any]) -> dict[str, float]:
    events = {"": step, "held_out_": held_out}
    return {
        prefix + name: event[name]
        for prefix, event in events.items()
        for name in shown_metrics(event)
        if event[name] is not None
    }


@functools.cache
def _seconds_at_peak(
    settings: str, vocab_size: int, layer_parameters: int | None, accelerator: str, slices: int
) -> float:
    from trainer.spec.accelerators import parse_accelerator
    from trainer.spec.estimates.costs import model_flops
    from trainer.spec.estimates.workload import OwnSizes, Workload
    from trainer.spec.recipe.loader import stored_recipe

    recipe = stored_recipe(json.loads(settings), "the run's recipe").resolve().recipe
    work = Workload(recipe, vocab_size, parse_accelerator(accelerator), slices)
    if layer_parameters:
        norms = work.weights.norms
        work = replace(work, own_sizes=OwnSizes.from_layer(work.weights, layer_parameters - norms, norms))
    return model_flops(work) / (work.accelerator.peak_flops * slices)
