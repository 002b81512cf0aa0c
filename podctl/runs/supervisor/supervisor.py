"""Supervise one run: record its state, copy its logs and events to this machine, and stop it."""

import contextlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from podctl.notices import notify
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Outcomes
from podctl.remote.worker.protocol import calls
from podctl.runs.monitor.observer import SECONDS_BETWEEN_FOLDER_READS, RunObserver
from podctl.runs.records import presence
from podctl.runs.records.record import EVENTS, LOG, Attempt, Run, copy_of, is_archived
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.snapshot import Snapshot, final_snapshot, furthest_worker
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.importing import adopt
from podctl.runs.supervisor.lease import seems_held
from trainer.spec.errors import UserError, WorkError

if TYPE_CHECKING:
    from podctl.runs.monitor.metrics import Metrics

_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 90  # and to upload the last of the logs
_SECONDS_FROZEN_AT_A_STOP = 5
_SECONDS_BETWEEN_NOTES = 5
_OFFSET_BYTES = 8


class Supervisor(RunObserver):
    _milestone: tuple[object, ...] = ()  # the key fields of the last saved snapshot
    _noted_at = _caught_up_at = -float("inf")
    _copied_before = 0  # The attempts before this number have been copied from the run's folder, if possible.

    def update_attempt(self) -> Snapshot:
        snapshot = super().update_attempt()
        may_be_resumed = snapshot.is_recoverable or snapshot.state == "preempted" or self._is_pod_unreachable
        if may_be_resumed and time.monotonic() - self._caught_up_at > SECONDS_BETWEEN_FOLDER_READS:
            self._caught_up_at = time.monotonic()
            if self.catch_up():
                return self.update_attempt()
        return snapshot

    def catch_up(self) -> bool:
        """Learn what other machines have done, and return whether they have added an attempt."""
        return bool(self.from_folder(self._catch_up))

    def copy_files(self, name: str, workers: Iterable[int]) -> str | None:
        """Update the copies of one file, or of all once the attempt has ended. Return any problem."""
        run = self.run
        if self._copied_before != run.latest.number:
            self._copied_before = run.latest.number
            for attempt in run.attempts[:-1]:
                self._archive_earlier(attempt)
        if final := final_snapshot(run, run.latest):
            return self.archive(final)
        return self._copy(name, [worker for worker in workers if worker < run.latest.workers])

    def archive(self, final: Snapshot) -> str | None:
        """Copy the logs and events of the latest attempt, which has ended. Return any problem."""
        run = self.run
        if is_archived(copies := run.local_folder(run.latest)) or not final.workers:
            return None
        problems = [self._copy(LOG, range(run.latest.workers)), self._copy(EVENTS, [furthest_worker(final)])]
        if not any(problems):
            with recording.unless_disk_is_full():
                recording.mark_archived(copies)
        return next(filter(None, problems), None)

    def metrics(self, snapshot: Snapshot) -> "Metrics":
        from podctl.runs.monitor.metrics import Metrics

        problem = self.copy_files(EVENTS, [furthest_worker(snapshot)])
        metrics = Metrics(self, snapshot)
        if problem:
            notify(f"These metrics may be incomplete: {problem}")
        return metrics

    def stop(self, seconds: float) -> Snapshot:
        """Have the run save and end, kill it after `seconds`, and return once it is gone."""
        self.mark_stopped()
        asked, deadline = None, time.monotonic() + seconds + _SECONDS_TO_DIE
        while not (snapshot := self.update()).has_ended:
            attempt = self.run.latest
            if attempt != asked and not (self.run.is_being_started() or final_snapshot(self.run, attempt)):
                asked, outcomes = attempt, self.request_stop(seconds)
                if not outcomes.values:  # One is enough: it tells the others.
                    outcomes.require_all()
            if time.monotonic() > deadline:
                raise WorkError(f"{self.run.key} has not ended.", hint=f"See `podctl status {self.run.key}`.")
            if time.monotonic() > deadline - _SECONDS_TO_DIE:
                self.evict_if_frozen_for(_SECONDS_FROZEN_AT_A_STOP)
            time.sleep(_POLL_SECONDS)
        return snapshot

    def request_stop(self, seconds: float) -> Outcomes[None]:
        return self.ask_workers(
            lambda agent, folder: agent.call(calls.request_stop, attempt=folder, seconds=seconds)
        )

    def mark_stopped(self) -> None:
        """Keep every watcher, here or elsewhere, from bringing the run back."""
        with recording.unless_disk_is_full():
            recording.mark_stopped(self.run)
        self.from_folder(lambda folder: recording.upload_stop(folder, self.run))

    def evict_frozen_runners(self) -> None:
        """A frozen runner keeps its worker busy, and only its death lets the attempt end."""
        with contextlib.suppress(UserError):
            self.ask_workers(lambda agent, folder: agent.call(calls.evict, attempt=folder))

    def evict_if_frozen_for(self, seconds: float) -> None:
        """Evict runners if the last reports show one frozen for `seconds`. Each report is used only once."""
        if any((report["age"] or 0) > seconds for report in self._reports.values()):
            self._reports = {}
            self.evict_frozen_runners()

    def close_as_preempted(self, last: Snapshot, cause: str | None) -> Snapshot:
        self._note(final := last.ended_as("preempted", cause).with_changes(is_recoverable=True))
        return final

    def abandon(self, last: Snapshot) -> None:
        """Close the record of an attempt whose pod is gone, unless it has ended."""
        if not last.has_ended:
            self._note(last.ended_as("failed", "Its pod could not be reached."))

    def _note(self, snapshot: Snapshot) -> None:
        milestone = (self.run.latest.number, snapshot.state, snapshot.checkpoint_step, snapshot.restarts)
        with recording.unless_disk_is_full():
            if snapshot.has_ended:
                recording.save_final(self.run, self.run.latest, snapshot)
            elif milestone != self._milestone or time.monotonic() - self._noted_at > _SECONDS_BETWEEN_NOTES:
                self._milestone, self._noted_at = milestone, time.monotonic()
                recording.save_last_seen(self.run, snapshot)

    def _catch_up(self, folder: RunFolder) -> bool:
        self._is_recovered_elsewhere = seems_held(folder)
        if (stopped := folder.stopped_attempt()) and presence.is_stopped(self.run, stopped):
            recording.mark_stopped(self.run)
        stored = folder.record()
        if stored and stored.id == self.run.id and len(stored.attempts) > len(self.run.attempts):
            self.switch_to(adopt(stored, folder))
            return True
        return False

    def _archive_earlier(self, attempt: Attempt) -> None:
        def copy_all(folder: RunFolder) -> None:
            for name in (LOG, EVENTS):
                _copy_from_folder(self.run, attempt, folder, name, range(attempt.workers))
            recording.mark_archived(copies)

        if not is_archived(copies := self.run.local_folder(attempt)):
            self.from_folder(copy_all)

    def _copy(self, name: str, workers: Iterable[int]) -> str | None:
        """Copy from the workers, and for those that fail, from the run's folder."""
        run, missed = self.run, list(workers)

        def from_worker(agent: Agent, remote: str) -> None:
            file = copy_of(run, run.latest, agent.worker.index, name)
            offset = file.end()
            while (
                len(reply := agent.call(calls.read, attempt=remote, name=name, offset=offset)) > _OFFSET_BYTES
            ):
                offset, data = int.from_bytes(reply[:_OFFSET_BYTES]), reply[_OFFSET_BYTES:]
                file.write(offset, data)
                offset += len(data)

        def from_folder(folder: RunFolder) -> bool:
            _copy_from_folder(run, run.latest, folder, name, missed)
            return folder.has_verdict(run.latest)

        try:
            run.local_folder(run.latest).mkdir(exist_ok=True)
            outcomes = self.ask_workers(from_worker, missed)
            missed, problem = list(outcomes.errors), outcomes.describe_errors()
        except UserError as error:
            problem = error.message
        except OSError as error:
            problem = f"they cannot be copied to this machine: {error}."
        return None if not missed or self.from_folder(from_folder) else problem


def _copy_from_folder(
    run: Run, attempt: Attempt, folder: RunFolder, name: str, workers: Iterable[int]
) -> None:
    """The folder has the end of each log, and the events of worker 0."""
    run.local_folder(attempt).mkdir(exist_ok=True)
    chosen = workers if name == LOG else [0]
    folder.copy(attempt, name, {worker: copy_of(run, attempt, worker, name) for worker in chosen})
