"""The interface of a worker's agent. It is not in `client`, whose SSH library is slow to import."""

import abc
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from podctl.pods.workers import Worker
from podctl.remote.worker.protocol.calls import Report

P = ParamSpec("P")
R = TypeVar("R")


class Agent(abc.ABC):
    """An agent handles one call at a time."""

    worker: Worker

    def call(self, call: Callable[P, R], /, *none: P.args, **arguments: P.kwargs) -> R:
        """`call` is one of `worker.protocol.calls`, which take only keywords."""
        return self.send(call.__name__, **cast(Any, arguments))

    @abc.abstractmethod
    def send(
        self, call: str, /, payload: bytes | None = None, report: Report | None = None, **arguments: Any
    ) -> Any:
        """Send a call by its name, and return its result."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the agent, which then cleans up any unfinished work."""

    def release(self) -> None:
        """Call this instead of `close` if the agent is idle, so that it may be reused."""
        self.close()
