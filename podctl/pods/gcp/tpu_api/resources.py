"""From the API's nodes and queued resources to pods. A pod may be either, both, or several nodes."""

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
COMING = (
    *("CREATING", "ACCEPTED", WAITING, "PROVISIONING"),
    *("STARTING", "RESTARTING", "REIMAGING", REPAIRING, "UNHIDING", UNKNOWN),
)


@dataclass
class TpuApiResources:
    """The nodes and queued resources that one zone has under one name."""

    name: str
    zone: str
    nodes: list[Node] = field(default_factory=list)  # one for each slice, in order
    requests: list[QueuedResource] = field(default_factory=list)  # earlier lives leave theirs behind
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
        """The one that counts."""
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
        """Those that its nodes came from."""
        names = {node.queued_resource.rpartition("/")[2] for node in self.nodes}
        return [request for request in self.requests if request.short_name in names]

    @property
    def origins(self) -> set[str]:
        """The names of the `live_requests`."""
        return {request.short_name for request in self.live_requests}

    @property
    def live_nodes(self) -> list[Node]:
        """They have their disks, and may be billed, whatever has become of the rest of the pod."""
        return [node for node in self.nodes if node.state not in DEAD]

    @property
    def is_taken_away(self) -> bool:
        """A preempted node does not always say PREEMPTED."""
        gone = (*PREEMPTED, "HIDING", "HIDDEN", *(STOPPED if self.is_spot else ()))
        return any(node.state in gone for node in self.nodes) or any(
            request.current_state in PREEMPTED for request in self.live_requests
        )

    @property
    def is_coming(self) -> bool:
        """A node is UNKNOWN after a failed repair, and stays so. A request that is may still be served."""
        is_broken = self.state == UNKNOWN and any(node.state == UNKNOWN for node in self.nodes)
        return self.state in COMING and not is_broken

    @property
    def is_alive(self) -> bool:
        return self.state not in DEAD or bool(self.live_nodes)

    @property
    def is_suspending(self) -> bool:
        return self.request_state == "SUSPENDING"

    @property
    def is_being_repaired(self) -> bool:
        """Cloud TPU replaces a lost slice of an active multislice by itself.

        Google does not document the nodes' states during that repair, so this only counts the live nodes.
        """
        return self.request_state == "ACTIVE" and 0 < len(self.live_nodes) < self.slices

    @property
    def is_lost(self) -> bool:
        """It will not be ready again."""
        return (self.state in DEAD or self.is_taken_away) and not self.is_being_repaired

    @property
    def is_unhealthy(self) -> bool:
        """Neither well, nor new, nor stopped by its owner. It may still recover."""
        return self.is_being_repaired or any(
            node.state not in ("CREATING", *STOPPED)
            and (node.state != READY or node.health not in ("HEALTHY", UNKNOWN))
            for node in self.nodes
        )

    @property
    def state(self) -> str:
        states, ordered = [node.state for node in self.nodes], self.request_state
        if len(states) == self.slices and set(states) == {READY}:
            return READY
        if self.is_being_repaired:
            return REPAIRING
        # The request of an earlier life says nothing about a node that did not come from it.
        is_current = not states or self.request in self.live_requests
        if ordered == FAILED and is_current:
            return FAILED
        if dead := next((state for state in states if state in DEAD), None):
            return dead
        if ordered in COMING or (ordered in DEAD and is_current):
            return str(ordered)
        return next((state for state in states if state != READY), NOT_FOUND)

    @property
    def _failure(self) -> Status | None:
        return self.request.failure if self.request and self.state == FAILED else None

    @property
    def refusal(self) -> Refused | None:
        """The error of a request that has failed."""
        if not (failure := self._failure):
            return None
        refusal = Refused.of(f"get {self.name} in {self.zone}", failure.code, self.cause)
        if self.live_nodes:
            refusal.hint = (
                f"`podctl pod delete {self.name}` deletes the slices that were made. Then try again."
            )
        return refusal

    @property
    def cause(self) -> str | None:
        """Why it is not ready, and what is still there, as far as its state does not say."""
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
    """One call for a pod that is ready, unless its queued resources are wanted too."""
    node = None if thoroughly else api.node(zone, name)
    if node is not None and node.state == READY:
        return TpuApiResources(name, zone, [node])
    return next(iter(survey(api, zone, name)), TpuApiResources(name, zone))


def survey(api: TpuApi, zone: str | None, name: str | None) -> list[TpuApiResources]:
    """Return the project's pods, or those of one name. As for gcloud, it may be a request's or a slice's."""
    # Requests first: one that is seen as active has its nodes in the later list.
    requests = api.queued_resources(zone or EVERY_ZONE)
    pods = _group(api.nodes(zone or EVERY_ZONE), requests)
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


def _group(nodes: Iterable[Node], requests: Iterable[QueuedResource]) -> list[TpuApiResources]:
    pods: dict[tuple[str, str], TpuApiResources] = {}

    def pod_of(resource: Resource, name: str) -> TpuApiResources:
        return pods.setdefault((name, resource.zone), TpuApiResources(name, resource.zone))

    for request in requests:
        for name in request.pods:
            pod_of(request, name).requests.append(request)
    for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):  # so that 2 comes before 10
        of_slice = re.fullmatch(r"(.+)-\d+", node.short_name) if node.multislice_node else None
        pod_of(node, of_slice[1] if of_slice else node.short_name).nodes.append(node)
    for pod in pods.values():
        if pod.request:
            spec = pod.request.pods[pod.name]
            pod.ordered_slices = spec.multislice_params.node_count
            pod.ordered_accelerator = spec.node.accelerator_type
    return [pods[key] for key in sorted(pods)]
