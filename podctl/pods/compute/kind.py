"""Pods of Compute Engine, as the registry sees them."""

from collections.abc import Callable

from podctl.pods.compute import inventory, lifecycle, ordering
from podctl.pods.compute.api import Api
from podctl.pods.compute.pod import ComputePod
from podctl.pods.compute.resources import PodResources
from podctl.pods.google.kind import GoogleKind, Report
from podctl.pods.google.settings import Order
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
        from podctl.pods.compute.recovery import ComputeRecovery  # Few commands need it.

        return ComputeRecovery(ComputePod.named(pod), request)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        return lifecycle.plan_deletion(ComputePod.named(pod))


KIND = _ComputeEngineTpus()
