"""`launch`, `resume` and `stop`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from podctl.cli.help import Command
from podctl.cli.options import (
    HARDWARE,
    CpuDevices,
    Overrides,
    PlatformChoice,
    PodOption,
    Project,
    RunName,
    Zone,
    pod_option,
    pod_ref,
)
from podctl.cli.recovery_options import (
    FallbackZones,
    Finish,
    HangTimeout,
    Heartbeat,
    MaxRestarts,
    Notify,
    Recreate,
    Webhook,
    given,
    policy_of,
)
from trainer.spec.errors import RequestError

_COMMAND = "podctl.command"
_PROGRAM = "Your own program"

Variables = Annotated[
    list[str] | None,
    typer.Option(
        "--env",
        metavar="NAME[=VALUE]",
        help="Set a variable for the run. A bare NAME takes your value, which keeps a secret off the"
        " command line. May be repeated.",
    ),
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started or is in the queue.")]
Queue = Annotated[
    bool, typer.Option("--queue", help="Check and stage the run, and return. It starts when the pod is free.")
]
StatusAsJson = Annotated[
    bool,
    typer.Option("--json", help="At the end, print what `status --json` would. Progress goes to stderr."),
]
Storage = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="Save checkpoints in this bucket or shared folder. The pod remembers it."
    ),
]
Hardware = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Apply the recipe's hardware sections for NAME, such as tpu or v6e-16, in place of "
        "those for the pod.",
        rich_help_panel=HARDWARE,
    ),
]


class LaunchCommand(Command):
    """Keeps what follows `--` apart from the recipe."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta[_COMMAND] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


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
    overrides: Overrides = None,
    detach: Detach = False,
    queue: Queue = False,
    as_json: StatusAsJson = False,
    storage: Storage = None,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    hardware: Hardware = None,
    variables: Variables = None,
    code: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Send this folder (up to 256 MiB and 10,000 files) as `push` would, and run in a copy "
            "of it. Default: run in the worker's home.",
            rich_help_panel=_PROGRAM,
        ),
    ] = None,
    requirements: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Install from this requirements file or pyproject.toml, or `none`. Default: "
            "DIR/requirements.txt, or else DIR/pyproject.toml, which comes first if it has a "
            "uv.lock.",
            rich_help_panel=_PROGRAM,
        ),
    ] = None,
    setup: Annotated[
        str | None,
        typer.Option(
            metavar="LINE",
            help="Run this shell line on every worker before each start. If it fails, nothing starts. "
            "With --queue, it runs at once.",
            rich_help_panel=_PROGRAM,
        ),
    ] = None,
    with_trainer: Annotated[
        bool,
        typer.Option(
            "--with-trainer",
            help="Install the trainer's packages too, for trainer.api.",
            rich_help_panel=_PROGRAM,
        ),
    ] = False,
    max_restarts: MaxRestarts = None,
    hang_timeout: HangTimeout = None,
    heartbeat: Heartbeat = None,
    on_finish: Finish = None,
    recreate: Recreate = False,
    fallback_zones: FallbackZones = None,
    webhook: Webhook = None,
    notify: Notify = None,
    zone: Zone = None,
    project: Project = None,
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
    from podctl.runs.jobs.launch import Options
    from podctl.runs.origins import open_recipe
    from podctl.runs.supervisor.launch import launch as launch_job

    command, is_for_command = context.meta.get(_COMMAND), bool(code or requirements or setup or with_trainer)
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
    options = Options(
        overrides=overrides or (),
        storage=storage,
        platform=platform and platform.value,
        cpu_devices=cpu_devices or 0,
        ask_storage=ask_storage,
        hardware=hardware,
        variables=variables or (),
        policy=policy_of(recreate, fallback_zones, max_restarts, hang_timeout, on_finish, heartbeat),
        hooks=given(webhook=webhook, notify=notify),
        is_queued=queue,
    )
    if recipe:
        job = new_trainer_job(path := shipped.find_recipe(recipe), open_recipe(path, options.overrides))
    else:
        job = new_program_job(command or [], code, requirements, setup, with_trainer=with_trainer)
    start = partial(launch_job, job, pod_ref(pod, zone, project), name, options)
    start_and_follow(start, detach=detach or queue, as_json=as_json)


def resume(
    run: RunName,
    pod: Annotated[
        str | None, pod_option("Resume on this pod, of any size. Default: the pod that the run used last.")
    ] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    queue: Queue = False,
    as_json: StatusAsJson = False,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    variables: Variables = None,
    max_restarts: MaxRestarts = None,
    hang_timeout: HangTimeout = None,
    heartbeat: Heartbeat = None,
    on_finish: Finish = None,
    recreate: Recreate = False,
    fallback_zones: FallbackZones = None,
    webhook: Webhook = None,
    notify: Notify = None,
    zone: Zone = None,
    project: Project = None,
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
    from podctl.runs.jobs.launch import Options
    from podctl.runs.supervisor.resuming import resume as resume_run

    options = Options(
        overrides=overrides or (),
        platform=platform and platform.value,
        cpu_devices=cpu_devices or 0,
        variables=variables or (),
        policy=policy_of(recreate, fallback_zones, max_restarts, hang_timeout, on_finish, heartbeat),
        hooks=given(webhook=webhook, notify=notify),
        is_queued=queue,
    )
    start = partial(resume_run, run, pod, zone, project, options)
    start_and_follow(start, detach=detach or queue, as_json=as_json, name=run)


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
    from podctl.views import console

    # Only once all have ended, since one that fails to would end this command.
    for snapshot in list(stop_runs(run, None if force else timeout, console.say)):
        conclude(snapshot)


def ask_storage() -> str | None:
    from podctl.views import console

    if not console.is_interactive():
        return None
    return typer.prompt(
        "Where should this pod keep checkpoints? (gs://BUCKET/PATH, or a shared folder)"
    ).strip()
