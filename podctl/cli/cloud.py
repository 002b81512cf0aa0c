"""`pod create`."""

import functools
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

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
from trainer.spec.errors import counted

_capacity_option = functools.partial(typer.Option, rich_help_panel="Capacity (default: on demand)")
_machine_option = functools.partial(typer.Option, rich_help_panel="The machines")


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
        Literal["cloud", "compute"] | None,
        typer.Option(
            help="Use the Cloud TPU API or Compute Engine. Default: cloud, if it offers the accelerator."
        ),
    ] = None,
    spot: Annotated[
        bool, _capacity_option("--spot", help="Use spot capacity, which may be preempted at any time.")
    ] = False,
    flex_start: Annotated[
        bool,
        _capacity_option(
            "--flex-start", help="Queue in Compute Engine for discounted capacity, which lasts up to 7 days."
        ),
    ] = False,
    max_run_hours: Annotated[
        int | None,
        _capacity_option(
            min=1, max=168, metavar="N", help="Give up a flex-start pod after N hours. Default: 168."
        ),
    ] = None,
    reserved: Annotated[
        bool,
        _capacity_option("--reserved", help="Use any of the project's reservations (Cloud TPU API only)."),
    ] = False,
    reservation: Annotated[
        str | None,
        _capacity_option(
            metavar="NAME", help="Use this reservation. For another project's, give its whole resource name."
        ),
    ] = None,
    slices: Annotated[
        int | None,
        typer.Option(min=1, max=256, metavar="N", help="Ask for N slices of that size (Cloud TPU API only)."),
    ] = None,
    runtime_version: Annotated[
        str | None,
        _machine_option(
            "--runtime-version",
            "--image",
            metavar="IMAGE",
            help="Boot this image. Default: Google's for the accelerator.",
        ),
    ] = None,
    disk_size: Annotated[
        int | None,
        _machine_option(
            min=10, max=65536, metavar="GIB", help="Size each boot disk (Compute Engine only). Default: 200."
        ),
    ] = None,
    service_account: Annotated[
        str | None,
        _machine_option(metavar="EMAIL", help="Let the workers act as this account. Default: the project's."),
    ] = None,
    network: Annotated[
        str | None, _machine_option(metavar="NAME", help="Join this network. Default: the project's.")
    ] = None,
    subnetwork: Annotated[
        str | None, _machine_option(metavar="NAME", help="Join this subnetwork. Default: the network's.")
    ] = None,
    startup_script: Annotated[
        Path | None,
        _machine_option(
            metavar="FILE", help="Run this script (up to 256 KiB) as root on each worker when it boots."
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
    from podctl.pods.gcp.settings import ANY_RESERVATION
    from podctl.views import console
    from podctl.views.launch_progress import LaunchDisplay

    access = access_settings(identity, ssh_config, storage, jump, user, internal_ip, iap)
    options = {
        "accelerator": accelerator,
        "spot": spot or None,
        "flex_start": flex_start or None,
        "max_run_hours": max_run_hours,
        "reservation": reservation or (ANY_RESERVATION if reserved else None),
        "slices": slices,
        "runtime_version": runtime_version,
        "disk_gib": disk_size,
        "service_account": service_account,
        "network": network,
        "subnetwork": subnetwork,
        "startup_script": startup_script and creation.read_script(startup_script),
        "external_ips": None if internal_ip is None else not internal_ip,
    }
    pod, order = creation.plan_order(pod_ref(name, zone, project), access, api, options)
    later = f"`podctl launch --pod {name}` waits for it, and `podctl pod delete {name}` withdraws it."
    with closing(LaunchDisplay()) as display:
        try:
            report = functools.partial(display.waiting, str(pod.ref))
            creation.create(pod, order, report, display.say, waits=not detach)
        except KeyboardInterrupt:
            display.say(f"{name} stays in the queue, if it got there. {later}")
            raise typer.Exit(DETACHED) from None
    console.say(later if detach else f"{name} is ready, with {counted(pod.size, 'worker')}.")
