"""What a caller sees of a worker's agent. Apart from `agent_client`, whose SSH library is slow to import."""

import abc
from collections.abc import Callable
from typing import Any

from podctl.pods.pod import Worker

Report = Callable[[str], None]


class Agent(abc.ABC):
    """Takes one call at a time."""

    worker: Worker

    @abc.abstractmethod
    def call(
        self, call: str, /, payload: bytes | None = None, report: Report | None = None, **arguments: Any
    ) -> Any: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the agent, which then clears away whatever it had begun."""

    def release(self) -> None:
        """Instead of `close`, when it has nothing under way."""
        self.close()
