"""The interfaces through which the registry finds, lists, recovers and deletes each kind of pod."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from podctl.pods.pod import Pod, PodSummary, not_in_cloud
from podctl.pods.reference import PodRef
from trainer.spec.errors import RequestError, UserError

Report = Callable[[str, str], None]  # takes a subject and its state, and may raise


@dataclass(frozen=True)
class RecoveryRequest:
    """What a pod's recovery needs to know about the attempt that was running on it."""

    run: str
    run_id: str
    folder: Path  # the attempt's folder on this machine
    machines: list[int]
    may_replace: bool  # whether to replace even a pod that this machine did not create
    earlier_zones: list[str]  # where the run has been, latest first
    fallback_zones: list[str]
    timeout: float  # seconds to wait for an unhealthy pod, or in one zone's queue


class PodRecovery:
    """The recovery of one attempt's pod. This base class can only wait for the same machines to return."""

    def __init__(self, find: Callable[[], Pod]) -> None:
        self._find = find

    @property
    def was_spot(self) -> bool:
        return False

    @property
    def caveat(self) -> str | None:
        """Return a warning about what this recovery will not do, shown when a watcher starts."""
        return None

    def prepare(self) -> None:
        """Check, while the pod is still healthy, for any error that would prevent a recovery later."""
        self._find()

    def check_health(self) -> str | None:
        """Return why the pod cannot train although its workers answer. Raise if the login has expired."""
        return None

    @property
    def checks_health(self) -> bool:
        """Return whether `check_health` may explain why a run has failed."""
        return False

    def reason_to_give_up(self) -> str | None:
        """Return why podctl should stop waiting for an unreachable pod, or None to keep waiting."""
        return None

    def ready_pod(self, report: Report) -> Pod:
        """Return the pod on which to resume the run."""
        return self._find()

    def withdraw(self, report: Report, is_in_use: Callable[[Pod], bool]) -> None:
        """Cancel or delete the pods that `ready_pod` requested, except those that are in use."""

    def delete_pod(self, report: Report) -> bool:
        """Delete the pod for `--on-finish delete`, and return whether it is gone."""
        return False


@dataclass(eq=False)
class PodNotFound(Exception):
    """One kind has no pod of the name. `where` and `hint` go into the error if no other kind has one."""

    where: str = ""
    hint: str = ""
    remembered: Pod | None = None  # the stored pod of this name, which no longer exists


@dataclass(eq=False)
class ApiUnavailable(Exception):
    """One kind's API is disabled, or denies this account. Another kind's API may still work."""

    error: UserError
    is_off: bool


class Deletion(NamedTuple):
    """What `pod delete` would do."""

    pod: Pod
    subject: str | None  # None if the provider has nothing under its name
    cause: str | None  # why the pod is not ready, and what will outlive it
    carry_out: Callable[[Callable[[str], None]], None]  # reports progress, and removes the pod from the list


class PodKind(abc.ABC):
    is_in_cloud = False  # whether its pods have a zone and a project

    @abc.abstractmethod
    def recall(self, pod: PodRef) -> Pod | None:
        """Build the pod from stored settings, with no network call. Return None if it is of another kind."""

    def find(self, pod: PodRef) -> Pod | None:
        """Like `recall`, but a cloud kind also calls its API, and may raise this module's exceptions."""
        recalled = self.recall(PodRef(pod.name))
        if recalled and pod.is_in_cloud:
            raise RequestError(f"{pod.name} is not a pod in Google Cloud, so it has no zone or project.")
        return recalled

    def summaries(self, project: str, zone: str | None, known: Sequence[Pod]) -> list[PodSummary]:
        """List a cloud kind's pods in the project, including the `known` ones. May raise `ApiUnavailable`."""
        return []

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        raise not_in_cloud(pod.name)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        raise not_in_cloud(pod.name)
