"""Mix sources by tokens, and predict how many passes the mix makes over each.

Grain's own mixer counts records, which favours sources of long ones. The prediction treats tokens as a
continuous flow.
"""

import math
from collections.abc import Sequence

from trainer.data.stream.batch import MixPosition
from trainer.data.stream.segments import Segment, SegmentStream, ShardedSource
from trainer.spec.recipe.data import Data
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.source import Source, weight_changes


def epochs_of(source: Source, data: Data) -> int | None:
    """Return the most passes over the source, or None if there is no limit."""
    if source.weight == 0:
        return 0
    if source.when_exhausted == "repeat":
        return None
    return source.epochs or data.epochs or (1 if source.when_exhausted else None)


def weights_now(sources: list[Source], step: int, live: list[int]) -> dict[int, float]:
    """Return the weights to draw with, or none if the data has ended. `live` sources have data left."""
    if _stopping(sources, live):
        return {}
    # If every source that has weight at this step has run out, apply a later step's weights early.
    for start in [step, *(change for change in weight_changes(sources) if change > step)]:
        weights = [source.weight_at(start) for source in sources]
        leading = [
            index
            for index, weight in enumerate(weights)
            if weight and sources[index].when_exhausted != "repeat"
        ]
        if not leading or any(index in live for index in leading):
            return {index: weights[index] for index in live if weights[index]}
    return {}


def _stopping(sources: list[Source], live: list[int]) -> list[int]:
    return [
        index
        for index, source in enumerate(sources)
        if source.when_exhausted == "stop" and index not in live and source.weight != 0
    ]


class Mixer:
    """Draws from the source that is furthest behind its weight. `head` is None once the lane has ended."""

    def __init__(
        self, sources: Sequence[ShardedSource], lane: int, position: MixPosition | None = None
    ) -> None:
        self._sources = [source.corpus.source for source in sources]
        self._changes = weight_changes(self._sources)
        starts = position["sources"] if position else [None] * len(sources)
        self.streams = [SegmentStream(source, lane, at) for source, at in zip(sources, starts, strict=True)]
        self._since = position["since"] if position else 1
        self._tokens = list(position["tokens"]) if position else [0] * len(sources)
        self.head: Segment | None = None
        self.source = 0  # the index of the source that `head` is from
        self._weigh()

    def position(self) -> MixPosition:
        sources = [stream.position() for stream in self.streams]
        return {"since": self._since, "tokens": list(self._tokens), "sources": sources}

    def go_to_step(self, step: int) -> int | None:
        """Apply that step's weights, and return the step at which they next change."""
        since = max(change for change in self._changes if change <= step)
        if since != self._since:
            self._since, self._tokens = since, [0] * len(self.streams)  # New weights start a new count.
            self._weigh()
        return next((change for change in self._changes if change > step), None)

    def advance(self) -> None:
        assert self.head is not None
        stream = self.streams[self.source]
        self._tokens[self.source] += len(self.head) - 1
        stream.advance()
        if stream.head is None:
            self._weigh()
        elif len(self.weights) == 1:
            self.head = stream.head
        else:
            self._choose()

    def _weigh(self) -> None:
        live = [index for index, stream in enumerate(self.streams) if stream.head is not None]
        self.stopped_by = _stopping(self._sources, live)
        self.weights = weights_now(self._sources, self._since, live)
        self._choose()

    def _choose(self) -> None:
        weights, tokens = self.weights, self._tokens
        if weights:
            self.source = min(weights, key=lambda index: tokens[index] / weights[index])
        self.head = self.streams[self.source].head if weights else None


def count_epochs(
    recipe: Recipe, sizes: Sequence[float], segments: Sequence[float]
) -> tuple[list[float], int]:
    """Return each source's epochs, and the last step. `sizes` are the tokens in one epoch of each."""
    limits = [
        epochs_of(source, recipe.data) if size else 0
        for source, size in zip(recipe.data.sources, sizes, strict=True)
    ]
    left = [math.inf if limit is None else limit * size for limit, size in zip(limits, sizes, strict=True)]
    densities = [count / (size or 1) for count, size in zip(segments, sizes, strict=True)]
    drawn, last_step = draw(recipe, left, densities, recipe.train.steps)
    return [tokens / size if size else 0 for tokens, size in zip(drawn, sizes, strict=True)], last_step


def draw(
    recipe: Recipe,
    left: Sequence[float],
    densities: Sequence[float],
    steps: int,
    done: float = 0,
    row_tokens: float | None = None,
) -> tuple[list[float], int]:
    """Predict the tokens drawn from each source after step `done`, and the last step, up to `steps`.

    Each source has `left` tokens, and `densities` segments for each token. Weights are followed as `Mixer`
    follows them, and a row holds at most `row_tokens` tokens and `data.max_segments` segments.
    """
    sources, left, drawn = recipe.data.sources, list(left), [0.0] * len(left)
    while done < steps and (shares := _shares(recipe, int(done) + 1, left)):
        segments_per_token = sum(share * densities[index] for index, share in shares.items())
        per_step = recipe.train.batch_size * min(
            row_tokens or recipe.input_length, recipe.data.segment_limit / segments_per_token
        )
        until = min([steps, *(change - 1 for change in weight_changes(sources) if change - 1 > done)])
        lasts = {index: left[index] / (share * per_step) for index, share in shares.items()}
        span = min(until - done, *lasts.values())
        for index, share in shares.items():
            drawn[index] += span * share * per_step
            left[index] = 0 if lasts[index] <= span else left[index] - span * share * per_step
        done = until if span == until - done else done + span
    return drawn, math.ceil(done)


def _shares(recipe: Recipe, step: int, left: list[float]) -> dict[int, float]:
    weights = weights_now(recipe.data.sources, step, [index for index, tokens in enumerate(left) if tokens])
    return {index: weight / sum(weights.values()) for index, weight in weights.items()}
