"""Replace a Cloud TPU pod, through queued resources that carry the run's label."""

import functools
import time
from collections.abc import Sequence

from podctl.pods.gcp.api import pauses
from podctl.pods.gcp.pod import FAILED, READY, WAITING
from podctl.pods.gcp.replacement import HealthTimeout, Replacement
from podctl.pods.gcp.tpu_api import lifecycle
from podctl.pods.gcp.tpu_api.blueprint import Blueprint
from podctl.pods.gcp.tpu_api.inventory import DEAD
from podctl.pods.gcp.tpu_api.pod import CloudPod
from podctl.pods.gcp.tpu_api.schema import QueuedResource
from podctl.pods.recovery import Report

LABEL = "podctl-run"


class CloudReplacement(Replacement[CloudPod]):
    def __init__(
        self, blueprint: Blueprint, pods: Sequence[CloudPod], run_id: str, timeout: HealthTimeout
    ) -> None:
        super().__init__(pods, run_id, timeout)
        self._blueprint = blueprint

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
            if self._is_dead(pod):
                break
            if resources.state == READY:
                if self._is_for_the_run(pod):
                    pod.note_boot()
                return True
            report(str(pod.ref), resources.state)
            is_in_line = resources.state == WAITING and self._is_for_the_run(pod)
            if is_in_line and self._pods[1:] and time.monotonic() > deadline:
                self._clear(pod, report)
                break
        return False

    def _clear(self, pod: CloudPod, report: Report) -> None:
        origins = {request.short_name for request in pod.resources.live_requests}

        def is_ours(request: QueuedResource) -> bool:
            known = origins | set(self._blueprint.requests if pod is self._pods[0] else ())
            return request.short_name in known or self._has_label(request)

        lifecycle.delete(pod, functools.partial(report, str(pod.ref)), is_ours)

    def _is_for_the_run(self, pod: CloudPod) -> bool:
        resources = pod.resources
        if resources.nodes:
            return all(node.labels.get(LABEL) == self._run_id for node in resources.nodes)
        return resources.request is not None and self._has_label(resources.request)

    def _has_label(self, request: QueuedResource) -> bool:
        return any(spec.node.labels.get(LABEL) == self._run_id for spec in request.tpu.node_spec)
