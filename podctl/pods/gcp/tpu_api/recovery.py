"""What a supervisor can do about the Cloud TPU pod of one attempt."""

from collections.abc import Callable, Sequence

from podctl.pods.gcp.recovery import GoogleRecovery
from podctl.pods.gcp.tpu_api import lifecycle
from podctl.pods.gcp.tpu_api.blueprint import Blueprint
from podctl.pods.gcp.tpu_api.pod import CloudPod
from podctl.pods.gcp.tpu_api.replacement import CloudReplacement


class CloudRecovery(GoogleRecovery[CloudPod, Blueprint]):
    blueprint_class = Blueprint

    @property
    def was_spot(self) -> bool:
        blueprint = self._kept_blueprint()
        return blueprint is not None and "spot" in blueprint.terms

    def _delete_pod(self, report: Callable[[str], None]) -> bool:
        """Worker 0 has tried that already, and may not be allowed to."""
        pod = self._pod
        resources = pod.refresh(thoroughly=True)
        if resources.nodes and pod.machines == self._request.machines:
            origins = {request.short_name for request in resources.live_requests}
            lifecycle.delete(pod, report, lambda request: request.short_name in origins)
        return not pod.resources.nodes and not pod.resources.is_coming

    def _draw_blueprint(self) -> Blueprint | None:
        return Blueprint.of(self._pod)

    def _check_zone(self, zone: str) -> None:
        self._pod.api.nodes(zone)

    def _new_replacement(self, blueprint: Blueprint, pods: Sequence[CloudPod]) -> CloudReplacement:
        return CloudReplacement(blueprint, pods, self._request.run_id, self._timeout)
