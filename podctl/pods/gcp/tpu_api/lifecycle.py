"""Create and delete Cloud TPU pods, through queued resources."""

import re
from collections.abc import Callable

from podctl.notices import notify
from podctl.pods.gcp.kind import GcpKind, ReportState
from podctl.pods.gcp.pod import FAILED, NOT_FOUND
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import Order, mark_deleted
from podctl.pods.gcp.tpu_api.blueprint import queued_resource
from podctl.pods.gcp.tpu_api.pod import RequestFilter, TpuApiPod
from podctl.pods.gcp.tpu_api.resources import TpuApiResources
from podctl.pods.gcp.tpu_api.schema import Node, QueuedResource
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError

# The API refuses to delete a request in these states, even by force.
_IN_TRANSIT = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_RESERVATION = re.compile(r"(\w+/[\w.:-]+/locations/[\w-]+/reservations/)?[A-Za-z0-9-]+", re.ASCII)


class _TpuApiKind(GcpKind[TpuApiPod, TpuApiResources]):
    pod_class = TpuApiPod
    recovery_class = "podctl.pods.gcp.tpu_api.recovery.TpuApiRecovery"

    def check_order(self, order: Order) -> None:
        family = parse_accelerator(order.accelerator).family
        if family.runtime_version is None:
            raise RequestError(f"The Cloud TPU API does not offer {family.name}.", hint="Pass --api compute.")
        if order.flex_start or order.disk_gib:
            flag = "--flex-start" if order.flex_start else "--disk-size"
            raise RequestError(
                f"{flag} is for TPUs that are made through Compute Engine.",
                hint="For v5p and later, add --api compute.",
            )
        if order.slices > 1 and family.name in ("v2", "v3"):
            raise RequestError(
                f"Multislice needs TPU v4 or later, and {order.accelerator} is a {family.name}.",
                hint="Ask for one larger slice, with --slices 1.",
            )
        if order.reservation and not _RESERVATION.fullmatch(order.reservation):
            raise RequestError(
                f"'{order.reservation}' is not the name of a reservation.",
                hint="Give its name, or in full: projects/PROJECT/locations/ZONE/reservations/NAME.",
            )

    def create(
        self, pod: TpuApiPod, order: Order, report: ReportState, on_queued: Callable[[], None], *, waits: bool
    ) -> None:
        try:
            _queue(pod, order, report)
            on_queued()
            if waits:
                _wait_or_withdraw(pod, report)
        except Refused as refusal:
            # After a server error the request may have succeeded, so the pod must stay on the list.
            if refusal.is_for_quota and pod.resources.is_empty:
                mark_deleted(pod.ref)
            if refusal.is_api_off:
                refusal.hint = (
                    "Enable it, or for v5p and later, go through Compute Engine with --api compute."
                )
            raise

    def delete(self, pod: TpuApiPod, resources: TpuApiResources, report: ReportState) -> None:
        delete(pod, report)


KIND = _TpuApiKind()


def _queue(pod: TpuApiPod, order: Order, report: ReportState) -> None:
    resources = pod.refresh(thoroughly=True)
    pod.api.login.use_for_everything()
    if not resources.is_empty:
        if resources.is_alive or not pod.settings.order:
            raise pod.name_taken()
        notify(f"Deleting what is left of {pod.name}, which is {resources.state}.")
        delete(pod, report, keeps_live=True)
    pod.record_order(order)
    pod.api.queue(resources.zone, pod.name, queued_resource(pod.name, pod.api.parent(resources.zone), order))
    pod.refresh()


def _wait_or_withdraw(pod: TpuApiPod, report: ReportState) -> None:
    try:
        pod.wait_until_ready(report)
        pod.require_ready()
    except Refused:
        if pod.resources.state == FAILED and not pod.resources.live_nodes:  # It would go on holding quota.
            delete(pod, report, keeps_live=True)
        raise


def delete(
    pod: TpuApiPod, report: ReportState, chosen: RequestFilter = lambda _: True, *, keeps_live: bool = False
) -> None:
    """Delete the nodes and the `chosen` requests, and wait. With `keeps_live`, refuse if a node is alive."""
    for _ in pod.deletion_polls():
        resources = pod.check_deletable(chosen)
        if resources.live_nodes and keeps_live:
            raise pod.name_taken()
        # Deleting a request also deletes its nodes.
        left: list[tuple[Node | QueuedResource, str]] = [
            (request, request.current_state) for request in resources.requests
        ] or [(node, node.state) for node in resources.nodes]
        if not left:
            return
        for resource, state in left:
            if state in _IN_TRANSIT:
                report(f"{state}, and can be deleted only after that" if state != "DELETING" else state)
                continue
            report("DELETING")
            try:
                pod.api.delete(resource)
            except Refused as refusal:
                unchanged = (resources.state, NOT_FOUND)  # The state may have changed since the listing.
                if refusal.status != 409 and pod.check_deletable(chosen).state in unchanged:
                    raise
