"""What a caller sees of a worker's agent. Apart from `client`, whose SSH library is slow to import."""

import abc
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from podctl.pods.workers import Worker
from podctl.remote.worker.protocol.calls import Report

P = ParamSpec("P")
R = TypeVar("R")


class Agent(abc.ABC):
    """Takes one call at a time."""

    worker: Worker

    def call(self, call: Callable[P, R], /, *none: P.args, **arguments: P.kwargs) -> R:
        """`call` is one of `worker.protocol.calls`, which take only keywords."""
        return self.send(call.__name__, **cast(Any, arguments))

    @abc.abstractmethod
    def send(
        self, call: str, /, payload: bytes | None = None, report: Report | None = None, **arguments: Any
    ) -> Any:
        """The transport under `call`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the agent, which then clears away whatever it had begun."""

    def release(self) -> None:
        """Instead of `close`, when it has nothing under way."""
        self.close()
