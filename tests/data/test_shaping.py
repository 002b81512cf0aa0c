"""Mixing and packing."""

import itertools
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import write
from tests.support.corpus import (
    documents,
    held_out_batches,
    make_pipeline,
    make_recipe,
    on_hosts,
    segments_of,
    texts_of,
    until_empty,
)
from tests.support.shards import encoded
from trainer.data.stream.batch import FIELDS, lane_totals
from trainer.data.stream.checks import check_kept, survey
from trainer.data.tokenization.tokenizer import BYTES
from trainer.operations.data import preview

pytestmark = pytest.mark.unit


@settings(max_examples=40)
@given(st.integers(2, 90), st.integers(1, 5), st.integers(1, 200), st.sampled_from(["split", "trim"]))
def test_packing_keeps_every_token_and_marks_every_boundary(length, max_segments, count, long_documents):
    texts, shape = documents(count), {"sequence_length": length, "max_segments": max_segments}
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), {"a.txt": encoded(".txt", texts)})
        pipeline = make_pipeline(
            [{"files": folder}], batch_size=32, epochs=1, long_documents=long_documents, **shape
        )
        batches = until_empty(on_hosts(pipeline))

    found = Counter()
    for batch in batches:
        for inputs, targets, segments, positions in zip(
            *(batch.fields[name] for name in FIELDS), strict=True
        ):
            assert segments.max() <= max_segments
            for inside in (segments == number for number in range(1, segments.max() + 1)):
                assert positions[inside].tolist() == list(range(inside.sum()))
                found[tuple(zip(inputs[inside].tolist(), targets[inside].tolist(), strict=True))] += 1
    pairs = [list(itertools.pairwise([BYTES.start_id, *text.encode(), BYTES.end_id])) for text in texts]
    kept = pairs if long_documents == "split" else [own[:length] for own in pairs]
    assert found == Counter(tuple(own[at : at + length]) for own in kept for at in range(0, len(own), length))


def test_short_documents_never_exceed_max_segments(tmp_path):
    write(tmp_path, {"a.txt": "x\n" * 100})
    batches = until_empty(
        on_hosts(make_pipeline([{"files": str(tmp_path)}], batch_size=1, epochs=1, max_segments=4))
    )
    assert [batch.fields["segments"].max() for batch in batches] == [4] * 25


@pytest.mark.parametrize(("middle", "spread"), [(5.7, 1), (6.2, 0.5)])
def test_rows_of_2048_hold_under_one_percent_of_padding(tmp_path, middle, spread):
    rng = random.Random(0)
    write(
        tmp_path,
        {"a.txt": "".join("x" * int(1 + rng.lognormvariate(middle, spread)) + "\n" for _ in range(8000))},
    )
    pipeline = make_pipeline([{"files": str(tmp_path)}], batch_size=64, lanes=8, sequence_length=2048)
    batches = itertools.islice(on_hosts(pipeline), 70)
    assert np.mean([batch.fields["segments"] == 0 for batch in batches]) < 0.01


def sources_in(folder, long, short, counts=(20, 20)):
    """The documents of the first are 100 times as long."""
    write(folder, {"long.txt": ("x" * 999 + "\n") * counts[0], "short.txt": ("y" * 9 + "\n") * counts[1]})
    return [{"files": str(folder / "long.txt"), **long}, {"files": str(folder / "short.txt"), **short}]


def share_of_long(batches):
    tokens = Counter()
    for batch in batches:
        for row, sources in zip(batch.fields["segments"], batch.sources, strict=True):
            for number, source in enumerate(sources, 1):
                tokens[source] += (row == number).sum()
    return tokens[0] / tokens.total()


@pytest.mark.parametrize(("weight", "length"), [(0.3, 128), (0.05, 128), (0.9, 1024), (0.5, 2048)])
def test_weights_share_tokens_and_not_documents(tmp_path, weight, length):
    sources = sources_in(tmp_path, {"weight": weight}, {"weight": 1 - weight}, (300, 30_000))
    pipeline = make_pipeline(sources, batch_size=16, lanes=4, sequence_length=length)
    batches = list(itertools.islice(on_hosts(pipeline), 150))

    assert share_of_long(batches) == pytest.approx(weight, abs=0.003)
    assert share_of_long(batches[:20]) == pytest.approx(weight, abs=0.01)
    is_long = [segment[:1] in (b"x", b"") for segment in segments_of(batches[0])]
    assert is_long == [source == 0 for row in batches[0].sources for source in row]


