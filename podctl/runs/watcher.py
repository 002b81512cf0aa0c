"""Watch one run over kept connections, and copy its logs and events to the control node."""

import dataclasses
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from podctl.pods.pod import PodPreempted
from podctl.pods.registry import find_pod, known_pod
from podctl.remote.agent_client import Agent
from podctl.remote.fleet import Fleet, Outcomes
from podctl.remote.worker.attempts import MOST_BYTES_A_READ
from podctl.runs.record import Attempt, Run
from podctl.runs.snapshot import Snapshot, assess
from trainer.spec.errors import UserError, WorkError

LOG, EVENTS = "log", "events.jsonl"
_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 45
_SECONDS_BETWEEN_LOOKUPS = 3  # Cloud TPU limits the rate of calls


def final_snapshot(run: Run, attempt: Attempt) -> Snapshot | None:
    return Snapshot.load(run.local_folder(attempt) / "final.json")


def copy_path(run: Run, attempt: Attempt, worker: int, name: str) -> Path:
    return run.local_folder(attempt) / f"worker-{worker}.{name}"


class Watcher:
    """Watches the latest attempt. Once it has ended and been archived, the pod is never needed again."""

    def __init__(self, run: Run, fleet: Fleet | None = None) -> None:
        self.run, self._attempt, self._fleet = run, run.latest, fleet and _impatient(fleet)
        self._looked_up = 0.0
        self._lookup_error: UserError | None = None
        self._earlier = final_snapshot(run, run.attempts[-2]) if len(run.attempts) > 1 else None
        self._folder = run.local_folder(run.latest)
        self._seen = Snapshot.load(self._folder / "seen.json")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()

    def snapshot(self) -> Snapshot:
        if final := final_snapshot(self.run, self._attempt):
            return final
        is_starting = self.run.is_being_started()
        preemption = None
        try:
            outcomes = self._call("inspect")
            reports, unreachable = (
                outcomes.values,
                {index: error.message for index, error in outcomes.errors.items()},
            )
        except UserError as error:
            reports, unreachable = {}, dict.fromkeys(range(self._attempt.workers), error.message)
            preemption = error if isinstance(error, PodPreempted) else None
        snapshot = assess(self.run, reports, unreachable, self._earlier, is_starting)
        if not reports:
            if self._may_look_up():
                self._disconnect()  # Next time, ask the pod again where its workers are.
            unknown = snapshot.model_dump(include={"state", "cause"}) | {"workers": snapshot.workers}
            if preemption:
                unknown |= {
                    "state": "preempted",
                    "cause": preemption.message,
                    "hint": preemption.hint,
                    "exit_status": 1,
                }
            snapshot = (self._seen or snapshot).model_copy(update=unknown)
            if not preemption:
                return snapshot
        if snapshot.has_ended:
            snapshot.save(self._folder / "final.json")
        elif snapshot != self._seen and not is_starting:
            self._seen = snapshot
            snapshot.save(self._folder / "seen.json")
        return snapshot

    def stop(self, seconds: float) -> Snapshot:
        """Have the run save and end, kill it after `seconds`, and return once it is gone."""
        while self.run.is_being_started():
            time.sleep(_POLL_SECONDS)
        asked = self._call("request_stop", seconds=seconds)
        if not asked.values:  # One is enough: it tells the others.
            asked.require_all()
        deadline = time.monotonic() + seconds + _SECONDS_TO_DIE
        while not (snapshot := self.snapshot()).has_ended:
            if time.monotonic() > deadline:
                raise WorkError(
                    f"{self.run.name} has not ended.", hint=f"See `podctl status {self.run.name}`."
                )
            time.sleep(_POLL_SECONDS)
        return snapshot

    def abandon(self, last: Snapshot) -> None:
        """Close the record of an attempt whose pod is gone."""
        ending = {"state": "failed", "cause": "Its pod could not be reached.", "exit_status": 1}
        last.model_copy(update=ending).save(self._folder / "final.json")

    def refresh(self, snapshot: Snapshot, name: str, workers: Iterable[int]) -> str | None:
        """Bring the copies of one file up to date, or of all once the run has ended. Returns any problem."""
        return self.archive(snapshot) if snapshot.has_ended else self._copy(name, workers)

    def archive(self, final: Snapshot) -> str | None:
        marker = self._folder / "archived"
        if marker.exists():
            return None
        problems = [
            self._copy(LOG, range(self._attempt.workers)),
            self._copy(EVENTS, [furthest_worker(final)]),
        ]
        if not any(problems):
            marker.touch()
        return next(filter(None, problems), None)

    def _copy(self, name: str, workers: Iterable[int]) -> str | None:
        def copy(agent: Agent) -> None:
            index = agent.worker.index
            remote = self.run.remote_folder(self._attempt, index)
            path = copy_path(self.run, self._attempt, index, name)
            # Written at its offset and not appended, so that two commands can copy at once.
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(0, os.SEEK_END)
                while (
                    file.write(agent.call("read", attempt=remote, name=name, offset=file.tell()))
                    == MOST_BYTES_A_READ
                ):
                    pass

        self._folder.mkdir(exist_ok=True)
        try:
            return self._connected().each(copy, workers).describe_errors() or None
        except UserError as error:
            return error.message

    def _call(self, call: str, **arguments: Any) -> Outcomes[Any]:
        return self._connected().each(
            lambda agent: agent.call(
                call, attempt=self.run.remote_folder(self._attempt, agent.worker.index), **arguments
            )
        )

    def _connected(self) -> Fleet:
        if self._fleet is None:
            if self._lookup_error and not self._may_look_up():
                raise self._lookup_error
            try:
                self._fleet, self._lookup_error = _impatient(self._look_up()), None
            except UserError as error:
                self._lookup_error = error
                raise
            finally:
                self._looked_up = time.monotonic()
        return self._fleet

    def _may_look_up(self) -> bool:
        return time.monotonic() - self._looked_up > _SECONDS_BETWEEN_LOOKUPS

    def _look_up(self) -> Fleet:
        attempt = self._attempt
        pod = find_pod(attempt.pod, attempt.zone, attempt.project) if attempt.zone else known_pod(attempt.pod)
        if attempt.machines and pod.machines != attempt.machines:
            hint = f"If {pod.name} has not been made again, `podctl pod create` does that."
            raise PodPreempted(f"The machines of {pod.name} that ran it no longer exist.", hint=hint)
        workers = pod.workers()
        if len(workers) != attempt.workers:
            raise WorkError(f"{pod.name} is no longer the pod of {attempt.workers} that ran this.")
        return Fleet(workers)

    def _disconnect(self) -> None:
        if self._fleet:
            self._fleet.close()
        self._fleet = None


def _impatient(fleet: Fleet) -> Fleet:
    """A run has started on these machines, so one that does not answer is not merely still booting."""
    fleet.workers = [dataclasses.replace(worker, booting_until=0) for worker in fleet.workers]
    return fleet


def furthest_worker(snapshot: Snapshot) -> int:
    """Every worker reports the same metrics, so one copy does: the longest."""
    return max(snapshot.workers, key=lambda worker: (worker.state != "unreachable", worker.step)).worker
