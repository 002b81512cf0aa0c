"""The one place that tells the jobs apart."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from podctl.runs.jobs.job import Job, NewJob
from podctl.runs.jobs.program import ProgramJob
from podctl.runs.jobs.trainer import TrainerJob
from podctl.runs.records.record import Attempt

if TYPE_CHECKING:
    from trainer.spec.recipe.origins import Finder


def job_of(attempt: Attempt) -> Job:
    return ProgramJob(attempt.program) if attempt.program else TrainerJob()


def new_trainer_job(recipe: Path, finder: "Finder") -> NewJob:
    from podctl.runs.jobs.trainer_launch import launch_trainer

    return NewJob(TrainerJob(), recipe, functools.partial(launch_trainer, recipe, finder))


def new_program_job(
    command: list[str], code: Path | None, requirements: str | None, setup: str | None
) -> NewJob:
    from podctl.runs.jobs.program_launch import describe_program

    job, words = ProgramJob(describe_program(command, code, requirements, setup)), " ".join(command).split()
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    return NewJob(job, Path(script), job.launch)
