import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from podctl.cli.options import DETACHED, AsJson, PodName, Project, Yes, Zone, confirm_deletion, pod_ref
from podctl.views import console
from trainer.spec.errors import RequestError, counted

if TYPE_CHECKING:
    from podctl.pods.pod import Pod

_login_option = functools.partial(typer.Option, rich_help_panel="Logging in")

Identity = Annotated[
    Path | None,
    _login_option(
        metavar="KEY", help="Log in with this private key. Default: the keys that ssh would use, or gcloud's."
    ),
]
SshConfig = Annotated[
    Path | None,
    _login_option(
        metavar="FILE",
        help="Read this ssh configuration. Default: $PODCTL_SSH_CONFIG, or else ~/.ssh/config.",
    ),
]
Storage = Annotated[
    str | None, typer.Option(metavar="DIR", help="Save checkpoints in this bucket or shared folder.")
]
Jump = Annotated[str | None, _login_option(metavar="HOST", help="Go through this jump host, as ssh -J does.")]
User = Annotated[
    str | None, _login_option(metavar="NAME", help="Log in to a TPU as this user. Default: gcloud's.")
]
InternalIp = Annotated[
    bool | None,
    _login_option(
        "--internal-ip/--external-ip",
        help="Reach a TPU at these addresses. Default: external, if it has them. A pod that is "
        "created with --internal-ip gets no external ones, and needs Private Google Access and "
        "a Cloud NAT.",
    ),
]
Iap = Annotated[
    bool,
    _login_option(
        "--tunnel-through-iap",
        "--iap",
        help="Reach a TPU through IAP. This needs gcloud, guest attributes, a firewall rule that "
        "admits IAP, and roles/iap.tunnelResourceAccessor.",
    ),
]


def access_settings(
    identity: Path | None,
    ssh_config: Path | None,
    storage: str | None,
    jump: str | None,
    user: str | None,
    internal_ip: bool | None,
    iap: bool,
) -> dict[str, Any]:
    from podctl.pods.host_names import parse_host
    from podctl.runs.jobs.storage import normalize_storage

    if (jump and iap) or ((jump or iap) and internal_ip is False):
        raise RequestError("--jump, --iap and --external-ip are three different ways in.", hint="Choose one.")
    try:
        for host in jump.split(",") if jump else ():
            parse_host(host)
        if user:
            parse_host(f"{user}@host")
    except ValueError:
        raise RequestError(
            "--jump or --user is not valid.", hint="Write --jump [USER@]HOST[:PORT], and --user NAME."
        ) from None
    return {
        "identity": identity and identity.expanduser().absolute(),
        "ssh_config": ssh_config and ssh_config.expanduser().absolute(),
        "storage": storage and normalize_storage(storage, is_local=False),
        "jump": jump,
        "user": user,
        "route": "iap" if iap else {True: "internal", False: "external", None: None}[internal_ip],
    }


def add(
    name: PodName,
    hosts: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="List up to 4,096 hosts in worker order, as in a,b,me@c:2222,node[01-16]. @FILE reads "
            "them from a file, in which # starts a comment.",
        ),
    ] = None,
    identity: Identity = None,
    ssh_config: SshConfig = None,
    storage: Storage = None,
    accelerator: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Declare the hosts' TPU, such as v6e-16. A launch then refuses other hardware.",
        ),
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Say where the other workers reach worker 0. Default: where your SSH connection arrives.",
        ),
    ] = None,
    jump: Jump = None,
    zone: Zone = None,
    project: Project = None,
    user: User = None,
    internal_ip: InternalIp = None,
    iap: Iap = False,
) -> None:
    """Make a pod of SSH hosts, or set how a TPU is reached.

    Each host is resolved with `ssh -G`, so your aliases, Include, Match, ProxyJump, ProxyCommand,
    IdentityFile, CertificateFile, IdentityAgent, IdentitiesOnly, SecurityKeyProvider, PKCS11Provider and
    ForwardAgent apply. podctl logs in by keys alone, and never asks for a passphrase: put such a key in your
    SSH agent. For `watch --detach`, put a smart card there too. A forwarded SSH agent serves commands and
    installs, but a run outlives it.

    A host key is pinned at first contact, unless your known_hosts holds a different one. Without --hosts, the
    command changes how a TPU in Google Cloud is reached, or its storage.

    Examples:
        podctl pod add lab --hosts 'me@node[00-15]' --storage /mnt/shared/runs
        podctl pod add my-v6e --iap
    """
    from podctl.pods.host_names import expand_hosts
    from podctl.pods.hosts import HostListSettings, add_host_list
    from podctl.pods.registry import find_pod
    from trainer.spec.accelerators import parse_accelerator

    access = access_settings(identity, ssh_config, storage, jump, user, internal_ip, iap)
    if hosts is None:
        if accelerator or coordinator:
            raise RequestError(
                "--accelerator and --coordinator need --hosts.", hint="Google Cloud knows both."
            )
        pod = find_pod(pod_ref(name, zone, project))
        pod.change_access(access)
        size = pod.size
        pod.save()
    else:
        if zone or project or user or access["route"]:
            raise RequestError(
                "A pod with --hosts has no zone, project, --user or route.", hint="Leave one out."
            )
        settings = HostListSettings(
            hosts=expand_hosts(hosts),
            accelerator=accelerator and parse_accelerator(accelerator).name,
            coordinator=coordinator,
            **access,
        )
        size = add_host_list(name, settings).size
    console.say(f"Added {name}, with {counted(size, 'worker')}.")


