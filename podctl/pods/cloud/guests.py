"""What a node's VMs publish about themselves as guest attributes, and the IAP tunnel to one of them."""

import dataclasses
import shlex
import shutil

from podctl.pods.cloud.api import Api
from podctl.pods.cloud.schema import Node
from podctl.pods.cloud.settings import CloudSettings
from podctl.pods.workers import Worker
from trainer.spec.errors import RequestError, UserError, WorkError

_SECONDS_FOR_IAP = 50  # gcloud starts slowly, and there is one for each worker
_POLICY_HINT = "The policy compute.disableGuestAttributesAccess must be off."


@dataclasses.dataclass(frozen=True)
class Guest:
    instance: str = ""  # its name in Compute Engine
    host_keys: tuple[str, ...] = ()


def of_node(api: Api, node: Node, *, needs_names: bool) -> list[Guest]:
    """One for each worker. Only IAP cannot do without them."""
    count = len(node.worker_endpoints)
    try:
        attributes = api.guest_attributes(node)
    except UserError as error:
        if needs_names:
            error.hint = f"IAP needs them. {_POLICY_HINT} {error.hint or ''}".strip()
            raise
        attributes = []
    # Only its place in the list says whose an entry is.
    guests = list(map(_guest, attributes)) if len(attributes) == count else [Guest()] * count
    if needs_names and not all(guest.instance for guest in guests):
        raise WorkError(
            f"The workers of {node.short_name} have not published their host names, which IAP needs.",
            hint=f"Try again in a minute. {_POLICY_HINT}",
        )
    return guests


def _guest(attributes: dict[str, str]) -> Guest:
    keys = (f"{kind} {key}" for kind, key in attributes.items() if kind.startswith(("ssh-", "ecdsa-")))
    return Guest(attributes.get("hostname", "").lstrip("-"), tuple(sorted(keys)))


def through_iap(worker: Worker, guest: Guest, settings: CloudSettings) -> Worker:
    if not (program := shutil.which("gcloud")):
        raise RequestError("IAP needs the `gcloud` command.", hint="Install the Google Cloud CLI.")
    command = [
        *(program, "compute", "start-iap-tunnel", guest.instance, str(worker.port), "--listen-on-stdin"),
        # Its standard input is the SSH connection, where nobody would answer a prompt.
        *("--quiet", "--verbosity=warning", f"--project={settings.project}", f"--zone={settings.zone}"),
    ]
    return dataclasses.replace(
        worker, proxy_command=shlex.join(command), gateway=None, proxy_seconds=_SECONDS_FOR_IAP
    )
