"""Group the API's nodes and queued resources into pods, and derive each pod's state."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from podctl.pods.gcp.api import UNKNOWN
from podctl.pods.gcp.pod import FAILED, NOT_FOUND, READY, REPAIRING, WAITING, as_sentences
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.tpu_api.api import EVERY_ZONE, TpuApi
from podctl.pods.gcp.tpu_api.schema import Node, QueuedResource, Resource, Status

PREEMPTED = ("PREEMPTED", "TERMINATED", "SUSPENDING", "SUSPENDED")
STOPPED = ("STOPPING", "STOPPED")
DEAD = (*PREEMPTED, FAILED, "DELETING", NOT_FOUND)
PENDING_STATES = (
    *("CREATING", "ACCEPTED", WAITING, "PROVISIONING"),
    *("STARTING", "RESTARTING", "REIMAGING", REPAIRING, "UNHIDING", UNKNOWN),
)


@dataclass
class TpuApiResources:
    """The nodes and queued resources that one zone has under one name."""

    name: str
    zone: str
    nodes: list[Node] = field(default_factory=list)  # one for each slice, in order
    requests: list[QueuedResource] = field(default_factory=list)  # including those of earlier pods
    ordered_slices: int = 0
    ordered_accelerator: str | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.nodes or self.requests)

    @property
    def slices(self) -> int:
        return max(len(self.nodes), self.ordered_slices, 1)

    @property
    def accelerator(self) -> str | None:
        return self.nodes[0].accelerator_type if self.nodes else self.ordered_accelerator

    @property
    def request(self) -> QueuedResource | None:
        """Return the request that decides the state: a live one, or else one that made the pod's nodes."""
        alive = [request for request in self.requests if request.current_state not in DEAD]
        return next(iter(alive or self.live_requests or self.requests), None)

    @property
    def request_state(self) -> str | None:
        return self.request.current_state if self.request else None

    @property
    def is_spot(self) -> bool:
        return any(
            node.scheduling_config.spot or node.scheduling_config.preemptible for node in self.nodes
        ) or any(request.spot for request in self.live_requests)

    @property
    def live_requests(self) -> list[QueuedResource]:
        """Return the requests that the pod's current nodes came from."""
        names = {node.queued_resource.rpartition("/")[2] for node in self.nodes}
        return [request for request in self.requests if request.short_name in names]

    @property
    def live_request_names(self) -> set[str]:
        return {request.short_name for request in self.live_requests}

    @property
    def live_nodes(self) -> list[Node]:
        """Return the nodes that still have disks and may be billed, even if the rest of the pod is lost."""
        return [node for node in self.nodes if node.state not in DEAD]

    @property
    def is_preempted(self) -> bool:
        """Return whether the pod was preempted. A preempted node's state is not always PREEMPTED."""
        gone = (*PREEMPTED, "HIDING", "HIDDEN", *(STOPPED if self.is_spot else ()))
        return any(node.state in gone for node in self.nodes) or any(
            request.current_state in PREEMPTED for request in self.live_requests
        )

    @property
    def is_pending(self) -> bool:
        """Return whether the pod may yet become ready.

        A node is UNKNOWN after a failed repair, and stays so. An UNKNOWN request may still be served.
        """
        is_broken = self.state == UNKNOWN and any(node.state == UNKNOWN for node in self.nodes)
        return self.state in PENDING_STATES and not is_broken

    @property
    def is_alive(self) -> bool:
        return self.state not in DEAD or bool(self.live_nodes)

    @property
    def is_suspending(self) -> bool:
        return self.request_state == "SUSPENDING"

    @property
    def is_being_repaired(self) -> bool:
        """Return whether Cloud TPU is replacing a lost slice of an active multislice, as it does by itself.

        Google does not document the nodes' states during that repair, so this only counts the live nodes.
        """
        return self.request_state == "ACTIVE" and 0 < len(self.live_nodes) < self.slices

    @property
    def is_lost(self) -> bool:
        return (self.state in DEAD or self.is_preempted) and not self.is_being_repaired

    @property
    def is_unhealthy(self) -> bool:
        return self.is_being_repaired or any(
            node.state not in ("CREATING", *STOPPED)
            and (node.state != READY or node.health not in ("HEALTHY", UNKNOWN))
            for node in self.nodes
        )

    @property
    def state(self) -> str:
        states, request_state = [node.state for node in self.nodes], self.request_state
        if len(states) == self.slices and set(states) == {READY}:
            return READY
        if self.is_being_repaired:
            return REPAIRING
        # The request of an earlier pod says nothing about a node that did not come from it.
        is_current = not states or self.request in self.live_requests
        if request_state == FAILED and is_current:
            return FAILED
        if dead := next((state for state in states if state in DEAD), None):
            return dead
        if request_state in PENDING_STATES or (request_state in DEAD and is_current):
            return str(request_state)
        return next((state for state in states if state != READY), NOT_FOUND)

    @property
    def _failure(self) -> Status | None:
        return self.request.failure if self.request and self.state == FAILED else None

    @property
    def refusal(self) -> Refused | None:
        """Return the error of a request that has failed."""
        if not (failure := self._failure):
            return None
        refusal = Refused.from_grpc(f"get {self.name} in {self.zone}", failure.code, self.cause)
        if self.live_nodes:
            refusal.hint = (
                f"`podctl pod delete {self.name}` deletes the slices that were made. Then try again."
            )
        return refusal

    @property
    def cause(self) -> str | None:
        """Return why the pod is not ready and which slices are still billed, beyond what its state says."""
        sentences = [self._failure.message] if self._failure else []
        if self.state != READY:
            sentences += [node.health_description for node in self.nodes]
        if self.is_being_repaired:
            sentences.append("Cloud TPU is replacing a lost slice")
        if self.state != READY and (ready := [node for node in self.nodes if node.state == READY]):
            names = ", ".join(node.short_name for node in ready)
            verb = "is" if len(ready) == 1 else "are"
            sentences.append(f"{len(ready)} of its {self.slices} slices {verb} READY, and billed: {names}")
        return as_sentences(sentences)


