"""The interfaces through which a launch or an operation reports its progress."""

from collections.abc import Mapping
from typing import Protocol

from podctl.pods.pod import Pod

READY = "ready"  # a worker's last activity


class Progress(Protocol):
    def say(self, line: str) -> None:
        """Print a line about the whole launch."""

    def waiting(self, subject: str, state: str) -> None:
        """Show the state of something that the launch is waiting for."""

    def activity(self, worker: int, text: str) -> None:
        """Show what one worker is doing now. This is called from that worker's thread."""


class OperationProgress(Progress, Protocol):
    def advance(self, progress: Mapping[str, int]) -> None:
        """Show how much is done. `progress` has `bytes` and `total_bytes`, and may have `documents`."""


def wait_for_pod(pod: Pod, progress: Progress) -> None:
    pod.wait_until_ready(lambda state: progress.waiting(str(pod.ref), state))
