"""The order in which runs that began with checkpoint version 1 go on reading. No new run uses it.

Their positions are the states of exactly these Grain transformations, so nothing here may change.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np
from numpy.typing import NDArray

from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.stream.batch import FIELDS, HostBatch
from trainer.data.stream.corpus import Corpus, Document, Tally
from trainer.data.stream.positions import Positions
from trainer.data.stream.shares import has_byte_ranges, stable_hash
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.parts import StreamSpec

_BLOCK_BYTES = 8 << 20
_SNAP_DIVISOR = 10
_PACKING_BINS = 64


def layout_1_batches(
    spec: StreamSpec,
    corpora: dict[str, Corpus],
    tokenizer: Tokenizer,
    lanes: Sequence[int],
    positions: Positions | None,
    *,
    is_held_out: bool,
) -> Iterator[HostBatch]:
    data, tallies = spec.data, {str(lane): {key: Counter[str]() for key in corpora} for lane in lanes}
    epochs, window = (1, 1) if is_held_out else (data.epochs, data.shuffle_window)
    streams = {}
    for lane in lanes:
        seed = stable_hash(spec.seed, lane) % 2**30  # Grain adds counters to it, within 32 bits.
        segments = [
            grain.experimental.FlatMapIterDataset(
                grain.experimental.WindowShuffleIterDataset(
                    _Documents(key, corpus, lane, spec.lanes, epochs, tallies[str(lane)][key]),
                    window_size=window,
                    seed=seed,
                    reverse=False,
                ),
                _ToSegments(tokenizer, data.sequence_length),
            )
            for key, corpus in corpora.items()
        ]
        rows = grain.experimental.BestFitPackIterDataset(
            _Mix(segments, [corpus.source.weight_at(1) for corpus in corpora.values()]),
            length_struct={"tokens": data.sequence_length},
            num_packing_bins=_PACKING_BINS,
            seed=seed,
            max_sequences_per_bin=data.segment_limit,
        )
        streams[str(lane)] = iter(rows)
        if positions:
            streams[str(lane)].set_state(positions[str(lane)])
    count = spec.batch_size // spec.lanes
    while True:
        fields = {name: np.zeros((len(lanes) * count, data.sequence_length), np.int32) for name in FIELDS}
        for order, stream in enumerate(streams.values()):
            for index, row in enumerate(itertools.islice(stream, count), order * count):
                fields["inputs"][index], fields["targets"][index] = row["tokens"].T
                fields["segments"][index] = row["tokens_segment_ids"]
                fields["positions"][index] = row["tokens_positions"]
        states = {lane: stream.get_state() for lane, stream in streams.items()}
        yield HostBatch(
            fields, states, {lane: list(map(dict, own.values())) for lane, own in tallies.items()}
        )


def _lane_pieces(files: Sequence[DataFile], lane: int, lanes: int, epoch: int, seed: int) -> list[Piece]:
    """The files are laid end to end and cut into equal shares. Each epoch, a lane takes the next."""
    edges = [0, *itertools.accumulate(file.size for file in files)]
    share = (lane + epoch) % lanes
    low, high = _boundary(edges, share, lanes), _boundary(edges, share + 1, lanes)
    pieces = []
    for index in range(bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high)):
        file = files[index]
        start, end = max(low - edges[index], 0), min(high - edges[index], file.size)
        size = _BLOCK_BYTES if has_byte_ranges(file) else max(file.size, 1)
        pieces += [Piece(file, first, min(first + size, end)) for first in range(start, end, size)]
    order = sorted(range(len(pieces)), key=lambda index: stable_hash(seed, epoch, share, index))
    return [pieces[index] for index in order]


def _boundary(edges: list[int], share: int, lanes: int) -> int:
    exact = edges[-1] * share // lanes
    after = bisect.bisect_left(edges, exact)
    nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - exact))
    return nearest if abs(nearest - exact) * lanes * _SNAP_DIVISOR < edges[-1] else exact


class _Documents(grain.IterDataset):
    def __init__(
        self, key: str, corpus: Corpus, lane: int, lanes: int, epochs: int | None, tally: Tally
    ) -> None:
        super().__init__()
        self._key, self._corpus, self._tally = key, corpus, tally
        self._lane, self._lanes, self._epochs = lane, lanes, epochs

    def __iter__(self) -> grain.DatasetIterator:
        return _DocumentIterator(self)

    def read(self, epoch: int, piece: int, cursor: int | None) -> Iterator[tuple[Document, dict[str, Any]]]:
        corpus, last_epoch_with_data = self._corpus, epoch
        while self._epochs is None or epoch < self._epochs:
            if self._epochs is None and epoch - last_epoch_with_data > self._lanes:
                raise corpus.nothing_kept(self._key, self._tally)
            pieces = _lane_pieces(corpus.files, self._lane, self._lanes, epoch, corpus.seed)
            for index in range(piece, len(pieces)):
                for _, after, (document,) in corpus.documents(
                    corpus.reader(pieces[index]), cursor, self._tally
                ):
                    last_epoch_with_data = epoch
                    yield document, {"epoch": epoch, "piece": index, "cursor": after}
                cursor = None
            epoch, piece = epoch + 1, 0


class _DocumentIterator(grain.DatasetIterator):
    _position: dict[str, Any]
    _documents: Iterator[tuple[Document, dict[str, Any]]]

    def __init__(self, dataset: _Documents) -> None:
        super().__init__()
        self._dataset = dataset
        self.set_state({"epoch": 0, "piece": 0, "cursor": None})

    def __next__(self) -> Document:
        document, self._position = next(self._documents)
        return document

    def get_state(self) -> dict[str, Any]:
        return self._position

    def set_state(self, state: dict[str, Any]) -> None:
        self._position, self._documents = state, self._dataset.read(**state)


@dataclass(frozen=True)
class _ToSegments(grain.experimental.FlatMapTransform):
    tokenizer: Tokenizer
    length: int

    def flat_map(self, document: Document) -> list[dict[str, NDArray[np.int32]]]:
        (ids,) = self.tokenizer.encode_documents([document])
        pairs = np.stack([ids[:-1], ids[1:]], axis=-1)
        return [{"tokens": pairs[start : start + self.length]} for start in range(0, len(pairs), self.length)]


class _Mix(grain.IterDataset):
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