def ls(
    as_json: AsJson = False,
    zone: Annotated[
        str | None, typer.Option("--zone", metavar="ZONE", help="List only the TPUs in this zone.")
    ] = None,
    project: Project = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not ask Google Cloud. Its pods then show as UNKNOWN.")
    ] = False,
) -> None:
    """List your pods, and your project's TPUs in every zone.

    Examples:
        podctl pod ls
    """
    from podctl.pods.registry import list_pods
    from podctl.views.lists import pods_view

    pods = list_pods(zone, project, is_offline=offline)
    if as_json:
        console.print_json(pods)
    elif pods:
        console.show(pods_view(pods))
    else:
        console.say(
            "There are no pods yet. `--pod local` needs no set-up; `podctl pod create` makes a Cloud TPU."
        )


def show(name: PodName, as_json: AsJson = False, zone: Zone = None, project: Project = None) -> None:
    """Show how each worker of a pod is reached.

    Examples:
        podctl pod show my-v6e
    """
    from podctl.pods.registry import find_pod
    from podctl.views.lists import pod_view

    pod = find_pod(pod_ref(name, zone, project))
    if as_json:
        console.print_json(pod.details())
    else:
        console.show(pod_view(pod, pod.describe_workers()))


def rm(name: PodName, yes: Yes = False) -> None:
    """Forget a pod, without deleting any TPU.

    It forgets the host keys too, and shuts a local pod down. If a run is going, it asks before stopping it.
    Checkpoints and run records stay.

    Examples:
        podctl pod rm local
    """
    from podctl.pods.registry import recall_pod

    pod = recall_pod(pod_ref(name))
    _close_runs(pod, yes, is_deleting=False)
    pod.remove()
    console.say(f"Removed {pod.name}.")
    if pod.ref.is_in_cloud:
        console.say(f"Any Cloud TPU of that name is still there: `podctl pod delete {pod.name}` deletes it.")


def delete(
    name: PodName,
    yes: Yes = False,
    discard: Annotated[
        bool,
        typer.Option(
            "--discard", help="Delete the pod without first copying the files that exist only there."
        ),
    ] = False,
    zone: Zone = None,
    project: Project = None,
) -> None:
    """Delete a pod in Google Cloud.

    It asks first, stops the pod's runs, and copies to the storage the logs, checkpoints and output files that
    exist only on the pod. If it cannot copy them, the pod stays. It returns once the machines and their
    queued requests are gone.

    It refuses one slice of a multislice, and a queued resource that holds other pods. In Compute Engine it
    also deletes the boot disks, and the template and policy that podctl made, which it knows by their
    description. It names anything that stays.

    Examples:
        podctl pod delete my-v6e
    """
    from podctl.pods.registry import plan_deletion
    from podctl.runs.records.record import readable_runs
    from podctl.runs.supervisor.deletion import rescue_outputs
    from podctl.views.progress import LaunchDisplay

    deletion = plan_deletion(pod_ref(name, zone, project))
    pod, subject = deletion.pod, deletion.subject
    if subject:
        if deletion.cause:
            console.note(deletion.cause)
        confirm_deletion(subject, f"Delete {subject}, with all that is on its disks?", yes)
        _close_runs(pod, yes, is_deleting=True)
    with LaunchDisplay() as display:
        if subject and not discard:
            runs = [run for run in readable_runs() if run.latest.pod_ref == pod.ref]
            rescue_outputs(pod, runs, None, display)
        deletion.carry_out(functools.partial(display.waiting, str(pod.ref)))
    console.say(f"Deleted {name}." if subject else f"{pod.ref.zone} holds nothing named {name}.")


def _close_runs(pod: "Pod", yes: bool, *, is_deleting: bool) -> None:
    from podctl.runs.supervisor.stopping import close_runs_on

    def may_stop(warning: str) -> bool:
        return yes or (console.is_interactive() and typer.confirm(f"{warning} Stop it?"))

    close_runs_on(pod.ref, may_stop, console.say, is_deleting=is_deleting)


def accelerators(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="List only this generation, such as v6e, or this size."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the TPU types with their sizes and speeds.

    Peak speeds are Google's stated bfloat16 figures. The topologies of v2 and v3 are unconfirmed, except with
    8, 32 and 128 cores.

    Examples:
        podctl pod accelerators v6e
    """
    from podctl.views.lists import accelerators_view
    from trainer.spec.accelerators import canonical_hardware_name, parse_accelerator, usual_accelerators

    name = name and canonical_hardware_name(name)
    chosen = [tpu for tpu in usual_accelerators() if name in (None, "tpu", tpu.family.name)]
    chosen = chosen or [parse_accelerator(str(name))]
    if as_json:
        console.print_json([tpu.summary() for tpu in chosen])
    else:
        console.show(accelerators_view(chosen))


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
    from podctl.views.progress import LaunchDisplay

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
    advice = f"`podctl launch --pod {name}` waits for it, and `podctl pod delete {name}` withdraws it."
    with LaunchDisplay() as display:
        try:
            report = functools.partial(display.waiting, str(pod.ref))
            creation.create(pod, order, report, display.say, waits=not detach)
        except KeyboardInterrupt:
            display.say(f"{name} stays in the queue, if it got there. {advice}")
            raise typer.Exit(DETACHED) from None
    console.say(advice if detach else f"{name} is ready, with {counted(pod.size, 'worker')}.")
