"""When the loop saves, and what it gathers for that."""

import contextlib
import functools
import time

from trainer.checkpoints.checkpoint import DataPosition, Saved
from trainer.checkpoints.integrity import State, inspect_state
from trainer.data.stream.batch import HostBatch, lane_totals
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import FinalError, UserError, WorkError
from trainer.spec.events import Event
from trainer.spec.faults import with_retries
from trainer.spec.storage.pins import Pin
from trainer.training.divergence import MAX_BLOWN_UP_STEPS, LossWatch
from trainer.training.prepare import Prepared
from trainer.training.report import Reporter


class Saver:
    def __init__(self, run: Prepared, cluster: Cluster, report: Reporter) -> None:
        self._pipeline, self._checkpoints, self._compile = run.pipeline, run.checkpoints, run.compile_cache
        self._cluster, self._report, self._rules = cluster, report, run.recipe.checkpoint
        self._recipe, self._code, self._spikes = run.recipe, run.code, run.spikes
        self._pins = run.recipe.pins(run.checkpoints.folder.name) if cluster.is_leader else []
        self._claim, self._schedule, self._saved_at = run.claim, run.schedule, time.monotonic()
        self._losses = LossWatch(run.recipe, run.pipeline.vocab_size, run.saved, run.checkpoints.steps)
        self._saved_step, self._first_step = run.saved_step, run.saved_step + 1
        self._kept: list[int | None] = []  # the good step that retention was last told of, if it was told
        self.unsaved_steps: list[Event] = []

    def is_time(self) -> bool:
        """By this host's own clock, so the answer must go to a vote."""
        minutes = self._rules.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, step: int, state: State, trained_on: HostBatch) -> None:
        """Does nothing if this step is saved already."""
        if step == self._saved_step:
            return
        self._report.phase("saving")
        self.report_finished(wait=True)
        self._keep_good()
        if self._cluster.is_leader:
            self._claim.check()
        lanes = {
            lane: place for host in self._cluster.gather(trained_on.positions) for lane, place in host.items()
        }
        # The loss was that of the weights before this step's update.
        checksums, is_finite = inspect_state(state, self._compile)
        if not is_finite:
            raise self.divergence(step, "its update made a weight or a moment infinite or NaN")
        tallies = lane_totals(self._cluster.gather(trained_on.tallies))
        self._report.data(step, tallies, self._recipe.data.sequence_length)
        pipeline = self._pipeline
        data = DataPosition(
            pipeline.catalog,
            pipeline.tokenizer.revision,
            lanes,
            shuffle_keys=pipeline.shuffle_keys,
            conventions=pipeline.conventions,
        )
        schedule = self._schedule
        self._losses.note_save(
            step, schedule.rate_at(step) if step < schedule.warmup_steps else schedule.peak
        )
        saved = Saved(
            step,
            self._recipe,
            data,
            checksums,
            code=self._code,
            spikes=self._spikes.history(),
            schedule=schedule.stored(),
            losses=self._losses.stored(),
        )
        self._checkpoints.save(saved, state, self.unsaved_steps)
        self._saved_step, self._saved_at, self.unsaved_steps = step, time.monotonic(), []

    def report_finished(self, *, wait: bool) -> None:
        if (step := self._checkpoints.finished_save(wait=wait)) is not None:
            self._claim.settle()
            self._report.checkpoint(step, str(self._checkpoints.folder / str(step)))
        if self._pins and self._losses.good_step in self._checkpoints.steps:
            self._release_pins()

    def note_loss(self, step: int, loss: float) -> None:
        """Raises once the loss has been blown up for too long to be a passing spike."""
        self._losses.record(step, loss)
        self._keep_good()
        if self._losses.blown_up_steps >= MAX_BLOWN_UP_STEPS:
            raise self.divergence(step, self._losses.describe_rise(), FinalError)

    def finish(self, step: int) -> None:
        """With the run's last step saved. Raises if the run has ended diverged."""
        if self._losses.has_diverged:
            raise self.divergence(step, self._losses.describe_rise(), FinalError)
        if step != self._first_step:  # Otherwise no loss has shown what the present settings do.
            self._losses.trust_last_save()
        self._keep_good()
        self._release_pins()
        self._checkpoints.wait_for_removals()

    def divergence(self, step: int, what: str, kind: type[WorkError] = WorkError) -> WorkError:
        """By default it is worth one restart, since faulty hardware gives NaNs too."""
        self._report.heartbeat.doing("saving")
        self.report_finished(wait=True)
        self._checkpoints.wait_for_removals()
        newest = max(self._checkpoints.steps, default=None)
        return self._losses.error(step, what, self._checkpoints.folder.name, newest, kind)

    def _keep_good(self) -> None:
        if self._kept != [self._losses.good_step]:
            self._kept = [self._losses.good_step]
            self._checkpoints.keep_good(self._losses.good_step)

    def _release_pins(self) -> None:
        """With a good checkpoint of its own, the run no longer needs those that it started from."""
        while self._pins:
            self._checkpoints.remove_in_background(functools.partial(_release, self._pins.pop()))


def _release(pin: Pin) -> None:
    with contextlib.suppress(UserError, OSError):  # A pin that stays only costs room.
        with_retries(pin.remove, pin.storage)
