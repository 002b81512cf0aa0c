"""`launch`, `resume` and `stop`."""

from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from podctl.cli.options import Overrides, PodOption, Project, RunName, Zone, choose_pod, pod_option
from trainer.spec.errors import RequestError, WorkError

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from podctl.runs.snapshot import Snapshot
    from podctl.runs.watcher import Watcher

DETACHED = 130
_COMMAND = "podctl.command"


class Platform(StrEnum):
    cpu = "cpu"
    gpu = "gpu"
    tpu = "tpu"


Variables = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="NAME[=VALUE]", help="A variable for the run. A bare NAME takes yours."),
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
PlatformChoice = Annotated[Platform | None, typer.Option(help="Train on this, not on what the workers have.")]
CpuDevices = Annotated[
    int | None,
    typer.Option(min=1, max=64, metavar="N", help="JAX devices on each CPU worker, to rehearse a mesh."),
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
    storage: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A bucket or shared folder for checkpoints. The pod remembers it."),
    ] = None,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Apply the recipe's sections for this, not for the pod."),
    ] = None,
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
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Train a recipe on a pod, or run your own program there, and follow it to the end. Ctrl-C detaches."""
    from podctl import shipped
    from podctl.cli.displays import LaunchDisplay
    from podctl.runs import launch as runs
    from podctl.runs.program_job import describe_program

    command, is_for_command = context.meta.get(_COMMAND), bool(code or requirements or setup)
    # `--` has always been allowed before a recipe too.
    if not recipe and not is_for_command and command and len(command) == 1 and shipped.is_recipe(command[0]):
        recipe, command = command[0], None
    if recipe and (command or is_for_command):
        raise RequestError(
            f"'{recipe}' is read as a recipe, which takes no command, --code, --requirements or --setup.",
            hint="Put your own program after --, as in: podctl launch --code . -- python train.py",
        )
    if not recipe and command is None:
        raise RequestError(
            "Name a recipe, or a command after --.", hint="Try: podctl launch --pod local llama"
        )
    options = runs.Options(
        overrides or (),
        storage,
        platform and platform.value,
        cpu_devices or 1,
        _ask_storage,
        hardware,
        variables or (),
    )
    target = choose_pod(pod, zone, project, remember=False)
    with closing(LaunchDisplay()) as display:
        if recipe:
            watcher = runs.launch(target, shipped.find_recipe(recipe), name, options, display)
        else:
            program = describe_program(command or [], code, requirements, setup)
            watcher = runs.launch_program(target, program, name, options, display)
    _see_out(watcher, target, detach)


def resume(
    run: RunName,
    pod: Annotated[str | None, pod_option("Default: the pod that it last ran on.")] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
    variables: Variables = None,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Go on with a run from its last checkpoint, and follow it."""
    from podctl.cli.displays import LaunchDisplay
    from podctl.runs import launch as runs
    from podctl.runs.record import find_run

    record = find_run(run)
    target = choose_pod(pod or record.latest.pod, zone, project, remember=False)
    chosen = platform and platform.value
    if target.name == record.latest.pod and not chosen:
        chosen, cpu_devices = record.latest.platform, cpu_devices or record.latest.cpu_devices
    options = runs.Options(overrides or (), None, chosen, cpu_devices or 1, variables=variables or ())
    with closing(LaunchDisplay()) as display:
        watcher = runs.resume(record, target, options, display)
    _see_out(watcher, target, detach)


def stop(
    run: RunName,
    force: Annotated[bool, typer.Option("--force", help="Kill it at once, without saving.")] = False,
    timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Kill it if it has not saved by then.")
    ] = 600,
) -> None:
    """Save a checkpoint and end a run."""
    from podctl.cli import console
    from podctl.runs.record import find_run
    from podctl.runs.watcher import Watcher

    with Watcher(find_run(run)) as watcher:
        if (snapshot := watcher.snapshot()).has_ended:
            console.say(f"{run} had already ended: {snapshot.state}.")
            return
        console.say(f"Killing {run}." if force else f"Stopping {run}. It has {timeout} s to save.")
        snapshot = watcher.stop(0 if force else timeout)
        watcher.archive(snapshot)
    _conclude(snapshot)


def _ask_storage() -> str | None:
    from podctl.cli import console

    if not console.is_interactive():
        return None
    return typer.prompt(
        "Where should this pod keep checkpoints? (gs://BUCKET/PATH, or a shared folder)"
    ).strip()


def _see_out(watcher: "Watcher", pod: "Pod", detach: bool) -> None:
    from podctl.cli import console
    from podctl.cli.displays import follow, print_logs
    from podctl.runs.history import LogReader

    name = watcher.run.name
    later = f"It goes on: see `podctl status {name}`, `podctl logs -f {name}` and `podctl stop {name}`."
    with watcher:
        if detach:
            console.say(later)
            return
        try:
            if watcher.run.latest.program:  # Its output is all that it has to show.
                workers = range(watcher.run.latest.workers)
                reader = LogReader(watcher.run, workers, only_latest=True)
                snapshot = print_logs(watcher, reader, workers, to_the_end=True)
            else:
                snapshot = follow(watcher)
        except KeyboardInterrupt:
            console.say(f"Detached from {name}. {later}")
            raise typer.Exit(DETACHED) from None
        watcher.archive(snapshot)
    if snapshot.state == "failed":
        pod.release()
    _conclude(snapshot)


def _conclude(snapshot: "Snapshot") -> None:
    from podctl.cli import console
    from podctl.views.status import ending

    if snapshot.state == "preempted":
        hint = f"{snapshot.hint} Then `podctl resume {snapshot.run}` goes on from the last checkpoint."
        raise WorkError(f"{snapshot.run} was preempted. {snapshot.cause}", hint=hint)
    if snapshot.state != "failed":
        console.say(ending(snapshot))
        return
    culprit = next((worker.worker for worker in snapshot.workers if worker.state == "failed"), None)
    hints = [
        snapshot.hint,
        f"Its log: podctl logs {snapshot.run}{'' if culprit is None else f' --workers {culprit}'}",
    ]
    if snapshot.checkpoint_step:
        hints.append(f"To go on from step {snapshot.checkpoint_step}: podctl resume {snapshot.run}")
    console.complain(f"{snapshot.run} failed on {snapshot.cause}", "\n".join(filter(None, hints)))
    raise typer.Exit(snapshot.exit_status or 1)
