"""`podctl generate` and `podctl eval`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from trainer.data.batch import lane_totals
from trainer.data.catalog import build_catalog
from trainer.data.chat import Chat, common_length
from trainer.data.checks import check_kept, survey
from trainer.data.examples import prompt_ids
from trainer.data.formats.reader import BadRecord
from trainer.data.pipeline import Pipeline
from trainer.models.sampling import Sampling
from trainer.models.writer import Writer
from trainer.objectives import OBJECTIVES
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.recipe import Recipe
from trainer.weights.opened import Opened


def generate(
    opened: Opened, prompt: str | list[dict[str, str]], seed: int, rules: Sampling
) -> dict[str, Any]:
    tokenizer, model, chat = opened.tokenizer, opened.model, Chat(opened.tokenizer)
    try:
        ids = prompt_ids(tokenizer, prompt) if isinstance(prompt, str) else chat.prompt(prompt)
    except BadRecord as bad:
        raise RequestError(f"Cannot use this prompt: {bad.problem}.") from None
    stop_ids = chat.stop_ids()
    new = list(Writer(model, opened.load()).write(ids, stop_ids, seed, rules))
    has_stopped = new[-1] in stop_ids
    # Decoded after the prompt, since some tokenizers drop a text's first space.
    context = ids if isinstance(prompt, str) else []
    text = tokenizer.text_of(context + new[: len(new) - has_stopped])
    return {
        "text": text[common_length(tokenizer.text_of(context), text) :],
        "ids": new,
        "has_stopped": has_stopped,
    }


def evaluate(opened: Opened, recipe: Recipe, most_rows: int | None) -> Iterator[dict[str, Any]]:
    """Messages: `progress`, and a `summary`."""
    pipeline = Pipeline(recipe, build_catalog(recipe, opened.storage), opened.tokenizer, opened.storage)
    survey(pipeline)
    objective, batches = OBJECTIVES[recipe.task](recipe), pipeline.training_batches([0])
    first = batch = next(batches)
    check_kept(pipeline, lane_totals([first.tallies]))
    score = jax.jit(
        lambda weights, rows: (objective.totals(opened.model.bind(weights), rows).loss, objective.count(rows))
    )
    weights, total, tokens = opened.load(), 0.0, 0
    for batch in itertools.islice(itertools.chain([first], batches), most_rows):
        if batch.is_empty:
            break
        with jax.set_mesh(opened.model.mesh):
            loss, count = score(weights, dict(batch.fields))
        total, tokens = total + float(loss), tokens + int(count)
        yield {"progress": {"tokens": tokens, "loss": total / tokens}}
    if not total / tokens < math.log(np.finfo(float).max):
        raise WorkError(f"The loss is {total / tokens}.", hint="The weights are probably damaged.")
    is_whole = batch.is_empty or next(batches).is_empty
    figures = {
        "perplexity": math.exp(total / tokens),
        "loss": total / tokens,
        "tokens": tokens,
        "is_whole": is_whole,
    }
    yield {"summary": figures | {"tally": lane_totals([batch.tallies])[0]}}
