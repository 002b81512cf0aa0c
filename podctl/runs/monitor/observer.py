"""Poll one run's state over open connections or, if no worker answers, from its checkpoint folder."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeVar

from podctl.home import DamagedFile
from podctl.pods.pod import PodDeleted, PodPreempted
from podctl.pods.registry import recall_pod
from podctl.pods.workers import Worker
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet, Outcomes
from podctl.remote.keeper.client import pooled_fleet
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.protocol.state import RunnerReport
from podctl.runs.monitor.assessment import Reports, assess, verdict_in
from podctl.runs.records import presence
from podctl.runs.records.presence import Preparation
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.runner_state import NewerRunner, is_valid_state
from podctl.runs.records.snapshot import LAST_SEEN, Snapshot, WorkerStatus, final_snapshot
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.storage.record_folder import SECONDS_BETWEEN_UPLOADS

T = TypeVar("T")

SECONDS_BETWEEN_FOLDER_READS = 3
_SECONDS_OF_A_LIVE_UPLOAD = 3 * SECONDS_BETWEEN_UPLOADS
_SECONDS_TO_ANSWER = 2
_SECONDS_BETWEEN_LOOKUPS = 3  # Google Cloud limits the rate of calls.


class RunObserver:
    """Follows a run from attempt to attempt, and changes nothing. `Supervisor` also records and acts.

    A run that has ended and been archived needs no pod.
    """

    _reports: Reports  # the last reports from the pod

    def __init__(
        self,
        run: Run,
        fleet: Fleet | None = None,
        *,
        uses_keeper: bool = False,
        deadline: float | None = None,
        shared: dict[Hashable, Fleet] | None = None,
    ) -> None:
        """Workers that have not answered by `deadline` count as unreachable.

        Observers that are used one after another may share connections. The owner of `shared` closes them.
        """
        self._uses_keeper, self._deadline, self._shared = uses_keeper, deadline, shared
        self._run_folder: RunFolder | None = None
        self._fleet: Fleet | None = None
        self._is_recovered_elsewhere = False
        self.switch_to(run, fleet)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def switch_to(self, run: Run, fleet: Fleet | None = None) -> None:
        """Observe the latest attempt of `run`, over the connections of `fleet` if it is given."""
        self.disconnect()
        self.run, self._fleet, attempt = run, fleet, run.latest
        if fleet:
            fleet.workers = _without_boot_grace(fleet.workers)
        # Keep the attempt, because `run` gains its next one while these connections are still in use.
        self._attempt = attempt
        self._machines = attempt.pod_ref, tuple(attempt.machines), attempt.workers, run.is_imported(attempt)
        self._looked_up = -float("inf")
        self._lookup_error: UserError | None = None
        self._was_lost = self._has_answered = self._is_pod_unreachable = False
        self._earlier = final_snapshot(run, run.attempts[-2]) if len(run.attempts) > 1 else None
        self._seen = Snapshot.load_or_warn(run.local_folder(attempt) / LAST_SEEN)
        self._reports, self._record_time = {}, 0
        self._uploaded: tuple[float, Snapshot | None] = (-float("inf"), None)

    def update(self) -> Snapshot:
        """Return the state of the whole run. It does not count as ended while it is being recovered."""
        # Read the preparation first, since it may turn into an attempt between the two reads.
        preparation = Preparation.of(self.run.key)
        snapshot = self.update_attempt()
        if snapshot.has_ended and preparation:
            return preparation.applied_to(snapshot)
        if snapshot.is_recoverable and presence.is_stopped(self.run):
            return snapshot.ended_as("stopped", snapshot.cause)
        if snapshot.is_recoverable and (self._is_recovered_elsewhere or presence.watchers_of(self.run)):
            return Preparation(pod=snapshot.pod, state="recovering").applied_to(snapshot)
        return snapshot

    def update_attempt(self) -> Snapshot:
        with contextlib.suppress(FileNotFoundError):
            if (changed := (self.run.folder / "run.json").stat().st_mtime_ns) != self._record_time:
                if (stored := self.run.stored()) and stored.attempts != self.run.attempts:
                    self.switch_to(stored)
                self._record_time = changed
        return final_snapshot(self.run, self.run.latest) or self._look()

    def as_last_seen(self) -> Snapshot:
        """Return the state without asking the pod or the run's folder."""
        if final := final_snapshot(self.run, self.run.latest):
            return final
        unknown = assess(self.run, {}, {}, self._earlier, False)
        return _as_stalled(self._seen or unknown, unknown)

    def run_folder(self) -> RunFolder | None:
        """Return None if this machine lacks the folder or the right to read it. Raise at other faults."""
        with contextlib.suppress(RequestError, PermissionError):
            self._run_folder = self._run_folder or RunFolder.of(self.run)
        return self._run_folder

    def from_folder(self, read: Callable[[RunFolder], T]) -> T | None:
        """Return `read(folder)`, or None if the run's folder cannot be read."""
        try:
            folder = self.run_folder()
            return read(folder) if folder else None
        except NewerRunner:
            raise
        except (UserError, OSError):
            return None

    def fleet(self) -> Fleet:
        if self._fleet is None and self._shared:
            self._fleet = self._shared.get(self._machines)
        if self._fleet is None:
            if self._lookup_error and not self._may_look_up():
                raise self._lookup_error
            try:
                workers, self._lookup_error = _without_boot_grace(self._look_up()), None
            except UserError as error:
                self._lookup_error = error
                raise
            finally:
                self._looked_up = time.monotonic()
            self._fleet = pooled_fleet(workers) if self._uses_keeper else Fleet(workers)
            if self._shared is not None:
                self._shared[self._machines] = self._fleet
        return self._fleet

    def ask_workers(
        self, ask: Callable[[Agent, str], T], only: Sequence[int] | None = None, seconds: float | None = None
    ) -> Outcomes[T]:
        """Call `ask` with each worker's agent, and the attempt's folder on that worker."""
        run, attempt = self.run, self._attempt
        return self.fleet().each(
            lambda agent: ask(agent, run.remote_folder(attempt, agent.worker.index)), only, seconds
        )

    def disconnect(self) -> None:
        if self._fleet and not (self._shared and self._machines in self._shared):
            self._fleet.close()
        self._fleet = None

    def _note(self, snapshot: Snapshot) -> None:
        """Receive a live snapshot, or an end that is not recorded yet. `Supervisor` saves it."""

    def _may_look_up(self) -> bool:
        return time.monotonic() - self._looked_up > _SECONDS_BETWEEN_LOOKUPS

    def _look_up(self) -> list[Worker]:
        attempt, pod = self._attempt, recall_pod(self._attempt.pod_ref)
        if pod.is_local and self.run.is_imported(attempt):
            raise WorkError("it ran on another control node's local pod.")
        workers = pod.workers_for_run(attempt.machines, were_lost=self._was_lost)
        if len(workers) != attempt.workers:
            raise WorkError(f"{attempt.pod} is no longer the pod of {attempt.workers} that ran this.")
        return workers

    def _look(self) -> Snapshot:
        is_starting = self.run.is_being_started()
        reports, unreachable, error = self._inspect()
        if not reports and (self._may_look_up() or not self._was_lost):
            # Nobody answers, so ask the pod again where its workers are.
            self._was_lost = True
            if self._shared:
                self._shared.pop(self._machines, None)
            self.disconnect()
            if self._reports:
                reports, unreachable, error = self._inspect()
        self._is_pod_unreachable = not reports
        snapshot = assess(self.run, reports, unreachable, self._earlier, is_starting)
        if not reports:
            snapshot = self._poll_without_pod(snapshot, error)
        elif snapshot.has_ended and not any(report["state"] for report in reports.values()):
            # The disks are new, or the name now stands for other machines.
            uploaded = self.from_folder(self._as_uploaded)
            if uploaded and uploaded.has_ended:
                snapshot = uploaded
            elif known := uploaded or self._seen:
                ending = {"state", "cause", "hint", "culprit", "exit_status", "is_recoverable"}
                snapshot = known.with_changes(**snapshot.model_dump(include=ending), workers=snapshot.workers)
                snapshot.is_recoverable |= not known.has_started
        if is_live := bool(reports) and not (is_starting or snapshot.has_ended):
            self._reports, self._seen = reports, snapshot
        if is_live or snapshot.has_ended:
            self._note(snapshot)
        return snapshot

    def _inspect(self) -> tuple[Reports, dict[int, str], UserError | None]:
        """Return the reports, why each other worker gave none, and any error in finding the pod."""
        try:
            self.fleet()
        except UserError as error:
            return {}, dict.fromkeys(range(self.run.latest.workers), error.message), error
        # Once the connections are up, one frozen machine must not delay the others' reports.
        seconds: float | None = _SECONDS_TO_ANSWER if self._has_answered else None
        if self._deadline is not None:
            seconds = max(self._deadline - time.monotonic(), 0)
        outcomes = self.ask_workers(
            lambda agent, folder: agent.call(calls.inspect, attempt=folder), None, seconds
        )
        self._has_answered = bool(outcomes.values)
        for worker, report in outcomes.values.items():
            place = f"{report['path']} on worker {worker}"
            if report["state"] is not None and not is_valid_state(report["state"], place):
                fix = "Its runner writes it again." if report["alive"] else "A resume does not need it."
                DamagedFile(place, fix).warn()
                report["state"] = None
        return outcomes.values, {index: error.message for index, error in outcomes.errors.items()}, None

    def _poll_without_pod(self, unknown: Snapshot, error: UserError | None) -> Snapshot:
        is_gone = isinstance(error, PodPreempted)
        # A run that lost runners while its pod went down was preempted, whatever the verdict says.
        if is_gone and (verdict := verdict_in(self._reports)) and not verdict.get("is_lost"):
            # It had already ended, and its runners were exiting.
            gone: Reports = {index: {**report, "alive": False} for index, report in self._reports.items()}
            return assess(self.run, gone, {}, self._earlier, False)
        try:
            if is_gone or time.monotonic() - self._uploaded[0] > SECONDS_BETWEEN_FOLDER_READS:
                folder = self.run_folder()
                self._uploaded = time.monotonic(), self._as_uploaded(folder, is_gone) if folder else None
        except NewerRunner:
            raise
        except (UserError, OSError) as fault:
            # It may have finished, and then it must not be taken for preempted.
            is_gone, unknown.hint = False, getattr(fault, "message", f"{fault}.")
        uploaded = self._uploaded[1]
        if uploaded and (uploaded.has_ended or not (is_gone or uploaded.is_out_of_reach)):
            return uploaded
        known = max(
            filter(None, [uploaded, self._seen]), key=lambda seen: seen.elapsed_seconds, default=unknown
        )
        snapshot = _as_stalled(known, unknown).with_changes(hint=unknown.hint, culprit=None)
        if is_gone and error:
            snapshot = snapshot.ended_as("preempted", error.message, error.hint)
            snapshot.is_recoverable = not isinstance(error, PodDeleted)
        return snapshot

    def _as_uploaded(self, folder: RunFolder, is_pod_gone: bool = False) -> Snapshot | None:
        attempt = self.run.latest
        if final := folder.final(attempt):
            return final.with_changes(run=self.run.key)
        if not (states := folder.uploaded_states(attempt)):
            return None
        for state in states.values():
            if is_pod_gone and (verdict := state.get("verdict")) and verdict.get("is_lost"):
                state["verdict"] = None
        has_ended = any(state.get("verdict") for state in states.values())
        reports = {
            index: RunnerReport(alive=not has_ended, state=state, age=None, path=folder.place)
            for index, state in states.items()
        }
        snapshot = assess(self.run, reports, {}, self._earlier, False)
        age = time.time() - max(state["time"] for state in states.values())
        if not has_ended and age < _SECONDS_OF_A_LIVE_UPLOAD:
            snapshot.warnings += ("No worker can be reached. These figures are the last that they uploaded.",)
        elif not has_ended:
            snapshot.workers = [
                WorkerStatus(worker=index, state="unreachable") for index in range(attempt.workers)
            ]
        return snapshot


def _as_stalled(known: Snapshot, unknown: Snapshot) -> Snapshot:
    """Return a stalled snapshot with the last `known` figures, for a run whose workers do not answer."""
    return known.with_changes(state="stalled", cause=unknown.cause, workers=unknown.workers, stragglers=())


def _without_boot_grace(workers: Sequence[Worker]) -> list[Worker]:
    """A run has started on these machines, so one that does not answer is not merely still booting."""
    return [dataclasses.replace(worker, booting_until=0) for worker in workers]
