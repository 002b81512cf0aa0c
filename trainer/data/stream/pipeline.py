"""From a recipe to batches. For each lane: read, transform, filter, shuffle, tokenize, mix and pack."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trainer.data.sources.catalog import Catalog
from trainer.data.sources.data_file import DataFile
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import HostBatch
from trainer.data.stream.corpus import Corpus, Document
from trainer.data.stream.encoding import Encoding
from trainer.data.stream.example import Example
from trainer.data.stream.lane import batches_of, open_lanes
from trainer.data.stream.positions import Positions
from trainer.data.stream.segments import DealtSource
from trainer.data.stream.shares import stable_hash
from trainer.data.tokenization.tokenizer import Tokenizer
from trainer.spec.recipe.data import Data, Source
from trainer.spec.recipe.parts import StreamSpec

# How the stream is cut and ordered. A run keeps the layout that it began with.
LAYOUT = 2
TRAINING, HELD_OUT = "data.sources", "data.held_out.sources"


@dataclass(frozen=True)
class Pipeline:
    spec: StreamSpec
    catalog: Catalog
    tokenizer: Tokenizer
    storage: Storage
    encoding: type[Encoding]
    layout: int = LAYOUT

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size or self.tokenizer.vocab_size

    def training_batches(
        self, lanes: Sequence[int], positions: Positions | None = None
    ) -> Iterator[HostBatch]:
        """Endless: a lane that has run out gives rows of padding."""
        return self._batches(self.training_corpora(), lanes, positions, is_held_out=False)

    def held_out_batches(self, lanes: Sequence[int]) -> list[HostBatch]:
        held_out = self.spec.data.held_out
        if held_out is None:
            return []
        corpora = self.held_out_corpora() or self._corpora(
            TRAINING, self.spec.data.sources, self._is_held_out
        )
        return list(itertools.islice(self._batches(corpora, lanes, None, is_held_out=True), held_out.batches))

    def training_corpora(self) -> dict[str, Corpus]:
        held_out = self.spec.data.held_out
        keeps = (lambda document: not self._is_held_out(document)) if held_out and held_out.fraction else None
        return self._corpora(TRAINING, self.spec.data.sources, keeps)

    def held_out_corpora(self) -> dict[str, Corpus]:
        held_out = self.spec.data.held_out
        return self._corpora(HELD_OUT, (held_out and held_out.sources) or [], None)

    def files_of(self, key: str) -> list[DataFile]:
        return [DataFile(**file) for file in self.catalog[key]]

    def overlap(self, key: str, source: Source) -> set[str]:
        """The files of a training source that a held-out source reads too, with no filter between them."""
        held_out = self.spec.data.held_out
        theirs = {
            file["path"]
            for index, other in enumerate((held_out and held_out.sources) or [])
            if (other.where, other.transform) == (source.where, source.transform)
            or not (other.where or other.transform)
            for file in self.catalog[f"{HELD_OUT}.{index}"]
        }
        return theirs.intersection(file["path"] for file in self.catalog[key])

    def _is_held_out(self, document: Document) -> bool:
        # By content and not by place, so that copies of a document fall on the same side.
        held_out = self.spec.data.held_out
        document = document.identity if isinstance(document, Example) else document
        content = document if isinstance(document, str) else document.tobytes().hex()
        return bool(held_out and held_out.fraction and stable_hash(content) < held_out.fraction * 2**64)

    def _corpora(
        self, prefix: str, sources: Sequence[Source], keeps: Callable[[Document], bool] | None
    ) -> dict[str, Corpus]:
        corpora, seed = {}, self.spec.seed
        maker = self.encoding(self.spec, self.tokenizer).make_example
        for index, source in enumerate(sources):
            key = f"{prefix}.{index}"
            files = self.files_of(key)
            if prefix == TRAINING and self.layout > 1:
                overlap = self.overlap(key, source)
                files = [file for file in files if file.path not in overlap] or files
            corpora[key] = Corpus(source, files, self.storage, seed, self.vocab_size, keeps, maker)
        return corpora

    def _batches(
        self,
        corpora: dict[str, Corpus],
        lanes: Sequence[int],
        positions: Positions | None,
        *,
        is_held_out: bool,
    ) -> Iterator[HostBatch]:
        spec, data = self.spec, self.spec.data
        if self.layout == 1:
            from trainer.data.stream.layout_1 import layout_1_batches  # Grain imports JAX, in seconds.

            yield from layout_1_batches(
                spec, corpora, self.tokenizer, lanes, positions, is_held_out=is_held_out
            )
            return
        deal = functools.partial(
            DealtSource,
            tokenizer=self.tokenizer,
            data=data,
            lanes=spec.lanes,
            row_length=spec.row_length,
        )
        sources = [
            deal(key, _for_evaluation(corpus), epochs=1, is_shuffled=False)
            if is_held_out
            else deal(key, corpus, epochs=_epochs_of(corpus.source, data), is_shuffled=data.shuffle)
            for key, corpus in corpora.items()
        ]
        yield from batches_of(
            open_lanes(sources, lanes, positions),
            spec.batch_size // spec.lanes,
            self.encoding(spec, self.tokenizer),
        )


def _epochs_of(source: Source, data: Data) -> int | None:
    if source.when_exhausted == "repeat":
        return None
    return source.epochs or data.epochs or (1 if source.when_exhausted else None)


def _for_evaluation(corpus: Corpus) -> Corpus:
    """The same mix at every evaluation, whatever the schedule: each source at its greatest weight."""
    weight = corpus.source.weight
    constant = max(weight.values()) or 1 if isinstance(weight, dict) else weight
    corpus.source = corpus.source.model_copy(update={"weight": constant, "when_exhausted": None})
    return corpus
