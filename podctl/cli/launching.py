"""`launch`, `resume` and `stop`."""

from contextlib import closing
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from podctl.pods.pod import Pod
    from podctl.runs.snapshot import Snapshot
    from podctl.runs.watcher import Watcher

DETACHED = 130


class Platform(StrEnum):
    cpu = "cpu"
    gpu = "gpu"
    tpu = "tpu"


RunName = Annotated[str, typer.Argument(metavar="RUN")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. VALUE is YAML.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
PlatformChoice = Annotated[Platform | None, typer.Option(help="Train on this, not on what the workers have.")]
CpuDevices = Annotated[
    int | None,
    typer.Option(min=1, max=64, metavar="N", help="JAX devices on each CPU worker, to rehearse a mesh."),
]


def launch(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A file, or a bundled recipe such as llama.")
    ],
    pod: Annotated[
        str | None,
        typer.Option(
            "--pod", metavar="POD", help="local, local:N or a name. Default: $PODCTL_POD, then the last."
        ),
    ] = None,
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
) -> None:
    """Train a recipe on a pod, and follow it to the end. Ctrl-C detaches."""
    from podctl import shipped
    from podctl.cli.displays import LaunchDisplay
    from podctl.runs import launch as runs

    options = runs.Options(
        overrides or (), storage, platform and platform.value, cpu_devices or 1, _ask_storage
    )
    target = _pod_or_default(pod)
    with closing(LaunchDisplay()) as display:
        watcher = runs.launch(target, shipped.find_recipe(recipe), name, options, display)
    _see_out(watcher, target, detach)


def resume(
    run: RunName,
    pod: Annotated[
        str | None, typer.Option("--pod", metavar="POD", help="Default: the pod that it last ran on.")
    ] = None,
    overrides: Overrides = None,
    detach: Detach = False,
    platform: PlatformChoice = None,
    cpu_devices: CpuDevices = None,
) -> None:
    """Go on with a run from its last checkpoint, and follow it."""
    from podctl.cli.displays import LaunchDisplay
    from podctl.pods.registry import find_pod
    from podctl.runs import launch as runs
    from podctl.runs.record import find_run

    record = find_run(run)
    target, chosen = find_pod(pod or record.latest.pod), platform and platform.value
    if target.name == record.latest.pod and not chosen:
        chosen, cpu_devices = record.latest.platform, cpu_devices or record.latest.cpu_devices
    with closing(LaunchDisplay()) as display:
        watcher = runs.resume(
            record, target, runs.Options(overrides or (), None, chosen, cpu_devices or 1), display
        )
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


def _pod_or_default(name: str | None) -> "Pod":
    from podctl.cli import console
    from podctl.pods.registry import default_pod, find_pod

    if name is None:
        name, origin = default_pod()
        console.note(f"Using the pod {name}, {origin}.")
    return find_pod(name)


def _ask_storage() -> str | None:
    from podctl.cli import console

    if not console.is_interactive():
        return None
    return typer.prompt(
        "Where should this pod keep checkpoints? (gs://BUCKET/PATH, or a shared folder)"
    ).strip()


def _see_out(watcher: "Watcher", pod: "Pod", detach: bool) -> None:
    from podctl.cli import console
    from podctl.cli.displays import follow

    name = watcher.run.name
    later = f"It goes on: see `podctl status {name}`, `podctl logs -f {name}` and `podctl stop {name}`."
    with watcher:
        if detach:
            console.say(later)
            return
        try:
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