def look(api: TpuApi, name: str, zone: str, thoroughly: bool) -> TpuApiResources:
    """Look up a pod in one zone. Unless `thoroughly`, a ready node takes one call and has no requests."""
    node = None if thoroughly else api.node(zone, name)
    if node is not None and node.state == READY:
        return TpuApiResources(name, zone, [node])
    return next(iter(survey(api, zone, name)), TpuApiResources(name, zone))


def survey(api: TpuApi, zone: str | None, name: str | None) -> list[TpuApiResources]:
    """Return the project's pods, or those of one name. As in gcloud, that may name a request or a slice."""
    # List the requests first, so that the nodes of any active one are in the later list.
    requests = api.queued_resources(zone or EVERY_ZONE)
    pods = _group_into_pods(api.nodes(zone or EVERY_ZONE), requests)
    if name is None:
        return pods
    queued = [
        resources
        for resources in pods
        if any(request.short_name == name and len(request.pods) == 1 for request in resources.requests)
    ]
    slices = [
        TpuApiResources(name, resources.zone, [node])
        for resources in pods
        for node in resources.nodes
        if node.short_name == name
    ]
    return [resources for resources in pods if resources.name == name] or queued or slices


def _group_into_pods(nodes: Iterable[Node], requests: Iterable[QueuedResource]) -> list[TpuApiResources]:
    pods: dict[tuple[str, str], TpuApiResources] = {}

    def pod_for(resource: Resource, name: str) -> TpuApiResources:
        return pods.setdefault((name, resource.zone), TpuApiResources(name, resource.zone))

    for request in requests:
        for name in request.pods:
            pod_for(request, name).requests.append(request)
    for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):  # 2 sorts before 10.
        slice_match = re.fullmatch(r"(.+)-\d+", node.short_name) if node.multislice_node else None
        pod_for(node, slice_match[1] if slice_match else node.short_name).nodes.append(node)
    for pod in pods.values():
        if pod.request:
            spec = pod.request.pods[pod.name]
            pod.ordered_slices = spec.multislice_params.node_count
            pod.ordered_accelerator = spec.node.accelerator_type
    return [pods[key] for key in sorted(pods)]
