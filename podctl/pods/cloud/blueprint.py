"""All that it takes to ask for a pod like one that there was."""

import re
from typing import Any

from podctl.pods.cloud.inventory import PodResources
from podctl.pods.cloud.ordering import node_request, queued_resource, reservation_name
from podctl.pods.cloud.pod import CloudPod
from podctl.pods.cloud.schema import Capacity, NodeConfig, QueuedResource
from podctl.pods.google.settings import ANY_RESERVATION
from podctl.stored import Stored
from trainer.spec.accelerators import parse_accelerator


class Blueprint(Stored):
    """It stays on the control node, because a start-up script may hold secrets."""

    pod: str
    node: dict[str, Any]  # a `NodeConfig`
    slices: int
    terms: dict[str, Any]  # a `Capacity`
    requests: list[str]  # the names of those that the pod came from

    @classmethod
    def of(cls, pod: CloudPod) -> "Blueprint | None":
        """From podctl's own order, or else from what the zone still holds."""
        resources, order = pod.refresh(thoroughly=True), pod.settings.order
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
            terms=_terms(resources, request, parent),
            requests=[origin.short_name for origin in origins],
        )

    def request(self, parent: str, labels: dict[str, str]) -> QueuedResource:
        """For the zone of `parent`, which may be another than the pod's."""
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
        region = zone.rpartition("-")[0]
        for network in filter(None, [node.network_config, *node.network_configs]):
            network.subnetwork = re.sub(r"\bregions/[^/]+", f"regions/{region}", network.subnetwork)
        capacity.reservation_name = re.sub(
            r"/locations/[^/]+", f"/locations/{zone}", capacity.reservation_name
        )
        return node_request(self.pod, parent, node, self.slices, capacity)


def _terms(resources: PodResources, request: QueuedResource | None, parent: str) -> dict[str, Any]:
    if request:
        return request.model_dump(include=set(Capacity.model_fields), exclude_defaults=True)
    if resources.is_spot:
        return {"spot": {}}
    is_reserved = resources.nodes[0].scheduling_config.reserved
    return {"reservation_name": reservation_name(parent, ANY_RESERVATION)} if is_reserved else {}
