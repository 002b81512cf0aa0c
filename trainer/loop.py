"""The training loop."""

import math
import signal
import time

import jax
import numpy as np

from trainer.checkpoint import DataPosition
from trainer.cluster import Cluster
from trainer.data.batch import HostBatch, lane_totals
from trainer.models.routing import router_metrics
from trainer.optimizer import learning_rate_at
from trainer.placement import place_votes
from trainer.planning.refusal import first_line, is_out_of_device_memory
from trainer.prepare import Prepared
from trainer.report import Reporter
from trainer.spec.errors import WorkError
from trainer.step import Votes


class Loop:
    def __init__(self, prepared: Prepared, cluster: Cluster, report: Reporter) -> None:
        self._run, self._cluster, self._report = prepared, cluster, report
        self._recipe = prepared.pipeline.recipe
        self._signalled = False
        program = prepared.program
        report.phase("compiling")
        try:
            self._train_step = program.compile_train_step()
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_device_memory(error):
                raise
            raise WorkError(
                f"The train step does not fit in a device's memory: {first_line(error)}",
                hint="`podctl plan RECIPE --accelerator NAME --fit` finds settings that do.",
            ) from None
        self._evaluate = program.compile_evaluation() if prepared.held_out else None
        if prepared.saved_step:
            report.phase("restoring")
            self._state = prepared.checkpoints.restore_state(prepared.saved_step, program.abstract_state)
        else:
            self._state = program.create_state()

    def train(self) -> bool:
        """Train to the end and return True, or save and return False once any worker gets SIGTERM."""
        run, recipe = self._run, self._recipe
        steps, batch = recipe.train.steps, run.first_batch
        if batch is None or run.saved_step >= steps:
            self._report.say(f"nothing is left to train after step {run.saved_step}")
            return True
        # Until here SIGTERM simply ends the process, since there was nothing to save.
        signal.signal(signal.SIGTERM, self._note_signal)
        self._cluster.wait_for_all()  # CPU collectives give a late host only seconds.
        self._report.phase("training")
        placed, upcoming = run.placement.place(batch), next(run.later_batches)
        step, last_tick = run.saved_step, time.perf_counter()
        while True:
            step += 1
            rate = learning_rate_at(step, recipe.optimizer, steps)
            votes = place_votes(Votes(self._signalled, not upcoming.is_empty), run.program.votes_sharding)
            self._state, pending = self._train_step(self._state, placed, np.float32(rate), votes)
            # While the devices work, fetch what follows.
            trained_on, batch = batch, upcoming
            placed, upcoming = run.placement.place(batch), next(run.later_batches)
            metrics = jax.device_get(pending)

            loss, norm, tokens = (
                float(metrics["loss"]),
                float(metrics["gradient_norm"]),
                int(metrics["tokens"]),
            )
            self._check_finite(step, loss, norm)
            anyone = Votes(*map(bool, metrics["votes"]))
            finished = step == steps or not anyone.has_more_data
            is_last = finished or anyone.was_signalled
            seconds, last_tick = time.perf_counter() - last_tick, time.perf_counter()
            self._report.step(
                step,
                steps,
                is_last=is_last,
                loss=loss,
                tokens_per_second=tokens / seconds,
                tokens=tokens,
                learning_rate=rate,
                gradient_norm=norm,
                input_wait_seconds=run.later_batches.waited_seconds,
                **(router_metrics(metrics["routers"], tokens) if "routers" in metrics else {}),
            )
            if recipe.data.held_out and (finished or step % recipe.data.held_out.every == 0):
                self._report_held_out(step)
            if is_last or step % recipe.checkpoint.every == 0:
                self._save(step, trained_on)
            self._report_finished_save(wait=is_last)
            if is_last:
                self._report_end(step, finished)
                return finished

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _check_finite(self, step: int, loss: float, norm: float) -> None:
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self._report_finished_save(wait=True)
            raise WorkError(
                f"Training diverged at step {step}: the loss is {loss} and the gradient norm {norm}.",
                hint="This step was not saved. Lower optimizer.learning_rate, or lengthen the warm-up.",
            )

    def _report_held_out(self, step: int) -> None:
        assert self._evaluate is not None
        weights, place = self._state["weights"], self._run.placement.place
        sums = [jax.device_get(self._evaluate(weights, place(batch))) for batch in self._run.held_out]
        tokens = sum(int(count) for _, count in sums)
        loss = sum(float(total) for total, _ in sums) / tokens
        self._check_finite(step, loss, 0.0)
        self._report.held_out(step, loss, tokens)

    def _save(self, step: int, trained_on: HostBatch) -> None:
        self._report.phase("saving")
        self._report_finished_save(wait=True)
        lanes = {
            lane: state for host in self._cluster.gather(trained_on.positions) for lane, state in host.items()
        }
        self._report.data(step, lane_totals(self._cluster.gather(trained_on.tallies)))
        pipeline = self._run.pipeline
        data = DataPosition(pipeline.catalog, pipeline.tokenizer.revision, lanes, pipeline.layout)
        self._run.checkpoints.save(step, self._state, self._recipe, data)
        self._report.phase("training")

    def _report_finished_save(self, *, wait: bool) -> None:
        checkpoints = self._run.checkpoints
        if (step := checkpoints.finished_save(wait=wait)) is not None:
            self._report.checkpoint(step, str(checkpoints.folder / str(step)))

    def _report_end(self, step: int, finished: bool) -> None:
        if not finished:
            self._report.events.emit("interrupted", step=step, signalled=self._signalled)
            self._report.say(f"stopped after step {step}")
        elif step < self._recipe.train.steps:
            self._report.say(f"the data ended after step {step}")
