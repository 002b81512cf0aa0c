"""The commands that start and end runs: `launch`, `resume`, `sweep`, `branch` and `stop`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.help import Command
from podctl.cli.options import PodOption, RecipeName, RunName, pod_option, pod_ref, run_argument
from podctl.cli.run_options import RunOptions, with_run_options
from podctl.views import console
from trainer.spec.errors import RequestError

if TYPE_CHECKING:
    from podctl.runs.supervisor.attempts import StartedRuns
    from podctl.views.progress import LaunchDisplay

_COMMAND = "podctl.command"
_program_option = partial(typer.Option, rich_help_panel="Your own program")
_grid_option = partial(typer.Option, rich_help_panel="The grid")


class LaunchCommand(Command):
    """Store the words after `--` separately, so that they are not parsed as the recipe."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta[_COMMAND] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


@with_run_options()
def launch(
    context: typer.Context,
    recipe: Annotated[
        str | None,
        typer.Argument(
            metavar="RECIPE | -- CMD...",
            help="A YAML file, a bundled recipe such as llama, or after -- a command of your own.",
        ),
    ] = None,
    pod: PodOption = None,
    name: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            help="Name the run, in up to 63 letters, digits, dots, dashes and underscores. Default: the "
            "recipe's name and the time.",
        ),
    ] = None,
    *,
    options: RunOptions,
    code: Annotated[
        Path | None,
        _program_option(
            metavar="DIR",
            help="Send this folder (up to 256 MiB and 10,000 files) as `push` would, and run in a copy "
            "of it. Default: run in the worker's home.",
        ),
    ] = None,
    requirements: Annotated[
        str | None,
        _program_option(
            metavar="FILE",
            help="Install from this requirements file or pyproject.toml, or `none`. Default: "
            "DIR/requirements.txt, or else DIR/pyproject.toml, which comes first if it has a uv.lock.",
        ),
    ] = None,
    setup: Annotated[
        str | None,
        _program_option(
            metavar="LINE",
            help="Run this shell line on every worker before each start. If it fails, nothing starts. "
            "With --queue, it runs at once.",
        ),
    ] = None,
    with_trainer: Annotated[
        bool, _program_option("--with-trainer", help="Install the trainer's packages too, for trainer.api.")
    ] = False,
) -> None:
    """Train a recipe on a pod, or run your own program there.

    podctl checks the recipe, the data and the pod, installs what is needed, and starts the run on all workers
    or on none. A refused launch changes nothing. A TPU that is still queued in Google Cloud is waited for.

    The command then follows the run to its end, and recovers it from a preemption as `watch` does, if the run
    may restart. Once the run has started, Ctrl-C only detaches.

    Your own program gets the Python of its .python-version or requires-python, and a project with a build
    system is installed as editable. With no requirements, it has only the worker's own packages.

    Examples:
        podctl launch --pod local llama --set train.steps=50
        podctl launch --pod my-v6e my.yml --name first --detach
        podctl launch --pod my-v6e --code . -- python train.py
    """
    from podctl import shipped
    from podctl.cli.following import start_and_follow
    from podctl.runs.jobs.catalog import new_program_job, new_trainer_job
    from podctl.runs.origins import open_recipe
    from podctl.runs.supervisor.launch import launch as launch_job

    command = context.meta.get(_COMMAND)
    is_for_command = bool(code or requirements or setup or with_trainer)
    # `--` is allowed before a recipe too.
    if not recipe and not is_for_command and command and len(command) == 1 and shipped.is_recipe(command[0]):
        recipe, command = command[0], None
    if recipe and (command or is_for_command):
        raise RequestError(
            f"'{recipe}' is read as a recipe, which takes no command, --code, --requirements, --setup or "
            "--with-trainer.",
            hint="Put your own program after --, as in: podctl launch --code . -- python train.py",
        )
    if not recipe and command is None:
        raise RequestError(
            "Name a recipe, or a command after --.", hint="Try: podctl launch --pod local llama"
        )
    if recipe:
        path = shipped.find_recipe(recipe)
        job = new_trainer_job(path, open_recipe(path, options.overrides or ()))
    else:
        job = new_program_job(command or [], code, requirements, setup, with_trainer=with_trainer)
    ref = pod_ref(pod, options.zone, options.project)
    start = partial(launch_job, job, ref, name, options.for_launch(_ask_storage))
    start_and_follow(start, options)


@with_run_options(without=("storage", "hardware"))
def resume(
    run: RunName,
    pod: Annotated[
        str | None, pod_option("Resume on this pod, of any size. Default: the pod that the run used last.")
    ] = None,
    *,
    options: RunOptions,
) -> None:
    """Continue a run from its newest checkpoint.

    The run keeps the recipe, code, chat template, tokenizer and small data files that it was launched with.
    To use edited files, make a branch. Your own program is the exception: it gets today's code, and keeps
    each file that it wrote or changed. Recovery options stay too, except that --on-finish, --recreate and
    --fallback-zones do not carry over to another pod.

    A run that never saved starts at step 1. One whose checkpoints have gone is refused. A sweep's name
    resumes those of its runs that did not succeed. If the old pod cannot be reached, make sure that the run
    is not still going there.

    Examples:
        podctl resume first --set train.steps=2000
        podctl resume gs://my-bucket/runs/first --pod my-other-v6e
    """
    from podctl.cli.following import start_and_follow
    from podctl.runs.supervisor.resuming import resume as resume_run

    start = partial(resume_run, run, pod, options.zone, options.project, options.for_launch())
    start_and_follow(start, options, name=run)


