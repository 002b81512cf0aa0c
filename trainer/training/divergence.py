"""Judge the loss curve: which checkpoint is the last good one, and whether the run has diverged.

A loss is *calm* while it stays near the best level that the run has reached. A checkpoint is *good* once the
next step's loss is calm, since that is the first loss to come from its weights. The test is strict, because a
false alarm only keeps one more checkpoint.

The loss has *blown up* when it is far above its best level, and also above anything that harder data could
explain. That test is lenient, because it fails the run. A model is *wrecked* if its loss went higher than any
data can drive it, or blew up just after the optimizer was changed. It has then recovered only once the loss
is calm again, because a decaying learning rate lowers even a wrecked model's loss somewhat.
"""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.checkpoints.checkpoint import SavedRun
from trainer.spec.errors import WorkError
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.source import weight_changes

MAX_BLOWN_UP_STEPS = 500  # in a row. A shorter blow-up counts as a spike, unless the run ends in it.
_WINDOW = 16  # The level is the median loss of this many steps.
_HIGH_STEPS, _VERDICT_WINDOW = 3, 5  # 3 of the last 5 must be high: a bad batch or two is no blow-up.
_DEVIATIONS, _DEVIATIONS_PER_MAD = 4, 1.4826
# This is roughly the loss, in nats, of a unigram model with a vocabulary of subwords.
_CEILING = 6.5
_CEILINGS_FOR_NEW_DATA = 4  # A model may be confidently wrong about data unlike any that it has seen.
_SETTLING_STEPS = 256  # New data reaches the step only after the rows that are already packed.
_STEPS_AFTER_OPTIMIZER_CHANGE = 256


@dataclass
class _History:
    """The state of the loss monitor, which checkpoints store."""

    recent: list[float] = field(default_factory=list)
    best: float | None = None  # the lowest level so far
    deviation: float = 0.0  # the losses' standard deviation around that level
    blown_up_steps: int = 0
    peak: float | None = None  # the highest that the loss has blown up to since it was last calm
    is_wrecked: bool = False
    on_trial_until: int = 0  # the step until which a blow-up is put down to a change of the optimizer
    settled_at: int = 0  # the step until which the level may still follow a change of the data
    # Each is a checkpoint's step, and the peak learning rate that the run had reached by then.
    good: tuple[int, float] | None = None
    unproven: tuple[int, float] | None = None  # a save that is judged once the next loss is known
    parent_rate: float | None = None  # the peak rate of a branch's parent, if that had not diverged


