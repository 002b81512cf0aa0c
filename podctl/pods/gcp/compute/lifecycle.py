"""Create and delete pods in Compute Engine. Each step reads the current state, so any can be interrupted."""

import contextlib
from collections.abc import Callable

from podctl.notices import notify
from podctl.pods.gcp.api import backoff
from podctl.pods.gcp.compute.blueprint import RESERVATION, ComputeEngineBlueprint
from podctl.pods.gcp.compute.pod import ComputeEnginePod
from podctl.pods.gcp.compute.resources import (
    CREATING,
    DELETING,
    SERIES,
    ComputeEngineResources,
    Owner,
    was_ended_by_google,
)
from podctl.pods.gcp.compute.schema import GROUPS, INSTANCES, Instance, Resource, last_part
from podctl.pods.gcp.kind import GcpKind, ReportState
from podctl.pods.gcp.pod import WAITING
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import ANY_RESERVATION, Order, mark_deleted
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError, UserError, WorkError

_SECONDS_BETWEEN_REQUESTS = 60  # at most, for an instance that there is no capacity for


class _ComputeEngineKind(GcpKind[ComputeEnginePod, ComputeEngineResources]):
    pod_class = ComputeEnginePod
    recovery_class = "podctl.pods.gcp.compute.recovery.ComputeEngineRecovery"

    def check_order(self, order: Order) -> None:
        accelerator = parse_accelerator(order.accelerator)
        family = accelerator.family
        if family.name not in SERIES:
            raise RequestError(
                f"Compute Engine offers {', '.join(SERIES)}, and not {family.name}.", hint="Leave out --api."
            )
        if order.slices > 1:
            raise RequestError(
                "Compute Engine has no multislice.", hint="Ask for one larger slice, with --slices 1."
            )
        if not accelerator.topology:
            raise RequestError(
                f"podctl knows no topology for {accelerator.name}.",
                hint=f"`podctl pod accelerators {family.name}` lists the sizes.",
            )
        if order.reservation == ANY_RESERVATION:
            raise RequestError(
                "Compute Engine needs the reservation's name.", hint="Pass --reservation NAME."
            )
        if order.reservation and not RESERVATION.fullmatch(order.reservation):
            raise RequestError(
                f"'{order.reservation}' is not the name of a reservation.",
                hint="Give its name, or for another project's: projects/PROJECT/reservations/NAME.",
            )

    def create(
        self,
        pod: ComputeEnginePod,
        order: Order,
        report: ReportState,
        on_queued: Callable[[], None],
        *,
        waits: bool,
    ) -> None:
        resources = pod.refresh(thoroughly=True)
        pod.api.login.use_for_everything()
        if resources.main and (resources.is_alive or not resources.is_made_by_podctl):
            raise pod.name_taken()
        blueprint = pod.blueprint_for(order)
        if not resources.is_empty:
            notify(f"Deleting what is left of {pod.name}, which is {resources.state}.")
            delete(pod, report, resources.main)
            if pod.resources.main:  # An earlier command's request has completed meanwhile.
                raise pod.name_taken()
        pod.record_order(order)
        try:
            for _ in backoff(_SECONDS_BETWEEN_REQUESTS):
                if _try_to_create(pod, blueprint, report, on_queued, waits=waits):
                    return
        except UserError as error:
            _clean_up(pod, error, report)
            raise

    def delete(self, pod: ComputeEnginePod, resources: ComputeEngineResources, report: ReportState) -> None:
        delete(pod, report, resources.main, includes_pending=resources.is_being_inserted)

    def what_stays(self, resources: ComputeEngineResources) -> list[str]:
        notes = []
        disks = [disk for instance in resources.instances for disk in instance.disks if not disk.auto_delete]
        if names := ", ".join(sorted({last_part(disk.source) for disk in disks})):
            notes.append(f"These disks were set to outlive it, and so stay and are billed: {names}.")
        if resources.group and not resources.is_made_by_podctl:
            notes.append("podctl did not make its template and policy, so they stay. They cost nothing.")
        return notes


KIND = _ComputeEngineKind()


def _try_to_create(
    pod: ComputeEnginePod,
    blueprint: ComputeEngineBlueprint,
    report: ReportState,
    on_queued: Callable[[], None],
    *,
    waits: bool,
) -> bool:
    """Return False if the request must be repeated. A group waits for capacity, but one instance cannot."""
    try:
        request(pod, blueprint)
    except Refused as refusal:
        if blueprint.is_group or not (waits and refusal.is_for_quota):
            raise
        report(f"{WAITING}. {refusal.reason}")
        return False
    queued = pod.refresh()
    on_queued()
    if waits:
        try:
            pod.wait_until_ready(report)
            pod.require_ready()
        except UserError as error:
            if pod.resources.errors.reject_preemption_notice and (simpler := blueprint.without_notice()):
                _clean_up_for_retry(pod)
                return _try_to_create(pod, simpler, report, on_queued, waits=waits)
            if isinstance(error, WorkError) and pod.resources.is_empty and _has_timed_out(pod, queued):
                return False
            raise
        pod.record_boot()
    return True


