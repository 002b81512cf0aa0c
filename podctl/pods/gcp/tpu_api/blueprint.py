"""Build the queued resource that asks for a pod: the one that was ordered, or one like a lost pod."""

import re
from typing import Any, Self

from podctl.pods.gcp.api import Message, in_region_of
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import ANY_RESERVATION, Order
from podctl.pods.gcp.tpu_api.pod import TpuApiPod
from podctl.pods.gcp.tpu_api.resources import TpuApiResources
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
from podctl.stored import Stored
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError


class TpuApiBlueprint(Stored, defer_build=True):  # `exec` imports this module, and needs no blueprint.
    """Everything needed to request a pod. It stays on the control node: its script may hold secrets."""

    pod: str
    node: dict[str, Any]  # a `NodeConfig`
    slices: int
    terms: dict[str, Any]  # a `Capacity`
    requests: list[str]  # the names of the queued resources that the pod came from

    @classmethod
    def from_pod(cls, pod: TpuApiPod) -> Self | None:
        """Describe the pod from podctl's own order, or else from what is left of it in its zone."""
        resources, order = pod.refresh(thoroughly=True), pod.settings.order
        if order and not _is_as_ordered(resources, order):
            order = None
        origins = resources.live_requests if resources.nodes else list(filter(None, [resources.request]))
        parent = pod.api.parent(resources.zone)
        request = queued_resource(pod.name, parent, order) if order else next(iter(origins), None)
        if request is None and not resources.nodes:
            return None
        spec = request.pods.get(resources.name) if request else None
        node = spec.node if spec and (order or not resources.nodes) else resources.nodes[0]
        return cls(
            pod=pod.name,
            node=node.model_dump(include=set(NodeConfig.model_fields), exclude_defaults=True),
            slices=order.slices if order else resources.slices,
            terms=_terms_of(request) if order and request else _equivalent_terms(pod, request, parent),
            requests=[origin.short_name for origin in origins],
        )

    def request(self, parent: str, labels: dict[str, str]) -> QueuedResource:
        """Return the request for the zone of `parent`, which may differ from the pod's original zone."""
        node, capacity = NodeConfig.model_validate(self.node), Capacity.model_validate(self.terms)
        node.labels.update(labels)
        node.runtime_version = (
            node.runtime_version or parse_accelerator(node.accelerator_type).family.runtime_version or ""
        )
        if len(node.network_configs) > 1:
            node.network_config = None
        else:
            node.network_configs = []
        zone = parent.rpartition("/")[2]
        for network in filter(None, [node.network_config, *node.network_configs]):
            network.subnetwork = in_region_of(zone, network.subnetwork)
        capacity.reservation_name = re.sub(
            r"/locations/[^/]+", f"/locations/{zone}", capacity.reservation_name
        )
        return _node_request(self.pod, parent, node, self.slices, capacity)


def _is_as_ordered(resources: TpuApiResources, order: Order) -> bool:
    """Return whether the nodes match the order. Somebody may have reused the name for a different pod."""
    is_reserved = any(node.scheduling_config.reserved for node in resources.nodes)
    return not resources.nodes or (
        resources.accelerator == parse_accelerator(order.accelerator).cloud_name
        and resources.slices == order.slices
        and (order.spot or not resources.is_spot)
        and (bool(order.reservation) or not is_reserved)
    )


def _equivalent_terms(pod: TpuApiPod, request: QueuedResource | None, parent: str) -> dict[str, Any]:
    """Return terms that cost no more than those of a pod that podctl did not order. Refuse if v2 has none."""
    resources, terms = pod.resources, _terms_of(request) if request else {}
    if resources.is_spot or "spot" in terms:  # Preemptible nodes have the price of spot ones.
        return {"spot": {}}
    if "reservation_name" in terms:
        return terms
    reserved = terms | {"reservation_name": reservation_name(parent, ANY_RESERVATION)}
    if any(node.scheduling_config.reserved for node in resources.nodes):
        return reserved
    by_hand = f"After a loss, make {pod.name} again as you did before, and use `podctl resume`."
    try:
        alpha = pod.api.alpha_terms(request or resources.nodes[0])
    except Refused as refusal:
        if not refusal.may_be_the_zone:
            raise
        raise RequestError(f"{refusal.message} A replacement could cost more.", hint=by_hand) from None
    scheduling = alpha if request else alpha.scheduling_config
    if alpha.best_effort or scheduling.provisioning_model == "SPOT":
        return {"spot": {}}
    if scheduling.reservation_name:
        return terms | {"reservation_name": reservation_name(parent, scheduling.reservation_name)}
    if alpha.is_reserved or scheduling.provisioning_model == "RESERVATION_BOUND":
        return reserved
    if scheduling.provisioning_model in ("", "STANDARD", "PROVISIONING_MODEL_UNSPECIFIED"):
        return terms
    raise RequestError(
        f"{pod.name} was made as {scheduling.provisioning_model}, which podctl cannot ask the Cloud TPU API "
        "for. An on-demand replacement would cost more.",
        hint=by_hand,
    )


def _terms_of(request: QueuedResource) -> dict[str, Any]:
    return request.model_dump(include=set(Capacity.model_fields), exclude_defaults=True)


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
    return _node_request(name, parent, node, order.slices, capacity)


def _node_request(
    name: str, parent: str, node: NodeConfig, slices: int, capacity: Capacity
) -> QueuedResource:
    spec = NodeSpec(parent=parent, node=node)
    if slices > 1:
        spec.multislice_params = MultisliceParams(node_count=slices, node_id_prefix=name)
    else:
        spec.node_id = name
    return QueuedResource(tpu=Tpu(node_spec=[spec]), **dict(capacity))


def reservation_name(parent: str, reservation: str) -> str:
    return reservation if "/" in reservation else f"{parent}/reservations/{reservation}"
