"""Create and delete Cloud TPU pods, through queued resources."""

import time

from podctl.notices import notify
from podctl.pods.gcp.api import pauses
from podctl.pods.gcp.kind import Report
from podctl.pods.gcp.pod import FAILED, NOT_FOUND
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import Order, mark_deleted
from podctl.pods.gcp.tpu_api.ordering import queued_resource
from podctl.pods.gcp.tpu_api.pod import Choice, CloudPod
from podctl.pods.gcp.tpu_api.schema import Node, QueuedResource
from podctl.pods.kind import Deletion
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import WorkError

# The API refuses to delete a request in these states, even by force.
_IN_TRANSIT = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_SECONDS_TO_DELETE = 3600


def create(pod: CloudPod, order: Order, report: Report) -> None:
    """Returns once it is queued. What is left of a dead pod that podctl made goes first."""
    resource = queued_resource(pod.name, pod.api.parent(str(pod.settings.zone)), order)
    resources = pod.refresh(thoroughly=True)
    pod.api.rest.login.use_for_everything()
    if not resources.is_empty:
        if resources.is_alive or not pod.settings.order:
            raise pod.name_taken()
        notify(f"Deleting what is left of {pod.name}, which is {resources.state}.")
        delete(pod, report, is_asked_for=False)
    pod.settings.order, pod.settings.accelerator = order, parse_accelerator(order.accelerator).name
    pod.save()  # First, so that an interrupted request is never one that podctl does not know.
    pod.api.queue(resources.zone, pod.name, resource)
    pod.refresh()


def wait_or_withdraw(pod: CloudPod, report: Report) -> None:
    try:
        pod.wait_until_ready(report)
        pod.require_ready()
    except Refused:
        if pod.resources.state == FAILED and not pod.resources.live_nodes:  # It would go on holding quota.
            delete(pod, report, is_asked_for=False)
        raise


def delete(
    pod: CloudPod, report: Report, chosen: Choice = lambda _: True, *, is_asked_for: bool = True
) -> None:
    """Returns once the zone holds no node and no `chosen` request under the pod's name.

    Unless the user has asked for it, it refuses as soon as any node is alive.
    """
    deadline = time.monotonic() + _SECONDS_TO_DELETE
    for _ in pauses():
        resources = pod.check_deletable(chosen)
        if resources.live_nodes and not is_asked_for:
            raise pod.name_taken()
        # Deleting a request takes its nodes with it.
        left: list[tuple[Node | QueuedResource, str]] = [
            (request, request.state.state) for request in resources.requests
        ] or [(node, node.state) for node in resources.nodes]
        if not left:
            return
        if time.monotonic() > deadline:
            raise WorkError(f"{pod.name} is still {resources.state}.", hint="Delete it again later.")
        for resource, state in left:
            if state in _IN_TRANSIT:
                report(f"{state}, and can be deleted only after that" if state != "DELETING" else state)
                continue
            report("DELETING")
            try:
                pod.api.delete(resource)
            except Refused as refusal:
                # It may have moved on since it was listed.
                if refusal.status != 409 and pod.check_deletable(chosen).state in (
                    resources.state,
                    NOT_FOUND,
                ):
                    raise


def plan_deletion(pod: CloudPod) -> Deletion:
    resources = pod.check_deletable()

    def carry_out(report: Report) -> None:
        if not resources.is_empty:
            delete(pod, report)
        mark_deleted(pod.ref)

    return Deletion(pod, pod.deletion_subject(), resources.cause, carry_out)
