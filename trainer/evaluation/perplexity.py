"""Measure a model's perplexity and bits per byte on a source."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.data.sources.catalog import Catalog, build_catalog
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import lane_totals
from trainer.data.stream.checks import check_kept, survey
from trainer.data.stream.pipeline import TRAINING
from trainer.data.tokenization.tokenizer import ByteCounter, Tokenizer
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.packing import Group, Row, padded_width
from trainer.evaluation.results import SourceResults
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.recipe.data import Data
from trainer.spec.recipe.parts import ModelSpec, StreamSpec
from trainer.spec.recipe.source import Source
from trainer.tasks.registry import pipeline_for

_SCORED_SPLITS = ("test", "validation")
_USUAL_LENGTH = 1024


def default_length(model: ModelSpec, trained_length: int | None) -> int:
    """Cap the model's length, since a published one may take 100,000 tokens, which is too slow a default."""
    most = max(trained_length or 0, _USUAL_LENGTH)
    return min(model.model.max_length or most, most)


def scoring_stream(model: ModelSpec, source: Source, length: int, *, is_chat: bool) -> StreamSpec:
    """Describe a stream that reads the source once, in its own order, a row at a time."""
    return StreamSpec(
        task="sft" if is_chat else "pretrain",
        data=Data(sources=[source], sequence_length=length, epochs=1, shuffle=False),
        tokenizer=model.tokenizer,
        chat_template=model.chat_template,
        chat_template_kwargs=model.chat_template_kwargs,
        vocab_size=model.model.vocab_size,
        row_length=length,
        batch_size=1,
        lanes=1,
        seed=0,
    )


class Perplexity:
    def __init__(self, stream: StreamSpec, tokenizer: Tokenizer, storage: Storage) -> None:
        stream, catalog, notes = _choose_split(stream, storage)
        pipeline = pipeline_for(stream, catalog, tokenizer, storage)
        key = f"{TRAINING}.0"
        self.notes = [note.replace(key, "SOURCE", 1) for note in notes + survey(pipeline)]
        self._start_token, self._end_token = (
            None if stream.task == "sft" else tokenizer.text_with_special([token])
            for token in (tokenizer.start_id, tokenizer.end_id)
        )
        self._length = stream.row_length
        self._width, self._bytes = padded_width(stream.row_length), ByteCounter(tokenizer)
        self._batches = pipeline.training_batches([0])
        self._next = self._last = next(self._batches)
        check_kept(pipeline, lane_totals([self._next.tallies]))

    def measure(
        self, evaluator: Evaluator, max_rows: int | None, on_progress: Callable[[int, float], None]
    ) -> dict[str, Any]:
        rows = itertools.islice(self._rows(), max_rows)
        count = evaluator.rows_at_once(max_rows, self._width)
        nats, tokens, size = 0.0, 0, 0
        while batch := list(itertools.islice(rows, count)):
            masks: list[np.ndarray] = []
            packed = [_segments(fields, masks) for fields in batch]
            if not tokens:  # A source that ends within its first batch needs no more rows than it has.
                count = evaluator.rows_at_once(len(batch), self._width)
            for number, scored in evaluator.score_rows(packed, count, self._width).items():
                nats -= scored.log_probabilities[masks[number]].sum(dtype=np.float64)
            for (before,), (targets,), (number,) in itertools.chain(*packed):
                pairs = itertools.compress(itertools.pairwise([before, *targets]), masks[number])
                size += sum(self._bytes.of(token, last) for last, token in pairs)
                tokens += int(masks[number].sum())
            on_progress(tokens, nats / tokens)
        if not nats / tokens < math.log(np.finfo(float).max):
            raise WorkError(f"The loss is {nats / tokens}.", hint="The weights are probably damaged.")
        results: SourceResults = {
            "perplexity": math.exp(nats / tokens),
            "loss": nats / tokens,
            "bits_per_byte": nats / math.log(2) / size if size else None,
            "tokens": tokens,
            "is_whole": self._next.is_empty,
            "length": self._length,
            "start_token": self._start_token,
            "end_token": self._end_token,
        }
        tallies = (self._next if self._next.is_empty else self._last).tallies
        return {**results, "tally": lane_totals([tallies])[0]}

    def _rows(self) -> Iterator[Mapping[str, np.ndarray]]:
        while not self._next.is_empty:
            self._last, self._next = self._next, next(self._batches)
            yield {name: field[0] for name, field in self._last.fields.items()}


def _choose_split(stream: StreamSpec, storage: Storage) -> tuple[StreamSpec, Catalog, list[str]]:
    """List the source's files. If it names no split, prefer the test split and then validation."""
    (source,), notes = stream.data.sources, list[str]()
    is_chosen = "split" in source.model_fields_set or source.builtin or source.data_files
    for split in () if is_chosen else _SCORED_SPLITS:
        data = stream.data.model_copy(update={"sources": [source.model_copy(update={"split": split})]})
        with contextlib.suppress(RequestError):  # If the split is not the cause, the last try meets it again.
            catalog = build_catalog(chosen := replace(stream, data=data), storage, note=notes.append)
            return chosen, catalog, notes if source.files else [f"Scoring the split '{split}'.", *notes]
    return stream, build_catalog(stream, storage, note=notes.append), notes


def _segments(fields: Mapping[str, np.ndarray], masks: list[np.ndarray]) -> Row:
    """Turn each segment into a request, and append to `masks` which of its targets count."""
    row = []
    for segment in range(1, fields["segments"].max() + 1):
        inside = fields["segments"] == segment
        first_input, targets = fields["inputs"][inside][:1].tolist(), fields["targets"][inside].tolist()
        row.append(Group(first_input, [targets], [len(masks)]))
        masks.append(fields.get("trained", inside)[inside].astype(bool))
    return row
