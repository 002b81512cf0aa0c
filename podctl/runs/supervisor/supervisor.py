"""Hold one run: look at it through a `Watcher`, record what that finds, and end it."""

import contextlib
import time
from typing import TYPE_CHECKING, Self

from podctl.notices import notify
from podctl.remote.agents.fleet import Fleet
from podctl.runs.monitor.connections import SharedFleets
from podctl.runs.monitor.watcher import Watcher
from podctl.runs.records import presence
from podctl.runs.records.copies import EVENTS
from podctl.runs.records.record import Run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.snapshot import Snapshot, final_snapshot, furthest_worker
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.archive import Archive
from podctl.runs.supervisor.importing import adopt
from podctl.runs.supervisor.lease import seems_held
from trainer.spec.errors import UserError, WorkError

if TYPE_CHECKING:
    from podctl.runs.monitor.metrics import Metrics

_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 90  # and to upload the last of the logs
_SECONDS_FROZEN_AT_A_STOP = 5
_SECONDS_BETWEEN_NOTES = 5
_SECONDS_BETWEEN_FOLDER_READS = 3


class Supervisor:
    def __init__(
        self,
        run: Run,
        fleet: Fleet | None = None,
        *,
        uses_keeper: bool = False,
        deadline: float | None = None,
        shared: SharedFleets | None = None,
    ) -> None:
        """The arguments are the `Watcher`'s."""
        self.watcher = Watcher(run, fleet, uses_keeper=uses_keeper, deadline=deadline, shared=shared)
        self.archive = Archive(self.watcher)
        self._milestone: tuple[object, ...] = ()  # of the last snapshot that was saved
        self._noted_at = self._caught_up_at = -float("inf")
        self._is_recovered_elsewhere = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.watcher.connections.close()

    @property
    def run(self) -> Run:
        return self.watcher.run

    def update(self) -> Snapshot:
        """Bring the record up to date, and return the run as a whole."""
        return self.watcher.with_recovery(
            self.update_attempt, is_elsewhere=lambda: self._is_recovered_elsewhere
        )

    def update_attempt(self) -> Snapshot:
        """The same, for the latest attempt alone."""
        snapshot, is_new = self.watcher.observe()
        if is_new and snapshot.has_ended:
            self.close_attempt(snapshot)
        elif is_new:
            self._note(snapshot)
        may_go_on = snapshot.is_recoverable or snapshot.state == "preempted" or self.watcher.is_pod_silent
        if may_go_on and time.monotonic() - self._caught_up_at > _SECONDS_BETWEEN_FOLDER_READS:
            self._caught_up_at = time.monotonic()
            if self.catch_up():
                return self.update_attempt()
        return snapshot

    def catch_up(self) -> bool:
        """With what other machines have done. Returns whether they have added an attempt."""
        return bool(self.watcher.from_folder(self._catch_up))

    def metrics(self, snapshot: Snapshot) -> "Metrics":
        from podctl.runs.monitor.metrics import Metrics

        problem = self.archive.refresh(EVENTS, [furthest_worker(snapshot)])
        found = Metrics(self.watcher, snapshot)
        if problem:
            notify(f"These metrics may be incomplete: {problem}")
        return found

    def stop(self, seconds: float) -> Snapshot:
        """Have the run save and end, kill it after `seconds`, and return once it is gone."""
        self.mark_stopped()
        asked, deadline = None, time.monotonic() + seconds + _SECONDS_TO_DIE
        while not (snapshot := self.update()).has_ended:
            attempt = self.run.latest
            if attempt != asked and not (self.run.is_being_started() or final_snapshot(self.run, attempt)):
                asked, outcomes = attempt, self.watcher.connections.request_stop(seconds)
                if not outcomes.values:  # One is enough: it tells the others.
                    outcomes.require_all()
            if time.monotonic() > deadline:
                raise WorkError(f"{self.run.key} has not ended.", hint=f"See `podctl status {self.run.key}`.")
            if time.monotonic() > deadline - _SECONDS_TO_DIE:
                self.evict_frozen_runners(_SECONDS_FROZEN_AT_A_STOP)
            time.sleep(_POLL_SECONDS)
        return snapshot

    def mark_stopped(self) -> None:
        """So that no supervisor, here or elsewhere, brings the run back."""
        with recording.unless_disk_is_full():
            recording.mark_stopped(self.run)
        self.watcher.from_folder(lambda folder: recording.upload_stop(folder, self.run))

    def evict_frozen_runners(self, seconds: float) -> None:
        """One that is frozen keeps its worker busy, and only its death lets the attempt end."""
        if self.watcher.has_frozen_runner(seconds):
            with contextlib.suppress(UserError):
                self.watcher.connections.evict()

    def close_attempt(self, final: Snapshot) -> Snapshot:
        with recording.unless_disk_is_full():
            recording.save_final(self.run, self.run.latest, final)
        return final

    def close_as_preempted(self, last: Snapshot, cause: str | None) -> Snapshot:
        return self.close_attempt(
            last.ended_as("preempted", cause).model_copy(update={"is_recoverable": True})
        )

    def abandon(self, last: Snapshot) -> Snapshot:
        """Close the record of an attempt whose pod is gone."""
        return self.close_attempt(last.ended_as("failed", "Its pod could not be reached."))

    def _note(self, snapshot: Snapshot) -> None:
        milestone = (self.run.latest.number, snapshot.state, snapshot.checkpoint_step, snapshot.restarts)
        if milestone != self._milestone or time.monotonic() - self._noted_at > _SECONDS_BETWEEN_NOTES:
            self._milestone, self._noted_at = milestone, time.monotonic()
            with recording.unless_disk_is_full():
                recording.save_last_seen(self.run, snapshot)

    def _catch_up(self, folder: RunFolder) -> bool:
        self._is_recovered_elsewhere = seems_held(folder)
        if (stopped := folder.stopped_attempt()) and presence.is_stopped(self.run, stopped):
            recording.mark_stopped(self.run)
        found = folder.record()
        if found and found.id == self.run.id and len(found.attempts) > len(self.run.attempts):
            self.watcher.switch_to(adopt(found, folder))
            return True
        return False
