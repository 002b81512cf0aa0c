"""What the registry asks of each kind of pod."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from podctl.pods.pod import Pod, not_in_cloud
from podctl.pods.recovery import PodRecovery, RecoveryRequest
from podctl.pods.reference import PodRef
from trainer.spec.errors import RequestError

Summary = dict[str, Any]  # one entry of `pod ls --json`


class NotFound(Exception):
    """A kind has looked for a name, or could not. This adds to the error if no other kind has it."""

    def __init__(self, where: str = "", hint: str = "") -> None:
        super().__init__()
        self.where, self.hint = where, hint


class Deletion(NamedTuple):
    """What `pod delete` would do."""

    pod: Pod
    subject: str | None  # None if the provider has nothing under its name
    cause: str | None  # why the pod is not ready
    carry_out: Callable[[Callable[[str], None]], None]  # reports states, and takes the pod off the list


class PodKind(abc.ABC):
    is_in_cloud = False  # whether its pods have a zone and a project

    @abc.abstractmethod
    def recall(self, pod: PodRef) -> Pod | None:
        """From what this machine has stored. Asks nobody. None if the pod is not of this kind."""

    def find(self, pod: PodRef) -> Pod | None:
        """As `recall`, but a kind that has a provider also looks there, and may raise `NotFound`."""
        found = self.recall(PodRef(pod.name))
        if found and pod.is_in_cloud:
            raise RequestError(f"{pod.name} is not a Cloud TPU pod, so it has no zone or project.")
        return found

    def summaries(
        self, known: Sequence[Pod], zone: str | None, project: str | None, *, is_offline: bool
    ) -> list[Summary]:
        """For `pod ls`. `known` are the pods of this kind that this machine has stored."""
        return [] if zone or project else [pod.summary() for pod in known]

    def recovery(self, pod: PodRef, request: RecoveryRequest) -> PodRecovery:
        """Only a kind in a cloud is asked."""
        raise not_in_cloud(pod.name)

    def plan_deletion(self, pod: PodRef) -> Deletion:
        raise not_in_cloud(pod.name)
