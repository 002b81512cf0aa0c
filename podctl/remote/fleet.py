"""Do one thing on many workers at once, over kept connections, and keep every worker's outcome."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from podctl.pods.pod import Worker
from podctl.remote.agent_client import Agent, ConnectionLost
from podctl.remote.ranges import group_workers, name_workers
from trainer.spec.errors import UserError, WorkError

T = TypeVar("T")


@dataclass(frozen=True)
class Outcomes(Generic[T]):
    workers: Sequence[Worker]
    values: Mapping[int, T]
    errors: Mapping[int, UserError]

    def require_all(self) -> Mapping[int, T]:
        if self.errors:
            raise WorkError(self.describe_errors(), hint=next(iter(self.errors.values())).hint)
        return self.values

    def describe_errors(self) -> str:
        by_message = group_workers({index: error.message for index, error in self.errors.items()})
        lines = []
        for message, indices in by_message.items():
            more = ", …" if len(indices) > 1 else ""
            lines.append(f"{name_workers(indices)} ({self.workers[indices[0]].endpoint}{more}): {message}")
        return "\n".join(lines)


class Fleet:
    """Connects to a worker when it is first needed, and again after its connection was lost."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._agents: dict[int, Agent] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._agents:
            self._agents.popitem()[1].close()

    def call(self, call: str, /, only: Iterable[int] | None = None, **arguments: Any) -> Outcomes[Any]:
        return self.each(lambda agent: agent.call(call, **arguments), only)

    def each(self, action: Callable[[Agent], T], only: Iterable[int] | None = None) -> Outcomes[T]:
        def act(index: int) -> T:
            try:
                if index not in self._agents:
                    self._agents[index] = Agent(self.workers[index])
                return action(self._agents[index])
            except ConnectionLost:
                self._agents.pop(index, None)
                raise

        try:
            return fan_out(self.workers, act, only)
        except KeyboardInterrupt:
            self.close()  # Calls are under way, so these connections cannot take another.
            raise


def fan_out(workers: Sequence[Worker], action: Callable[[int], T], only: Iterable[int] | None) -> Outcomes[T]:
    values: dict[int, T] = {}
    errors: dict[int, UserError] = {}
    bugs: list[Exception] = []

    def act(index: int) -> None:
        try:
            values[index] = action(index)
        except UserError as error:
            errors[index] = error
        except Exception as bug:
            bugs.append(bug)

    # Daemon threads and not a pool, which would make Ctrl-C wait for the slowest worker.
    indices = range(len(workers)) if only is None else only
    threads = [threading.Thread(target=act, args=(index,), daemon=True) for index in indices]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if bugs:
        raise bugs[0]
    return Outcomes(workers, dict(sorted(values.items())), dict(sorted(errors.items())))
