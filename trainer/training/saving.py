"""Decide when the loop saves, and collect what goes into a checkpoint."""

import contextlib
import functools
import time

from trainer.checkpoints.checkpoint import DataPosition, SavedRun
from trainer.checkpoints.integrity import Checksums, State, array_types, inspect_state, split_state
from trainer.data.stream.batch import HostBatch, lane_totals
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import FinalError, UserError, WorkError
from trainer.spec.events import Event
from trainer.spec.faults import with_retries
from trainer.spec.storage.checkpoint_files import FROZEN
from trainer.spec.storage.pins import Pin
from trainer.training.divergence import MAX_BLOWN_UP_STEPS, LossMonitor
from trainer.training.prepare import PreparedRun
from trainer.training.report import Reporter
from trainer.training.state import in_types_of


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
        # These describe the frozen weights in the run's folder. Those of a branch's parent do not count.
        self._frozen_types: dict[str, str] = {}
        self._frozen_checksums: Checksums = {}
        if (saved := run.saved) and saved.checksums and saved.step in run.checkpoints.steps:
            self._frozen_types = saved.frozen
            self._frozen_checksums = {name: saved.checksums[name] for name in saved.frozen}

    def start(self, state: State) -> State:
        """Do all that a preemption would leave no time for, and return the state in the step's types.

        Frozen weights that were restored in float32 are saved so before they are rounded.
        """
        run = self._run
        frozen, trained = split_state(state, run.functions.layout.frozen_names)
        run.checkpoints.compile_save(trained, run.compile_cache)
        if run.first_batch is not None and run.saved_step < run.recipe.train.steps:
            self._ensure_saved(frozen)
        self._saved_at = time.monotonic()
        return in_types_of(run.functions.abstract_state, state)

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
        frozen, state = split_state(state, run.functions.layout.frozen_names)
        self._ensure_saved(frozen)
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
            checksums | self._frozen_checksums,
            code=run.code,
            spikes=run.spikes.history(),
            schedule=schedule.stored(),
            losses=self._losses.stored(),
            strategy=run.stored_strategy,
            frozen=self._frozen_types,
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

    def _ensure_saved(self, frozen: State) -> None:
        """Save the frozen weights unless the run's folder has them. It may have those of an earlier start."""
        if not frozen or (self._frozen_types and not self._checkpoints.lacks_frozen()):
            return
        place = self._checkpoints.folder / FROZEN
        if self._frozen_types:
            self._report.warn(f"The frozen weights in {place} are gone, and are saved again.")
        self._report.phase("saving")
        if self._cluster.is_leader:
            self._run.claim.check()
        self._frozen_checksums = inspect_state(frozen, self._run.compile_cache).checksums
        self._frozen_types = array_types(frozen)
        self._checkpoints.save_frozen(frozen)
        self._report.say(f"saved the frozen weights to {place}, which all checkpoints share")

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
