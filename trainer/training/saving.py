"""Decide when the loop saves, and collect what goes into a checkpoint."""

import contextlib
import functools
import time

from trainer.checkpoints.checkpoint import DataPosition, SavedRun
from trainer.checkpoints.integrity import State, inspect_state
from trainer.data.stream.batch import HostBatch, lane_totals
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import FinalError, UserError, WorkError
from trainer.spec.events import Event
from trainer.spec.faults import with_retries
from trainer.spec.storage.pins import Pin
from trainer.training.divergence import MAX_BLOWN_UP_STEPS, LossMonitor
from trainer.training.prepare import PreparedRun
from trainer.training.report import Reporter


class Saver:
    def __init__(self, run: PreparedRun, cluster: Cluster, report: Reporter) -> None:
        self._run, self._cluster, self._report = run, cluster, report
        self._checkpoints = run.checkpoints
        self._pins = run.recipe.pins(run.checkpoints.folder.name) if cluster.is_leader else []
        self._saved_at = time.monotonic()
        self._losses = LossMonitor(run.recipe, run.pipeline.vocab_size, run.saved, run.checkpoints.steps)
        self._saved_step = run.saved_step
        self._kept_step: int | None = -1  # the last argument of `keep_good`, or -1 before the first call
        self.unsaved_steps: list[Event] = []

    def is_time(self) -> bool:
        """Check this host's clock. Clocks differ, so the hosts must vote on the answer."""
        minutes = self._run.recipe.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, step: int, state: State, trained_on: HostBatch) -> None:
        if step == self._saved_step:
            return
        run, pipeline, schedule = self._run, self._run.pipeline, self._run.schedule
        self._report.phase("saving")
        self.report_finished(wait=True)
        self._keep_good()
        if self._cluster.is_leader:
            run.claim.check()
        positions = self._cluster.gather(trained_on.positions)
        lanes = {lane: place for host in positions for lane, place in host.items()}
        # A finite loss proves nothing here, since it came from the weights before this step's update.
        checksums, is_finite = inspect_state(state, run.compile_cache)
        if not is_finite:
            raise self.divergence(step, "its update made a weight or a moment infinite or NaN")
        tallies = lane_totals(self._cluster.gather(trained_on.tallies))
        self._report.data(step, tallies, run.recipe.data.sequence_length)
        data = DataPosition(
            pipeline.catalog,
            pipeline.tokenizer.revision,
            lanes,
            shuffle_keys=pipeline.shuffle_keys,
            conventions=pipeline.conventions,
        )
        peak_rate = schedule.rate_at(step) if step < schedule.warmup_steps else schedule.peak
        self._losses.note_save(step, peak_rate)
        saved = SavedRun(
            step,
            run.recipe,
            data,
            checksums,
            code=run.code,
            spikes=run.spikes.history(),
            schedule=schedule.stored(),
            losses=self._losses.stored(),
        )
        self._checkpoints.save(saved, state, self.unsaved_steps)
        self._saved_step, self._saved_at, self.unsaved_steps = step, time.monotonic(), []

    def report_finished(self, *, wait: bool) -> None:
        if (step := self._checkpoints.finished_save(wait=wait)) is not None:
            self._run.claim.settle()
            self._report.checkpoint(step, str(self._checkpoints.folder / str(step)))
        if self._pins and self._losses.good_step in self._checkpoints.steps:
            self._release_pins()

    def note_loss(self, step: int, loss: float) -> None:
        """Record the loss, and raise once it has been blown up for too long to be a spike."""
        self._losses.record(step, loss)
        self._keep_good()
        if self._losses.blown_up_steps >= MAX_BLOWN_UP_STEPS:
            raise self.divergence(step, self._losses.describe_rise(), FinalError)

    def finish(self, step: int) -> None:
        """Call this once the run's last step is saved. Raise if the run has diverged."""
        if self._losses.has_diverged:
            raise self.divergence(step, self._losses.describe_rise(), FinalError)
        if step != self._run.saved_step + 1:  # After one step, no loss has shown what the settings do.
            self._losses.trust_last_save()
        self._keep_good()
        self._release_pins()
        self._checkpoints.wait_for_removals()

    def divergence(self, step: int, what: str, kind: type[WorkError] = WorkError) -> WorkError:
        """Build the error. The default kind allows one restart, since faulty hardware gives NaNs too."""
        self._report.heartbeat.begin("saving")
        self.report_finished(wait=True)
        self._checkpoints.wait_for_removals()
        newest = max(self._checkpoints.steps, default=None)
        return self._losses.error(step, what, self._checkpoints.folder.name, newest, kind)

    def _keep_good(self) -> None:
        if self._kept_step != self._losses.good_step:
            self._kept_step = self._losses.good_step
            self._checkpoints.keep_good(self._losses.good_step)

    def _release_pins(self) -> None:
        """Unpin the checkpoints that the run started from, once it has a good one of its own."""
        while self._pins:
            self._checkpoints.remove_in_background(functools.partial(_release, self._pins.pop()))


def _release(pin: Pin) -> None:
    with contextlib.suppress(UserError, OSError):  # A leftover pin only costs disk space.
        with_retries(pin.remove, pin.storage)
