"""Compute each step's learning rate. A run fits its schedule when it starts, and checkpoints store it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from trainer.checkpoints.checkpoint import SavedRun
from trainer.data.check.length import measure_length
from trainer.data.stream.batch import Positions
from trainer.data.stream.pipeline import Pipeline
from trainer.runtime.cluster import Cluster
from trainer.spec.recipe.resuming import changes_schedule
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.step import Optimizer

# Each function maps the progress through the decay to the share of the rate that is left.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}
# Data that outlasts its estimate is trained on at the final rate, which must therefore not be 0.
_MIN_FINAL_FRACTION_IF_ESTIMATED = 0.01


@dataclass(frozen=True)
class Handover:
    """The step at which a resume or a branch changed the schedule."""

    step: int
    rate: float  # the earlier schedule's rate at that step
    final_rate: float


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    steps: int  # the run's real length: `train.steps`, or fewer if the data ends first
    warmup_steps: int
    decay_steps: int
    decay_type: str
    final_fraction: float
    handover: Handover | None = None

    @classmethod
    def as_written(cls, settings: Optimizer, steps: int) -> Self:
        """Take the settings literally, as a run did if its checkpoint stores no schedule."""
        return cls(
            settings.schedule,
            settings.learning_rate,
            steps,
            settings.warmup_steps or 0,
            settings.decay_length(steps),
            settings.decay_type,
            settings.final_fraction,
        )

    @classmethod
    def fitted(
        cls, settings: Optimizer, requested: int, length: int | None = None, *, is_estimate: bool = False
    ) -> Self:
        """Fit the schedule to `requested` steps, or to `length` if the data ends at that earlier step."""
        steps = length or requested
        tenth = max(steps // 10, 1)  # A warm-up of one step starts at the peak.

        def shortened(configured: int) -> int:
            is_kept = steps == requested or 2 * configured <= steps
            return configured if is_kept else max(configured * steps // requested, tenth)

        if settings.schedule != "wsd":
            decay = 0
        else:
            decay = min(tenth, steps - 1) if settings.decay_steps is None else shortened(settings.decay_steps)
        if settings.warmup_steps is None or settings.warmup_steps > requested:
            warmup = min(settings.warmup_steps or settings.max_warmup_steps, tenth, steps - decay)
        else:
            warmup = shortened(settings.warmup_steps)
        min_final_fraction = _MIN_FINAL_FRACTION_IF_ESTIMATED if is_estimate else 0.0
        return replace(
            cls.as_written(settings, steps),
            warmup_steps=warmup,
            decay_steps=min(decay, steps - warmup),
            final_fraction=max(settings.final_fraction, min_final_fraction),
        )

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), handover=stored["handover"] and Handover(**stored["handover"]))

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def continuing_from(self, earlier: "Schedule", step: int) -> Self:
        """Scale this schedule so that it continues from the rate that `earlier` had at `step`."""
        rate, final = earlier.rate_at(step), self.peak * self.final_fraction
        # A rate of 0 would train nothing, so the schedule then applies as it is.
        if not rate or step >= self.steps or math.isclose(rate, self.rate_at(step)):
            return self
        if rate <= final:
            # The rate never rises. A mere extension holds it, and a new kind of decay falls further.
            final = rate if self.kind == earlier.kind else rate * self.final_fraction
        return replace(self, handover=Handover(step, rate, final))

    def rate_at(self, step: int) -> float:
        """`step` counts from 1, so the first step already learns. Past the end, the final rate holds."""
        step, peak, warmup, start = min(step, self.steps), self.peak, self.warmup_steps, self.handover
        if start and step <= warmup:
            return start.rate + (peak - start.rate) * (step - start.step) / (warmup - start.step)
        if start and start.step >= warmup:
            left = self._share(step) / self._share(start.step)
            return start.rate if left == 1 else start.final_rate + (start.rate - start.final_rate) * left
        if self.kind != "wsd" and step <= warmup:
            return peak * step / warmup
        if self.kind == "constant":
            return peak
        return peak * (self.final_fraction + (1 - self.final_fraction) * self._share(step))

    def _share(self, step: int) -> float:
        """Return where the rate lies between the final rate (0) and the peak (1)."""
        steps, warmup = self.steps, self.warmup_steps
        if self.kind == "wsd" and step < warmup:  # As in transformers, it warms up from its final rate.
            return step / warmup
        if self.kind == "wsd" and (decayed := step - (steps - self.decay_steps)) > 0:
            return _DECAYS[self.decay_type](decayed / self.decay_steps)
        if self.kind in ("wsd", "constant") or step <= warmup:
            return 1
        if self.kind == "linear":
            return (steps - step) / (steps - warmup)
        # Avoid `_DECAYS`, which rounds differently, so that a resumed run keeps exactly the same rates.
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def settle_schedule(
    recipe: Recipe,
    saved: SavedRun | None,
    pipeline: Pipeline,
    lanes: Sequence[int],
    positions: Positions | None,
    cluster: Cluster,
    say: Callable[[str], None],
) -> Schedule:
    """Every process must call it, with its own lanes, and all get the same schedule."""
    settings, requested = recipe.optimizer, recipe.train.steps
    # A branch may have other files under the same recipe.
    has_same_files = saved and saved.data.catalog.items() <= pipeline.catalog.items()
    if saved and has_same_files and not changes_schedule(saved.recipe, recipe):
        kept = _schedule_of(saved)
        return kept if settings.from_current_rate else replace(kept, handover=None)
    if length := measure_length(recipe, pipeline, lanes, positions, cluster):
        schedule = Schedule.fitted(settings, requested, length.steps, is_estimate=length.is_estimate)
        end = f"about step {length.steps}" if length.is_estimate else f"step {length.steps}"
        say(f"the data ends after {end} of {requested}, and the schedule is fitted to that")
    else:
        schedule = Schedule.fitted(settings, requested)
    if saved:
        schedule = _changed(recipe, schedule, saved, say)
    elif settings.warmup_steps not in (None, schedule.warmup_steps):
        say(f"a warm-up of {settings.warmup_steps} steps is too long, and is cut to {schedule.warmup_steps}")
    return schedule


def _schedule_of(saved: SavedRun) -> Schedule:
    if saved.schedule:
        return Schedule.from_stored(saved.schedule)
    return Schedule.as_written(saved.recipe.optimizer, saved.recipe.train.steps)


def _changed(recipe: Recipe, schedule: Schedule, saved: SavedRun, say: Callable[[str], None]) -> Schedule:
    earlier, old, new = _schedule_of(saved), saved.recipe.optimizer, recipe.optimizer
    if (old.warmup_steps, old.max_warmup_steps) == (new.warmup_steps, new.max_warmup_steps):
        # A longer run has a longer default warm-up, which must not begin again.
        schedule = replace(schedule, warmup_steps=min(schedule.warmup_steps, earlier.warmup_steps))
    if new.from_current_rate and new.learning_rate == old.learning_rate:
        is_the_same = replace(schedule, handover=earlier.handover) == earlier
        schedule = earlier if is_the_same else schedule.continuing_from(earlier, saved.step)
    if schedule != earlier:
        before, after = earlier.rate_at(saved.step), schedule.rate_at(saved.step + 1)
        say(f"the schedule has changed: the learning rate was {before:.3g}, and goes on at {after:.3g}")
    return schedule
