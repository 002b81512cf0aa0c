"""The peer of the default job: a byte bigram model, fitted and scored on that job's very batches."""

import itertools
from pathlib import Path

import numpy as np

from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import HostBatch
from trainer.data.stream.held_out import batches_from, held_out_rows
from trainer.data.tokenization.tokenizer import BYTES
from trainer.spec.recipe.loader import read_recipe
from trainer.tasks.registry import pipeline_for

RECIPE = Path(__file__).parents[1] / "recipes" / "llama.yml"


def _count_pairs(batches: list[HostBatch]) -> np.ndarray:
    counts = np.zeros((BYTES.vocab_size, BYTES.vocab_size))
    for batch in batches:
        is_text = batch.fields["segments"] > 0
        np.add.at(counts, (batch.fields["inputs"][is_text], batch.fields["targets"][is_text]), 1)
    return counts


def bigram_held_out_loss() -> float:
    """In nats for each token, with whichever smoothing suits the held-out text best."""
    recipe = read_recipe(RECIPE).resolve(["cpu"]).recipe
    storage = Storage(python_docs=python_docs().encode())
    pipeline, lanes = (
        pipeline_for(recipe.stream, build_catalog(recipe.stream, storage), BYTES, storage),
        range(recipe.lanes),
    )
    trained = _count_pairs(list(itertools.islice(pipeline.training_batches(lanes), recipe.train.steps)))
    (rows,) = held_out_rows(pipeline, lanes)
    held_out = _count_pairs(batches_from(pipeline, rows, max(map(len, rows.values()))))
    smoothed = (trained + extra for extra in (0.001, 0.01, 0.1, 1))
    return min(
        float(-(held_out * np.log(counts / counts.sum(axis=1, keepdims=True))).sum() / held_out.sum())
        for counts in smoothed
    )
