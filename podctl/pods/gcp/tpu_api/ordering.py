"""From what `pod create` was given to the queued resource that asks for it."""

import re

from podctl.pods.gcp.messages import Message
from podctl.pods.gcp.settings import Order
from podctl.pods.gcp.tpu_api.schema import (
    Capacity,
    MultisliceParams,
    NetworkConfig,
    NodeConfig,
    NodeSpec,
    QueuedResource,
    ServiceAccount,
    Tpu,
)
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError

_RESERVATION = re.compile(r"(\w+/[\w.:-]+/locations/[\w-]+/reservations/)?[A-Za-z0-9-]+", re.ASCII)
_FAMILIES_WITHOUT_MULTISLICE = ("v2", "v3")


def queued_resource(name: str, parent: str, order: Order) -> QueuedResource:
    accelerator = parse_accelerator(order.accelerator)
    node = NodeConfig(
        accelerator_type=accelerator.cloud_name,
        runtime_version=order.runtime_version or str(accelerator.family.runtime_version),
        network_config=NetworkConfig(
            enable_external_ips=order.external_ips,
            network=order.network or "",
            subnetwork=order.subnetwork or "",
        ),
        service_account=ServiceAccount(email=order.service_account) if order.service_account else None,
        metadata={"startup-script": order.startup_script} if order.startup_script else {},
    )
    capacity = Capacity(
        spot=Message() if order.spot else None,
        reservation_name=reservation_name(parent, order.reservation) if order.reservation else "",
    )
    return node_request(name, parent, node, order.slices, capacity)


def node_request(name: str, parent: str, node: NodeConfig, slices: int, capacity: Capacity) -> QueuedResource:
    spec = NodeSpec(parent=parent, node=node)
    if slices > 1:
        spec.multislice_params = MultisliceParams(node_count=slices, node_id_prefix=name)
    else:
        spec.node_id = name
    return QueuedResource(tpu=Tpu(node_spec=[spec]), **dict(capacity))


def reservation_name(parent: str, reservation: str) -> str:
    return reservation if "/" in reservation else f"{parent}/reservations/{reservation}"


def check(order: Order) -> None:
    family = parse_accelerator(order.accelerator).family
    if family.runtime_version is None:
        raise RequestError(f"The Cloud TPU API does not offer {family.name}.", hint="Pass --api compute.")
    if order.flex_start or order.disk_gib:
        flag = "--flex-start" if order.flex_start else "--disk-size"
        raise RequestError(
            f"{flag} is for TPUs that are made through Compute Engine.",
            hint="For v5p and later, add --api compute.",
        )
    if order.slices > 1 and family.name in _FAMILIES_WITHOUT_MULTISLICE:
        raise RequestError(
            f"Multislice needs TPU v4 or later, and {order.accelerator} is a {family.name}.",
            hint="Ask for one larger slice, with --slices 1.",
        )
    if order.reservation and not _RESERVATION.fullmatch(order.reservation):
        raise RequestError(
            f"'{order.reservation}' is not the name of a reservation.",
            hint="Give its name, or in full: projects/PROJECT/locations/ZONE/reservations/NAME.",
        )