def test_a_weight_changes_at_its_very_step(tmp_path):
    sources = sources_in(tmp_path, {"weight": {0: 1, 31: 0, 38: 3}}, {"weight": {1: 0, 31: 1}})
    batches = list(itertools.islice(on_hosts(make_pipeline(sources, batch_size=6, lanes=2)), 140))

    assert [share_of_long([batch]) for batch in batches[:37]] == [1] * 30 + [0] * 7
    assert share_of_long(batches[37:]) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("short", "data", "expected"),
    [
        ({}, {"epochs": 1}, (20, 100)),
        ({"when_exhausted": "drop", "epochs": 3}, {"epochs": 1}, (20, 300)),
        ({"when_exhausted": "repeat"}, {"epochs": 1}, (20, 2000)),
        ({"when_exhausted": "stop"}, {}, (1, 100)),
        ({"when_exhausted": "stop", "epochs": 4}, {"epochs": 1}, (4, 400)),
        ({"weight": {1: 0, 9000: 1}}, {"epochs": 1}, (20, 100)),
    ],
)
def test_the_recipe_says_what_happens_when_a_source_runs_out(tmp_path, short, data, expected):
    pipeline = make_pipeline(sources_in(tmp_path, {}, short, (20, 100)), sequence_length=1000, **data)
    seen = Counter(text[0] for text in texts_of(until_empty(itertools.islice(on_hosts(pipeline), 999))))

    assert seen["x"] == expected[0]
    assert seen["y"] == pytest.approx(expected[1], abs=100 * (short.get("when_exhausted") == "repeat"))


def test_a_run_outlives_a_source_that_is_dropped(tmp_path):
    pipeline = make_pipeline(sources_in(tmp_path, {}, {"when_exhausted": "drop"}), sequence_length=1000)
    seen = Counter(text[0] for text in texts_of(itertools.islice(on_hosts(pipeline), 100)))
    assert seen == {"x": 399, "y": 20}


@pytest.mark.parametrize(("length", "limit"), [(128, 32), (2048, 32), (8192, 128), (32768, 512)])
def test_the_default_max_segments_grows_with_the_row(length, limit):
    assert make_recipe(data={"sequence_length": length}).to_settings()["data"]["max_segments"] == limit


def test_rows_of_32768_hold_under_one_percent_of_padding(tmp_path):
    rng = random.Random(0)
    write(tmp_path, {"a.txt": "".join("x" * rng.randint(300, 700) + "\n" for _ in range(10_000))})
    pipeline = make_pipeline([{"files": str(tmp_path)}], batch_size=128, sequence_length=32768)
    assert np.mean(next(on_hosts(pipeline)).fields["segments"] == 0) < 0.01


def test_a_source_of_weight_0_is_not_read_and_ends_nothing(tmp_path):
    sources = sources_in(tmp_path, {"weight": 0, "when_exhausted": "stop"}, {}, (0, 100))
    pipeline = make_pipeline(sources, lanes=4, epochs=1)
    batches = until_empty(on_hosts(pipeline))
    check_kept(pipeline, lane_totals([batches[0].tallies]))
    assert (survey(pipeline), texts_of(batches)) == ([], ["y" * 9] * 100)


def test_the_held_out_text_does_not_follow_the_weights(tmp_path):
    write(tmp_path, {f"{seed}.txt": encoded(".txt", documents(900, seed)) for seed in (0, 1)})

    def held_out(weight):
        sources = [
            {"files": f"{tmp_path}/0.txt", "weight": weight},
            {"files": f"{tmp_path}/1.txt", "weight": 1 - weight},
        ]
        return texts_of(
            held_out_batches(make_pipeline(sources, held_out={"fraction": 0.5, "batches": 4}), [0])
        )

    assert held_out(0.3) == held_out(0.95) == held_out(0)
    assert {text[0] for text in held_out(0)} == {"0", "1"}


@pytest.mark.parametrize(
    ("long", "short", "data", "expected"),
    [
        ({}, {}, {}, None),
        (
            {"weight": 0},
            {},
            {"max_segments": 4},
            "At step 1, padding is 96% of the rows. .* raise data.max_segments",
        ),
        ({}, {"weight": 0}, {"sequence_length": 1500}, "At step 1, padding is 33% .* leave gaps"),
        (
            {"when_exhausted": "stop"},
            {},
            {},
            r"At step 1, .* data.sources.0 \(.*long.txt\), and its `when_exhausted: stop`",
        ),
        (
            {"weight": 0},
            {"when_exhausted": "stop"},
            {"sequence_length": 9000, "max_segments": 1000},
            "At step 1, .*stop`",
        ),
        ({}, {"weight": 0}, {"epochs": 1}, "At step 1, padding is 75% .* 16 parallel streams .* run out"),
        ({}, {"weight": 0}, {"epochs": 1, "lanes": 1}, r"At step 1, .* rows\. The data has run out"),
        (
            {"weight": {1: 1, 20: 0}},
            {"weight": {1: 0, 20: 1}},
            {"max_segments": 50},
            "At step 2[01], .* takes only 50",
        ),
    ],
    ids=["full", "segments", "gaps", "stop", "stop-in-a-row", "epochs", "one-lane", "later"],
)
def test_padding_past_a_tenth_is_noted_once_with_its_cause(tmp_path, long, short, data, expected):
    shape = {"sequence_length": 1000, "lanes": 16, "max_segments": 100} | data
    recipe = make_recipe(sources_in(tmp_path, long, short, (4, 3000)), data=shape, train={"batch_size": 16})

    notes = [message["note"] for message in preview(recipe, None, 1, 40, 0) if "note" in message]

    assert len(notes) == bool(expected), notes
    assert all(re.match(expected, note) for note in notes), notes
