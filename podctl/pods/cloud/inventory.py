"""From the API's nodes and queued resources to pods. A pod may be either, both, or several nodes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from google.cloud import tpu_v2

from podctl.pods.cloud.api import EVERY_ZONE, Api
from trainer.spec.errors import RequestError

READY, NOT_FOUND = "READY", "NOT_FOUND"
PREEMPTED = ("PREEMPTED", "TERMINATED", "SUSPENDING", "SUSPENDED")
STOPPED = ("STOPPING", "STOPPED")
DEAD = (*PREEMPTED, "FAILED", "DELETING", NOT_FOUND)
COMING = (
    *("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING"),
    *("STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING"),
)


@dataclass
class Holding:
    """All that one zone holds under one name."""

    name: str
    zone: str
    nodes: list[tpu_v2.Node] = field(default_factory=list)  # one for each slice, in order
    requests: list[tpu_v2.QueuedResource] = field(default_factory=list)  # earlier lives leave theirs behind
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
    def request(self) -> tpu_v2.QueuedResource | None:
        """The one that counts."""
        alive = [request for request in self.requests if state_name(request.state.state) not in DEAD]
        return next(iter(alive or self.requests), None)

    @property
    def is_spot(self) -> bool:
        return any(
            node.scheduling_config.spot or node.scheduling_config.preemptible for node in self.nodes
        ) or any("spot" in request for request in self.live_requests)

    @property
    def live_requests(self) -> list[tpu_v2.QueuedResource]:
        """Those that its nodes came from."""
        names = {node.queued_resource.rpartition("/")[2] for node in self.nodes}
        return [request for request in self.requests if short_name(request) in names]

    @property
    def is_taken_away(self) -> bool:
        """A preempted node does not always say PREEMPTED."""
        gone = (*PREEMPTED, "HIDING", "HIDDEN", *(STOPPED if self.is_spot else ()))
        return any(state_name(node.state) in gone for node in self.nodes) or any(
            state_name(request.state.state) in PREEMPTED for request in self.live_requests
        )

    @property
    def is_ailing(self) -> bool:
        """Neither well, nor new, nor stopped by its owner. It may still recover."""
        return any(
            state_name(node.state) not in ("CREATING", *STOPPED)
            and (state_name(node.state) != READY or state_name(node.health) not in ("HEALTHY", "UNKNOWN"))
            for node in self.nodes
        )

    @property
    def state(self) -> str:
        states = [state_name(node.state) for node in self.nodes]
        ordered = state_name(self.request.state.state) if self.request else None
        if len(states) == self.slices and set(states) == {READY}:
            return READY
        if dead := next((state for state in states if state in DEAD), None):
            return dead
        if ordered not in (None, "ACTIVE") and (ordered in COMING or not states):
            return str(ordered)
        return next((state for state in states if state != READY), NOT_FOUND)


def state_name(state: Any) -> str:
    """A state newer than the client arrives as 0, or as a bare number."""
    return state.name if state and hasattr(state, "name") else "UNKNOWN"


def short_name(resource: tpu_v2.Node | tpu_v2.QueuedResource) -> str:
    return resource.name.rpartition("/")[2]


def pods_of(request: tpu_v2.QueuedResource) -> dict[str, Any]:
    """Its node specifications, by the name of the pod that each makes."""
    return {
        spec.node_id or spec.multislice_params.node_id_prefix or short_name(request): spec
        for spec in request.tpu.node_spec
    }


def worker_endpoints(node: tpu_v2.Node) -> list[tpu_v2.NetworkEndpoint]:
    """A worker on several networks has one entry for each."""
    return list(node.network_endpoints)[:: max(len(node.network_configs), 1)]


def survey(api: Api, zone: str = EVERY_ZONE) -> list[Holding]:
    # Requests first: one that is seen as active has its nodes in the later list.
    requests = api.queued_resources(zone)
    return _group(api.nodes(zone), requests)


def look(api: Api, name: str, zone: str, *, thoroughly: bool = False) -> Holding:
    """One call for a pod that is ready, unless its queued resources are wanted too."""
    node = None if thoroughly else api.node(zone, name)
    if node is not None and state_name(node.state) == READY:
        return Holding(name, zone, [node])
    return next(iter(_named(survey(api, zone), name)), Holding(name, zone))


def search(api: Api, name: str, likely_zone: str | None) -> Holding | None:
    likely = look(api, name, likely_zone) if likely_zone else None
    if likely and likely.state not in DEAD:
        return likely
    found = _named(survey(api), name)
    alive = [holding for holding in found if holding.state not in DEAD]
    if len(alive) > 1:
        raise RequestError(
            f"There is a pod named '{name}' in each of {', '.join(holding.zone for holding in alive)}.",
            hint="Choose one with --zone.",
        )
    return next(iter(alive or sorted(found, key=lambda holding: holding.zone != likely_zone)), None)


def _named(holdings: list[Holding], name: str) -> list[Holding]:
    """As for gcloud, the name of a queued resource does too, and that of one slice."""
    queued = [
        holding
        for holding in holdings
        if any(short_name(request) == name and len(pods_of(request)) == 1 for request in holding.requests)
    ]
    slices = [
        Holding(name, holding.zone, [node])
        for holding in holdings
        for node in holding.nodes
        if short_name(node) == name
    ]
    return [holding for holding in holdings if holding.name == name] or queued or slices


def _group(nodes: Iterable[tpu_v2.Node], requests: Iterable[tpu_v2.QueuedResource]) -> list[Holding]:
    holdings: dict[tuple[str, str], Holding] = {}

    def holding(resource: Any, name: str) -> Holding:
        zone = resource.name.split("/")[3]
        return holdings.setdefault((name, zone), Holding(name, zone))

    for request in requests:
        for name, spec in pods_of(request).items():
            ordered = holding(request, name)
            ordered.requests.append(request)
            if ordered.request is request:
                ordered.ordered_slices = spec.multislice_params.node_count
                ordered.ordered_accelerator = spec.node.accelerator_type
    for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):  # so that 2 comes before 10
        of_slice = re.fullmatch(r"(.+)-\d+", short_name(node)) if node.multislice_node else None
        holding(node, of_slice[1] if of_slice else short_name(node)).nodes.append(node)
    return [holdings[key] for key in sorted(holdings)]