class LossMonitor:
    """Tracks the loss curve. Every host has one, and all are given the same losses."""

    def __init__(self, recipe: Recipe, vocab_size: int, saved: SavedRun | None, run_steps: list[int]) -> None:
        """The run resumes or branches from `saved`. `run_steps` are the checkpoints in its own folder."""
        self._rate = recipe.optimizer.learning_rate
        self._mix_changes = weight_changes(recipe.data.sources)[1:]
        self._parent, self._ceiling = recipe.checkpoint.branch_from, _CEILING
        # A calm loss may exceed the best level by this share of it, or by this floor if that is more.
        self._calm_share, self._calm_floor = 0.25, 0.3
        self._blown_up_share = 9.0 if recipe.train.loss else 0.5  # The user's own term may have any scale.
        if recipe.has_rollouts:  # A policy's loss follows the rewards, and says little of its quality.
            self._ceiling, self._calm_share, self._calm_floor = math.inf, 10.0, 10.0
        elif recipe.traits.has_token_loss:  # A uniform guess has a loss of log(vocabulary).
            self._ceiling = min(1.1 * math.log(vocab_size), _CEILING)
        self._history = _History(**((saved and saved.losses) or {}))
        if saved:
            self._resume_from(saved, recipe, run_steps)

    @property
    def good_step(self) -> int | None:
        return self._history.good[0] if self._history.good else None

    @property
    def blown_up_steps(self) -> int:
        return self._history.blown_up_steps

    @property
    def has_diverged(self) -> bool:
        """Whether the run would count as diverged if it ended now."""
        return bool(self.blown_up_steps) or self._history.is_wrecked

    def stored(self) -> dict[str, Any]:
        return asdict(self._history)

    def note_save(self, step: int, peak_rate: float) -> None:
        """Call this before `stored`, so that the checkpoint records itself as unproven."""
        self._history.unproven = step, peak_rate

    def record(self, step: int, loss: float) -> None:
        """`loss` must be finite, and include the user's extra term."""
        history = self._history
        if step in self._mix_changes:
            self._reset_level(step)
        self._judge_save_by(loss)
        history.recent = [*history.recent, loss][-_WINDOW:]
        is_settling = step < history.settled_at
        ceiling = self._ceiling * (_CEILINGS_FOR_NEW_DATA if is_settling else 1)
        level = statistics.median(history.recent)
        may_rise = (is_settling or len(history.recent) < _WINDOW) and level <= ceiling
        if history.best is None or level < history.best or may_rise:
            distances = (abs(value - level) for value in history.recent)
            history.best, history.deviation = level, _DEVIATIONS_PER_MAD * statistics.median(distances)
        limit = max(ceiling, self._limit(self._blown_up_share, floor=self._blown_up_share))
        if self._is_calm(loss):
            history.blown_up_steps, history.peak, history.is_wrecked = 0, None, False
        elif len(history.recent) >= _HIGH_STEPS and (height := self._height()) > limit:
            history.blown_up_steps, history.peak = history.blown_up_steps + 1, max(height, history.peak or 0)
            if height > _CEILINGS_FOR_NEW_DATA * self._ceiling or step <= history.on_trial_until:
                history.is_wrecked = True
        else:
            history.blown_up_steps = 0

    def trust_last_save(self) -> None:
        """Judge the last save by the last loss. Call this at the run's end, when no other loss will come."""
        if self._history.recent:
            self._judge_save_by(self._history.recent[-1])

    def describe_rise(self) -> str:
        best, peak, now = self._history.best, self._history.peak, self._history.recent[-1]
        return f"the loss rose from {best:.3g} to {peak:.3g}, and is still {now:.3g}"

    def error(
        self, step: int, cause: str, run: str, newest: int | None, kind: type[WorkError] = WorkError
    ) -> WorkError:
        """`newest` is the checkpoint from which a plain resume would go on."""
        history = self._history
        good, good_rate = history.good or (None, history.parent_rate or self._rate)
        option = f"--set optimizer.learning_rate={min(good_rate, self._rate) / 2:.3g}"
        if good is None and history.parent_rate:
            hint = f"It branched from {self._parent}, which is kept. Branch from there again, with {option}"
        elif good is None:
            hint = f"It has no checkpoint from before that. Start it again at a lower rate, with {option}"
        else:
            command = f"resume {run}" if good == newest else f"branch {run}@{good}"
            hint = (
                f"Step {good} is the last checkpoint from before that, and is kept. "
                f"To go on from it at a lower rate: podctl {command} {option}"
            )
        others = "A longer warm-up or train.skip_spikes may also help."
        error = kind(f"Training diverged at step {step}: {cause}.", hint=f"{hint}\n{others}")
        error.has_diverged = True
        return error

    def _resume_from(self, saved: SavedRun, recipe: Recipe, run_steps: list[int]) -> None:
        if saved.losses is None and saved.spikes and not saved.recipe.train.loss:
            # An earlier release kept only the latest losses, for skipping spikes.
            recent = saved.spikes["recent"]
            for step, (loss, _) in enumerate(recent, saved.step - len(recent) + 1):
                self.record(step, loss)
        history = self._history
        unproven = history.unproven or (saved.step, saved.recipe.optimizer.learning_rate)
        if saved.step in run_steps:
            history.unproven = unproven
        else:
            history.unproven = None
            history.parent_rate = None if self.has_diverged else unproven[1]
        history.good = history.good if self.good_step in run_steps else None
        if saved.recipe.optimizer != recipe.optimizer:
            history.on_trial_until = saved.step + _STEPS_AFTER_OPTIMIZER_CHANGE
        if _what_is_measured(saved.recipe) != _what_is_measured(recipe):
            self._reset_level(saved.step + 1)

    def _reset_level(self, step: int) -> None:
        """Forget losses that later ones cannot be compared with, unless the run has diverged."""
        history = self._history
        if not self.has_diverged:
            history.recent, history.best, history.settled_at = [], None, step + _SETTLING_STEPS

    def _judge_save_by(self, loss: float) -> None:
        history = self._history
        if history.unproven and self._is_calm(loss):
            history.good = history.unproven
        history.unproven = None

    def _height(self) -> float:
        """Return the loss that most of the latest steps have reached or exceeded."""
        return sorted(self._history.recent[-_VERDICT_WINDOW:])[-_HIGH_STEPS]

    def _is_calm(self, loss: float) -> bool:
        return loss <= self._limit(self._calm_share, self._calm_floor)

    def _limit(self, share: float, floor: float) -> float:
        best = self._history.best
        if best is None:
            return math.inf
        return best + max(share * abs(best), floor, _DEVIATIONS * self._history.deviation)


def _what_is_measured(recipe: Recipe) -> tuple[object, ...]:
    return recipe.data.sources, recipe.train.loss, recipe.train.options, recipe.dpo, recipe.rl
