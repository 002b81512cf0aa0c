"""How a launch tells the user what it is doing."""

from collections.abc import Mapping
from typing import Protocol

from podctl.pods.pod import Pod

READY = "ready"  # a worker's last activity


class Progress(Protocol):
    def say(self, line: str) -> None:
        """A fact about the whole launch."""

    def waiting(self, subject: str, state: str) -> None:
        """The state of something that the launch can only wait for."""

    def activity(self, worker: int, text: str) -> None:
        """What one worker is busy with now. Called from that worker's thread."""


class OperationProgress(Progress, Protocol):
    def advance(self, progress: Mapping[str, int]) -> None:
        """`bytes` of `total_bytes`, and maybe `documents`."""


def wait_for_pod(pod: Pod, progress: Progress) -> None:
    pod.wait_until_ready(lambda state: progress.waiting(str(pod.ref), state))
