"""Settle a run's schedule at a start: keep the checkpoint's, or fit a new one to the data that is left."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trainer.checkpoints.checkpoint import Saved
from trainer.data.check.length import Length, measure_length
from trainer.data.stream.batch import Positions
from trainer.data.stream.pipeline import Pipeline
from trainer.runtime.cluster import Cluster
from trainer.spec.recipe.resuming import changes_schedule
from trainer.spec.recipe.schema import Recipe
from trainer.training.schedule import Schedule


def settle_schedule(
    recipe: Recipe,
    saved: Saved | None,
    pipeline: Pipeline,
    lanes: Sequence[int],
    positions: Positions | None,
    cluster: Cluster,
    say: Callable[[str], None],
) -> Schedule:
    """Every process must call it, with its own lanes, and all get the same schedule."""
    settings, asked = recipe.optimizer, recipe.train.steps
    # A branch may have other files under the same recipe.
    if (
        saved
        and not changes_schedule(saved.recipe, recipe)
        and saved.data.catalog.items() <= pipeline.catalog.items()
    ):
        kept = _schedule_of(saved)
        return kept if settings.from_current_rate else replace(kept, handover=None)
    length = measure_length(recipe, pipeline, lanes, positions, cluster)
    schedule = _fitted(recipe, length)
    if length:
        about = "about " * length.is_estimate
        say(f"the data ends after {about}step {length.steps} of {asked}, and the schedule is fitted to that")
    if saved:
        schedule = _changed(recipe, schedule, saved, say)
    elif settings.warmup_steps not in (None, schedule.warmup_steps):
        say(f"a warm-up of {settings.warmup_steps} steps is too long, and is cut to {schedule.warmup_steps}")
    return schedule


def _fitted(recipe: Recipe, length: Length | None) -> Schedule:
    if length is None:
        return Schedule.fitted(recipe.optimizer, recipe.train.steps)
    return Schedule.fitted(recipe.optimizer, recipe.train.steps, length.steps, is_estimate=length.is_estimate)


def _schedule_of(saved: Saved) -> Schedule:
    if saved.schedule:
        return Schedule.from_stored(saved.schedule)
    return Schedule.as_written(saved.recipe.optimizer, saved.recipe.train.steps)


def _changed(recipe: Recipe, schedule: Schedule, saved: Saved, say: Callable[[str], None]) -> Schedule:
    earlier, old, new = _schedule_of(saved), saved.recipe.optimizer, recipe.optimizer
    if (old.warmup_steps, old.max_warmup_steps) == (new.warmup_steps, new.max_warmup_steps):
        # A longer run has a longer default warm-up, which must not begin again.
        schedule = replace(schedule, warmup_steps=min(schedule.warmup_steps, earlier.warmup_steps))
    if new.from_current_rate and new.learning_rate == old.learning_rate:
        is_the_same = replace(schedule, handover=earlier.handover) == earlier
        schedule = earlier if is_the_same else schedule.going_on_from(earlier, saved.step)
    if schedule != earlier:
        before, after = earlier.rate_at(saved.step), schedule.rate_at(saved.step + 1)
        say(f"the schedule has changed: the learning rate was {before:.3g}, and goes on at {after:.3g}")
    return schedule
