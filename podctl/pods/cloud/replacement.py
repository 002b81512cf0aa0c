"""Get a run a live pod again: clear away the dead one, and queue its like, in one zone after another."""

import functools
import time
from collections.abc import Callable, Sequence

from podctl.pods.cloud import lifecycle
from podctl.pods.cloud.api import pauses
from podctl.pods.cloud.blueprint import Blueprint
from podctl.pods.cloud.inventory import DEAD, FAILED, READY, PodResources
from podctl.pods.cloud.pod import CloudPod
from podctl.pods.cloud.schema import QueuedResource
from podctl.pods.google.refusals import Refused
from podctl.pods.reference import PodRef
from trainer.spec.errors import RequestError, WorkError

LABEL = "podctl-run"

Report = Callable[[str, str], None]  # a subject and its state. It may raise, and comes before each change.


class HealthTimeout:
    """How long a pod may be neither well nor dead."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._since: dict[int, float] = {}  # by node

    def has_expired(self, resources: PodResources) -> bool:
        node = resources.nodes[0].id if resources.nodes else 0
        if not resources.is_unhealthy:
            self._since.pop(node, None)
            return False
        return time.monotonic() - self._since.setdefault(node, time.monotonic()) >= self.seconds


class Replacement:
    """It goes by what the zones hold and not by memory, so it can be killed and started at any moment.

    In the first zone, where the run was, the pod's name is proof enough. In the others only the label is.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        project: str | None,
        zones: Sequence[str],
        run_id: str,
        timeout: HealthTimeout,
    ) -> None:
        self._blueprint, self._run_id, self._timeout = blueprint, run_id, timeout
        self._pods = [CloudPod.named(PodRef(blueprint.pod, zone, project)) for zone in dict.fromkeys(zones)]

    def ready_pod(self, report: Report) -> CloudPod:
        """Raises `WorkError` once every zone has had its turn. There is never more than one live request."""
        alive = [pod for pod in self._pods if self._is_alive_after_clearing(pod, report)]
        turns = self._pods[self._pods.index(alive[0]) :] if alive else self._pods
        refusals: list[Refused] = []
        for pod in turns:
            try:
                if (pod in alive or self._queue(pod, report)) and self._wait(pod, report):
                    return pod
            except Refused as refusal:
                if refusal.status >= 500:  # The request may have got through.
                    raise
                refusals.append(refusal)
            self._is_alive_after_clearing(pod, report)
        reasons = " ".join(refusal.message for refusal in refusals) or f"No zone has provided {pod.name} yet."
        is_final = sum(each.exit_status == RequestError.exit_status for each in refusals) == len(self._pods)
        raise (RequestError if is_final else WorkError)(reasons, hint=refusals[0].hint if refusals else None)

    def withdraw(self, report: Report) -> None:
        """Whatever it has queued. The run has been stopped, and nobody is there to use a pod that comes."""
        for pod in self._pods:
            if self._is_labelled(pod.refresh(thoroughly=True)) and pod.resources.state != READY:
                self._delete(pod, report)

    def _is_alive_after_clearing(self, pod: CloudPod, report: Report) -> bool:
        resources = pod.refresh(thoroughly=True)
        if resources.is_empty or not (pod is self._pods[0] or self._is_labelled(resources)):
            return False
        if is_dead := self._is_dead(resources):
            self._delete(pod, report)
        return not is_dead

    def _is_dead(self, resources: PodResources) -> bool:
        return resources.is_lost or self._timeout.has_expired(resources)

    def _queue(self, pod: CloudPod, report: Report) -> bool:
        resources, zone = pod.refresh(thoroughly=True), str(pod.settings.zone)
        if resources.nodes or resources.state not in DEAD:
            report(str(pod.ref), "somebody else's pod has the name")
            return False
        # Somebody else's dead request may have the plain name.
        is_free = all(request.short_name != pod.name for request in resources.requests)
        name = pod.name if is_free else f"{pod.name[:50]}-{self._run_id}"
        report(str(pod.ref), "asking for a new pod")
        pod.api.queue(zone, name, self._blueprint.request(pod.api.parent(zone), {LABEL: self._run_id}))
        return True

    def _wait(self, pod: CloudPod, report: Report) -> bool:
        deadline = time.monotonic() + self._timeout.seconds
        for _ in pauses():
            resources = pod.refresh(thoroughly=True)
            if resources.state == FAILED:
                pod.require_ready()
            if resources.is_suspending:  # It cannot be deleted yet, and may turn FAILED, with a cause.
                report(str(pod.ref), "SUSPENDING")
                continue
            if self._is_dead(resources):
                break
            if resources.state == READY:
                if self._is_labelled(resources):
                    pod.note_boot()
                return True
            report(str(pod.ref), resources.state)
            is_in_line = resources.state == "WAITING_FOR_RESOURCES" and self._is_labelled(resources)
            if is_in_line and self._pods[1:] and time.monotonic() > deadline:
                self._delete(pod, report)
                break
        return False

    def _delete(self, pod: CloudPod, report: Report) -> None:
        origins = {request.short_name for request in pod.resources.live_requests}

        def is_ours(request: QueuedResource) -> bool:
            known = origins | set(self._blueprint.requests if pod is self._pods[0] else ())
            return request.short_name in known or self._has_label(request)

        lifecycle.delete(pod, functools.partial(report, str(pod.ref)), is_ours)

    def _is_labelled(self, resources: PodResources) -> bool:
        if resources.nodes:
            return all(node.labels.get(LABEL) == self._run_id for node in resources.nodes)
        return resources.request is not None and self._has_label(resources.request)

    def _has_label(self, request: QueuedResource) -> bool:
        return any(spec.node.labels.get(LABEL) == self._run_id for spec in request.tpu.node_spec)
