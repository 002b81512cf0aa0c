"""What the registry asks of each kind of pod."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from podctl.pods.pod import Pod, not_in_cloud
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef
from podctl.pods.summary import PodSummary
from trainer.spec.errors import RequestError, UserError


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
