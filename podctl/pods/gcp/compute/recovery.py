"""Replace the Compute Engine pod of one attempt. A group is restored by resizing it to 0 and back.

Google does not document whether a repair keeps the VMs' ids, so podctl must cope with old and new ids.
"""

from podctl.pods.gcp.api import backoff
from podctl.pods.gcp.compute import lifecycle
from podctl.pods.gcp.compute.blueprint import ComputeEngineBlueprint
from podctl.pods.gcp.compute.pod import ComputeEnginePod
from podctl.pods.gcp.compute.resources import (
    DELETING,
    STARTING_STATES,
    STOPPED,
    ComputeEngineResources,
    was_ended_by_google,
)
from podctl.pods.gcp.compute.schema import Group
from podctl.pods.gcp.kind import ReportState
from podctl.pods.gcp.pod import FAILED
from podctl.pods.gcp.recovery import ASKING, NAME_TAKEN, GcpRecovery
from podctl.pods.gcp.refusals import Refused
from trainer.spec.errors import RequestError


class ComputeEngineRecovery(GcpRecovery[ComputeEnginePod, ComputeEngineBlueprint]):
    blueprint_class = ComputeEngineBlueprint

    @property
    def was_spot(self) -> bool:
        blueprint = self._stored_blueprint()
        return blueprint is not None and blueprint.scheduling.is_spot

    def _delete_pod(self, report: ReportState) -> bool:
        """Worker 0 may have deleted the VMs already, but never the instance template and the policy."""
        pod = self._pod
        resources = pod.check_deletable()
        is_original = set(pod.machines) <= set(self._request.machines) and (pod.machines or resources.is_lost)
        if is_original and not resources.is_empty:
            lifecycle.delete(pod, report, resources.main)
        return not (pod.resources.main or pod.resources.is_being_inserted)

    def _make_blueprint(self) -> ComputeEngineBlueprint | None:
        pod = self._pod
        if blueprint := ComputeEngineBlueprint.from_resources(pod.api, pod.check_deletable()):
            return blueprint
        if not (order := pod.settings.order):
            return None
        # On-demand VMs are never preempted. If this one was, the order is for an earlier pod of this name.
        is_on_demand = not (order.spot or order.flex_start or order.reservation)
        zone, machines = pod.resources.zone, self._request.machines
        if is_on_demand and machines and was_ended_by_google(pod.api, zone, machines[0]):
            return None
        return pod.blueprint_for(order)

    def _check_blueprint(self, blueprint: ComputeEngineBlueprint) -> None:
        """Refuse fallback zones for a VM that takes any matching reservation: they would bill on demand."""
        affinity = blueprint.properties.get("reservationAffinity", {}).get("consumeReservationType")
        if blueprint.is_reserved and affinity != "SPECIFIC_RESERVATION" and self._request.fallback_zones:
            raise RequestError(
                f"{self._pod.ref} uses a reservation, and in another zone it would be billed on demand.",
                hint=f"Watch it without fallback zones: podctl watch {self._request.run} --fallback-zones ''",
            )

    @property
    def checks_health(self) -> bool:
        return len(self._request.machines) > 1

    def check_health(self) -> str | None:
        """Report a FAILED slice. After a fault of the chips' interconnect, its VMs keep running."""
        resources = self._pod.refresh()
        running = {instance.id for instance in resources.instances if instance.status == "RUNNING"}
        if resources.state == FAILED and running and running == set(self._request.machines):
            return f"The slice of {self._pod.ref} is FAILED. {resources.cause or ''}".strip()
        return None

    def _poll(self, pod: ComputeEnginePod) -> ComputeEngineResources:
        return pod.refresh()  # Skip the instance template and the policy, which do not affect the state.

    def _may_be_booting(self, pod: ComputeEnginePod) -> bool:
        return True  # A repair restarts the VMs too.

    def _is_requested(self, pod: ComputeEnginePod) -> bool:
        """The run's own group counts only until it is ready, because its owner may have resized it."""
        return pod.resources.run_id == self._request.run_id or pod.resources.state in STARTING_STATES

    def _belongs_to_run(self, pod: ComputeEnginePod) -> bool:
        resources = pod.resources
        is_its_group = resources.group is not None and resources.group.id == self._blueprint.group_id
        return is_its_group or resources.run_id == self._request.run_id

    def _clear(self, pod: ComputeEnginePod, report: ReportState) -> None:
        """Resize a group to 0. Delete it only if podctl made it, and the run may move or resizing fails."""
        resources = pod.check_deletable()
        if resources.group and not (resources.is_made_by_podctl and len(self._candidates) > 1):
            try:
                _resize_to_zero(pod, resources.group, report)
                return
            except Refused as refusal:
                # Google's guides differ on whether Spot VMs return after a resize, or need a new group.
                if refusal.status != 400 or refusal.is_conflict or not resources.is_made_by_podctl:
                    raise
        lifecycle.delete(pod, report, resources.main)

    def _queue(self, pod: ComputeEnginePod, report: ReportState) -> bool:
        resources = pod.refresh(thoroughly=True)
        if resources.group and self._may_modify(pod) and resources.state in (STOPPED, FAILED):
            report(f"resizing the group to {self._blueprint.hosts}")
            pod.api.resize(resources.group, self._blueprint.hosts)
            pod.record_boot()
            return True
        if resources.main or resources.is_being_inserted:
            report(NAME_TAKEN)
            return False
        if resources.parts:
            lifecycle.delete(pod, report, None)
        report(ASKING)
        lifecycle.request(pod, self._blueprint, self._request.run_id)
        return True


def _resize_to_zero(pod: ComputeEnginePod, group: Group, report: ReportState) -> None:
    if group.target_size:
        report("resizing the group to 0")
        pod.api.resize(group, 0)
    for _ in backoff():
        if pod.refresh().state != DELETING:
            return
        report(DELETING)
