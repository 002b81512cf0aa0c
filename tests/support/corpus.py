"""Made-up text, and the small recipes that train on it."""

import itertools
import json
import random

import numpy as np

from tests.support.shards import encoded
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import FIELDS, join_batches, lane_totals
from trainer.data.stream.checks import check_kept, survey
from trainer.data.stream.lane import batches_of, open_lanes
from trainer.data.tokenization.tokenizer import BYTES
from trainer.spec.recipe.loader import stored_recipe
from trainer.spec.recipe.parts import ModelSpec
from trainer.tasks.registry import pipeline_for

_WORDS = ["pod", "worker", "lane", "run", "recipe", "saves", "reads", "the", "a", "quickly", "før", "mesh"]

SMALL_RECIPE = """\
model: {dim: 32, layers: 2, heads: 4, kv_heads: 2, ffn_dim: 64}
data:
  sequence_length: 32
  lanes: 4
  shuffle_window: 16
  sources:
    - files: corpus.jsonl
train: {steps: 20, batch_size: 8, precision: float32}
optimizer: {learning_rate: 3e-3, warmup_steps: 5}
checkpoint: {every: 1000}
"""

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 18)
)


def documents(count, seed=0, max_words=12):
    rng = random.Random(seed)
    return [
        f"{seed}.{index} " + " ".join(rng.choices(_WORDS, k=rng.randint(1, max_words)))
        for index in range(count)
    ]


def write_small_recipe(folder):
    (folder / "corpus.jsonl").write_bytes(encoded("corpus.jsonl", documents(300)))
    (folder / "small.yml").write_text(SMALL_RECIPE)
    return folder / "small.yml"


def make_recipe(sources=({"builtin": "python-docs"},), *, model=(), data=(), **sections):
    settings = {
        "model": {"dim": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_dim": 64, **dict(model)},
        "data": {"sources": list(sources), "sequence_length": 128, "lanes": 1, **dict(data)},
        **sections,
    }
    return stored_recipe(settings, "test").resolve().recipe


def make_pipeline(sources, *, batch_size=4, seed=0, tokenizer=BYTES, **data):
    recipe = make_recipe(sources, data=data, train={"batch_size": batch_size, "seed": seed})
    return pipeline_for(recipe.stream, build_catalog(recipe.stream, Storage()), tokenizer, Storage())


def on_hosts(pipeline, hosts=1, positions=None):
    """The global batches of a pod whose hosts share nothing."""
    runs = np.array_split(range(pipeline.spec.lanes), hosts)
    streams = [pipeline.training_batches(lanes.tolist(), positions) for lanes in runs]
    return map(join_batches, zip(*streams, strict=False))


def held_out_batches(pipeline, lanes):
    """The held-out text as one mix, before it is told apart by source."""
    sources, spec = pipeline.sharded(pipeline.scored_corpora(), is_held_out=True), pipeline.spec
    batches = batches_of(
        open_lanes(sources, lanes, None), spec.batch_size // spec.lanes, pipeline.make_encoding()
    )
    return list(itertools.islice(batches, spec.data.held_out.batches))


def as_array(batches):
    return np.array([[batch.fields[name] for name in FIELDS] for batch in batches])


def as_saved(batch):
    return json.loads(json.dumps(batch.positions))


def until_empty(batches):
    return list(itertools.takewhile(lambda batch: not batch.is_empty, batches))


def read_all(source, lanes=4, **data):
    """One epoch's documents, sorted, after the checks that a run makes."""
    pipeline = make_pipeline([source], batch_size=lanes, lanes=lanes, **{"epochs": 1, **data})
    survey(pipeline)
    batches = on_hosts(pipeline)
    first = next(batches)
    check_kept(pipeline, lane_totals([first.tallies]))
    return sorted(texts_until_empty(itertools.chain([first], batches)))


def notes_of(source):
    """All that a launch would say of it."""
    stream, notes = make_recipe([source]).stream, []
    catalog = build_catalog(stream, Storage(), note=notes.append)
    return "\n".join(notes + survey(pipeline_for(stream, catalog, BYTES, Storage())))


def segments_of(batch):
    """Each segment's target tokens, as bytes without the end token."""
    for targets, segments in zip(batch.fields["targets"], batch.fields["segments"], strict=True):
        for segment in range(1, segments.max() + 1):
            yield bytes(int(token) for token in targets[segments == segment] if token < 256)


def texts_of(batches):
    return [segment.decode() for batch in batches for segment in segments_of(batch)]


def texts_until_empty(batches):
    return texts_of(until_empty(batches))


def model_of(recipe):
    """What `export`, `generate` and `eval` are given in place of a recipe."""
    keys = {"model", "tokenizer", "chat_template", "chat_template_kwargs", "generation_config"}
    return ModelSpec.model_validate(recipe.model_dump(include=keys) | {"is_scorer": recipe.task == "reward"})
