"""What a supervisor can do about the Cloud TPU pod of one attempt."""

import functools
import time

from podctl.pods.cloud import lifecycle
from podctl.pods.cloud.blueprint import Blueprint
from podctl.pods.cloud.inventory import COMING, READY
from podctl.pods.cloud.pod import CloudPod
from podctl.pods.cloud.replacement import HealthTimeout, Replacement, Report
from podctl.pods.cloud.settings import mark_deleted
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from trainer.spec.errors import RequestError

_POLL_SECONDS = 3


class CloudRecovery(PodRecovery):
    def __init__(self, pod: CloudPod, request: RecoveryRequest) -> None:
        super().__init__(lambda: pod)
        self._pod, self._request, self._timeout = pod, request, HealthTimeout(request.timeout)
        self._may_replace = request.may_replace or pod.is_ours
        self._blueprint_path = request.folder / "blueprint.json"
        self._looked_at = -float("inf")
        self._replacement: Replacement | None = None

    @property
    def was_spot(self) -> bool:
        blueprint = Blueprint.load_or_warn(self._blueprint_path)
        return blueprint is not None and "spot" in blueprint.terms

    @property
    def caveat(self) -> str | None:
        return (
            None
            if self._may_replace
            else f"podctl did not create {self._pod.name}, and replaces it only with --recreate."
        )

    def prepare(self) -> None:
        """Note what the pod is like, and find any mistake in the zones."""
        if self._may_replace:
            self._blueprint()
            for zone in self._request.fallback_zones:
                self._pod.api.nodes(zone)

    def reason_to_give_up(self) -> str | None:
        if not self._may_replace or time.monotonic() - self._looked_at < _POLL_SECONDS:
            return None
        self._looked_at, resources = time.monotonic(), self._pod.refresh(thoroughly=True)
        if not self._timeout.has_expired(resources):
            return None
        state = "unhealthy" if resources.state == READY else resources.state
        return f"{resources.name} in {resources.zone} has been {state} for {self._timeout.seconds:.0f} s."

    def ready_pod(self, report: Report) -> CloudPod:
        if not self._may_replace:
            return self._pod_as_it_is()
        request = self._request
        if self._replacement is None:
            if (blueprint := self._blueprint()) is None:
                raise RequestError(
                    f"Nothing is left of {self._pod.name} to make another from.",
                    hint=f"Make it with `podctl pod create`, then `podctl resume {request.run}`.",
                )
            # Where it has been before counts too, so that it can come back from a fallback zone.
            zones = [*request.earlier_zones, *request.fallback_zones]
            self._replacement = Replacement(
                blueprint, self._pod.ref.project, zones, request.run_id, self._timeout
            )
        pod = self._replacement.ready_pod(report)
        pod.save()
        return pod

    def withdraw(self, report: Report) -> None:
        if self._replacement:
            self._replacement.withdraw(report)

    def delete_pod(self, report: Report) -> bool:
        """Worker 0 has tried that already, and may not be allowed to."""
        pod = self._pod
        resources = pod.refresh(thoroughly=True)
        if resources.nodes and pod.machines == self._request.machines:
            origins = {request.short_name for request in resources.live_requests}
            lifecycle.delete(
                pod, functools.partial(report, str(pod.ref)), lambda request: request.short_name in origins
            )
        if is_gone := not pod.resources.nodes and pod.resources.state not in COMING:
            mark_deleted(pod.ref)
        return is_gone

    def _pod_as_it_is(self) -> CloudPod:
        resources = self._pod.refresh(thoroughly=True)
        if resources.is_lost:
            raise RequestError(
                f"podctl did not create {resources.name}, and so does not replace it unasked.",
                hint=f"`podctl watch {self._request.run} --recreate` deletes it, and queues one like it.",
            )
        return self._pod

    def _blueprint(self) -> Blueprint | None:
        """It is kept, because a watcher may be killed between deleting a pod and queueing the next."""
        path = self._blueprint_path
        blueprint = Blueprint.load_or_warn(path) or Blueprint.of(self._pod)
        if blueprint and not path.exists():
            blueprint.save(path)
        return blueprint
