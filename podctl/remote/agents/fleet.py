"""Do one thing on many workers at once, over open connections, and keep every worker's outcome."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, ParamSpec, Self, TypeVar

from podctl.pods.workers import Worker
from podctl.remote.agents.agent import Agent
from podctl.remote.commands.results import ConnectionLost
from podctl.remote.ranges import group_workers, name_workers
from trainer.spec.errors import UserError, WorkError, first_few

P = ParamSpec("P")
T = TypeVar("T")
Borrow = Callable[[Worker], Agent | None]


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
            endpoints = first_few([str(self.workers[index].endpoint) for index in indices], most=1)
            lines.append(f"{name_workers(indices)} ({endpoints}): {message}")
        return "\n".join(lines)


class Fleet:
    """Connects to a worker when it is first needed, and again after its connection was lost.

    `borrow` may supply an agent that is already running. Use it only for calls that leave no state there.
    """

    def __init__(self, workers: Sequence[Worker], borrow: Borrow = lambda _: None) -> None:
        self.workers, self._borrow = workers, borrow
        self._agents: dict[int, Agent] = {}
        self._finished: set[int] = set()  # the workers whose last action completed
        self._busy_since: dict[int, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._busy_since.clear()
        while self._agents:
            index, agent = self._agents.popitem()
            if index in self._finished:
                agent.release()
            else:
                agent.close()

    def call(self, call: Callable[P, T], /, *none: P.args, **arguments: P.kwargs) -> Outcomes[T]:
        return self.each(lambda agent: agent.call(call, *none, **arguments))

    def call_on(
        self, workers: Iterable[int], call: Callable[P, T], /, *none: P.args, **arguments: P.kwargs
    ) -> Outcomes[T]:
        return self.each(lambda agent: agent.call(call, *none, **arguments), workers)

    def call_first(self, call: Callable[P, T], /, *none: P.args, **arguments: P.kwargs) -> T:
        """Return worker 0's answer, or raise its error."""
        return self.call_on([0], call, *none, **arguments).require_all()[0]

    def each(
        self, action: Callable[[Agent], T], only: Iterable[int] | None = None, seconds: float | None = None
    ) -> Outcomes[T]:
        """A worker that takes more than `seconds` fails, and so do further calls until it has answered."""

        def act(index: int) -> T:
            if (since := self._busy_since.get(index)) is not None:
                raise WorkError(f"no answer for {time.monotonic() - since:.0f} s.")
            self._busy_since[index] = time.monotonic()
            self._finished.discard(index)
            try:
                if index not in self._agents:
                    self._agents[index] = self._borrow(self.workers[index]) or _start(self.workers[index])
                value = action(self._agents[index])
                self._finished.add(index)
                return value
            except ConnectionLost:
                self._agents.pop(index, None)
                raise
            finally:
                self._busy_since.pop(index, None)

        try:
            return fan_out(self.workers, act, only, seconds)
        except KeyboardInterrupt:
            self.close()  # Calls are under way, so these connections cannot take another.
            raise


def _start(worker: Worker) -> Agent:
    from podctl.remote.agents.client import DirectAgent  # paramiko is slow to import.

    return DirectAgent(worker)


def fan_out(
    workers: Sequence[Worker],
    action: Callable[[int], T],
    only: Iterable[int] | None,
    seconds: float | None = None,
) -> Outcomes[T]:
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

    # Use daemon threads, because a pool would make Ctrl-C wait for the slowest worker.
    indices = range(len(workers)) if only is None else list(only)
    threads = [threading.Thread(target=act, args=(index,), daemon=True) for index in indices]
    for thread in threads:
        thread.start()
    began = time.monotonic()
    for thread in threads:
        thread.join(None if seconds is None else max(began + seconds - time.monotonic(), 0))
    if bugs:
        raise bugs[0]
    done = dict(sorted(values.copy().items()))
    late = WorkError(f"no answer for {seconds or 0:.0f} s.")
    return Outcomes(
        workers, done, {index: errors.get(index, late) for index in sorted(indices) if index not in done}
    )
