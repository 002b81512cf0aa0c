"""What the registry asks of each kind of pod."""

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
    """What a pod needs to know of the attempt that it is recovered for."""

    run: str
    run_id: str
    folder: Path  # the attempt's, on this machine
    machines: list[int]
    may_replace: bool  # even if this machine did not create it
    earlier_zones: list[str]  # the latest first
    fallback_zones: list[str]
    timeout: float  # for an unhealthy pod, and for one zone's queue


class PodRecovery:
    """For one attempt. This one can only wait for the same machines."""

    def __init__(self, find: Callable[[], Pod]) -> None:
        self._find = find

    @property
    def was_spot(self) -> bool:
        return False

    @property
    def caveat(self) -> str | None:
        """What it will not do, for whoever starts to watch."""
        return None

    def prepare(self) -> None:
        """While all is well: raise whatever would keep it from acting later."""
        self._find()

    def check_health(self) -> str | None:
        """Return why the pod cannot train although its workers answer. Raises if the login has expired."""
        return None

    @property
    def can_fail_unseen(self) -> bool:
        """Whether `check_health` may explain why a run has failed."""
        return False

    def reason_to_give_up(self) -> str | None:
        """For a pod that cannot be reached."""
        return None

    def ready_pod(self, report: Report) -> Pod:
        """The pod to go on with."""
        return self._find()

    def withdraw(self, report: Report, is_in_use: Callable[[Pod], bool]) -> None:
        """Give up whatever `ready_pod` has asked for, queued or ready, unless `is_in_use` says otherwise."""

    def delete_pod(self, report: Report) -> bool:
        """For `--on-finish delete`. Returns whether the pod is gone."""
        return False


class NotFound(Exception):
    """A kind has looked for a name, or could not. This adds to the error if no other kind has it."""

    def __init__(self, where: str = "", hint: str = "", remembered: Pod | None = None) -> None:
        """`remembered` is the pod that it had, which is gone."""
        super().__init__()
        self.where, self.hint, self.remembered = where, hint, remembered


class Closed(Exception):
    """A kind's API is off, or will not tell this account. Another kind's may do."""

    def __init__(self, error: UserError, *, is_off: bool) -> None:
        super().__init__()
        self.error, self.is_off = error, is_off


class Deletion(NamedTuple):
    """What `pod delete` would do."""

    pod: Pod
    subject: str | None  # None if the provider has nothing under its name
    cause: str | None  # why the pod is not ready, and what will stay
    carry_out: Callable[[Callable[[str], None]], None]  # reports states, and takes the pod off the list


class PodKind(abc.ABC):
    is_in_cloud = False  # whether its pods have a zone and a project

    @abc.abstractmethod
    def recall(self, pod: PodRef) -> Pod | None:
        """From what this machine has stored. Asks nobody. None if the pod is not of this kind."""

    def find(self, pod: PodRef) -> Pod | None:
        """As `recall`, but a kind with a provider also looks there, and may raise `NotFound` or `Closed`."""
        found = self.recall(PodRef(pod.name))
        if found and pod.is_in_cloud:
            raise RequestError(f"{pod.name} is not a pod in Google Cloud, so it has no zone or project.")
        return found

    def summaries(self, project: str, zone: str | None, known: Sequence[Pod]) -> list[PodSummary]:
        """What a kind in a cloud has there, with those of its pods that are `known`. May raise `Closed`."""
        return []

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        """Only a kind in a cloud is asked."""
        raise not_in_cloud(pod.name)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        raise not_in_cloud(pod.name)
