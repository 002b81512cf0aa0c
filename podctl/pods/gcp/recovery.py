"""What a supervisor can do about the pod of one attempt, in either of Google's APIs."""

import abc
import functools
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from podctl.pods.gcp.api import patiently
from podctl.pods.gcp.kind import P
from podctl.pods.gcp.pod import READY
from podctl.pods.gcp.replacement import HealthTimeout, Replacement
from podctl.pods.gcp.settings import mark_deleted
from podctl.pods.pod import Pod
from podctl.pods.recovery import PodRecovery, RecoveryRequest, Report
from podctl.pods.reference import PodRef
from podctl.stored import Stored
from trainer.spec.errors import RequestError

B = TypeVar("B", bound=Stored)  # all that it takes to ask for a pod like one that there was

_POLL_SECONDS = 3


class GoogleRecovery(PodRecovery, abc.ABC, Generic[P, B]):
    blueprint_class: type[B]

    def __init__(self, pod: P, request: RecoveryRequest) -> None:
        super().__init__(lambda: pod)
        self._pod, self._request, self._timeout = pod, request, HealthTimeout(request.timeout)
        self._may_replace = request.may_replace or pod.is_ours
        self._blueprint_path = request.folder / "blueprint.json"
        self._looked_at = -float("inf")
        self._replacement: Replacement[P] | None = None

    @abc.abstractmethod
    def _draw_blueprint(self) -> B | None:
        """None if nothing is left to go by."""

    @abc.abstractmethod
    def _check_zone(self, zone: str) -> None: ...

    @abc.abstractmethod
    def _new_replacement(self, blueprint: B, pods: Sequence[P]) -> Replacement[P]: ...

    @abc.abstractmethod
    def _delete_pod(self, report: Callable[[str], None]) -> bool:
        """Returns whether the pod is gone."""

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
            self._blueprint()
            for zone in self._request.fallback_zones:
                self._check_zone(zone)

    def check_health(self) -> str | None:
        self._pod.refresh()
        return None

    def reason_to_give_up(self) -> str | None:
        if not self._may_replace or time.monotonic() - self._looked_at < _POLL_SECONDS:
            return None
        self._looked_at, resources = time.monotonic(), self._pod.refresh(thoroughly=True)
        if not self._timeout.has_expired(self._pod):
            return None
        state = "unhealthy" if resources.state == READY else resources.state
        return f"{self._pod.ref} has been {state} for {self._timeout.seconds:.0f} s."

    def ready_pod(self, report: Report) -> P:
        if not self._may_replace:
            return self._pod_as_it_is()
        request, name = self._request, self._pod.name
        if self._replacement is None:
            if (blueprint := self._blueprint()) is None:
                raise RequestError(
                    f"Nothing is left of {name} to make another from.",
                    hint=f"Make it with `podctl pod create`, then `podctl resume {request.run}`.",
                )
            # Where it has been before counts too, so that it can come back from a fallback zone.
            zones = dict.fromkeys([*request.earlier_zones, *request.fallback_zones])
            pods = [self._pod.named(PodRef(name, zone, self._pod.ref.project)) for zone in zones]
            self._replacement = self._new_replacement(blueprint, pods)
        pod = self._replacement.ready_pod(report)
        pod.save()
        return pod

    def withdraw(self, report: Report, is_in_use: Callable[[Pod], bool]) -> None:
        if replacement := self._replacement:
            patiently(
                lambda: replacement.withdraw(report, is_in_use), functools.partial(report, self._pod.name)
            )

    def delete_pod(self, report: Report) -> bool:
        tell = functools.partial(report, str(self._pod.ref))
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

    def _kept_blueprint(self) -> B | None:
        return self.blueprint_class.load_or_warn(self._blueprint_path)

    def _blueprint(self) -> B | None:
        """It is kept, because a watcher may be killed between deleting a pod and asking for the next."""
        blueprint = self._kept_blueprint() or self._draw_blueprint()
        if blueprint and not self._blueprint_path.exists():
            blueprint.save(self._blueprint_path)
        return blueprint