@with_run_options(without=("queue", "heartbeat"))
def sweep(
    recipe: RecipeName,
    name: Annotated[
        str,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Name the sweep (required). Its trials are NAME-1, NAME-2 and so on.",
        ),
    ],
    pod: PodOption = None,
    grid: Annotated[
        list[str] | None,
        _grid_option(
            metavar="KEY=A,B,C",
            help="Try each of these YAML values for a recipe key. May be repeated, and the last key "
            "changes fastest. It wins over --set.",
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        _grid_option(
            min=1,
            metavar="N",
            help="Train each point with N values of train.seed, counting up from the recipe's.",
        ),
    ] = None,
    *,
    options: RunOptions,
) -> None:
    """Queue one run for each point of a grid.

    Every trial is checked before any is queued, and a sweep has at most 128. The command follows them unless
    you detach, and exits with 1 if any failed.

    The sweep's name then stands for all its runs in other commands. `profile` and `attach --run` take the one
    that is running, and `branch`, `generate`, `pull --run` and model.from need a single run.

    Examples:
        podctl sweep my.yml --name lr --grid optimizer.learning_rate=1e-4,3e-4
        podctl sweep my.yml --name size --grid model.layers=4,8 --seeds 3 --detach
    """
    from podctl import shipped
    from podctl.cli.following import start_and_follow
    from podctl.runs.jobs.catalog import new_trainer_job
    from podctl.runs.origins import open_recipe
    from podctl.runs.supervisor.launch import sweep as launch_sweep
    from podctl.runs.sweeps import trials_of

    # Each trial's recipe has the overrides already.
    launch_options = replace(options, overrides=None).for_launch(_ask_storage)
    path = shipped.find_recipe(recipe)
    trials = trials_of(open_recipe(path, options.overrides or ()), grid or (), seeds)

    def start(progress: "LaunchDisplay") -> "StartedRuns":
        for number, trial in enumerate(trials, 1):
            progress.say(f"{name}-{number}: {trial.label}")
        jobs = [new_trainer_job(path, trial.draft) for trial in trials]
        ref = pod_ref(pod, options.zone, options.project)
        return launch_sweep(jobs, ref, name, launch_options, progress)

    start_and_follow(start, options)


@with_run_options(without=("storage", "hardware", "heartbeat"))
def branch(
    parent: Annotated[
        str, run_argument("RUN[@STEP]", "The parent's name or folder, and a saved step. Default: its newest.")
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NEW", help="Name the new run. Default: the parent's name and the time."
        ),
    ] = None,
    pod: Annotated[str | None, pod_option("Train on this pod. Default: the parent's.")] = None,
    *,
    options: RunOptions,
) -> None:
    """Continue from a checkpoint as a new run.

    The branch takes the parent's weights, optimizer state, data position and step. It uses today's version of
    your code and local data, and the parent's tokenizer. The parent is left alone, and may still be training.

    --set may change all that a resume may, and also data.sources, data.epochs and data.held_out. A source
    starts from its beginning if it is new, or if its files or filters changed. Otherwise it goes on with the
    text that the parent had not trained on. With an edited transform or chat template, or a smaller held-out
    fraction, it repeats up to a shuffle window of that text. A branch may not hold out text that its parent
    trained on.

    Examples:
        podctl branch first@2000 --name cool --set optimizer.schedule=wsd
    """
    from podctl.cli.following import start_and_follow
    from podctl.runs.branches import branching
    from podctl.runs.supervisor.launch import launch as launch_job

    ref = pod_ref(pod, options.zone, options.project) if pod else None

    def start(progress: "LaunchDisplay") -> "StartedRuns":
        with branching(parent, ref, options.for_launch()) as (job, target, launch_options):
            return launch_job(job, target, name, launch_options, progress)

    start_and_follow(start, options)


def stop(
    run: RunName,
    force: Annotated[bool, typer.Option("--force", help="Kill the run at once, without saving.")] = False,
    timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Kill the run if it has not saved by then.")
    ] = 600,
) -> None:
    """Save a checkpoint and end a run.

    All workers finish the same step, save it and exit. Your own program gets SIGTERM. A run that is queued or
    still starting is withdrawn. One reachable worker is enough, and no watcher brings a stopped run back.

    Examples:
        podctl stop first
    """
    from podctl.cli.following import conclude
    from podctl.runs.supervisor.stopping import stop_runs

    # Stop all the runs before reporting any, because `conclude` raises for a run that failed.
    for snapshot in list(stop_runs(run, None if force else timeout, console.say)):
        conclude(snapshot)


def _ask_storage() -> str | None:
    if not console.is_interactive():
        return None
    return typer.prompt(
        "Where should this pod keep checkpoints? (gs://BUCKET/PATH, or a shared folder)"
    ).strip()
