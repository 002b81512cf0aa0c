"""The training loop."""

import functools
import itertools
import signal
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from trainer.data.stream.batch import HostBatch
from trainer.data.stream.padding import PaddingMonitor, padding_by_cause
from trainer.models.routing import router_metrics
from trainer.runtime.cluster import Cluster
from trainer.spec.errors import first_few
from trainer.spec.tasks import OWN_METRIC
from trainer.tasks.objective import Batch, means
from trainer.training.batch_feed import BatchFeed
from trainer.training.final_export import export_last_step
from trainer.training.held_out import score_held_out
from trainer.training.periodic_eval import PeriodicEval
from trainer.training.prepare import PreparedRun
from trainer.training.profiling import Profiler
from trainer.training.programs import compile_programs
from trainer.training.report import Reporter
from trainer.training.saving import Saver
from trainer.training.spikes import MAX_SKIPPED_IN_A_ROW
from trainer.training.step import Votes
from trainer.training.stepper import Step, Stepper

_SECONDS_BETWEEN_MEMORY_READINGS = 5


class Loop:
    def __init__(self, prepared: PreparedRun, cluster: Cluster, report: Reporter) -> None:
        report.phase("compiling")
        prepared, train_step, self._evaluate, self._rollouts = compile_programs(prepared, report)
        self._run, self._cluster, self._report, self._heartbeat = prepared, cluster, report, report.heartbeat
        self._recipe = recipe = prepared.recipe
        self._signalled = False  # This host got a signal.
        self._is_stopping = False  # All hosts know that one was signalled.
        self._padding = PaddingMonitor(recipe)
        self._memory_read_at = 0.0
        functions, tokenizer = prepared.functions, prepared.pipeline.tokenizer
        self._scorer = None
        if recipe.eval:
            self._scorer = PeriodicEval(
                prepared.tasks, functions.model, recipe, tokenizer, cluster, report, lambda: self._signalled
            )
        sections = {self._report_held_out: recipe.data.held_out, self._report_scores: recipe.eval}
        self._evaluation_periods = {evaluate: keys.every for evaluate, keys in sections.items() if keys}
        remaining = recipe.train.steps - prepared.saved_step
        self._feed = BatchFeed(
            prepared.first_batch, prepared.later_batches, remaining, lambda: self._signalled
        )
        self._saver, self._profiler = Saver(prepared, cluster, report), Profiler(report)
        self._stepper = Stepper(
            prepared,
            train_step,
            self._saver.start(prepared.state or functions.create_state()),
            self._feed,
            self._rollouts,
            self._heartbeat,
            lambda: (self._signalled, self._saver.is_time()),
        )
        cache = prepared.compile_cache
        report.say(f"{cache.hits} of {cache.hits + cache.misses} programs came from the compile cache")
        self._latest: Step | None = None  # the step that was read last
        self.input_fault: Exception | None = None  # the input error on this host that ended the training

    def train(self) -> bool:
        """Train to the end and return True, or save and return False at any worker's SIGTERM or bad input."""
        run, stepper, steps = self._run, self._stepper, self._recipe.train.steps
        if run.first_batch is None or run.saved_step >= steps:
            self._report.say(f"nothing is left to train after step {run.saved_step}")
            self._finish(run.saved_step)
            return True
        # Until here SIGTERM simply ends the process, since there was nothing to save.
        signal.signal(signal.SIGTERM, self._note_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # A runner and `nohup` both ignore it.
            signal.signal(signal.SIGHUP, self._note_signal)
        self._cluster.wait_for_all()  # CPU collectives give a late host only seconds.
        self._report.phase("training")
        stepper.began = last_result = time.perf_counter()
        may_run_ahead = False
        for step in itertools.count(run.saved_step + 1):
            if stepper.dispatched < step:
                stepper.dispatch()
            is_scheduled = self._recipe.checkpoint.is_due_at(step) or bool(self._evaluations_due(step))
            # All hosts decide alike. The next step consumes this one's state, so nothing else may need that.
            runs_ahead = may_run_ahead and not is_scheduled
            if not self._profiler.is_due_after(step) and runs_ahead:
                stepper.dispatch()
            paused_seconds = stepper.began - last_result
            result, seconds = stepper.read()
            votes = Votes(*map(bool, result.metrics["votes"]))
            may_run_ahead = votes.needs_no_pause and not is_scheduled  # A pause leaves the votes stale.
            if runs_ahead:
                # The next step is already dispatched, so ignore these flags. Hosts send them again.
                votes = Votes(was_signalled=False, has_more_data=True)
            # The votes were cast before the step. A preemption leaves no time for another slow one.
            self._is_stopping = votes.was_signalled or (votes.is_slow and self._was_any_signalled())
            finished = step == steps or not votes.has_more_data
            is_last = finished or self._is_stopping
            self._report_step(result, seconds, paused_seconds + seconds, is_last)
            self._note_padding(result, is_data_used_up=not votes.has_more_data)
            last_result = stepper.began
            self._latest = result
            if self._pause_after(step, votes, finished=finished):
                stepper.began = time.perf_counter()
            is_last = finished or self._is_stopping
            if votes.lacks_next_batch and not is_last:
                finished, is_last = self._wait_for_input(step)
            if is_last:
                break
        self._report_end(step, finished)
        run.compile_cache.finish()
        return finished

    def _evaluations_due(self, step: int, *, finished: bool = False) -> list[Callable[[int], None]]:
        periods = self._evaluation_periods
        return [evaluate for evaluate, every in periods.items() if finished or step % every == 0]

    def _wait_for_input(self, step: int) -> tuple[bool, bool]:
        """Return whether the data has ended, and whether all hosts must stop. `step` must be saved."""
        self._heartbeat.begin("input")
        batch = self._feed.wait_for(0)
        hosts = self._cluster.gather(None if batch is None else not batch.is_empty)
        if batch is None:
            self.input_fault = self._feed.fault
        finished = None not in hosts and not any(hosts)
        for evaluate in self._evaluations_due(step, finished=finished):
            if evaluate not in self._evaluations_due(step):  # Those ran before the save.
                evaluate(step)
        return finished, finished or None in hosts

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def _was_any_signalled(self) -> bool:
        return any(self._cluster.gather(self._signalled))

    def _save_if_signalled(self) -> None:
        """Check for a signal during a pause, when no step carries the votes."""
        if not self._is_stopping and self._was_any_signalled():
            self._is_stopping = True
            self._save(wait=True)

    def _save(self, *, wait: bool) -> None:
        assert self._latest is not None
        self._saver.save(self._latest.number, self._stepper.state, self._latest.batch)
        self._saver.report_finished(wait=wait)

    def _report_step(self, result: Step, seconds: float, interval: float, is_last: bool) -> None:
        """Unlike `seconds`, `interval` includes any save or evaluation since the previous step."""
        step, metrics = result.number, result.metrics
        loss, norm, tokens = float(metrics["loss"]), float(metrics["gradient_norm"]), int(metrics["tokens"])
        task_metrics: dict[str, Any] = means(metrics["task_metrics"])
        task_metrics |= router_metrics(metrics["routers"], tokens) if "routers" in metrics else {}
        figures = {"loss": loss, "gradient_norm": norm, **task_metrics}
        spikes = self._run.spikes
        was_skipped = bool(metrics.get("was_skipped"))
        spikes.record(loss, norm, was_skipped=was_skipped)
        if was_skipped:
            self._note_skip(step, loss, norm)
            figures = {name: value if np.isfinite(value).all() else None for name, value in figures.items()}
        else:
            self._check_finite(step, figures)
        if spikes.skipped or self._recipe.train.skip_spikes:
            figures["skipped_steps"] = spikes.skipped
        event = self._report.step(
            step,
            max(self._run.schedule.steps, step),
            is_last=is_last,
            loss=figures.pop("loss"),
            tokens_per_second=tokens / interval,
            tokens=tokens,
            learning_rate=result.rate,
            gradient_norm=figures.pop("gradient_norm"),
            step_seconds=seconds,
            input_wait_seconds=self._feed.take_waited_seconds(),
            **figures,
        )
        self._saver.unsaved_steps.append(event)
        if not was_skipped:
            self._saver.note_loss(step, loss + task_metrics.get(f"{OWN_METRIC}loss", 0.0))
        if time.monotonic() - self._memory_read_at > _SECONDS_BETWEEN_MEMORY_READINGS:
            self._memory_read_at, self._heartbeat.device_memory = time.monotonic(), _peak_device_memory()

    def _note_padding(self, result: Step, *, is_data_used_up: bool) -> None:
        if is_data_used_up and result.number > 1:  # The last batch of finite data is seldom full.
            return
        tokens = int(result.metrics["tokens"])
        causes = functools.partial(padding_by_cause, result.batch, self._recipe)
        if note := self._padding.after_step(result.number, tokens, causes, self._cluster.gather):
            self._report.notes([note])

    def _pause_after(self, step: int, votes: Votes, *, finished: bool) -> bool:
        """Do what is due between steps. Return whether any of it was slow."""
        if self._is_stopping:  # The machine may be gone in seconds, so all else comes later.
            self._save(wait=True)
        has_profiled = self._profiler.after_step(step, is_last=finished or self._is_stopping)
        for evaluate in (evaluations := self._evaluations_due(step, finished=finished)):
            evaluate(step)
        must_save = finished or votes.lacks_next_batch
        if saves := must_save or votes.is_time_to_save or self._recipe.checkpoint.is_due_at(step):
            self._save(wait=must_save)
        if has_paused := saves or bool(evaluations):
            self._save_if_signalled()
        if saves and not (finished or self._is_stopping):
            self._report.phase("training")
        self._saver.report_finished(wait=False)
        return has_paused or has_profiled

    def _note_skip(self, step: int, loss: float, norm: float) -> None:
        figures = f"the loss is {loss:.4g} and the gradient norm {norm:.4g}"
        self._report.say(f"step {step}: skipped as a spike: {figures}")
        if self._run.spikes.in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise self._saver.divergence(
                step, f"{MAX_SKIPPED_IN_A_ROW} steps in a row were skipped, and {figures}"
            )

    def _check_finite(self, step: int, figures: dict[str, Any]) -> None:
        if non_finite := [name for name, value in figures.items() if not np.isfinite(value).all()]:
            causes = [f"the {name.replace('_', ' ')} is {figures[name]}" for name in non_finite]
            raise self._saver.divergence(step, first_few(causes, 2, " and "))

    def _report_held_out(self, step: int) -> None:
        numbers = itertools.count(2**31)  # Every evaluation uses the same seeds, which no step has.

        def evaluate(batch: HostBatch) -> Any:
            assert self._evaluate is not None
            self._save_if_signalled()
            self._heartbeat.begin("evaluating")
            placed: Batch = self._run.placement.place(batch)
            if self._rollouts:
                placed = self._rollouts.complete(self._stepper.state, placed, batch, next(numbers))
            return jax.device_get(self._evaluate(self._stepper.state, placed))

        scores = score_held_out(self._run.held_out, evaluate)
        self._check_finite(step, {"held-out loss": scores.loss, **scores.task_metrics})
        self._saver.unsaved_steps.append(self._report.held_out(step, *scores))

    def _report_scores(self, step: int) -> None:
        assert self._scorer is not None
        if event := self._scorer.score(step, self._stepper.state["weights"]):
            self._saver.unsaved_steps.append(event)

    def _report_end(self, step: int, finished: bool) -> None:
        if not finished:
            self._run.checkpoints.wait_for_removals()
            self._report.events.emit("interrupted", step=step, signalled=self._signalled)
            self._report.say(f"stopped after step {step}")
            return
        if step < self._recipe.train.steps:
            self._report.say(f"the data ended after step {step}")
        self._finish(step)

    def _finish(self, step: int) -> None:
        run = self._run
        self._saver.finish(step)
        if self._recipe.export:
            folder = str(run.checkpoints.folder)
            export_last_step(self._recipe, folder, step, run.pipeline.storage, self._cluster, self._report)
        self._report.events.emit("finished", step=step)


def _peak_device_memory() -> tuple[int, int] | None:
    """Return the fullest device's peak memory and its limit, in bytes. A CPU reports neither."""
    counts = filter(None, (device.memory_stats() for device in jax.local_devices()))
    pairs = [(count.get("peak_bytes_in_use"), count.get("bytes_limit")) for count in counts]
    return max(filter(all, pairs), default=None)
