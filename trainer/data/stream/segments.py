"""One lane's stream from one source: read, shuffle, tokenize, and cut what is longer than a row."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.reader import Cursor
from trainer.data.sources.data_file import Piece
from trainer.data.stream.batch import START, SourcePosition, WindowStart
from trainer.data.stream.corpus import Corpus, Document, Example, Tally
from trainer.data.stream.shares import shard_files, share_of, stable_hash
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.data import Data

# A text segment has one more id than it has targets. Its inputs are `ids[:-1]`, and its targets `ids[1:]`.
Segment = NDArray[np.int32] | Example

# Saved positions depend on this number. It bounds a window of long documents.
_MAX_WINDOW_CHARACTERS = 8 << 20
_DOCUMENTS_AT_A_TIME = 256  # in one call of the tokenizer; no position depends on it
_SECONDS_BETWEEN_WARNINGS = 30

_log = logging.getLogger(__name__)


@dataclass
class ShardedSource:
    """A source whose files are divided into one share for each lane. All lanes use the same instance."""

    key: str  # seeds its shuffle
    corpus: Corpus
    tokenizer: Tokenizer
    data: Data
    lanes: int
    epochs: int | None  # None for no limit
    is_shuffled: bool
    row_length: int

    def __post_init__(self) -> None:
        self._shares = shard_files(self.corpus.files, self.lanes)
        self._tokenizing = ThreadPoolExecutor(1)  # The tokenizer spreads each call over the cores itself.
        # These shares are known to hold no documents. Each maps to what reading it adds to a tally.
        self.empty_shares: dict[int, Tally] = {
            number: Counter() for number, share in enumerate(self._shares) if not share
        }

    def pieces(self, share: int, epoch: int) -> list[Piece]:
        return self.shuffled(self._shares[share], "pieces", share, epoch)

    def tokenized(self, documents: list[Any]) -> Iterator[Segment]:
        """Tokenize in parts on another thread, so that the first parts can be packed meanwhile."""
        if self.corpus.make_example:
            return iter(documents)
        encode, size = self.tokenizer.encode_documents, _DOCUMENTS_AT_A_TIME
        if len(documents) <= size:
            return iter(encode(documents))
        parts = (documents[at : at + size] for at in range(0, len(documents), size))
        return itertools.chain.from_iterable(self._tokenizing.map(encode, parts))

    def shuffled(self, items: list[Any], *key: object) -> list[Any]:
        if not self.is_shuffled or len(items) < 2:
            return items
        return [items[index] for index in permutation(len(items), self.corpus.seed, self.key, *key)]


def permutation(count: int, *key: object) -> list[int]:
    """Use a raw bit generator, whose output NumPy promises never to change, unlike `Generator`'s methods."""
    return np.argsort(np.random.PCG64(stable_hash(*key)).random_raw(count), kind="stable").tolist()


class SegmentStream:
    """`head` is the next segment, or None at the end. A window never spans two epochs."""

    def __init__(self, source: ShardedSource, lane: int, position: SourcePosition | None = None) -> None:
        self._source, self._lane = source, lane
        self._length = source.data.sequence_length
        self._takes_one_segment = source.data.long_documents == "trim" or bool(source.corpus.make_example)
        position = position or START
        self._windows = self._read_windows(**position["window"])
        self._start = position["window"]
        self.tally: Tally = Counter(self._start["tally"])
        self.head: Segment | None = None
        self._tokens: Segment | None = None  # the whole document that `head` is cut from
        self._later: Iterator[Segment] = iter(())  # the window's documents after that one
        self._document = self._offset = 0
        self._next_window(position["document"], position["offset"])
        self._find_head()
        self._trained = int(position.get("trained", "0"), 16)
        self._skip_trained()

    def position(self) -> SourcePosition:
        position = SourcePosition(window=self._start, document=self._document, offset=self._offset)
        if self._trained:
            position["trained"] = f"{self._trained << 1:x}"
        return position

    def advance(self) -> None:
        assert self._tokens is not None
        self._offset += self._length
        if self._takes_one_segment or self._offset >= len(self._tokens) - 1:
            self._document, self._offset = self._document + 1, 0
            self._tokens = next(self._later, None)
            if self._tokens is None:
                self._next_window()
        self._find_head()
        if self._trained:
            self._skip_trained()

    def _skip_trained(self) -> None:
        """Skip segments whose bit is set. Bit 0 stands for `head` on entry, and for the next one on exit."""
        trained, self._trained = self._trained, 0
        while trained & 1 and self.head is not None:
            self.advance()
            trained >>= 1
        self._trained = trained >> 1

    def _find_head(self) -> None:
        tokens, offset = self._tokens, self._offset
        self.head = tokens[offset : offset + self._length + 1] if isinstance(tokens, np.ndarray) else tokens

    def _next_window(self, document: int = 0, offset: int = 0) -> None:
        self._start, documents = next(self._windows)
        start, source, self.epoch = self._start, self._source, self._start["epoch"]
        documents = source.shuffled(documents, self._lane, self.epoch, start["piece"], start["cursor"])
        self._later = source.tokenized(documents[document:])
        self._tokens = next(self._later, None)
        # After a migration, the document at a saved place may be a shorter one.
        is_within = self._tokens is None or offset < len(self._tokens) - 1
        self._document, self._offset = document, offset if is_within else 0
        if documents and document >= len(documents):
            self._next_window()

    def _read_windows(
        self, epoch: int, piece: int, cursor: Cursor | None, tally: dict[str, int]
    ) -> Iterator[tuple[WindowStart, list[Document]]]:
        """Yield each shuffle window's start position and documents. The last window is empty."""
        source, corpus = self._source, self._source.corpus

        def here(piece: int, cursor: Cursor | None) -> WindowStart:
            return {"epoch": epoch, "piece": piece, "cursor": cursor, "tally": dict(self.tally)}

        while source.epochs is None or epoch < source.epochs:
            if source.epochs is None and len(source.empty_shares) == source.lanes:
                raise corpus.nothing_kept(source.key, sum(source.empty_shares.values(), Counter()))
            share = share_of(self._lane, source.lanes, epoch)
            if share in source.empty_shares:
                self.tally.update(source.empty_shares[share])
                epoch, piece, cursor = epoch + 1, 0, None
                continue
            start, window, characters = here(piece, cursor), [], 0
            before, is_whole = self.tally.copy(), piece == 0 and cursor is None
            pieces, warned_at = source.pieces(share, epoch), time.monotonic()
            for index in range(piece, len(pieces)):
                for _, after, documents in corpus.documents(corpus.reader(pieces[index]), cursor, self.tally):
                    window += documents
                    characters += sum(map(len, documents))
                    if len(window) >= source.data.shuffle_window or characters >= _MAX_WINDOW_CHARACTERS:
                        following = here(index, after)
                        yield start, window
                        start, window, characters = following, [], 0
                cursor = None
                if not self.tally["documents"] and time.monotonic() - warned_at > _SECONDS_BETWEEN_WARNINGS:
                    warned_at = time.monotonic()
                    _log.warning(
                        "%s: none of the %d records read so far is kept", source.key, self.tally["read"]
                    )
            if window:
                yield start, window
            if is_whole and self.tally["documents"] == before["documents"]:
                source.empty_shares[share] = self.tally - before
            epoch, piece = epoch + 1, 0
        yield here(0, None), []
