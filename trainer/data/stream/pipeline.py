"""Turn a recipe into batches. Each lane reads, transforms, filters, shuffles, tokenizes, mixes and packs.

These are plain iterators, and Grain only prefetches from them. Its mixer counts records instead of tokens,
and its packers are slower and leave more padding. It also imports JAX, which the `data` commands do not need.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainer.data.sources.catalog import Catalog
from trainer.data.sources.conventions import DEFAULT_CONVENTIONS, Conventions
from trainer.data.sources.data_file import DataFile
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import HostBatch, Positions
from trainer.data.stream.corpus import Corpus, Document, Example
from trainer.data.stream.encoding import Encoding
from trainer.data.stream.lane import batches_of, open_lanes
from trainer.data.stream.mixing import epochs_of
from trainer.data.stream.segments import ShardedSource
from trainer.data.stream.shares import stable_hash
from trainer.data.tokenization.tokenizer import BYTES, Tokenizer, load_tokenizer
from trainer.spec.recipe.parts import StreamSpec
from trainer.spec.recipe.source import Source

TRAINING, HELD_OUT = "data.sources", "data.held_out.sources"

OpenLanes = Callable[[Sequence[int], Positions | None], Iterator[HostBatch]]


@dataclass(frozen=True)
class Pipeline:
    spec: StreamSpec
    catalog: Catalog
    tokenizer: Tokenizer
    storage: Storage
    encoding: type[Encoding]
    conventions: Conventions = DEFAULT_CONVENTIONS
    # These seed the training sources' shuffles in place of their keys, in a branch that has reordered them.
    shuffle_keys: Sequence[str] = ()

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size or self.tokenizer.vocab_size

    @property
    def held_out_fraction(self) -> float:
        held_out = self.spec.data.held_out
        return (held_out.fraction or 0) if held_out else 0

    def make_encoding(self) -> Encoding:
        return self.encoding(self.spec, self.tokenizer)

    def portable(self) -> Callable[[], "Pipeline"]:
        """Return a picklable function that reopens this pipeline. Only the byte tokenizer pickles."""
        return functools.partial(_reload_tokenizer, replace(self, tokenizer=BYTES), self.tokenizer.revision)

    def training_batches(
        self, lanes: Sequence[int], positions: Positions | None = None
    ) -> Iterator[HostBatch]:
        """Yield batches for ever. A lane that has run out gives rows of padding."""
        return self.open_training()(lanes, positions)

    def open_training(self) -> OpenLanes:
        """Shard the sources once, and return a function that opens any group of lanes."""
        sources = self.sharded(self.training_corpora(), is_held_out=False)
        rows_per_lane = self.spec.batch_size // self.spec.lanes

        def batches(lanes: Sequence[int], positions: Positions | None) -> Iterator[HostBatch]:
            yield from batches_of(open_lanes(sources, lanes, positions), rows_per_lane, self.make_encoding())

        return batches

    def scored_corpora(self) -> dict[str, Corpus]:
        return self.held_out_corpora() or self._corpora(TRAINING, self.spec.data.sources, self.is_held_out)

    def training_corpora(self) -> dict[str, Corpus]:
        keeps = (lambda document: not self.is_held_out(document)) if self.held_out_fraction else None
        return self._corpora(TRAINING, self.spec.data.sources, keeps)

    def held_out_corpora(self) -> dict[str, Corpus]:
        return self._corpora(HELD_OUT, self._held_out_sources(), None)

    def _held_out_sources(self) -> list[Source]:
        held_out = self.spec.data.held_out
        return (held_out.sources or []) if held_out else []

    def files_of(self, key: str) -> list[DataFile]:
        return [DataFile(**file) for file in self.catalog[key]]

    def overlap(self, key: str, source: Source) -> set[str]:
        """Return the training source's files that a held-out source reads too, with the same or no filter."""
        held_out_paths = {
            file["path"]
            for index, other in enumerate(self._held_out_sources())
            if (other.where, other.transform) == (source.where, source.transform)
            or not (other.where or other.transform)
            for file in self.catalog[f"{HELD_OUT}.{index}"]
        }
        return held_out_paths.intersection(file["path"] for file in self.catalog[key])

    def is_held_out(self, document: Document) -> bool:
        # Hashing the content puts copies of a document on the same side.
        held_out = self.spec.data.held_out
        document = document.identity if isinstance(document, Example) else document
        content = document if isinstance(document, str) else document.tobytes().hex()
        return bool(held_out and held_out.fraction and stable_hash(content) < held_out.fraction * 2**64)

    def _corpora(
        self, prefix: str, sources: Sequence[Source], keeps: Callable[[Document], bool] | None
    ) -> dict[str, Corpus]:
        corpora, seed = {}, self.spec.seed
        maker = self.make_encoding().make_example
        for index, source in enumerate(sources):
            key = f"{prefix}.{index}"
            files = self.files_of(key)
            if prefix == TRAINING:
                overlap = self.overlap(key, source)
                files = [file for file in files if file.path not in overlap] or files
            corpora[key] = Corpus(
                source, files, self.storage, seed, self.vocab_size, keeps, maker, self.conventions
            )
        return corpora

    def sharded(self, corpora: dict[str, Corpus], *, is_held_out: bool) -> list[ShardedSource]:
        spec, data = self.spec, self.spec.data
        build = functools.partial(
            ShardedSource, tokenizer=self.tokenizer, data=data, lanes=spec.lanes, row_length=spec.row_length
        )
        if is_held_out:
            # The text that a run is scored on must not depend on its training weights.
            is_even = self.held_out_fraction > 0 and self.conventions.mixes_held_out_evenly
            return [
                build(key, _for_evaluation(corpus, is_even=is_even), epochs=1, is_shuffled=False)
                for key, corpus in corpora.items()
            ]
        return [
            build(key, corpus, epochs=epochs_of(corpus.source, data), is_shuffled=data.shuffle)
            for key, corpus in zip(self.shuffle_keys or corpora, corpora.values(), strict=True)
        ]


def _for_evaluation(corpus: Corpus, *, is_even: bool) -> Corpus:
    """Fix the weight for all evaluations: at 1 in an even mix, or else at the source's greatest weight."""
    weight = 1 if is_even else corpus.source.weight
    if isinstance(weight, dict):
        weight = max(weight.values()) or 1
    corpus.source = corpus.source.model_copy(update={"weight": weight, "when_exhausted": None})
    return corpus


def _reload_tokenizer(pipeline: Pipeline, revision: str | None) -> Pipeline:
    spec = pipeline.spec
    tokenizer = load_tokenizer(
        spec.tokenizer,
        pipeline.storage,
        revision,
        spec.chat_template,
        spec.chat_template_kwargs,
        conventions=pipeline.conventions,
    )
    return replace(pipeline, tokenizer=tokenizer)
