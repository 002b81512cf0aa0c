"""From sources to batches: read -> shuffle -> tokenize -> split -> mix -> pack, once for each lane."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np
from numpy.typing import NDArray

from trainer.data.catalog import Catalog
from trainer.data.documents import Corpus, LaneDocuments
from trainer.data.mixing import MixByTokens
from trainer.data.shares import stable_hash
from trainer.data.storage import DataFile, Storage
from trainer.data.tokenizer import Tokenizer
from trainer.spec.recipe import Recipe, Source

# Saved positions depend on this number.
_PACKING_BINS = 64
_PREFETCHED_BATCHES = 2
FIELDS = ("inputs", "targets", "segments", "positions")

# A lane's Grain state, by the lane's number as a string.
Positions = dict[str, Any]


@dataclass(frozen=True)
class HostBatch:
    """One step's rows from some of the lanes."""

    # Each field is [rows, time], in the order of the lanes. Segment 0 is padding; documents count from 1.
    fields: Mapping[str, NDArray[np.int32]]
    positions: Positions  # from which the next batch follows

    @property
    def is_empty(self) -> bool:
        return not self.fields["segments"].any()


@dataclass(frozen=True)
class Pipeline:
    recipe: Recipe
    catalog: Catalog
    tokenizer: Tokenizer
    storage: Storage

    def training_batches(
        self, lanes: Sequence[int], positions: Positions | None = None
    ) -> Iterator[HostBatch]:
        """Endless: a lane that has run out gives rows of padding."""
        data = self.recipe.data
        corpora = self._corpora(
            "data.sources", data.sources, lambda text: not self._is_held_out(text), data.epochs
        )
        batches = _Batches(self, {lane: self._rows(corpora, lane, data.shuffle_window) for lane in lanes})
        if positions is not None:
            batches.set_state(positions)
        return grain.experimental.ThreadPrefetchDatasetIterator(batches, _PREFETCHED_BATCHES)

    def held_out_batches(self, lanes: Sequence[int]) -> list[HostBatch]:
        data = self.recipe.data
        if data.held_out is None:
            return []
        if data.held_out.sources:
            corpora = self._corpora(
                "data.held_out.sources", data.held_out.sources, lambda text: True, epochs=1
            )
        else:
            corpora = self._corpora("data.sources", data.sources, self._is_held_out, epochs=1)
        batches = _Batches(self, {lane: self._rows(corpora, lane, shuffle_window=1) for lane in lanes})
        return list(itertools.islice(batches, data.held_out.batches))

    def _is_held_out(self, text: str) -> bool:
        # By text and not by place, so that copies of a document fall on the same side.
        held_out = self.recipe.data.held_out
        return bool(held_out and held_out.fraction and stable_hash(text) < held_out.fraction * 2**64)

    def _corpora(
        self, key: str, sources: Sequence[Source], keeps: Callable[[str], bool], epochs: int | None
    ) -> list[Corpus]:
        return [
            Corpus(
                source,
                [DataFile(**file) for file in self.catalog[f"{key}.{index}"]],
                self.storage,
                keeps,
                epochs,
            )
            for index, source in enumerate(sources)
        ]

    def _rows(self, corpora: Sequence[Corpus], lane: int, shuffle_window: int) -> grain.DatasetIterator:
        data, seed = self.recipe.data, self.recipe.train.seed
        lane_seed = stable_hash(seed, lane) % 2**30  # Grain adds counters to it, within 32 bits.
        segments = [
            grain.experimental.FlatMapIterDataset(
                grain.experimental.WindowShuffleIterDataset(
                    LaneDocuments(corpus, lane, self.recipe.lanes, seed),
                    window_size=shuffle_window,
                    seed=lane_seed,
                    reverse=False,
                ),
                _ToSegments(self.tokenizer, data.sequence_length),
            )
            for corpus in corpora
        ]
        rows = grain.experimental.BestFitPackIterDataset(
            MixByTokens(segments, [corpus.source.weight for corpus in corpora]),
            length_struct={"tokens": data.sequence_length},
            num_packing_bins=_PACKING_BINS,
            seed=lane_seed,
            max_sequences_per_bin=data.max_segments,
        )
        return iter(rows)


@dataclass(frozen=True)
class _ToSegments(grain.experimental.FlatMapTransform):
    """A document as (input, target) pairs, cut to fit in rows. Every token is a target once."""

    tokenizer: Tokenizer
    length: int

    def flat_map(self, text: str) -> list[dict[str, NDArray[np.int32]]]:
        ids = np.array(
            [self.tokenizer.start_id, *self.tokenizer.encode(text), self.tokenizer.end_id], np.int32
        )
        pairs = np.stack([ids[:-1], ids[1:]], axis=-1)
        return [{"tokens": pairs[start : start + self.length]} for start in range(0, len(pairs), self.length)]


class _Batches(grain.DatasetIterator):
    def __init__(self, pipeline: Pipeline, lanes: Mapping[int, grain.DatasetIterator]) -> None:
        super().__init__(list(lanes.values()))
        self._lanes = lanes
        self._rows_per_lane = pipeline.recipe.train.batch_size // pipeline.recipe.lanes
        self._length = pipeline.recipe.data.sequence_length

    def __next__(self) -> HostBatch:
        shape = (len(self._lanes) * self._rows_per_lane, self._length)
        fields = {name: np.zeros(shape, np.int32) for name in FIELDS}
        for order, lane in enumerate(self._lanes.values()):
            for index, row in enumerate(
                itertools.islice(lane, self._rows_per_lane), order * self._rows_per_lane
            ):
                fields["inputs"][index], fields["targets"][index] = row["tokens"].T
                fields["segments"][index] = row["tokens_segment_ids"]
                fields["positions"][index] = row["tokens_positions"]
        return HostBatch(fields, self.get_state())

    def get_state(self) -> Positions:
        return {str(number): lane.get_state() for number, lane in self._lanes.items()}

    def set_state(self, state: Positions) -> None:
        for number, lane in self._lanes.items():
            lane.set_state(state[str(number)])
