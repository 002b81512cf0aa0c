"""`pod create`."""

import enum
import functools
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from podctl.cli.options import DETACHED, PodName, pod_ref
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

_CAPACITY, _MACHINES = "Capacity (default: on demand)", "The machines"


class Api(enum.StrEnum):
    CLOUD = "cloud"
    COMPUTE = "compute"


def create(
    name: PodName,
    accelerator: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Ask for this TPU, such as v6e-16. Default: the same pod as last time."
        ),
    ] = None,
    zone: Annotated[
        str | None, typer.Option("--zone", metavar="ZONE", help="Create it in this zone. Default: gcloud's.")
    ] = None,
    project: Annotated[
        str | None, typer.Option(metavar="ID", help="Create it in this project. Default: gcloud's.")
    ] = None,
    api: Annotated[
        Api | None,
        typer.Option(
            help="Use the Cloud TPU API or Compute Engine. Default: cloud, if it offers the accelerator."
        ),
    ] = None,
    spot: Annotated[
        bool,
        typer.Option(
            "--spot", help="Use spot capacity, which may be preempted at any time.", rich_help_panel=_CAPACITY
        ),
    ] = False,
    flex_start: Annotated[
        bool,
        typer.Option(
            "--flex-start",
            help="Queue in Compute Engine for discounted capacity, which lasts up to 7 days.",
            rich_help_panel=_CAPACITY,
        ),
    ] = False,
    max_run_hours: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=168,
            metavar="N",
            help="Give up a flex-start pod after N hours. Default: 168.",
            rich_help_panel=_CAPACITY,
        ),
    ] = None,
    reserved: Annotated[
        bool,
        typer.Option(
            "--reserved",
            help="Use any of the project's reservations (Cloud TPU API only).",
            rich_help_panel=_CAPACITY,
        ),
    ] = False,
    reservation: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Use this reservation. For another project's, give its whole resource name.",
            rich_help_panel=_CAPACITY,
        ),
    ] = None,
    slices: Annotated[
        int | None,
        typer.Option(min=1, max=256, metavar="N", help="Ask for N slices of that size (Cloud TPU API only)."),
    ] = None,
    runtime_version: Annotated[
        str | None,
        typer.Option(
            "--runtime-version",
            "--image",
            metavar="IMAGE",
            help="Boot this image. Default: Google's for the accelerator.",
            rich_help_panel=_MACHINES,
        ),
    ] = None,
    disk_size: Annotated[
        int | None,
        typer.Option(
            min=10,
            max=65536,
            metavar="GIB",
            help="Size each boot disk (Compute Engine only). Default: 200.",
            rich_help_panel=_MACHINES,
        ),
    ] = None,
    service_account: Annotated[
        str | None,
        typer.Option(
            metavar="EMAIL",
            help="Let the workers act as this account. Default: the project's.",
            rich_help_panel=_MACHINES,
        ),
    ] = None,
    network: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Join this network. Default: the project's.", rich_help_panel=_MACHINES
        ),
    ] = None,
    subnetwork: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Join this subnetwork. Default: the network's.", rich_help_panel=_MACHINES
        ),
    ] = None,
    startup_script: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Run this script (up to 256 KiB) as root on each worker when it boots.",
            rich_help_panel=_MACHINES,
        ),
    ] = None,
    storage: Storage = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the request is queued.")] = False,
    internal_ip: InternalIp = None,
    iap: Iap = False,
    jump: Jump = None,
    user: User = None,
    identity: Identity = None,
    ssh_config: SshConfig = None,
) -> None:
    """Ask Google Cloud for a TPU pod, and wait for it.

    Ctrl-C leaves the request in Google's queue, and `launch` waits for it. A request that fails while the
    command waits is deleted, since it would hold quota, unless one of its slices is alive.

    podctl remembers the options, even after `pod delete`, so the name alone makes the same pod again. With
    --accelerator it starts afresh, so repeat --spot or --reservation.

    In Compute Engine, a single host that is not flex-start has no queue: it is asked for again and again
    while the command runs, and with --detach only once. A flex-start host leaves the queue after two hours.

    Examples:
        podctl pod create my-v6e --accelerator v6e-16 --zone us-east1-d --spot
    """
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
