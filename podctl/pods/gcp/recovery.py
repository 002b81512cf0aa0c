"""What a supervisor can do about the pod of one attempt, in either of Google's APIs.

To replace a pod, it clears away the dead one and asks for its like in one zone after another. It goes by what
the zones hold and not by memory, so a watcher can be killed and started at any moment. In the first zone,
where the run was, the pod's name proves that the pod is the run's. In the others only the run's id does.
A `report` may raise, and comes before each change.
"""

import abc
import functools
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from podctl.pods.gcp.api import patiently, pauses
from podctl.pods.gcp.kind import P, ReportState
from podctl.pods.gcp.pod import READY, WAITING, Resources
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import mark_deleted
from podctl.pods.kind import PodRecovery, RecoveryRequest, Report
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.stored import Stored
from trainer.spec.errors import RequestError, WorkError

B = TypeVar("B", bound=Stored)  # all that it takes to ask for a pod like one that there was

NAME_TAKEN, ASKING = "somebody else's pod has the name", "asking for a new pod"
_POLL_SECONDS = 3


class GcpRecovery(PodRecovery, abc.ABC, Generic[P, B]):
    blueprint_class: type[B]
    _blueprint: B  # `ready_pod` sets it.

    def __init__(self, pod: P, request: RecoveryRequest) -> None:
        super().__init__(lambda: pod)
        self._pod, self._request = pod, request
        self._may_replace = request.may_replace or pod.is_ours
        self._blueprint_path = request.folder / "blueprint.json"
        self._looked_at = -float("inf")
        self._unhealthy_since: dict[int, float] = {}  # by the pod's first machine
        self._candidates: list[P] = []  # one for each zone, once a replacement is sought
        self._asked_for: list[P] = []

    @abc.abstractmethod
    def _draw_blueprint(self) -> B | None:
        """Return None if nothing is left to go by."""

    @abc.abstractmethod
    def _delete_pod(self, report: ReportState) -> bool:
        """Return whether the pod is gone."""

    @abc.abstractmethod
    def _is_for_the_run(self, pod: P) -> bool: ...

    @abc.abstractmethod
    def _clear(self, pod: P, report: ReportState) -> None:
        """Give up the pod's machines, or its place in the queue."""

    @abc.abstractmethod
    def _queue(self, pod: P, report: ReportState) -> bool:
        """Ask for the pod. Return False if somebody else has its name."""

    def _check_blueprint(self, blueprint: B) -> None:
        """Refuse a blueprint that does not suit the fallback zones."""

    def _is_requested(self, pod: P) -> bool:
        """Return whether the zone itself shows that a watcher, perhaps an earlier one, asked for the pod."""
        return self._is_for_the_run(pod)

    def _may_be_booting(self, pod: P) -> bool:
        return self._is_for_the_run(pod)

    def _poll(self, pod: P) -> Resources:
        return pod.refresh(thoroughly=True)

    @property
    def caveat(self) -> str | None:
        return (
            None
            if self._may_replace
            else f"podctl did not create {self._pod.name}, and replaces it only with --recreate."
        )

    def prepare(self) -> None:
        """Note what the pod is like, and find any mistake in the zones."""
        if self._may_replace:
            blueprint = self._load_or_draw_blueprint()
            for zone in self._request.fallback_zones:
                self._pod.api.check_zone(zone)
            if blueprint:
                self._check_blueprint(blueprint)

    def check_health(self) -> str | None:
        self._pod.refresh()
        return None

    def reason_to_give_up(self) -> str | None:
        if not self._may_replace or time.monotonic() - self._looked_at < _POLL_SECONDS:
            return None
        self._looked_at, resources = time.monotonic(), self._pod.refresh(thoroughly=True)
        if not self._has_timed_out(self._pod):
            return None
        state = "unhealthy" if resources.state == READY else resources.state
        return f"{self._pod.ref} has been {state} for {self._request.timeout:.0f} s."

    def ready_pod(self, report: Report) -> P:
        """Raise `WorkError` once every zone has had its turn. There is never more than one live request."""
        if not self._may_replace:
            return self._pod_as_it_is()
        pods = self._candidates = self._candidates or self._prepare_replacement()
        alive = [pod for pod in pods if self._is_alive_after_clearing(pod, report)]
        refusals: list[Refused] = []
        for pod in pods[pods.index(alive[0]) :] if alive else pods:
            try:
                if pod not in alive:
                    if not self._queue(pod, _about(pod, report)):
                        continue
                    self._asked_for.append(pod)
                if self._wait(pod, _about(pod, report)):
                    pod.save()
                    return pod
            except Refused as refusal:
                # The request may have got through, and neither fault says anything about the zone.
                if refusal.is_passing or refusal.status == 401:
                    raise
                refusals.append(refusal)
            self._is_alive_after_clearing(pod, report)
        reasons = " ".join(refusal.message for refusal in refusals) or f"No zone has provided {pod.name} yet."
        is_final = sum(refusal.exit_status == RequestError.exit_status for refusal in refusals) == len(pods)
        raise (RequestError if is_final else WorkError)(reasons, hint=refusals[0].hint if refusals else None)

    def withdraw(self, report: Report, is_in_use: Callable[[Pod], bool]) -> None:
        def clear_all() -> None:
            for pod in self._candidates:
                resources = pod.refresh(thoroughly=True)
                is_ours = self._is_for_the_run(pod) and (pod in self._asked_for or self._is_requested(pod))
                if is_ours and not resources.is_empty and not is_in_use(pod):
                    self._clear(pod, _about(pod, report))

        patiently(clear_all, functools.partial(report, self._pod.name))

    def delete_pod(self, report: Report) -> bool:
        tell = _about(self._pod, report)
        if is_gone := patiently(lambda: self._delete_pod(tell), tell):
            mark_deleted(self._pod.ref)
        return is_gone

    def _pod_as_it_is(self) -> P:
        if self._pod.refresh(thoroughly=True).is_lost:
            raise RequestError(
                f"podctl did not create {self._pod.name}, and so does not replace it unasked.",
                hint=f"`podctl watch {self._request.run} --recreate` deletes its machines, "
                "and asks for their like.",
            )
        return self._pod

    def _prepare_replacement(self) -> list[P]:
        """Fix the blueprint, and return the pod as it would be named in each zone."""
        request, name = self._request, self._pod.name
        if (blueprint := self._load_or_draw_blueprint()) is None:
            raise RequestError(
                f"Nothing is left of {name} to make another from.",
                hint=f"Make it with `podctl pod create`, then `podctl resume {request.run}`.",
            )
        self._check_blueprint(blueprint)
        self._blueprint = blueprint
        # Where it has been before counts too, so that it can come back from a fallback zone.
        zones = dict.fromkeys([*request.earlier_zones, *request.fallback_zones])
        return [self._pod.named(PodRef(name, zone, self._pod.ref.project)) for zone in zones]

    def _wait(self, pod: P, report: ReportState) -> bool:
        """Return True once the pod is ready, and False if it dies or its zone has had its turn."""
        deadline = time.monotonic() + self._request.timeout
        for _ in pauses():
            resources = self._poll(pod)
            if refusal := resources.refusal:
                raise refusal
            if resources.is_suspending:  # It cannot be deleted yet, and may turn FAILED, with a cause.
                report("SUSPENDING")
                continue
            if self._is_dead(pod):
                break
            if resources.state == READY:
                if self._may_be_booting(pod):
                    pod.note_boot()
                return True
            report(pod.condition)
            is_in_line = resources.state == WAITING and self._is_for_the_run(pod)
            if is_in_line and self._candidates[1:] and time.monotonic() > deadline:
                self._clear(pod, report)
                break
        return False

    def _may_touch(self, pod: P) -> bool:
        return pod is self._candidates[0] or self._is_for_the_run(pod)

    def _is_alive_after_clearing(self, pod: P, report: Report) -> bool:
        if pod.refresh(thoroughly=True).is_empty or not self._may_touch(pod):
            return False
        if is_dead := self._is_dead(pod):
            self._clear(pod, _about(pod, report))
        return not is_dead

    def _is_dead(self, pod: P) -> bool:
        return pod.resources.is_lost or self._has_timed_out(pod)

    def _has_timed_out(self, pod: P) -> bool:
        """Return whether the pod has been neither well nor dead for longer than the request allows."""
        machine, now = next(iter(pod.machines), 0), time.monotonic()
        if not pod.resources.is_unhealthy:
            self._unhealthy_since.pop(machine, None)
            return False
        return now - self._unhealthy_since.setdefault(machine, now) >= self._request.timeout

    def _kept_blueprint(self) -> B | None:
        return self.blueprint_class.load_or_warn(self._blueprint_path)

    def _load_or_draw_blueprint(self) -> B | None:
        """It is kept, because a watcher may be killed between deleting a pod and asking for the next."""
        blueprint = self._kept_blueprint() or self._draw_blueprint()
        if blueprint and not self._blueprint_path.exists():
            blueprint.save(self._blueprint_path)
        return blueprint


def _about(pod: Pod, report: Report) -> ReportState:
    return functools.partial(report, str(pod.ref))
