"""`data preview`: the rows that a run would train on, and what they add up to."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.data.batch import lane_totals
from trainer.data.catalog import build_catalog
from trainer.data.checks import check_kept, survey
from trainer.data.pipeline import Pipeline
from trainer.data.python_docs import python_docs
from trainer.data.storage import Storage
from trainer.data.tokenizer import Tokenizer, load_tokenizer
from trainer.spec.post_training import PAIR_TASKS
from trainer.spec.recipe import Recipe

_SIDES = ("rejected", "chosen")  # by whether a segment's number is odd


def preview(
    recipe: Recipe, staged_root: str | None, hosts: int, steps: int, most_rows: int | None
) -> Iterator[dict[str, Any]]:
    """Messages: `note`s, the first `most_rows` `row`s, and a `summary` of all."""
    storage = Storage(staged_root, python_docs().encode() if recipe.uses_builtin else b"")
    pipeline = Pipeline(
        recipe,
        build_catalog(recipe, storage),
        load_tokenizer(recipe.tokenizer, storage, None, recipe.chat_template),
        storage,
    )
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
            own = np.repeat(own, 2).tolist() if recipe.task in PAIR_TASKS else own
            sizes = np.bincount(batch.fields["segments"][row], minlength=len(own) + 1)
            np.add.at(tokens, np.array(own, int), sizes[1:])
            if most_rows is None or rows_shown < most_rows:
                rows_shown += 1
                place = {"step": step, "row": row, "host": row * hosts // recipe.train.batch_size}
                fields = {name: rows[row] for name, rows in batch.fields.items()}
                segments = [
                    {
                        "source": source,
                        **_segment(fields, number, pipeline.tokenizer),
                        "tokens": int(sizes[number]),
                    }
                    | ({"side": _SIDES[number % 2]} if recipe.task in PAIR_TASKS else {})
                    for number, source in enumerate(own, 1)
                ]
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


def _segment(fields: dict[str, np.ndarray], number: int, tokenizer: Tokenizer) -> dict[str, Any]:
    own = {name: values[fields["segments"] == number].tolist() for name, values in fields.items()}
    if "trained" not in own:
        ids = own["targets"]
        return {"text": tokenizer.text_of(ids[:-1] if ids[-1] == tokenizer.end_id else ids)}
    runs = itertools.groupby(zip(own["inputs"], [0, *own["trained"]], strict=False), lambda pair: pair[1])
    parts = [
        {"text": tokenizer.spelled([token for token, _ in run]), "trained": bool(is_in)}
        for is_in, run in runs
    ]
    return {"text": tokenizer.spelled(own["inputs"]), "parts": parts}
