"""Which text is held out, and each source's loss."""

import math

import numpy as np
import pytest

from tests.support.corpus import (
    documents,
    held_out_batches,
    make_pipeline,
    make_recipe,
    segments_of,
    texts_of,
)
from trainer.data.stream.held_out import batches_from, held_out_rows
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.metrics import evaluation_metrics
from trainer.spec.recipe.source import source_names
from trainer.training.held_out import read_held_out, score_held_out


@pytest.fixture
def sources(tmp_path):
    for name, seed in (("web", 0), ("books", 1)):
        (tmp_path / f"{name}.txt").write_text("\n".join(documents(400, seed, max_words=4 + 8 * seed)))
    return [
        {"files": str(tmp_path / "web.txt"), "keep_probability": 0.9},
        {"files": str(tmp_path / "books.txt")},
    ]


def read(pipeline):
    return read_held_out(pipeline, range(pipeline.spec.lanes), Cluster(Membership()), pytest.fail)


def test_with_tokens_the_text_depends_on_neither_the_mix_the_batch_the_rows_nor_the_seed(sources):
    held_out = {"fraction": 0.3, "tokens": 1000}
    reweighted = [sources[1] | {"weight": 0}, sources[0] | {"weight": 9}]
    runs = [
        make_pipeline(sources, held_out=held_out),
        make_pipeline(reweighted, held_out=held_out, batch_size=12, lanes=6, seed=5, sequence_length=24),
    ]

    first, second = ({each.name: each for each in read(run)} for run in runs)

    for name in ("web", "books"):
        ours, theirs = (
            sorted(b"".join(segment for batch in run[name].batches for segment in segments_of(batch)))
            for run in (first, second)
        )
        assert ours == theirs
        assert sum((batch.fields["segments"] > 0).sum() for batch in second[name].batches) == 1000
        assert (first[name].size, first[name].fingerprint) == (len(ours), second[name].fingerprint)
    other = read(make_pipeline(sources, held_out=held_out | {"tokens": 999}))
    assert len({each.fingerprint for each in [*first.values(), *other]}) == 4


@pytest.mark.parametrize("count", [1, 2])
def test_with_batches_the_text_is_what_it_was_before_it_was_told_apart_by_source(sources, count):
    pipeline = make_pipeline(sources[:count], held_out={"fraction": 0.3, "batches": 3}, lanes=2)

    found = read(pipeline)

    assert sorted(texts_of(batch for each in found for batch in each.batches)) == sorted(
        texts_of(held_out_batches(pipeline, [0, 1]))
    )
    assert [{text[0] for text in texts_of(each.batches)} for each in found] == [{"0"}, {"1"}][:count]


@pytest.mark.parametrize("amount", [{"batches": 3}, {"tokens": 700}])
def test_each_host_gets_its_own_rows_of_the_same_batches(sources, amount):
    pipeline = make_pipeline(sources, held_out={"fraction": 0.3, **amount}, lanes=2)

    def inputs(lanes):
        by_source = held_out_rows(pipeline, lanes)
        return np.array(
            [batch.fields["inputs"] for rows in by_source for batch in batches_from(pipeline, rows, 6)]
        )

    np.testing.assert_array_equal(inputs([0, 1]), np.concatenate([inputs([0]), inputs([1])], axis=1))


def test_the_loss_is_a_mean_over_all_tokens_and_bits_per_byte_count_only_the_text(tmp_path):
    for name, text in (("a", "æ" * 10), ("b", "x" * 59)):
        (tmp_path / f"{name}.txt").write_text(text)
    held_out = {
        "sources": [{"files": str(tmp_path / "a.txt"), "name": "nordic"}, {"files": str(tmp_path / "b.txt")}]
    }
    pipeline = make_pipeline([{"files": str(tmp_path / "*.txt")}], held_out=held_out)

    def evaluate(batch):
        tokens = (batch.fields["segments"] > 0).sum()
        return tokens * (1.0 if ord("x") in batch.fields["targets"] else 3.0), tokens, tokens, {}

    found = score_held_out(read(pipeline), evaluate)

    # 20 bytes and 59, each with an end token.
    assert evaluation_metrics(
        {"event": "held_out", "loss": found.loss, "sources": found.sources}
    ) == pytest.approx(
        {
            "held_out_loss": (21 * 3 + 60) / 81,
            "held_out/nordic/loss": 3,
            "held_out/nordic/bits_per_byte": 21 * 3 / math.log(2) / 20,
            "held_out/b/loss": 1,
            "held_out/b/bits_per_byte": 60 / math.log(2) / 59,
        }
    )


def test_no_two_sources_have_one_name():
    given = [{"files": "/a/web/*.jsonl"}, {"hf": "allenai/c4", "config": "en"}, {"files": "/b/c4-en.txt.gz"}]

    names = source_names(make_recipe([*given, {"builtin": "python-docs", "name": "web"}]).data.sources)

    assert names == ["web-0", "c4-en", "c4-en-2", "web"]
