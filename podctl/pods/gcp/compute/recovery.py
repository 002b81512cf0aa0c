"""What a supervisor can do about the Compute Engine pod of one attempt."""

from collections.abc import Callable, Sequence

from podctl.pods.gcp.compute import lifecycle
from podctl.pods.gcp.compute.blueprint import Blueprint
from podctl.pods.gcp.compute.inventory import was_taken_away
from podctl.pods.gcp.compute.pod import ComputePod
from podctl.pods.gcp.compute.replacement import ComputeReplacement
from podctl.pods.gcp.pod import FAILED
from podctl.pods.gcp.recovery import GoogleRecovery
from trainer.spec.errors import RequestError


class ComputeRecovery(GoogleRecovery[ComputePod, Blueprint]):
    blueprint_class = Blueprint

    @property
    def was_spot(self) -> bool:
        blueprint = self._kept_blueprint()
        return blueprint is not None and blueprint.scheduling.is_spot

    def _delete_pod(self, report: Callable[[str], None]) -> bool:
        """Worker 0 has begun that, if it may. The template and the policy are left in any case."""
        pod = self._pod
        resources = pod.check_deletable()
        is_the_runs = set(pod.machines) <= set(self._request.machines) and (pod.machines or resources.is_lost)
        if is_the_runs and not resources.is_empty:
            lifecycle.delete(pod, report, resources.main)
        return not (pod.resources.main or pod.resources.is_being_inserted)

    def _draw_blueprint(self) -> Blueprint | None:
        pod = self._pod
        if drawn := Blueprint.of(pod.api, pod.check_deletable()):
            return drawn
        if not (order := pod.settings.order):
            return None
        # Compute Engine takes no on-demand VM away, so such an order is that of an earlier namesake.
        is_on_demand = not (order.spot or order.flex_start or order.reservation)
        zone, machines = pod.resources.zone, self._request.machines
        if is_on_demand and machines and was_taken_away(pod.api, zone, machines[0]):
            return None
        return pod.blueprint_for(order)

    def _check_zone(self, zone: str) -> None:
        self._pod.api.check_zone(zone)
        if blueprint := self._kept_blueprint():
            self._refuse_to_leave_reservation(blueprint)

    def _refuse_to_leave_reservation(self, blueprint: Blueprint) -> None:
        """A VM that takes any matching reservation is billed on demand in a zone that has none."""
        affinity = blueprint.properties.get("reservationAffinity", {}).get("consumeReservationType")
        if blueprint.is_reserved and affinity != "SPECIFIC_RESERVATION" and self._request.fallback_zones:
            raise RequestError(
                f"{self._pod.ref} uses a reservation, and in another zone it would be billed on demand.",
                hint=f"Watch it without fallback zones: podctl watch {self._request.run} --fallback-zones ''",
            )

    @property
    def can_fail_unseen(self) -> bool:
        return len(self._request.machines) > 1

    def check_health(self) -> str | None:
        """After a fault of the chips' interconnect the VMs go on running, and only the slice is FAILED."""
        resources = self._pod.refresh()
        running = {instance.id for instance in resources.instances if instance.status == "RUNNING"}
        if resources.state == FAILED and running and running == set(self._request.machines):
            return f"The slice of {self._pod.ref} is FAILED. {resources.cause or ''}".strip()
        return None

    def _new_replacement(self, blueprint: Blueprint, pods: Sequence[ComputePod]) -> ComputeReplacement:
        self._refuse_to_leave_reservation(blueprint)
        return ComputeReplacement(blueprint, pods, self._request.run_id, self._timeout)
