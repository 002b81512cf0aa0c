"""`pod add`, `pod ls`, `pod show` and `pod rm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.watching import AsJson

if TYPE_CHECKING:
    from podctl.pods.pod import Pod

_SECONDS_TO_SAVE = 60

PodName = Annotated[str, typer.Argument(metavar="NAME")]


def add(
    name: PodName,
    hosts: Annotated[
        str, typer.Option(metavar="LIST", help="In worker order: a,b,me@c:2222,node[01-16], or @FILE.")
    ],
    identity: Annotated[
        Path | None, typer.Option(metavar="KEY", help="Default: the keys that ssh would use.")
    ] = None,
    ssh_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of ~/.ssh/config.")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="DIR", help="A bucket or shared folder for checkpoints.")
    ] = None,
    accelerator: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as v3-128. Launch then refuses other hardware.")
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Where the others reach worker 0, if not where SSH does."),
    ] = None,
) -> None:
    """Make a pod of machines that you reach with ssh."""
    from podctl.cli import console
    from podctl.pods.host_names import expand_hosts
    from podctl.pods.pod import PodSettings
    from podctl.pods.registry import add_pod
    from podctl.runs.storage import normalize_storage
    from trainer.spec.accelerators import parse_accelerator

    settings = PodSettings(
        kind="hosts",
        hosts=expand_hosts(hosts),
        identity=identity and identity.expanduser().absolute(),
        ssh_config=ssh_config and ssh_config.expanduser().absolute(),
        storage=storage and normalize_storage(storage, is_local=False),
        accelerator=accelerator and parse_accelerator(accelerator).name,
        coordinator=coordinator,
    )
    pod = add_pod(name, settings)
    console.say(f"Added {name}, with {pod.size} worker{'s' if pod.size > 1 else ''}.")


def ls(as_json: AsJson = False) -> None:
    """List the pods."""
    from podctl.cli import console
    from podctl.pods.registry import all_pods
    from podctl.views.lists import pods_view

    pods = all_pods()
    if as_json:
        console.print_json([_summary(pod) for pod in pods])
    elif pods:
        console.show(pods_view(pods))
    else:
        console.say("There are no pods yet. `--pod local` needs no set-up; `podctl pod add` makes others.")


def show(name: PodName, as_json: AsJson = False) -> None:
    """Show how each worker of a pod is reached."""
    from podctl.cli import console
    from podctl.pods.registry import find_pod
    from podctl.views.lists import pod_view

    pod = find_pod(name)
    workers = pod.describe_workers()
    if not as_json:
        console.show(pod_view(pod, workers))
        return
    rows = [
        {
            "worker": worker.index,
            "address": worker.address,
            "port": worker.port,
            "user": worker.user,
            "identity_files": list(map(str, worker.identity_files)),
            "proxy_command": worker.proxy_command,
        }
        for worker in workers
    ]
    console.print_json({**_summary(pod), "workers": rows})


def rm(name: PodName, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> None:
    """Forget a pod, and end a local one. Stops its run first. Checkpoints and run records stay."""
    from podctl.cli import console
    from podctl.pods.registry import find_pod
    from podctl.runs.survey import survey
    from podctl.runs.watcher import Watcher
    from trainer.spec.errors import RequestError

    pod = find_pod(name)
    for run, snapshot in survey(pod.name)[0]:
        with Watcher(run) as watcher:
            if snapshot.state in ("starting", "running"):
                warning = f"{run.name} is {snapshot.state} on {pod.name}."
                if not yes and not (console.is_interactive() and typer.confirm(f"{warning} Stop it?")):
                    raise RequestError(warning, hint="Stop it first, or pass --yes.")
                console.say(f"Stopping {run.name}.")
                snapshot = watcher.stop(_SECONDS_TO_SAVE)
            if snapshot.has_ended:
                watcher.archive(snapshot)
    pod.remove()
    console.say(f"Removed {pod.name}.")


def _summary(pod: "Pod") -> dict[str, Any]:
    return {
        "name": pod.name,
        "size": pod.size,
        **pod.settings.model_dump(include={"kind", "accelerator", "storage"}),
    }
