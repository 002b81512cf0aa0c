"""From the API's nodes and queued resources to pods. A pod may be either, both, or several nodes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from podctl.pods.gcp.messages import UNKNOWN
from podctl.pods.gcp.pod import FAILED, NOT_FOUND, READY, REPAIRING, WAITING
from podctl.pods.gcp.tpu_api.api import EVERY_ZONE, Api
from podctl.pods.gcp.tpu_api.schema import Node, QueuedResource, Resource, Status

PREEMPTED = ("PREEMPTED", "TERMINATED", "SUSPENDING", "SUSPENDED")
STOPPED = ("STOPPING", "STOPPED")
DEAD = (*PREEMPTED, FAILED, "DELETING", NOT_FOUND)
COMING = (
    *("CREATING", "ACCEPTED", WAITING, "PROVISIONING"),
    *("STARTING", "RESTARTING", "REIMAGING", REPAIRING, "UNHIDING", UNKNOWN),
)


@dataclass
class PodResources:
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
        alive = [request for request in self.requests if request.state.state not in DEAD]
        return next(iter(alive or self.live_requests or self.requests), None)

    @property
    def request_state(self) -> str | None:
        return self.request.state.state if self.request else None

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
    def live_nodes(self) -> list[Node]:
        """They have their disks, and may be billed, whatever has become of the rest of the pod."""
        return [node for node in self.nodes if node.state not in DEAD]

    @property
    def is_taken_away(self) -> bool:
        """A preempted node does not always say PREEMPTED."""
        gone = (*PREEMPTED, "HIDING", "HIDDEN", *(STOPPED if self.is_spot else ()))
        return any(node.state in gone for node in self.nodes) or any(
            request.state.state in PREEMPTED for request in self.live_requests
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
    def failure(self) -> Status | None:
        return self.request.state.failed_data.error if self.request and self.state == FAILED else None

    @property
    def cause(self) -> str | None:
        """Why it is not ready, and what is still there, as far as its state does not say."""
        sentences = [self.failure.message] if self.failure else []
        if self.state != READY:
            sentences += dict.fromkeys(node.health_description for node in self.nodes)
        if self.is_being_repaired:
            sentences.append("Cloud TPU is replacing a lost slice")
        if self.state != READY and (ready := [node for node in self.nodes if node.state == READY]):
            names = ", ".join(node.short_name for node in ready)
            verb = "is" if len(ready) == 1 else "are"
            sentences.append(f"{len(ready)} of its {self.slices} slices {verb} READY, and billed: {names}")
        return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence) or None


def survey(api: Api, zone: str = EVERY_ZONE) -> list[PodResources]:
    # Requests first: one that is seen as active has its nodes in the later list.
    requests = api.queued_resources(zone)
    return _group(api.nodes(zone), requests)


def look(api: Api, name: str, zone: str, *, thoroughly: bool = False) -> PodResources:
    """One call for a pod that is ready, unless its queued resources are wanted too."""
    node = None if thoroughly else api.node(zone, name)
    if node is not None and node.state == READY:
        return PodResources(name, zone, [node])
    return next(iter(_named(survey(api, zone), name)), PodResources(name, zone))


def named_anywhere(api: Api, name: str) -> list[PodResources]:
    return _named(survey(api), name)


def _named(pods: list[PodResources], name: str) -> list[PodResources]:
    """As for gcloud, the name of a queued resource does too, and that of one slice."""
    queued = [
        resources
        for resources in pods
        if any(request.short_name == name and len(request.pods) == 1 for request in resources.requests)
    ]
    slices = [
        PodResources(name, resources.zone, [node])
        for resources in pods
        for node in resources.nodes
        if node.short_name == name
    ]
    return [resources for resources in pods if resources.name == name] or queued or slices


def _group(nodes: Iterable[Node], requests: Iterable[QueuedResource]) -> list[PodResources]:
    pods: dict[tuple[str, str], PodResources] = {}

    def pod_of(resource: Resource, name: str) -> PodResources:
        return pods.setdefault((name, resource.zone), PodResources(name, resource.zone))

    for request in requests:
        for name in request.pods:
            pod_of(request, name).requests.append(request)
    for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):  # so that 2 comes before 10
        of_slice = re.fullmatch(r"(.+)-\d+", node.short_name) if node.multislice_node else None
        pod_of(node, of_slice[1] if of_slice else node.short_name).nodes.append(node)
    for each in pods.values():
        if each.request:
            spec = each.request.pods[each.name]
            each.ordered_slices = spec.multislice_params.node_count
            each.ordered_accelerator = spec.node.accelerator_type
    return [pods[key] for key in sorted(pods)]
