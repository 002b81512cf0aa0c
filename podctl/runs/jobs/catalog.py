"""The two jobs: the bundled trainer on a recipe, and the user's own program. Only this tells them apart."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from podctl.remote.worker.protocol.state import RunnerState
from podctl.runs.jobs.events import UserEventFormat
from podctl.runs.jobs.job import Job, NewJob, UnpackBundle
from podctl.runs.jobs.trainer import TrainerJob
from podctl.runs.records.record import Attempt, Run, UserProgram
from podctl.runs.records.runner_state import States
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.runs.jobs.launch import Launch, LaunchContext
    from trainer.spec.recipe.loader import RecipeDraft


def job_of(attempt: Attempt) -> Job:
    return ProgramJob(attempt.program) if attempt.program else TrainerJob()


def new_trainer_job(
    source: Path, draft: "RecipeDraft", unpack_parents: UnpackBundle = lambda: None
) -> NewJob:
    """`unpack_parents` gives the bundle of the run that this is a branch of."""
    from podctl.runs.jobs.trainer_launch import TrainerLaunch

    def stages(sections: Sequence[str]) -> dict[str, NewJob]:
        return {name: new_trainer_job(source, draft.at_stage(name)) for name in draft.stage_names(sections)}

    launch = functools.partial(TrainerLaunch, draft, unpack=unpack_parents)
    return NewJob(
        TrainerJob(), source, launch, stages if draft.may_have_stages and not draft.stage else None, draft
    )


def new_program_job(
    command: list[str], code: Path | None, requirements: str | None, setup: str | None, *, with_trainer: bool
) -> NewJob:
    from podctl.runs.jobs.program_launch import describe_program

    program = describe_program(command, code, requirements, setup, with_trainer=with_trainer)
    job, words = ProgramJob(program), " ".join(command).split()
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    return NewJob(job, Path(script), job.launch)


class ProgramJob(Job):
    """The user's own program: `launch -- CMD`."""

    default_restarts = 0  # A program that was not written to be run twice must not be, unasked.
    events, has_dashboard = UserEventFormat(), False

    def __init__(self, program: UserProgram) -> None:
        self._program = program

    def check_can_profile(self, run: Run) -> None:
        raise RequestError(f"{run.key} runs your own program, and only the trainer can be asked for a trace.")

    def check_secrets(self, run: Run) -> None:
        from podctl.runs.jobs.program_code import dotenv_files_of
        from podctl.runs.jobs.program_launch import program_to_resume

        program_to_resume(run)
        dotenv_files_of(run)

    def launch(self, context: "LaunchContext") -> "Launch":
        from podctl.runs.jobs.program_launch import launch_program

        return launch_program(self._program, context)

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
