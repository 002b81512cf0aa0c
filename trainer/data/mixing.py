"""Mix sources by tokens. Grain's own mixer counts records, which favours sources of long ones."""

from collections.abc import Sequence
from typing import Any

import grain


class MixByTokens(grain.IterDataset):
    """Draws from the source that is furthest behind its weight. One that runs out is left out."""

    def __init__(self, sources: Sequence[grain.IterDataset], weights: Sequence[float]) -> None:
        super().__init__(sources)
        self._sources, self._weights = sources, weights

    def __iter__(self) -> grain.DatasetIterator:
        return _MixIterator([iter(source) for source in self._sources], self._weights)


class _MixIterator(grain.DatasetIterator):
    def __init__(self, sources: Sequence[grain.DatasetIterator], weights: Sequence[float]) -> None:
        super().__init__(sources)
        self._sources, self._weights = sources, weights
        self._tokens = [0] * len(sources)

    def __next__(self) -> Any:
        for index in sorted(range(len(self._sources)), key=lambda i: self._tokens[i] / self._weights[i]):
            if (segment := next(self._sources[index], None)) is not None:
                self._tokens[index] += len(segment["tokens"])
                return segment
        raise StopIteration

    def get_state(self) -> dict[str, Any]:
        return {"tokens": list(self._tokens), "sources": [source.get_state() for source in self._sources]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._tokens = list(state["tokens"])
        for source, source_state in zip(self._sources, state["sources"], strict=True):
            source.set_state(source_state)
