"""One lane's documents from one source, as a Grain data set whose state is a position in the files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grain

from trainer.data.readers import read_piece
from trainer.data.shares import lane_pieces
from trainer.data.storage import DataFile, Storage
from trainer.spec.errors import RequestError
from trainer.spec.recipe import Source


@dataclass(frozen=True)
class Corpus:
    """A source with its files, and which of its documents count."""

    source: Source
    files: Sequence[DataFile]
    storage: Storage
    keeps: Callable[[str], bool]
    epochs: int | None


class LaneDocuments(grain.IterDataset):
    def __init__(self, corpus: Corpus, lane: int, lanes: int, seed: int) -> None:
        super().__init__()
        self.corpus, self.lane, self.lanes, self.seed = corpus, lane, lanes, seed

    def __iter__(self) -> grain.DatasetIterator:
        return _DocumentIterator(self)


class _DocumentIterator(grain.DatasetIterator):
    _documents: Iterator[tuple[str, dict[str, Any]]]

    def __init__(self, dataset: LaneDocuments) -> None:
        super().__init__()
        self._dataset = dataset
        self.set_state({"epoch": 0, "piece": 0, "cursor": None})

    def __next__(self) -> str:
        text, self._position = next(self._documents)
        return text

    def get_state(self) -> dict[str, Any]:
        return self._position

    def set_state(self, state: dict[str, Any]) -> None:
        self._position = state
        self._documents = self._read(state["epoch"], state["piece"], state["cursor"])

    def _read(self, epoch: int, first_piece: int, cursor: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
        dataset, corpus = self._dataset, self._dataset.corpus
        last_fruitful_epoch = epoch
        while corpus.epochs is None or epoch < corpus.epochs:
            if corpus.epochs is None and epoch - last_fruitful_epoch > dataset.lanes:
                # By now this lane has been through every share.
                raise RequestError(f"{corpus.source.label} holds no text to train on.")
            pieces = lane_pieces(corpus.files, dataset.lane, dataset.lanes, epoch, dataset.seed)
            for index in range(first_piece, len(pieces)):
                for text, after in read_piece(pieces[index], cursor, corpus.source, corpus.storage):
                    if corpus.keeps(text):
                        last_fruitful_epoch = epoch
                        yield text, {"epoch": epoch, "piece": index, "cursor": after}
                cursor = None
            epoch, first_piece = epoch + 1, 0
