"""Kept connections to the machines of one attempt, which are looked for again when all are lost."""

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from podctl.home import DamagedFile
from podctl.pods.registry import recall_pod
from podctl.pods.workers import Worker
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet, Outcomes
from podctl.remote.keeper.client import kept_fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.state import RunnerReport
from podctl.runs.records.record import Run
from podctl.runs.records.runner_state import is_valid_state
from trainer.spec.errors import UserError, WorkError

T = TypeVar("T")

_SECONDS_TO_ANSWER = 2
_SECONDS_BETWEEN_LOOKUPS = 3  # Google Cloud limits the rate of calls


class SharedFleets:
    """So that the runs of one pod are looked at, one after another, over the same connections."""

    def __init__(self) -> None:
        self.by_machines: dict[Hashable, Fleet] = {}

    def close(self) -> None:
        while self.by_machines:
            self.by_machines.popitem()[1].close()


class AttemptConnections:
    def __init__(
        self,
        run: Run,
        fleet: Fleet | None = None,
        *,
        uses_keeper: bool = False,
        deadline: float | None = None,
        shared: SharedFleets | None = None,
    ) -> None:
        self._deadline, self._shared, attempt = deadline, shared, run.latest
        self._machines = attempt.pod_ref, tuple(attempt.machines), attempt.workers, run.is_imported(attempt)
        self._fleet_of = kept_fleet if uses_keeper else Fleet
        self._run, self._attempt, self._fleet = run, run.latest, fleet
        if fleet:
            fleet.workers = _without_boot_grace(fleet.workers)
        self._looked_up = -float("inf")
        self._lookup_error: UserError | None = None
        self._was_lost = self._has_answered = False

    def fleet(self) -> Fleet:
        if self._fleet is None and self._shared:
            self._fleet = self._shared.by_machines.get(self._machines)
        if self._fleet is None:
            if self._lookup_error and not self._may_look_up():
                raise self._lookup_error
            try:
                self._fleet, self._lookup_error = self._fleet_of(_without_boot_grace(self._look_up())), None
            except UserError as error:
                self._lookup_error = error
                raise
            finally:
                self._looked_up = time.monotonic()
            if self._shared:
                self._shared.by_machines[self._machines] = self._fleet
        return self._fleet

    def inspect(self) -> Outcomes[RunnerReport]:
        """Once the connections are up, one frozen machine does not hold up the news of the others."""
        within: float | None = _SECONDS_TO_ANSWER if self._has_answered else None
        if self._deadline is not None:
            self.fleet()
            within = max(self._deadline - time.monotonic(), 0)
        outcomes = self._each(lambda agent, folder: agent.call(calls.inspect, attempt=folder), within)
        self._has_answered = bool(outcomes.values)
        for worker, report in outcomes.values.items():
            if report["state"] is not None and not is_valid_state(report["state"]):
                fix = "Its runner writes it again." if report["alive"] else "A resume does not need it."
                DamagedFile(f"{report['path']} on worker {worker}", fix).warn()
                report["state"] = None
        return outcomes

    def request_stop(self, seconds: float) -> Outcomes[None]:
        return self._each(
            lambda agent, folder: agent.call(calls.request_stop, attempt=folder, seconds=seconds)
        )

    def evict(self) -> None:
        self._each(lambda agent, folder: agent.call(calls.evict, attempt=folder))

    def reconnect(self) -> bool:
        """Nobody answers, so ask the pod again where its workers are. Returns whether that is worth a try."""
        is_due = self._may_look_up() or not self._was_lost
        self._was_lost = True
        if is_due:
            if self._shared:
                self._shared.by_machines.pop(self._machines, None)
            self.close()
        return is_due

    def close(self) -> None:
        if self._fleet and not (self._shared and self._machines in self._shared.by_machines):
            self._fleet.close()
        self._fleet = None

    def _may_look_up(self) -> bool:
        return time.monotonic() - self._looked_up > _SECONDS_BETWEEN_LOOKUPS

    def _each(self, ask: Callable[[Agent, str], T], seconds: float | None = None) -> Outcomes[T]:
        """`ask` also gets the attempt's folder on that worker."""
        run, attempt = self._run, self._attempt
        return self.fleet().each(
            lambda agent: ask(agent, run.remote_folder(attempt, agent.worker.index)), seconds=seconds
        )

    def _look_up(self) -> list[Worker]:
        attempt, pod = self._attempt, recall_pod(self._attempt.pod_ref)
        if pod.is_local and self._run.is_imported(attempt):
            raise WorkError("it ran on another control node's local pod.")
        workers = pod.workers_of(attempt.machines, were_lost=self._was_lost)
        if len(workers) != attempt.workers:
            raise WorkError(f"{attempt.pod} is no longer the pod of {attempt.workers} that ran this.")
        return workers


def _without_boot_grace(workers: Sequence[Worker]) -> list[Worker]:
    """A run has started on these machines, so one that does not answer is not merely still booting."""
    return [dataclasses.replace(worker, booting_until=0) for worker in workers]
