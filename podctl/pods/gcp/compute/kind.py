"""Pods of Compute Engine, as the registry sees them."""

from collections.abc import Callable

from podctl.pods.gcp.compute import inventory, lifecycle, ordering
from podctl.pods.gcp.compute.api import Api
from podctl.pods.gcp.compute.pod import ComputePod
from podctl.pods.gcp.compute.resources import PodResources
from podctl.pods.gcp.kind import GoogleKind, Report
from podctl.pods.gcp.settings import Order
from podctl.pods.kind import Deletion
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef


class _ComputeEngineTpus(GoogleKind[ComputePod, PodResources]):
    pod_class = ComputePod

    def survey(self, project: str, zone: str | None) -> list[PodResources]:
        return inventory.survey(Api(project), zone)

    def check_order(self, order: Order) -> None:
        ordering.check(order)

    def create(
        self, pod: ComputePod, order: Order, report: Report, on_queued: Callable[[], None], *, waits: bool
    ) -> None:
        lifecycle.create(pod, order, report, on_queued, waits=waits)

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        from podctl.pods.gcp.compute.recovery import ComputeRecovery  # Few commands need it.

        return ComputeRecovery(ComputePod.named(pod), request)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        return lifecycle.plan_deletion(ComputePod.named(pod))


KIND = _ComputeEngineTpus()
