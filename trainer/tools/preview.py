"""`data preview`: the rows that a run would train on, and what they add up to."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import lane_totals
from trainer.data.stream.checks import check_kept, check_vocabulary, survey
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.spec.recipe.schema import Recipe
from trainer.tasks.registry import pipeline_for


def preview(
    recipe: Recipe, staged_root: str | None, hosts: int, steps: int, max_rows: int | None
) -> Iterator[dict[str, Any]]:
    """Messages: `note`s, the first `max_rows` `row`s, and a `summary` of all."""
    storage = Storage(staged_root, python_docs().encode() if recipe.data.uses_builtin else b"")
    tokenizer = load_tokenizer(recipe.tokenizer, storage, None, recipe.chat_template)
    pipeline = pipeline_for(recipe.stream, build_catalog(recipe.stream, storage), tokenizer, storage)
    encoding = pipeline.encoding(pipeline.spec, tokenizer)
    check_vocabulary(recipe.model, tokenizer)
    yield from ({"note": note} for note in survey(pipeline))
    sources, rows_shown, last_step = recipe.data.sources, 0, 0
    tokens, asked = np.zeros(len(sources), np.int64), np.zeros(len(sources))
    for step, batch in enumerate(itertools.islice(pipeline.training_batches(range(recipe.lanes)), steps), 1):
        if step == 1:
            check_kept(pipeline, lane_totals([batch.tallies]))
        if batch.is_empty:
            break
        last_step, weights = step, np.array([source.weight_at(step) for source in sources])
        asked += weights / weights.sum()
        for row, own in enumerate(batch.sources):
            sizes = np.bincount(batch.fields["segments"][row], minlength=1)
            np.add.at(tokens, np.repeat(np.array(own, int), recipe.traits.texts_per_example), sizes[1:])
            if max_rows is None or rows_shown < max_rows:
                rows_shown += 1
                place = {"step": step, "row": row, "host": row * hosts // recipe.train.batch_size}
                segments = encoding.describe({name: rows[row] for name, rows in batch.fields.items()}, own)
                yield {"row": place | {"segments": segments, "padding": int(sizes[0])}}
    yield {
        "summary": {
            "steps": last_step,
            "has_ended": last_step < steps,
            "rows": last_step * recipe.train.batch_size,
            "length": recipe.input_length,
            "sources": [
                {"label": source.label, "tokens": int(count), "weight": weight / last_step, "tally": tally}
                for source, count, weight, tally in zip(
                    sources, tokens, asked, lane_totals([batch.tallies]), strict=True
                )
            ],
        }
    }
