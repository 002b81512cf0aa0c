"""How a launch tells the user what it is doing."""

from typing import Protocol


class Progress(Protocol):
    def say(self, line: str) -> None:
        """A fact about the whole launch."""

    def waiting(self, subject: str, state: str) -> None:
        """The state of something that the launch can only wait for."""

    def activity(self, worker: int, text: str) -> None:
        """What one worker is busy with now. Called from that worker's thread."""