def _has_timed_out(pod: ComputeEnginePod, queued: ComputeEngineResources) -> bool:
    """Return whether a queued flex-start instance vanished by timeout, and not by somebody's deletion."""
    if queued.group or queued.state != WAITING:
        return False
    return was_ended_by_google(pod.api, queued.zone, queued.instances[0].id) is not False


def request(pod: ComputeEnginePod, blueprint: ComputeEngineBlueprint, run_id: str | None = None) -> None:
    """Request the pod, and return once its instance or group exists.

    Google does not say that TPUs support a longer preemption notice, so an invalid request is sent again
    without it.
    """
    try:
        _insert(pod, blueprint, run_id)
    except Refused as refusal:
        if refusal.status != 400 or refusal.is_conflict or not (simpler := blueprint.without_notice()):
            raise
        _clean_up_for_retry(pod)
        _insert(pod, simpler, run_id)


def _clean_up_for_retry(pod: ComputeEnginePod) -> None:
    """Delete what was made for the request that was refused."""
    notify("Compute Engine refused the request, so podctl asks again without a longer preemption notice.")
    resources = pod.refresh(thoroughly=True)
    delete(pod, lambda _: None, resources.main if resources.is_made_by_podctl and resources.is_lost else None)


def _insert(pod: ComputeEnginePod, blueprint: ComputeEngineBlueprint, run_id: str | None) -> None:
    api, zone = pod.api, str(pod.settings.zone)
    owner = Owner(pod.name, zone, run_id)
    if blueprint.is_group:
        for collection, body in blueprint.parts(owner).items():
            api.insert(api.in_region(zone, collection), body)
        api.insert(api.in_zone(zone, GROUPS), blueprint.group(api, owner))
    else:

        def is_queued() -> bool:
            instance = api.get(Instance, api.in_zone(zone, INSTANCES, pod.name))
            return instance is not None and instance.status == "PENDING"

        api.insert(api.in_zone(zone, INSTANCES), blueprint.instance(api, owner), is_queued)
    pod.record_boot()


def _clean_up(pod: ComputeEnginePod, error: UserError, report: ReportState) -> None:
    """Delete what a failed `create` left behind. A requested pod that may still arrive is kept."""
    with contextlib.suppress(UserError):
        resources = pod.refresh(thoroughly=True)
        is_leftover = not resources.is_empty and (resources.is_lost or not resources.main)
        if is_leftover and resources.is_made_by_podctl:
            delete(pod, report, resources.main)
        if pod.resources.is_empty:
            # After a transient error the request may still succeed, so the pod must stay on the list.
            if isinstance(error, Refused) and not error.is_transient:
                mark_deleted(pod.ref)
            return
        if not pod.resources.is_made_by_podctl:
            return
    leftover = f"Some of {pod.name} may exist, and be billed: `podctl pod delete {pod.name}` deletes it."
    error.hint = f"{error.hint or ''} {leftover}".strip()


def delete(
    pod: ComputeEnginePod, report: ReportState, main: Resource | None, *, includes_pending: bool = False
) -> None:
    """Delete `main`, a group or an instance, and the instance template and policy that podctl made for it.

    Another group or instance of this name is deleted only if podctl made it and `includes_pending` is true.
    """
    in_use = set[str]()
    for _ in pod.deletion_polls():
        resources = pod.refresh(thoroughly=True)
        current = resources.main
        parts = [part for part in resources.parts if part.path not in in_use]
        is_main = current and main and current.id == main.id
        if current and (is_main or (includes_pending and resources.is_made_by_podctl)):
            left = [current]
        elif current and resources.is_made_by_podctl:
            return  # The instance template and the policy now belong to a newer pod.
        elif resources.is_being_inserted and not current:
            left = []
            report(f"{CREATING}, and can be deleted only after that")
        elif not (left := parts):
            return
        for resource in left:
            report(DELETING)
            try:
                pod.api.delete(resource)
            except Refused as refusal:
                if refusal.is_in_use and resource is not current:
                    # The pod's own group may hold a part for a moment after its deletion, so retry then.
                    if f"/{GROUPS}/{pod.name}'" not in refusal.reason:
                        notify(f"{refusal.message} It stays, and costs nothing.")
                        in_use.add(resource.path)
                elif not refusal.is_conflict:
                    raise
