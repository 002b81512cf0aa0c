"""What a node's VMs publish about themselves as guest attributes."""

from podctl.pods.gcp.messages import GuestAttributes
from podctl.pods.gcp.pod import Vm
from podctl.pods.gcp.tpu_api.api import Api
from podctl.pods.gcp.tpu_api.schema import Node
from trainer.spec.errors import UserError, WorkError

_POLICY_HINT = "The policy compute.disableGuestAttributesAccess must be off."


def vms_of(api: Api, node: Node, slice_number: int, *, needs_names: bool) -> list[Vm]:
    """Only IAP cannot do without their attributes."""
    endpoints = node.worker_endpoints
    try:
        attributes = api.guest_attributes(node)
    except UserError as error:
        if needs_names:
            error.hint = f"IAP needs them. {_POLICY_HINT} {error.hint or ''}".strip()
            raise
        attributes = []
    if len(attributes) != len(endpoints):  # Only its place in the list says whose an entry is.
        attributes = [GuestAttributes()] * len(endpoints)
    vms = [
        Vm(
            internal_address=endpoint.ip_address,
            external_address=endpoint.access_config.external_ip,
            host_key_alias=f"tpu.{node.id}-{place}",
            host_keys=published.host_keys,
            instance=published.by_key.get("hostname", "").lstrip("-"),
            zone=node.zone,
            slice=slice_number,
        )
        for place, (endpoint, published) in enumerate(zip(endpoints, attributes, strict=True))
    ]
    if needs_names and not all(vm.instance for vm in vms):
        raise WorkError(
            f"The workers of {node.short_name} have not published their host names, which IAP needs.",
            hint=f"Try again in a minute. {_POLICY_HINT}",
        )
    return vms
