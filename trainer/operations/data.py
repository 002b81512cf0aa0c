"""The trainer's side of `podctl data preview` and `podctl data check`."""

import contextlib
import gc
import itertools
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from trainer.data.check.report import check_sources
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import Tallies, lane_totals
from trainer.data.stream.checks import check_kept, mix_notes, survey, survey_records
from trainer.data.stream.encoding import Segment
from trainer.data.stream.padding import PaddingMonitor, padding_by_cause
from trainer.data.stream.pipeline import OpenLanes, Pipeline
from trainer.data.stream.unseen import check_unseen
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.spec.errors import RequestError
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.source import source_names, weight_changes
from trainer.tasks.registry import pipeline_for
from trainer.weights.vocabulary import expected_rows


def open_pipeline(recipe: Recipe, staged_root: str | None) -> tuple[Pipeline, list[str]]:
    """Return the recipe's pipeline, and notes about its files."""
    storage = Storage(staged_root, python_docs().encode() if recipe.data.uses_builtin else b"")
    notes: list[str] = []
    tokenizer = load_tokenizer(
        recipe.tokenizer, storage, None, recipe.chat_template, recipe.chat_template_kwargs
    )
    catalog = build_catalog(recipe.stream, storage, note=notes.append)
    stream = replace(recipe.stream, vocab_size=expected_rows(recipe, tokenizer))
    return pipeline_for(stream, catalog, tokenizer, storage), notes


def check(
    recipe: Recipe, staged_root: str | None, reads_all: bool, jobs: int | None
) -> Iterator[dict[str, Any]]:
    """Yield `progress` messages, and then a `summary`."""
    pipeline, notes = open_pipeline(recipe, staged_root)
    training, refusals = pipeline.training_corpora(), {}
    for key, corpus in (training | pipeline.held_out_corpora()).items():
        try:
            notes += survey_records(key, corpus, pipeline.tokenizer, pipeline.make_encoding())
        except RequestError as error:  # The other sources are still worth a report.
            refusals[key] = error.with_hint
    try:
        check_unseen(pipeline.held_out_corpora(), training)
    except RequestError as error:
        refusals["data.held_out"] = error.with_hint
    notes += mix_notes(pipeline, training)
    for message in check_sources(recipe, pipeline, jobs, reads_all=reads_all):
        if report := message.get("summary"):
            report |= {"notes": notes, "problems": [*refusals.values(), *report["problems"]]}
        yield message


_LANES_AT_A_TIME = 8  # Each holds a shuffle window and a block of rows, which may be tens of MB.
_SECONDS_BEFORE_PROGRESS = 5


class PreviewRow(TypedDict):
    """`podctl data preview RECIPE --json` prints one line of JSON for each row of each batch."""

    step: int
    """The step that trains on this row, from 1."""
    row: int
    """The row's index in the global batch, from 0."""
    host: int
    """The host that would read it if `--hosts` hosts split the batch in order, from 0."""
    segments: list[Segment]
    """What is packed into the row: documents or pieces of them, or examples in post-training."""
    padding: int
    """The number of padding tokens."""


class _Part(NamedTuple):
    """One step's data from one group of lanes."""

    rows: list[PreviewRow]  # only the rows that are shown
    tokens: NDArray[np.int64]  # by source
    padding: Counter[str]
    tallies: dict[str, Tallies]


def preview(
    recipe: Recipe, staged_root: str | None, hosts: int, steps: int, max_rows: int | None
) -> Iterator[dict[str, Any]]:
    """Yield `note`s, the count of `lanes` read so far, the first `max_rows` `row`s, and a `summary`."""
    pipeline, notes = open_pipeline(recipe, staged_root)
    yield from ({"note": note} for note in notes + survey(pipeline))
    open_lanes, lanes = pipeline.open_training(), range(recipe.lanes)
    *earlier, last = (
        _parts(recipe, pipeline, open_lanes, lanes[first : first + _LANES_AT_A_TIME], hosts, max_rows)
        for first in lanes[::_LANES_AT_A_TIME]
    )
    with contextlib.ExitStack() as files:
        # To bound memory, read every group of lanes but the last in advance, and spool it to disk.
        replayed, start = [], time.monotonic()
        for number, parts in enumerate(earlier):
            if time.monotonic() - start > _SECONDS_BEFORE_PROGRESS:
                yield {"lanes": number * _LANES_AT_A_TIME}
            replayed.append(_spooled(recipe, parts, steps, files.enter_context(tempfile.TemporaryFile())))
        yield from _joined(recipe, pipeline, zip(*replayed, last, strict=False), steps, max_rows)


