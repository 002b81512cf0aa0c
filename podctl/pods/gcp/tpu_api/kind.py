"""Pods of the Cloud TPU API, as the registry sees them."""

from collections.abc import Callable

from podctl.pods.gcp.kind import GoogleKind, Report
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import Order, mark_deleted
from podctl.pods.gcp.tpu_api import inventory, lifecycle, ordering
from podctl.pods.gcp.tpu_api.api import EVERY_ZONE, Api
from podctl.pods.gcp.tpu_api.inventory import PodResources
from podctl.pods.gcp.tpu_api.pod import CloudPod
from podctl.pods.kind import Deletion
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef


class _CloudTpus(GoogleKind[CloudPod, PodResources]):
    pod_class = CloudPod

    def survey(self, project: str, zone: str | None) -> list[PodResources]:
        return inventory.survey(Api(project), zone or EVERY_ZONE)

    def check_order(self, order: Order) -> None:
        ordering.check(order)

    def create(
        self, pod: CloudPod, order: Order, report: Report, on_queued: Callable[[], None], *, waits: bool
    ) -> None:
        try:
            lifecycle.create(pod, order, report)
            on_queued()
            if waits:
                lifecycle.wait_or_withdraw(pod, report)
        except Refused as refusal:
            # After a server's fault the request may have got through, and must stay on the list.
            if refusal.is_for_quota and pod.resources.is_empty:
                mark_deleted(pod.ref)
            if refusal.is_api_off:
                refusal.hint = (
                    "Enable it, or for v5p and later, go through Compute Engine with --api compute."
                )
            raise

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        from podctl.pods.gcp.tpu_api.recovery import CloudRecovery  # Few commands need it.

        return CloudRecovery(CloudPod.named(pod), request)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        return lifecycle.plan_deletion(CloudPod.named(pod))


KIND = _CloudTpus()
