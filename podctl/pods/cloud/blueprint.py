"""All that it takes to ask for a pod like one that there was."""

import re
from typing import Any

from google.cloud import tpu_v2

from podctl.home import Stored
from podctl.pods.cloud.inventory import Holding, pods_of, short_name
from podctl.pods.cloud.lifecycle import queued_resource
from podctl.pods.cloud.pod import CloudPod
from trainer.spec.accelerators import parse_accelerator

# What a node's maker chooses. The rest is the service's to fill in.
_CHOSEN = (
    *("description", "accelerator_type", "runtime_version", "network_config", "network_configs"),
    *("service_account", "labels", "metadata", "tags", "data_disks", "shielded_instance_config"),
)


class Blueprint(Stored):
    """It stays on the control node, because a start-up script may hold secrets."""

    pod: str
    node: dict[str, Any]
    slices: int
    terms: dict[str, Any]  # spot, or a reservation
    requests: list[str]  # the names of those that the pod came from

    @classmethod
    def of(cls, pod: CloudPod) -> "Blueprint | None":
        """From podctl's own order, or else from what the zone still holds."""
        holding = pod.refresh(thoroughly=True)
        origins = holding.live_requests if holding.nodes else list(filter(None, [holding.request]))
        request = (
            queued_resource(pod, pod.settings.order) if pod.settings.order else next(iter(origins), None)
        )
        if request is None and not holding.nodes:
            return None
        spec = pods_of(request).get(holding.name) if request else None
        node = tpu_v2.Node.to_dict(
            spec.node if spec and (pod.settings.order or not holding.nodes) else holding.nodes[0]
        )
        return cls(
            pod=pod.name,
            node={name: node[name] for name in _CHOSEN if node.get(name)},
            slices=pod.settings.order.slices if pod.settings.order else holding.slices,
            terms=_terms(holding, request),
            requests=list(map(short_name, origins)),
        )

    def request(self, parent: str, labels: dict[str, str]) -> tpu_v2.QueuedResource:
        """For the zone of `parent`, which may be another than the pod's."""
        node = tpu_v2.Node(self.node)
        node.labels.update(labels)
        node.runtime_version = (
            node.runtime_version or parse_accelerator(node.accelerator_type).family.runtime_version or ""
        )
        if len(node.network_configs) > 1:
            del node.network_config
        else:
            del node.network_configs
        region = parent.rpartition("/")[2].rpartition("-")[0]
        for network in [node.network_config, *node.network_configs]:
            if network.subnetwork:
                network.subnetwork = re.sub(r"\bregions/[^/]+", f"regions/{region}", network.subnetwork)
        slices = {"multislice_params": {"node_count": self.slices, "node_id_prefix": self.pod}}
        spec = {"parent": parent, "node": node} | (slices if self.slices > 1 else {"node_id": self.pod})
        return tpu_v2.QueuedResource({"tpu": {"node_spec": [spec]}, **self.terms})


def _terms(holding: Holding, request: tpu_v2.QueuedResource | None) -> dict[str, Any]:
    if request:
        fields = tpu_v2.QueuedResource.to_dict(request)
        return {name: fields[name] for name in ("spot", "guaranteed", "reservation_name") if name in request}
    if holding.is_spot:
        return {"spot": {}}
    return {"guaranteed": {}} if holding.nodes[0].scheduling_config.reserved else {}
