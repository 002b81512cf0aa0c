"""Give the devices their steps and read what they return, with the next step under way where it may be.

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
from trainer.training.prepare import Prepared
from trainer.training.rollouts import Rollouts
from trainer.training.step import Votes

# Running ahead delays a stop by two steps. With slower ones it gains little, and a preemption would not wait.
_SLOW_STEP_SECONDS = 1
_STEPS_IN_THE_USUAL_TIME = 15
_LEAST_SHARE_OF_THE_USUAL_TIME = 0.8


class Step(NamedTuple):
    number: int
    batch: HostBatch
    rate: float
    metrics: dict[str, Any]  # on the devices, until the step is read


class Stepper:
    """Holds the state, which each step consumes: it is that of the latest step dispatched."""

    def __init__(
        self,
        run: Prepared,
        train_step: jax.stages.Compiled,
        state: State,
        feed: BatchFeed,
        rollouts: Rollouts | None,
        heartbeat: Heartbeat,
        own_wishes: Callable[[], tuple[bool, bool]],
    ) -> None:
        """`own_wishes` are whether this host was signalled, and whether it finds it time to save."""
        self._run, self._train_step, self.state, self._feed = run, train_step, state, feed
        self._rollouts, self._heartbeat, self._own_wishes = rollouts, heartbeat, own_wishes
        self._place_votes = functools.cache(lambda votes: place_votes(votes, run.functions.votes_sharding))
        self._in_flight: deque[Step] = deque()
        self._placed: Batch | None = None
        self._own_seconds, self.began = 0.0, time.perf_counter()  # of the step that is read next
        self.dispatched, self._is_slow = run.saved_step, True
        self._latest_seconds: deque[float] = deque(maxlen=_STEPS_IN_THE_USUAL_TIME)
        self._has_head_start = False  # The step that is read next was dispatched before `began`.

    def dispatch(self) -> None:
        run, recipe = self._run, self._run.recipe
        self._stage_next_batch()
        placed, batch, self._placed = self._placed, self._feed.pop(), None
        assert placed is not None
        number = self.dispatched = self.dispatched + 1
        rate, own_votes = run.schedule.rate_at(number), self._vote()
        self._wait_in(self._in_flight[0].number if self._in_flight else number)
        if self._are_devices_idle():
            self._own_seconds += time.perf_counter() - self.began
        if self._rollouts:
            placed = self._rollouts.complete(self.state, placed, batch, number)
            self._wait_in(number)
        limits = [run.spikes.limits] if recipe.train.skip_spikes else []
        votes = self._place_votes(own_votes)
        self.state, metrics = self._train_step(self.state, placed, np.float32(rate), votes, *limits)
        self._in_flight.append(Step(number, batch, rate, metrics))
        if not own_votes.lacks_next_batch:  # While the devices work, fetch what follows.
            fetching_since = time.perf_counter()
            self._stage_next_batch()
            if self._are_devices_idle():  # So the wait was not hidden.
                self._own_seconds += time.perf_counter() - fetching_since

    def read(self) -> tuple[Step, float]:
        """The oldest step that is in flight, once it has ended, and its seconds."""
        step = self._in_flight.popleft()
        self._wait_in(step.number)
        step = step._replace(metrics=jax.device_get(step.metrics))
        began, self.began = self.began, time.perf_counter()
        self._heartbeat.count_step(self.began - began, min(self._own_seconds, self.began - began))
        seconds = self._true_seconds(self.began - began)
        self._own_seconds, self._is_slow = 0.0, seconds > _SLOW_STEP_SECONDS
        self._has_head_start = bool(self._in_flight)
        return step, seconds

    def _true_seconds(self, measured: float) -> float:
        """If this host was late to read the step before, the devices did part of this one in the meantime.

        The host cannot see how much. But all steps do the same work, so this one took the usual time, or
        half of the time of the two if that is less.
        """
        earlier, estimate = self._latest_seconds, 0.0
        if self._has_head_start:
            estimate = min(statistics.median_low(earlier), (earlier[-1] + measured) / 2)
        earlier.append(measured)
        return estimate if measured < _LEAST_SHARE_OF_THE_USUAL_TIME * estimate else measured

    def _stage_next_batch(self) -> None:
        """Also waits for the one after it, on which its step votes."""
        if self._placed is None and (batch := self._feed.peek(0)) is not None:
            self._heartbeat.doing("input")
            self._placed = self._run.placement.place(batch)
            self._feed.wait_a_while_for(1)

    def _vote(self) -> Votes:
        was_signalled, is_time_to_save = self._own_wishes()
        after_next, upcoming = self._feed.peek(1), self._feed.peek(0)  # So never the one without the other.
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

    def _wait_in(self, number: int) -> None:
        self._heartbeat.step = number
        # The first loads the program onto the devices, which may take as long as a compile.
        activity = "step" if number > self._run.saved_step + 1 else "in its first step"
        self._heartbeat.doing(activity, is_waiting=True)
