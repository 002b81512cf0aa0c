"""Create and delete pods in Compute Engine. Each step goes by what the zone holds, and may be cut short."""

import contextlib
from collections.abc import Callable

from podctl.notices import notify
from podctl.pods.gcp.api import pauses
from podctl.pods.gcp.compute.blueprint import RESERVATION, ComputeEngineBlueprint
from podctl.pods.gcp.compute.pod import ComputeEnginePod
from podctl.pods.gcp.compute.resources import (
    CREATING,
    DELETING,
    SERIES,
    ComputeEngineResources,
    Owner,
    was_taken_away,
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
        if resources.main and (resources.is_alive or not resources.is_podctls):
            raise pod.name_taken()
        blueprint = pod.blueprint_for(order)
        if not resources.is_empty:
            notify(f"Deleting what is left of {pod.name}, which is {resources.state}.")
            delete(pod, report, resources.main)
            if pod.resources.main:  # An earlier command's request has come through meanwhile.
                raise pod.name_taken()
        pod.record_order(order)
        try:
            for _ in pauses(_SECONDS_BETWEEN_REQUESTS):
                if _is_served(pod, blueprint, report, on_queued, waits=waits):
                    return
        except UserError as error:
            _clean_up(pod, error, report)
            raise

    def delete(self, pod: ComputeEnginePod, resources: ComputeEngineResources, report: ReportState) -> None:
        delete(pod, report, resources.main, takes_latecomers=resources.is_being_inserted)

    def what_stays(self, resources: ComputeEngineResources) -> list[str]:
        notes = []
        disks = [disk for instance in resources.instances for disk in instance.disks if not disk.auto_delete]
        if names := ", ".join(sorted({last_part(disk.source) for disk in disks})):
            notes.append(f"These disks were set to outlive it, and so stay and are billed: {names}.")
        if resources.group and not resources.is_podctls:
            notes.append("podctl did not make its template and policy, so they stay. They cost nothing.")
        return notes


KIND = _ComputeEngineKind()


def _is_served(
    pod: ComputeEnginePod,
    blueprint: ComputeEngineBlueprint,
    report: ReportState,
    on_queued: Callable[[], None],
    *,
    waits: bool,
) -> bool:
    """A group waits for capacity by itself. For an instance alone, podctl has to ask again and again."""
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
            if pod.resources.errors.is_about_the_notice and (plain := blueprint.without_notice()):
                _give_up_notice(pod)
                return _is_served(pod, plain, report, on_queued, waits=waits)
            if isinstance(error, WorkError) and pod.resources.is_empty and _has_timed_out(pod, queued):
                return False
            raise
        pod.note_boot()
    return True


def _has_timed_out(pod: ComputeEnginePod, queued: ComputeEngineResources) -> bool:
    """A flex-start instance vanishes when its time in the queue is over, and when somebody withdraws it."""
    if queued.group or queued.state != WAITING:
        return False
    return was_taken_away(pod.api, queued.zone, queued.instances[0].id) is not False


def request(pod: ComputeEnginePod, blueprint: ComputeEngineBlueprint, run_id: str | None = None) -> None:
    """Returns once the instance or the group exists.

    Google does not say that TPUs can have a longer preemption notice, so an invalid request goes again
    without it.
    """
    try:
        _insert(pod, blueprint, run_id)
    except Refused as refusal:
        if refusal.status != 400 or refusal.is_conflict or not (plain := blueprint.without_notice()):
            raise
        _give_up_notice(pod)
        _insert(pod, plain, run_id)


def _give_up_notice(pod: ComputeEnginePod) -> None:
    """Delete what was made for the request that was refused."""
    notify("Compute Engine refused the request, so podctl asks again without a longer preemption notice.")
    resources = pod.refresh(thoroughly=True)
    delete(pod, lambda _: None, resources.main if resources.is_podctls and resources.is_lost else None)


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
    pod.note_boot()


def _clean_up(pod: ComputeEnginePod, error: UserError, report: ReportState) -> None:
    """After a failure of `create`. A pod that has been asked for, and may still come, stays."""
    with contextlib.suppress(UserError):
        resources = pod.refresh(thoroughly=True)
        if not resources.is_empty and resources.is_podctls and (resources.is_lost or not resources.main):
            delete(pod, report, resources.main)
        if pod.resources.is_empty:
            # After a passing fault the request may yet get through, and must stay on the list.
            if isinstance(error, Refused) and not error.is_passing:
                mark_deleted(pod.ref)
            return
        if not pod.resources.is_podctls:
            return
    leftover = f"Some of {pod.name} may exist, and be billed: `podctl pod delete {pod.name}` deletes it."
    error.hint = f"{error.hint or ''} {leftover}".strip()


def delete(
    pod: ComputeEnginePod, report: ReportState, main: Resource | None, *, takes_latecomers: bool = False
) -> None:
    """Returns once `main` is gone, with the template and the policy that podctl made for it.

    Another group or instance of the name stays, unless podctl made it and it `takes_latecomers`.
    """
    in_use = set[str]()
    for _ in pod.deletion_polls():
        resources = pod.refresh(thoroughly=True)
        found, parts = resources.main, [part for part in resources.parts if part.path not in in_use]
        if found and ((main and found.id == main.id) or (takes_latecomers and resources.is_podctls)):
            left = [found]
        elif found and resources.is_podctls:
            return  # The parts are now the new one's.
        elif resources.is_being_inserted and not found:
            left = []
            report(f"{CREATING}, and can be deleted only after that")
        elif not (left := parts):
            return
        for resource in left:
            report(DELETING)
            try:
                pod.api.delete(resource)
            except Refused as refusal:
                if refusal.is_in_use and resource is not found:
                    if f"/{GROUPS}/{pod.name}'" not in refusal.reason:  # or its own group, a moment longer
                        notify(f"{refusal.message} It stays, and costs nothing.")
                        in_use.add(resource.path)
                elif not refusal.is_conflict:
                    raise
