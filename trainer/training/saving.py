"""When the loop saves, and what it gathers for that."""

import contextlib
import time

from trainer.checkpoints.checkpoint import DataPosition, Saved
from trainer.checkpoints.integrity import State, inspect_state
from trainer.data.stream.batch import HostBatch, lane_totals
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import UserError, WorkError
from trainer.spec.events import Event
from trainer.training.prepare import Prepared
from trainer.training.report import Reporter


def divergence(step: int, what: str) -> WorkError:
    return WorkError(
        f"Training diverged at step {step}: {what}.",
        hint="This step was not saved. Lower optimizer.learning_rate, lengthen the warm-up, or set "
        "train.skip_spikes.",
    )


class Saver:
    def __init__(self, run: Prepared, cluster: Cluster, report: Reporter) -> None:
        self._pipeline, self._checkpoints, self._compile = run.pipeline, run.checkpoints, run.compile_cache
        self._cluster, self._report, self._rules = cluster, report, run.recipe.checkpoint
        self._recipe, self._code, self._spikes = run.recipe, run.code, run.spikes
        self._pins = run.recipe.pins(run.checkpoints.folder.name) if cluster.is_leader else []
        self._claim, self._saved_at = run.claim, time.monotonic()
        self.unsaved_steps: list[Event] = []

    def is_time(self) -> bool:
        """By this host's own clock, so the answer must go to a vote."""
        minutes = self._rules.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, step: int, state: State, trained_on: HostBatch) -> None:
        self._report.phase("saving")
        self.report_finished(wait=True)
        if self._cluster.is_leader:
            self._claim.check()
        lanes = {
            lane: place for host in self._cluster.gather(trained_on.positions) for lane, place in host.items()
        }
        # The loss was that of the weights before this step's update.
        checksums, is_finite = inspect_state(state, self._compile)
        if not is_finite:
            raise divergence(step, "its update made a weight or a moment infinite or NaN")
        self._report.data(step, lane_totals(self._cluster.gather(trained_on.tallies)))
        pipeline = self._pipeline
        data = DataPosition(
            pipeline.catalog, pipeline.tokenizer.revision, lanes, pipeline.layout, pipeline.shuffle_keys
        )
        saved = Saved(step, self._recipe, data, checksums, code=self._code, spikes=self._spikes.history())
        self._checkpoints.save(saved, state, self.unsaved_steps)
        self._saved_at, self.unsaved_steps = time.monotonic(), []

    def report_finished(self, *, wait: bool) -> None:
        if (step := self._checkpoints.finished_save(wait=wait)) is not None:
            self._claim.settle()
            self._release_pins()
            self._report.checkpoint(step, str(self._checkpoints.folder / str(step)))

    def _release_pins(self) -> None:
        """With a checkpoint of its own, the run no longer needs those that it started from."""
        while self._pins:
            with contextlib.suppress(UserError, OSError):  # A pin that stays only costs room.
                self._pins.pop().remove()
