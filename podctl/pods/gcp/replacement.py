"""Get a run a live pod again: clear away the dead one, and ask for its like, in one zone after another."""

import abc
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic

from podctl.pods.gcp.kind import P
from podctl.pods.gcp.pod import GooglePod
from podctl.pods.gcp.refusals import Refused
from podctl.pods.recovery import Report
from trainer.spec.errors import RequestError, WorkError


class HealthTimeout:
    """How long a pod may be neither well nor dead."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._since: dict[int, float] = {}  # by its first machine

    def has_expired(self, pod: GooglePod[Any]) -> bool:
        machine = next(iter(pod.machines), 0)
        if not pod.resources.is_unhealthy:
            self._since.pop(machine, None)
            return False
        return time.monotonic() - self._since.setdefault(machine, time.monotonic()) >= self.seconds


class Replacement(abc.ABC, Generic[P]):
    """It goes by what the zones hold and not by memory, so it can be killed and started at any moment.

    In the first zone, where the run was, the pod's name is proof enough. In the others only the run's id is.
    A `report` may raise, and comes before each change.
    """

    def __init__(self, pods: Sequence[P], run_id: str, timeout: HealthTimeout) -> None:
        """There is one of `pods` for each zone."""
        self._pods, self._run_id, self._timeout = pods, run_id, timeout
        self._asked_for: list[P] = []

    def withdraw(self, report: Report, is_in_use: Callable[[P], bool]) -> None:
        """Give up what was asked for on the run's behalf, whether it is still queued or has come."""
        for pod in self._pods:
            resources = pod.refresh(thoroughly=True)
            is_ours = self._is_for_the_run(pod) and (pod in self._asked_for or self._is_requested(pod))
            if is_ours and not resources.is_empty and not is_in_use(pod):
                self._clear(pod, report)

    def _is_requested(self, pod: P) -> bool:
        """Whether the zone itself shows that a watcher, perhaps an earlier one, asked for the pod."""
        return self._is_for_the_run(pod)

    @abc.abstractmethod
    def _is_for_the_run(self, pod: P) -> bool: ...

    @abc.abstractmethod
    def _clear(self, pod: P, report: Report) -> None:
        """Give up its machines, or its place in the queue."""

    @abc.abstractmethod
    def _queue(self, pod: P, report: Report) -> bool:
        """False if somebody else has the name."""

    @abc.abstractmethod
    def _wait(self, pod: P, report: Report) -> bool:
        """False if it dies, or has had its turn."""

    def ready_pod(self, report: Report) -> P:
        """Raises `WorkError` once every zone has had its turn. There is never more than one live request."""
        alive = [pod for pod in self._pods if self._is_alive_after_clearing(pod, report)]
        turns = self._pods[self._pods.index(alive[0]) :] if alive else self._pods
        refusals: list[Refused] = []
        for pod in turns:
            try:
                if pod not in alive:
                    if not self._queue(pod, report):
                        continue
                    self._asked_for.append(pod)
                if self._wait(pod, report):
                    return pod
            except Refused as refusal:
                # The request may have got through, and neither fault says anything about the zone.
                if refusal.is_passing or refusal.status == 401:
                    raise
                refusals.append(refusal)
            self._is_alive_after_clearing(pod, report)
        reasons = " ".join(refusal.message for refusal in refusals) or f"No zone has provided {pod.name} yet."
        is_final = sum(each.exit_status == RequestError.exit_status for each in refusals) == len(self._pods)
        raise (RequestError if is_final else WorkError)(reasons, hint=refusals[0].hint if refusals else None)

    def _is_alive_after_clearing(self, pod: P, report: Report) -> bool:
        if pod.refresh(thoroughly=True).is_empty or not (pod is self._pods[0] or self._is_for_the_run(pod)):
            return False
        if is_dead := self._is_dead(pod):
            self._clear(pod, report)
        return not is_dead

    def _is_dead(self, pod: P) -> bool:
        return pod.resources.is_lost or self._timeout.has_expired(pod)
