"""Replace the Cloud TPU pod of one attempt, through queued resources that carry the run's label."""

from podctl.pods.gcp.kind import ReportState
from podctl.pods.gcp.recovery import ASKING, NAME_TAKEN, GcpRecovery
from podctl.pods.gcp.tpu_api import lifecycle
from podctl.pods.gcp.tpu_api.blueprint import TpuApiBlueprint
from podctl.pods.gcp.tpu_api.pod import TpuApiPod
from podctl.pods.gcp.tpu_api.resources import DEAD
from podctl.pods.gcp.tpu_api.schema import QueuedResource

_LABEL = "podctl-run"


class TpuApiRecovery(GcpRecovery[TpuApiPod, TpuApiBlueprint]):
    blueprint_class = TpuApiBlueprint

    @property
    def was_spot(self) -> bool:
        blueprint = self._stored_blueprint()
        return blueprint is not None and "spot" in blueprint.terms

    def _delete_pod(self, report: ReportState) -> bool:
        """Worker 0 has already tried to delete the pod, but may lack the permission."""
        pod = self._pod
        resources = pod.refresh(thoroughly=True)
        if resources.nodes and pod.machines == self._request.machines:
            lifecycle.delete(pod, report, lambda request: request.short_name in resources.live_request_names)
        return not pod.resources.nodes and not pod.resources.is_pending

    def _make_blueprint(self) -> TpuApiBlueprint | None:
        return TpuApiBlueprint.from_pod(self._pod)

    def _queue(self, pod: TpuApiPod, report: ReportState) -> bool:
        resources, zone, run_id = pod.refresh(thoroughly=True), str(pod.settings.zone), self._request.run_id
        if resources.nodes or resources.state not in DEAD:
            report(NAME_TAKEN)
            return False
        # Somebody else's dead request may already have the pod's name.
        is_free = all(request.short_name != pod.name for request in resources.requests)
        name = pod.name if is_free else f"{pod.name[:50]}-{run_id}"
        report(ASKING)
        pod.api.queue(zone, name, self._blueprint.request(pod.api.parent(zone), {_LABEL: run_id}))
        return True

    def _clear(self, pod: TpuApiPod, report: ReportState) -> None:
        known = pod.resources.live_request_names
        if pod is self._candidates[0]:
            known |= set(self._blueprint.requests)
        lifecycle.delete(pod, report, lambda request: request.short_name in known or self._has_label(request))

    def _belongs_to_run(self, pod: TpuApiPod) -> bool:
        resources = pod.resources
        if resources.nodes:
            return all(node.labels.get(_LABEL) == self._request.run_id for node in resources.nodes)
        return resources.request is not None and self._has_label(resources.request)

    def _has_label(self, request: QueuedResource) -> bool:
        return any(spec.node.labels.get(_LABEL) == self._request.run_id for spec in request.tpu.node_spec)
