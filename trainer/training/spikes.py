"""Compute the limits of `train.skip_spikes`, within which a step's loss and gradient norm must stay.

The host keeps the history and passes the step only two limits. No array of a checkpoint therefore depends on
this setting, and a resume may turn it on or off.
"""

import math
from collections import deque
from typing import TypedDict

import numpy as np

from trainer.spec.recipe.step import Spikes

MAX_SKIPPED_IN_A_ROW = 100
_LONGEST_SPIKE = 8  # in steps. Anything longer is a new level, which the history must learn.
_LARGEST = float(np.finfo(np.float32).max)


class SpikeHistory(TypedDict):
    """The state of `SpikeGuard`, which checkpoints store."""

    recent: list[list[float]]  # the latest steps' losses and gradient norms
    skipped: int
    in_a_row: int


class SpikeGuard:
    """Runs alike on every host. It keeps its history even when disabled, so that a resume can enable it."""

    def __init__(self, settings: Spikes | None, saved: SpikeHistory | None = None) -> None:
        self._settings = settings or Spikes()
        self._recent = deque(saved["recent"] if saved else (), self._settings.window)
        self.skipped, self.in_a_row = (saved["skipped"], saved["in_a_row"]) if saved else (0, 0)

    @property
    def limits(self) -> np.ndarray:
        """The limits for the next step's loss and gradient norm. Infinity and NaN are never within them."""
        if len(self._recent) < self._settings.window // 2:
            return np.full(2, _LARGEST, np.float32)
        recent = np.array(self._recent)
        limits = recent.mean(axis=0) + self._settings.deviations * recent.std(axis=0)
        # A history of equal values, as where all rewards tie, would otherwise stop every change.
        return np.where(np.ptp(recent, axis=0) > 0, np.minimum(limits, _LARGEST), _LARGEST).astype(np.float32)

    def record(self, loss: float, norm: float, *, was_skipped: bool) -> None:
        """Record a spike as its limit, so that it does not raise the limits enough to hide a later one."""
        is_spike = was_skipped and self.in_a_row < _LONGEST_SPIKE
        if math.isfinite(loss) and math.isfinite(norm):
            self._recent.append(np.minimum([loss, norm], self.limits).tolist() if is_spike else [loss, norm])
        self.skipped += 1 if was_skipped else 0
        self.in_a_row = self.in_a_row + 1 if was_skipped else 0

    def history(self) -> SpikeHistory:
        return {"recent": list(self._recent), "skipped": self.skipped, "in_a_row": self.in_a_row}
