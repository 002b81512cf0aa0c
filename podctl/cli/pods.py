"""The `pod` commands that every kind has."""

import functools
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podctl.cli.options import AsJson, PodName, Project, Yes, Zone, pod_ref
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
        for host in [*(jump.split(",") if jump else []), *([f"{user}@host"] if user else [])]:
            parse_host(host)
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
    from podctl.pods.hosts.pod import HostListSettings, add_host_list
    from podctl.pods.registry import find_pod
    from podctl.views import console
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
    from podctl.views import console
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
    from podctl.views import console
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
    from podctl.views import console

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
    from podctl.views import console
    from podctl.views.launch_progress import LaunchDisplay

    deletion = plan_deletion(pod_ref(name, zone, project))
    pod = deletion.pod
    if deletion.subject:
        if deletion.cause:
            console.note(deletion.cause)
        if not yes and not console.is_interactive():
            raise RequestError(f"This would delete {deletion.subject}.", hint="Pass --yes to do so.")
        if not yes:
            typer.confirm(f"Delete {deletion.subject}, with all that is on its disks?", abort=True)
        _close_runs(pod, yes, is_deleting=True)
    with closing(LaunchDisplay()) as display:
        if deletion.subject and not discard:
            rescue_outputs(
                pod, [run for run in readable_runs() if run.latest.pod_ref == pod.ref], None, display
            )
        deletion.carry_out(functools.partial(display.waiting, str(pod.ref)))
    console.say(f"Deleted {name}." if deletion.subject else f"{pod.ref.zone} holds nothing named {name}.")


def _close_runs(pod: "Pod", yes: bool, *, is_deleting: bool) -> None:
    from podctl.runs.supervisor.stopping import close_runs_on
    from podctl.views import console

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
    from podctl.views import console
    from podctl.views.lists import accelerators_view
    from trainer.spec.accelerators import canonical_hardware_name, parse_accelerator, usual_accelerators

    name = name and canonical_hardware_name(name)
    chosen = [tpu for tpu in usual_accelerators() if name in (None, "tpu", tpu.family.name)]
    chosen = chosen or [parse_accelerator(str(name))]
    if as_json:
        console.print_json([tpu.summary() for tpu in chosen])
    else:
        console.show(accelerators_view(chosen))
