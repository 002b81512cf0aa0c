"""Tell the user when rows are more than a tenth padding, and why."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from trainer.data.stream.batch import HostBatch
from trainer.data.stream.packing import BLOCK_ROWS
from trainer.spec.recipe.schema import Recipe

_WORTH_A_NOTE = 0.1
_ENDED, _FULL, _GAPS = "ended", "full", "gaps"  # Another cause is the index of a source that stops a lane.

Causes = Mapping[str, int]  # tokens of padding, by cause


def padding_by_cause(batch: HostBatch, recipe: Recipe) -> Counter[str]:
    segments = batch.fields["segments"]
    padding, counts = np.count_nonzero(segments == 0, axis=1), segments.max(axis=1)
    is_full = counts >= recipe.data.segment_limit * recipe.traits.texts_per_example
    ending = str(min(batch.stopped_by)) if batch.stopped_by else _ENDED
    has_ended = (counts == 0) | (np.array(batch.is_last or False) & ~is_full)
    rows = {ending: has_ended, _FULL: is_full, _GAPS: ~has_ended & ~is_full}
    return Counter({cause: int(padding[mask].sum()) for cause, mask in rows.items()})


class PaddingMonitor:
    """Averages padding over the latest steps, since a few rows may have gaps. Each cause is noted once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._steps: deque[tuple[int, Callable[[], Causes]]] = deque(
            maxlen=-(-BLOCK_ROWS // recipe.train.batch_size)
        )
        self._threshold, self._noted = _WORTH_A_NOTE, set[str]()

    def after_step(
        self,
        step: int,
        tokens: int,
        local_causes: Callable[[], Causes],
        gather: Callable[[Causes], Iterable[Causes]] = lambda causes: [causes],
    ) -> str | None:
        """Return any note. `tokens` counts all hosts, so either all of them call `gather` or none does."""
        recipe = self._recipe
        if recipe.has_rollouts:  # A row is one prompt, and the room for its completion.
            return None
        self._steps.append((tokens, local_causes))
        room = len(self._steps) * recipe.train.batch_size * recipe.input_length
        share = 1 - sum(count for count, _ in self._steps) / room
        if share <= self._threshold:
            self._threshold = min(self._threshold, max(share + _WORTH_A_NOTE / 2, _WORTH_A_NOTE))
            return None
        self._threshold = share + _WORTH_A_NOTE
        local = sum((Counter(causes()) for _, causes in self._steps), Counter[str]())
        ((cause, _),) = sum(map(Counter, gather(local)), Counter[str]()).most_common(1)
        if cause in self._noted:
            return None
        self._noted.add(cause)
        return f"At step {step}, padding is {share:.0%} of the rows. {self._explained(cause)}"

    def _explained(self, cause: str) -> str:
        data, lanes = self._recipe.data, self._recipe.lanes
        kind = "examples" if self._recipe.traits.is_post_training else "documents"
        if cause == _FULL:
            return (
                f"The {kind} are short, and a row takes only {data.segment_limit}: raise data.max_segments."
            )
        if cause == _GAPS:
            return (
                f"The {kind} leave gaps that no other fits, in rows of {data.sequence_length:,} tokens: "
                "change data.sequence_length or, with little data, lower data.lanes."
            )
        if cause == _ENDED and lanes == 1:
            return "The data has run out, and the last rows are empty. For more steps, raise data.epochs."
        streams = f"The data is read as {lanes} parallel streams (data.lanes)."
        if cause == _ENDED:
            return (
                f"{streams} Some have run out, and give empty rows until all have. "
                "If that is early, lower data.lanes or train.batch_size, or raise data.epochs."
            )
        source = data.sources[int(cause)]
        subject = f"data.sources.{cause} ({source.name or source.label})"
        if lanes == 1:
            return f"{subject} has run out, and its `when_exhausted: stop` ends the data. Use repeat or drop."
        return (
            f"{streams} Some have run out of {subject}, and its `when_exhausted: stop` leaves their rows "
            "empty. Use repeat or drop, or fewer data.lanes."
        )
