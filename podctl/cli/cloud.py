"""`pod create`."""

import enum
import functools
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from podctl.cli.options import DETACHED, PodName, Project, pod_ref
from podctl.cli.pods import (
    Iap,
    Identity,
    InternalIp,
    Jump,
    SshConfig,
    Storage,
    User,
    access_settings,
)


class Api(enum.StrEnum):
    CLOUD = "cloud"
    COMPUTE = "compute"


def create(
    name: PodName,
    accelerator: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as v4-64. Default: all as when it was last made.")
    ] = None,
    zone: Annotated[str | None, typer.Option("--zone", metavar="ZONE", help="Default: gcloud's.")] = None,
    project: Project = None,
    api: Annotated[
        Api | None,
        typer.Option(
            help="The Cloud TPU API, or Compute Engine. Default: cloud, if it offers the accelerator."
        ),
    ] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Cheaper, and may be preempted at any time.")] = False,
    flex_start: Annotated[
        bool, typer.Option("--flex-start", help="Compute Engine: queue for it, and keep it for up to 7 days.")
    ] = False,
    max_run_hours: Annotated[
        int | None,
        typer.Option(min=1, max=168, metavar="N", help="When flex-start deletes it. Default: 168."),
    ] = None,
    reserved: Annotated[
        bool, typer.Option("--reserved", help="Use the project's reserved capacity.")
    ] = False,
    reservation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this reservation, which may be another project's.")
    ] = None,
    slices: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Of that size each.")
    ] = None,
    runtime_version: Annotated[
        str | None,
        typer.Option(
            "--runtime-version", "--image", metavar="IMAGE", help="Default: the one for the accelerator."
        ),
    ] = None,
    disk_size: Annotated[
        int | None,
        typer.Option(
            min=10, max=65536, metavar="GIB", help="Compute Engine: of each boot disk. Default: 200."
        ),
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(metavar="EMAIL", help="That the workers act as.")
    ] = None,
    network: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the project's.")] = None,
    subnetwork: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the network's.")] = None,
    startup_script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run as root on each worker when it boots.")
    ] = None,
    storage: Storage = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it is queued.")] = False,
    internal_ip: InternalIp = None,
    iap: Iap = False,
    jump: Jump = None,
    user: User = None,
    identity: Identity = None,
    ssh_config: SshConfig = None,
) -> None:
    """Ask Google Cloud for a TPU pod, and wait until it is ready."""
    from podctl.pods import creation
    from podctl.views import console
    from podctl.views.launch_progress import LaunchDisplay

    options = creation.OrderOptions(
        accelerator=accelerator,
        api=api and api.value,
        spot=spot,
        flex_start=flex_start,
        max_run_hours=max_run_hours,
        reserved=reserved,
        reservation=reservation,
        slices=slices,
        runtime_version=runtime_version,
        disk_gib=disk_size,
        service_account=service_account,
        network=network,
        subnetwork=subnetwork,
        startup_script=startup_script,
        internal_ip=internal_ip,
    )
    access = access_settings(identity, ssh_config, storage, jump, user, internal_ip, iap)
    pod, order = creation.plan_order(pod_ref(name, zone, project), access, options)
    later = f"`podctl launch --pod {name}` waits for it, and `podctl pod delete {name}` withdraws it."
    with closing(LaunchDisplay()) as display:
        try:
            report = functools.partial(display.waiting, str(pod.ref))
            creation.create(pod, order, report, display.say, waits=not detach)
        except KeyboardInterrupt:
            display.say(f"{name} stays in the queue, if it got there. {later}")
            raise typer.Exit(DETACHED) from None
    console.say(later if detach else f"{name} is ready, with {pod.size} worker{'s' if pod.size > 1 else ''}.")
