"""`launch`, `resume` and `stop`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from podctl.cli.options import (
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


Variables = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="NAME[=VALUE]", help="A variable for the run. A bare NAME takes yours."),
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
Queue = Annotated[
    bool, typer.Option("--queue", help="Stage now, and return. It starts when the pod is free.")
]
Storage = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="A bucket or shared folder for checkpoints. The pod remembers it."),
]
Hardware = Annotated[
    str | None, typer.Option(metavar="NAME", help="Apply the recipe's sections for this, not for the pod.")
]


class LaunchCommand(TyperCommand):
    """Keeps what follows `--` apart from the recipe."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta[_COMMAND] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


def launch(
    context: typer.Context,
    recipe: Annotated[
        str | None,
        typer.Argument(metavar="RECIPE | -- CMD...", help="A file, or a bundled recipe such as llama."),
    ] = None,
    pod: PodOption = None,
    name: Annotated[
        str | None, typer.Option(metavar="RUN", help="Default: the recipe's name and the time.")
    ] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    queue: Queue = False,
    storage: Storage = None,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    hardware: Hardware = None,
    variables: Variables = None,
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For CMD: send this, and run in it.")
    ] = None,
    requirements: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="For CMD: requirements, a pyproject.toml, or none. Default: DIR's."
        ),
    ] = None,
    setup: Annotated[
        str | None, typer.Option(metavar="LINE", help="For CMD: run this on every worker first.")
    ] = None,
    with_trainer: Annotated[
        bool, typer.Option("--with-trainer", help="For CMD: install the trainer's packages, for trainer.api.")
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
    """Train a recipe on a pod, or run your own program there, and follow it to the end. Ctrl-C detaches."""
    from podctl import shipped
    from podctl.cli.following import follow_or_detach, open_progress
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
    with ending_if_stopped(), open_progress() as progress:
        started = launch_job(job, pod_ref(pod, zone, project), name, options, progress)
    follow_or_detach(started, detach or queue)


def resume(
    run: RunName,
    pod: Annotated[str | None, pod_option("Default: the pod that it last ran on.")] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    queue: Queue = False,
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
    """Go on with a run from its last checkpoint, and follow it."""
    from podctl.cli.following import follow_or_detach, open_progress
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
    with ending_if_stopped(), open_progress() as progress:
        started = resume_run(run, pod, zone, project, options, progress)
    follow_or_detach(started, detach or queue)


def stop(
    run: RunName,
    force: Annotated[bool, typer.Option("--force", help="Kill it at once, without saving.")] = False,
    timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Kill it if it has not saved by then.")
    ] = 600,
) -> None:
    """Save a checkpoint and end a run, or withdraw one from the queue."""
    from podctl.cli.following import conclude
    from podctl.runs.supervisor.stopping import stop_runs
    from podctl.views import console

    # Only once all have ended, since one that fails to would end this command.
    for snapshot in list(stop_runs(run, None if force else timeout, console.say)):
        conclude(snapshot)


@contextmanager
def ending_if_stopped() -> Iterator[None]:
    from podctl.runs.supervisor.preparing import Cancelled
    from podctl.views import console

    try:
        yield
    except Cancelled as stop:
        console.say(f"{stop} was stopped before it started.")
        raise typer.Exit from None


def ask_storage() -> str | None:
    from podctl.views import console

    if not console.is_interactive():
        return None
    return typer.prompt(
        "Where should this pod keep checkpoints? (gs://BUCKET/PATH, or a shared folder)"
    ).strip()
