"""How a launch tells the user what it is doing."""

from typing import Protocol


class Progress(Protocol):
    def say(self, line: str) -> None:
        """A fact about the whole launch."""

    def activity(self, worker: int, text: str) -> None:
        """What one worker is busy with now. Called from that worker's thread."""