def _parts(
    recipe: Recipe, pipeline: Pipeline, open_lanes: OpenLanes, lanes: range, hosts: int, max_rows: int | None
) -> Generator[_Part, None, None]:
    encoding, batch_size = pipeline.make_encoding(), recipe.train.batch_size
    for step, batch in enumerate(open_lanes(lanes, None), 1):
        rows, tokens = list[PreviewRow](), np.zeros(len(recipe.data.sources), np.int64)
        for index, row_sources in enumerate(batch.sources):
            row = lanes.start * batch_size // recipe.lanes + index
            sizes = np.bincount(batch.fields["segments"][index], minlength=1)
            np.add.at(
                tokens, np.repeat(np.array(row_sources, int), recipe.traits.texts_per_example), sizes[1:]
            )
            if max_rows is None or (step - 1) * batch_size + row < max_rows:
                segments = encoding.describe(
                    {name: field[index] for name, field in batch.fields.items()}, row_sources
                )
                host, padding = row * hosts // batch_size, int(sizes[0])
                rows.append(PreviewRow(step=step, row=row, host=host, segments=segments, padding=padding))
        yield _Part(rows, tokens, padding_by_cause(batch, recipe), batch.tallies)


def _spooled(
    recipe: Recipe, parts: Generator[_Part, None, None], steps: int, file: IO[bytes]
) -> Iterator[_Part]:
    """Write the parts to `file`, and return an iterator that replays them.

    Lanes that have ended give the same empty rows at every later step, so their last part is repeated.
    """
    final_weights, count = weight_changes(recipe.data.sources)[-1], 0
    with contextlib.closing(parts):
        for count, part in enumerate(itertools.islice(parts, steps), 1):
            pickle.dump(part, file)
            if count >= final_weights and not part.tokens.any():
                break
    gc.collect()  # A lane's streams have reference cycles, and would otherwise stay in memory.
    file.seek(0)

    def replay() -> Iterator[_Part]:
        for _ in range(count):
            yield (part := pickle.load(file))
        for step in itertools.count(count + 1):
            yield part._replace(rows=[row | {"step": step} for row in part.rows])

    return replay()


def _joined(
    recipe: Recipe,
    pipeline: Pipeline,
    parts_by_step: Iterator[tuple[_Part, ...]],
    steps: int,
    max_rows: int | None,
) -> Iterator[dict[str, Any]]:
    sources, padding = recipe.data.sources, PaddingMonitor(recipe)
    tokens, weight_sums = np.zeros(len(sources), np.int64), np.zeros(len(sources))
    last_step, note = 0, None
    for step, parts in enumerate(itertools.islice(parts_by_step, steps), 1):
        tallies, step_tokens = lane_totals(part.tallies for part in parts), sum(part.tokens for part in parts)
        if step == 1:
            check_kept(pipeline, tallies)
        if not np.any(step_tokens):
            break
        if note:  # Report padding a step late, since the last batch of finite data is seldom full.
            yield {"note": note}
        last_step, weights = step, np.array([source.weight_at(step) for source in sources])
        tokens, weight_sums = tokens + step_tokens, weight_sums + weights / weights.sum()
        room = None if max_rows is None else max(max_rows - (step - 1) * recipe.train.batch_size, 0)
        yield from ({"row": row} for row in [row for part in parts for row in part.rows][:room])
        note = padding.after_step(
            step, int(np.sum(step_tokens)), sum((part.padding for part in parts), Counter[str]()).copy
        )
    if note and last_step in (1, steps):
        yield {"note": note}
    yield {
        "summary": {
            "steps": last_step,
            "has_ended": last_step < steps,
            "rows": last_step * recipe.train.batch_size,
            "length": recipe.input_length,
            "sequence_length": recipe.data.sequence_length,
            "sources": [
                {
                    "label": name,
                    "tokens": int(count),
                    "weight": weight / last_step,
                    "tally": tally,
                }
                for name, count, weight, tally in zip(
                    source_names(sources), tokens, weight_sums, tallies, strict=True
                )
            ],
        }
    }
