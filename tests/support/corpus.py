"""Made-up text, and the small recipes that train on it."""

import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet

from trainer.data.catalog import build_catalog
from trainer.data.pipeline import Pipeline
from trainer.data.storage import Storage
from trainer.data.tokenizer import BYTES
from trainer.spec.loader import stored_recipe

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


def documents(count, seed=0, most_words=12):
    chance = random.Random(seed)
    return [
        f"{seed}.{index} " + " ".join(chance.choices(_WORDS, k=chance.randint(1, most_words)))
        for index in range(count)
    ]


def encoded(name, texts, row_group_size=7):
    """The content of a data file, in the format that `name` stands for."""
    if name.endswith(".gz"):
        return gzip.compress(encoded(name.removesuffix(".gz"), texts), mtime=0)
    if name.endswith(".parquet"):
        buffer = io.BytesIO()
        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())})
        pyarrow.parquet.write_table(table, buffer, row_group_size=row_group_size)
        return buffer.getvalue()
    lines = (
        texts if name.endswith(".txt") else [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    )
    return "".join(line + "\n" for line in lines).encode()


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


def make_pipeline(sources, *, batch_size=4, **data):
    recipe = make_recipe(sources, data=data, train={"batch_size": batch_size})
    return Pipeline(recipe, build_catalog(recipe, Storage()), BYTES, Storage())


def segments_of(batch):
    """Each segment's target tokens, as bytes without the end token."""
    for targets, segments in zip(batch.fields["targets"], batch.fields["segments"], strict=True):
        for segment in range(1, segments.max() + 1):
            yield bytes(int(token) for token in targets[segments == segment] if token < 256)


def texts_until_empty(batches):
    found = []
    while not (batch := next(batches)).is_empty:
        found += [segment.decode() for segment in segments_of(batch)]
    return found
