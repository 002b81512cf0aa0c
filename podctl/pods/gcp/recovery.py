"""Replace or delete the pod of one attempt, in either of Google's APIs.

To replace a pod, podctl deletes the lost one and requests an equivalent in one zone after another. Each step
reads the zones' current state, so a watcher can be killed and restarted at any moment. In the first zone,
where the run was, the name proves that a pod belongs to the run. In the others, only the run's id does.
`report` is called before each change, and may raise to prevent it.
"""

import abc
import functools
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from podctl.pods.gcp.api import backoff, retry_transient
from podctl.pods.gcp.kind import P, ReportState
from podctl.pods.gcp.pod import READY, WAITING, Resources
from podctl.pods.gcp.refusals import Refused
from podctl.pods.gcp.settings import mark_deleted
from podctl.pods.kind import PodRecovery, RecoveryRequest, Report
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.stored import Stored
from trainer.spec.errors import RequestError, WorkError

B = TypeVar("B", bound=Stored)  # a blueprint: everything needed to request an equivalent pod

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
        self._unhealthy_since: dict[int, float] = {}  # keyed by the id of the pod's first machine
        self._candidates: list[P] = []  # the pod in each zone to try; `ready_pod` fills it
        self._asked_for: list[P] = []

    @abc.abstractmethod
    def _make_blueprint(self) -> B | None:
        """Describe the current pod, or return None if too little is left of it."""

    @abc.abstractmethod
    def _delete_pod(self, report: ReportState) -> bool:
        """Delete the pod if it is still the attempt's, and return whether it is gone."""

    @abc.abstractmethod
    def _belongs_to_run(self, pod: P) -> bool: ...

    @abc.abstractmethod
    def _clear(self, pod: P, report: ReportState) -> None:
        """Release the pod's machines, or cancel its queued request."""

    @abc.abstractmethod
    def _queue(self, pod: P, report: ReportState) -> bool:
        """Request the pod. Return False if somebody else's pod has its name."""

    def _check_blueprint(self, blueprint: B) -> None:
        """Refuse a blueprint that does not suit the fallback zones."""

    def _is_requested(self, pod: P) -> bool:
        """Return whether the zone itself shows that a watcher, perhaps an earlier one, asked for the pod."""
        return self._belongs_to_run(pod)

    def _may_be_booting(self, pod: P) -> bool:
        return self._belongs_to_run(pod)

    def _poll(self, pod: P) -> Resources:
        return pod.refresh(thoroughly=True)

    @property
    def caveat(self) -> str | None:
        if self._may_replace:
            return None
        return f"podctl did not create {self._pod.name}, and replaces it only with --recreate."

    def prepare(self) -> None:
        """Save the pod's blueprint, and check the fallback zones."""
        if self._may_replace:
            blueprint = self._load_or_make_blueprint()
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
        self._looked_at = time.monotonic()
        resources = self._pod.refresh(thoroughly=True)
        if not self._has_timed_out(self._pod):
            return None
        state = "unhealthy" if resources.state == READY else resources.state
        return f"{self._pod.ref} has been {state} for {self._request.timeout:.0f} s."

    def ready_pod(self, report: Report) -> P:
        """Try each zone in turn, with one live request at a time. Raise if none provides the pod."""
        if not self._may_replace:
            if self._pod.refresh(thoroughly=True).is_lost:
                raise RequestError(
                    f"podctl did not create {self._pod.name}, and so does not replace it unasked.",
                    hint=f"`podctl watch {self._request.run} --recreate` deletes its machines, "
                    "and asks for their like.",
                )
            return self._pod
        pods = self._candidates = self._candidates or self._prepare_replacement()
        alive = [pod for pod in pods if self._is_alive_after_clearing(pod, report)]
        refusals: list[Refused] = []
        for pod in pods[pods.index(alive[0]) :] if alive else pods:
            try:
                if pod not in alive:
                    if not self._queue(pod, _report_for(pod, report)):
                        continue
                    self._asked_for.append(pod)
                if self._wait(pod, _report_for(pod, report)):
                    pod.save()
                    return pod
            except Refused as refusal:
                # After a transient error or an expired login, the request may exist and the zone may work.
                if refusal.is_transient or refusal.status == 401:
                    raise
                refusals.append(refusal)
            self._is_alive_after_clearing(pod, report)
        reasons = " ".join(refusal.message for refusal in refusals) or f"No zone has provided {pod.name} yet."
        final = [refusal for refusal in refusals if refusal.exit_status == RequestError.exit_status]
        is_final = len(final) == len(pods)
        raise (RequestError if is_final else WorkError)(reasons, hint=refusals[0].hint if refusals else None)

    def withdraw(self, report: Report, is_in_use: Callable[[Pod], bool]) -> None:
        def clear_all() -> None:
            for pod in self._candidates:
                resources = pod.refresh(thoroughly=True)
                is_ours = self._belongs_to_run(pod) and (pod in self._asked_for or self._is_requested(pod))
                if is_ours and not resources.is_empty and not is_in_use(pod):
                    self._clear(pod, _report_for(pod, report))

        retry_transient(clear_all, functools.partial(report, self._pod.name))

    def delete_pod(self, report: Report) -> bool:
        report_state = _report_for(self._pod, report)
        if is_gone := retry_transient(lambda: self._delete_pod(report_state), report_state):
            mark_deleted(self._pod.ref)
        return is_gone

    def _prepare_replacement(self) -> list[P]:
        """Load and check the blueprint, and return a candidate pod for each zone."""
        request, name = self._request, self._pod.name
        if (blueprint := self._load_or_make_blueprint()) is None:
            raise RequestError(
                f"Nothing is left of {name} to make another from.",
                hint=f"Make it with `podctl pod create`, then `podctl resume {request.run}`.",
            )
        self._check_blueprint(blueprint)
        self._blueprint = blueprint
        # Include the run's earlier zones, so that it can come back from a fallback zone.
        zones = dict.fromkeys([*request.earlier_zones, *request.fallback_zones])
        return [self._pod.named(PodRef(name, zone, self._pod.ref.project)) for zone in zones]

    def _wait(self, pod: P, report: ReportState) -> bool:
        """Return True once the pod is ready, and False if it is lost or has queued too long in this zone."""
        deadline = time.monotonic() + self._request.timeout
        for _ in backoff():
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
                    pod.record_boot()
                return True
            report(pod.condition)
            is_queued = resources.state == WAITING and self._belongs_to_run(pod)
            if is_queued and len(self._candidates) > 1 and time.monotonic() > deadline:
                self._clear(pod, report)
                break
        return False

    def _may_modify(self, pod: P) -> bool:
        return pod is self._candidates[0] or self._belongs_to_run(pod)

    def _is_alive_after_clearing(self, pod: P, report: Report) -> bool:
        if pod.refresh(thoroughly=True).is_empty or not self._may_modify(pod):
            return False
        if is_dead := self._is_dead(pod):
            self._clear(pod, _report_for(pod, report))
        return not is_dead

    def _is_dead(self, pod: P) -> bool:
        return pod.resources.is_lost or self._has_timed_out(pod)

    def _has_timed_out(self, pod: P) -> bool:
        """Return whether the pod has been unhealthy for longer than the request's timeout."""
        machine, now = next(iter(pod.machines), 0), time.monotonic()
        if not pod.resources.is_unhealthy:
            self._unhealthy_since.pop(machine, None)
            return False
        return now - self._unhealthy_since.setdefault(machine, now) >= self._request.timeout

    def _stored_blueprint(self) -> B | None:
        return self.blueprint_class.load_or_warn(self._blueprint_path)

    def _load_or_make_blueprint(self) -> B | None:
        """Return the blueprint, and store it: a watcher may be killed between deletion and the request."""
        blueprint = self._stored_blueprint() or self._make_blueprint()
        if blueprint and not self._blueprint_path.exists():
            blueprint.save(self._blueprint_path)
        return blueprint


def _report_for(pod: Pod, report: Report) -> ReportState:
    return functools.partial(report, str(pod.ref))
