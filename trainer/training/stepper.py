"""Dispatch steps to the devices and read their metrics, running one step ahead where that is safe.

The next step is dispatched before this one's metrics are read, so that the devices do not wait for Python.
That step consumes this one's state, so all hosts must have voted a step earlier that they have its batch and
need no pause. Steps with rollouts or `train.skip_spikes` never run ahead, because their input depends on the
step before.
"""

import functools
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from trainer.checkpoints.integrity import State
from trainer.data.stream.batch import HostBatch
from trainer.runtime.heartbeat import Heartbeat
from trainer.tasks.objective import Batch
from trainer.training.batch_feed import BatchFeed
from trainer.training.placement import place_votes
from trainer.training.prepare import PreparedRun
from trainer.training.rollouts import Rollouts
from trainer.training.step import Votes

# Running ahead delays a stop by two steps. Slower steps gain little from it, and risk missing a preemption.
_SLOW_STEP_SECONDS = 1
_TIMING_WINDOW = 15
_MIN_SHARE_OF_MEDIAN = 0.8


class Step(NamedTuple):
    number: int
    batch: HostBatch
    rate: float
    metrics: dict[str, Any]  # on the devices, until the step is read


class Stepper:
    """Holds the state of the latest step dispatched. Each step consumes the state of the one before."""

    def __init__(
        self,
        run: PreparedRun,
        train_step: jax.stages.Compiled,
        state: State,
        feed: BatchFeed,
        rollouts: Rollouts | None,
        heartbeat: Heartbeat,
        local_flags: Callable[[], tuple[bool, bool]],
    ) -> None:
        """`local_flags` returns whether this host was signalled, and whether its clock says to save."""
        self._run, self._train_step, self.state, self._feed = run, train_step, state, feed
        self._rollouts, self._heartbeat, self._local_flags = rollouts, heartbeat, local_flags
        self._place_votes = functools.cache(lambda votes: place_votes(votes, run.functions.votes_sharding))
        self._in_flight: deque[Step] = deque()
        self._placed: Batch | None = None
        self.began = time.perf_counter()  # when the step that is read next began
        self._host_seconds = 0.0  # how long the devices have waited for this host in that step
        self.dispatched = run.saved_step
        self._is_slow = True
        self._latest_seconds: deque[float] = deque(maxlen=_TIMING_WINDOW)
        self._has_head_start = False  # The step that is read next was dispatched before `began`.

    def dispatch(self) -> None:
        run, recipe = self._run, self._run.recipe
        self._place_next_batch()
        placed, self._placed = self._placed, None
        batch = self._feed.pop()
        assert placed is not None
        number = self.dispatched = self.dispatched + 1
        rate, local_votes = run.schedule.rate_at(number), self._vote()
        self._report_waiting(self._in_flight[0].number if self._in_flight else number)
        if self._are_devices_idle():
            self._host_seconds += time.perf_counter() - self.began
        if self._rollouts:
            placed = self._rollouts.complete(self.state, placed, batch, number)
            self._report_waiting(number)
        limits = [run.spikes.limits] if recipe.train.skip_spikes else []
        votes = self._place_votes(local_votes)
        self.state, metrics = self._train_step(self.state, placed, np.float32(rate), votes, *limits)
        self._in_flight.append(Step(number, batch, rate, metrics))
        if not local_votes.lacks_next_batch:  # While the devices work, fetch what follows.
            fetching_since = time.perf_counter()
            self._place_next_batch()
            if self._are_devices_idle():  # The step did not hide the wait.
                self._host_seconds += time.perf_counter() - fetching_since

    def read(self) -> tuple[Step, float]:
        """Wait for the oldest step in flight, and return it with its duration in seconds."""
        step = self._in_flight.popleft()
        self._report_waiting(step.number)
        step = step._replace(metrics=jax.device_get(step.metrics))
        began, self.began = self.began, time.perf_counter()
        self._heartbeat.count_step(self.began - began, min(self._host_seconds, self.began - began))
        seconds = self._corrected_seconds(self.began - began)
        self._host_seconds, self._is_slow = 0.0, seconds > _SLOW_STEP_SECONDS
        self._has_head_start = bool(self._in_flight)
        return step, seconds

    def _corrected_seconds(self, measured: float) -> float:
        """Correct the time of a step that partly ran while this host was late in reading the one before.

        The host cannot see how much of it ran then. But all steps do the same work, so assume the median
        time, or half of the two steps' time if that is less.
        """
        earlier, estimate = self._latest_seconds, 0.0
        if self._has_head_start:
            estimate = min(statistics.median_low(earlier), (earlier[-1] + measured) / 2)
        earlier.append(measured)
        return estimate if measured < _MIN_SHARE_OF_MEDIAN * estimate else measured

    def _place_next_batch(self) -> None:
        """Put the next batch on the devices, and wait for the one after it, which its step votes on."""
        if self._placed is None and (batch := self._feed.peek(0)) is not None:
            self._heartbeat.begin("input")
            self._placed = self._run.placement.place(batch)
            self._feed.wait_with_backoff(1)

    def _vote(self) -> Votes:
        was_signalled, is_time_to_save = self._local_flags()
        # Peek at batch 1 first: the reader thread may append between the two calls.
        after_next, upcoming = self._feed.peek(1), self._feed.peek(0)
        needs_step_before = bool(self._rollouts or self._run.recipe.train.skip_spikes)
        return Votes(
            was_signalled=was_signalled,
            has_more_data=upcoming is None or not upcoming.is_empty,
            is_time_to_save=is_time_to_save,
            lacks_next_batch=upcoming is None,
            has_data_after_next=after_next is not None and not after_next.is_empty,
            cannot_run_ahead=after_next is None or needs_step_before or self._is_slow,
            is_slow=self._is_slow,
        )

    def _are_devices_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1].metrics["loss"].is_ready()

    def _report_waiting(self, number: int) -> None:
        self._heartbeat.step = number
        # The first step loads the program onto the devices, which may take as long as compiling it.
        activity = "step" if number > self._run.saved_step + 1 else "in its first step"
        self._heartbeat.begin(activity, is_waiting=True)
