"""Every record once, the same batches on any pod, and an exact resume."""

import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import write
from tests.support.corpus import (
    as_array,
    as_saved,
    documents,
    held_out_batches,
    make_pipeline,
    on_hosts,
    texts_of,
    texts_until_empty,
    until_empty,
)
from tests.support.shards import SUFFIXES, encoded
from trainer.data.sources.data_file import DataFile, Piece
from trainer.data.stream.batch import lane_totals
from trainer.data.stream.checks import survey
from trainer.data.stream.segments import SegmentStream
from trainer.data.stream.shares import shard_files, share_of

pytestmark = pytest.mark.unit

FILES = st.lists(st.tuples(st.sampled_from(SUFFIXES), st.integers(0, 90)), min_size=1, max_size=6).filter(
    lambda files: any(count > 3 for _, count in files)
)
FILTERS = {
    None: lambda record: True,
    "meta.score >= 3": lambda record: record["meta"]["score"] >= 3,
    "n < 2 or meta.score == 9": lambda record: record["n"] < 2 or record["meta"]["score"] == 9,
    "n == 0": lambda record: record["n"] == 0,
}
TRANSFORM = """
import random

def copies(record):
    for copy in range(int(record["n"]) % 3):
        yield {**record, "text": f"{record['text']} {copy} {random.random():.3f}"}
"""


def write_files(folder, files, **options):
    everything = []
    for index, (suffix, count) in enumerate(files):
        texts = documents(count, index, **options)
        records = [
            {"text": text, "n": n, "meta": {"score": (n + 3) * 7 % 10}} for n, text in enumerate(texts)
        ]
        write(Path(folder), {f"{index}{suffix}": encoded(suffix, records)})
        everything += records
    return everything


@given(
    st.lists(st.tuples(st.integers(0, 40 << 20), st.booleans()), min_size=1, max_size=30), st.integers(1, 64)
)
def test_the_shares_tile_every_file_and_are_about_equal(facts, lanes):
    files = [DataFile(f"{index}.txt", size, seekable) for index, (size, seekable) in enumerate(facts)]
    shares = shard_files(files, lanes)

    for file in files:
        spans = sorted((piece.start, piece.end) for share in shares for piece in share if piece.file == file)
        assert [start for start, _ in spans] + [file.size] == [0] + [end for _, end in spans]
    fair = sum(file.size for file in files) / lanes
    assert all(abs(sum(piece.size for piece in share) - fair) <= 0.1 * fair + 3 for share in shares)


@given(st.integers(1, 64), st.integers(0, 200))
def test_an_epoch_has_every_share_once_and_so_has_a_lane_in_turn(lanes, start):
    assert sorted(share_of(lane, lanes, start) for lane in range(lanes)) == list(range(lanes))
    assert {share_of(start % lanes, lanes, start + turn) for turn in range(lanes)} == set(range(lanes))


@settings(max_examples=40)
@given(FILES, st.sampled_from(list(FILTERS)), st.integers(1, 16), st.integers(1, 2))
def test_every_kept_record_is_seen_once_an_epoch_in_the_same_batches_on_any_pod(files, where, hosts, epochs):
    with tempfile.TemporaryDirectory() as folder:
        kept = [record["text"] for record in write_files(folder, files) if FILTERS[where](record)]
        pipeline = make_pipeline([{"files": folder, "where": where}], batch_size=16, lanes=16, epochs=epochs)
        alone, spread = (until_empty(on_hosts(pipeline, count)) for count in (1, hosts))

    assert Counter(texts_of(spread)) == Counter(kept * epochs)
    np.testing.assert_array_equal(as_array(spread), as_array(alone))


@settings(max_examples=25)
@given(
    FILES,
    st.integers(1, 4),
    st.sampled_from([None, 1]),
    st.integers(1, 20),
    st.integers(1, 149),
    st.booleans(),
)
def test_a_resume_on_any_pod_gives_an_unbroken_runs_batches(files, hosts, epochs, window, stop, transforms):
    with tempfile.TemporaryDirectory() as folder:
        write_files(f"{folder}/a", files, max_words=20)
        write_files(f"{folder}/b", [(".txt", 300)])
        write(Path(folder), {"own.py": TRANSFORM})
        transform = f"{folder}/own.py:copies" if transforms else None
        sources = [
            {"files": f"{folder}/a", "weight": {1: 3, 40: 0, 47: 1}, "transform": transform},
            {"files": f"{folder}/b", "keep_probability": 0.7},
        ]
        shape = {"batch_size": 8, "lanes": 4, "sequence_length": 24}
        pipeline = make_pipeline(sources, epochs=epochs, shuffle_window=window, **shape)

        unbroken = list(itertools.islice(on_hosts(pipeline, 2), 150))
        resumed = list(itertools.islice(on_hosts(pipeline, hosts, as_saved(unbroken[stop - 1])), 150 - stop))

    np.testing.assert_array_equal(as_array(resumed), as_array(unbroken[stop:]))
    assert as_saved(resumed[-1]) == as_saved(unbroken[-1])
    assert resumed[-1].tallies == unbroken[-1].tallies


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_resumes_at_every_step(tmp_path, suffix):
    write_files(tmp_path, [(suffix, 200)], max_words=3)
    shape = {"batch_size": 64, "lanes": 2, "sequence_length": 8, "shuffle_window": 16}
    pipeline = make_pipeline([{"files": str(tmp_path)}], epochs=2, **shape)
    unbroken = until_empty(on_hosts(pipeline))
    assert unbroken[-1].positions["0"]["block"]["number"] > 2

    for stop, batch in enumerate(unbroken, 1):
        resumed = until_empty(on_hosts(pipeline, 2, as_saved(batch)))
        np.testing.assert_array_equal(as_array(resumed), as_array(unbroken[stop:]))


def test_a_window_that_is_tokenized_in_parts_keeps_its_order_from_any_position(tmp_path):
    texts = documents(1500)
    write(tmp_path, {"a.parquet": encoded("a.parquet", texts, group=500)})
    settings = {"sequence_length": 32, "shuffle": False, "shuffle_window": 600, "epochs": 1}
    pipeline = make_pipeline([{"files": str(tmp_path)}], **settings)
    (source,) = pipeline.sharded(pipeline.training_corpora(), is_held_out=False)
    framed = [[257, *text.encode(), 258] for text in texts]
    expected = [ids[at : at + 33] for ids in framed for at in range(0, len(ids) - 1, 32)]

    def segments_from(position):
        stream = SegmentStream(source, 0, position)
        while stream.head is not None:
            yield stream.position(), stream.head.tolist()
            stream.advance()

    unbroken = list(segments_from(None))

    assert [ids for _, ids in unbroken] == expected
    for index in random.Random(0).sample(range(len(unbroken)), 20):
        assert list(segments_from(unbroken[index][0])) == unbroken[index:]


def test_a_resume_with_another_batch_size_loses_nothing(tmp_path):
    texts = [record["text"] for record in write_files(tmp_path, [(".jsonl", 900)])]
    small, large = (
        make_pipeline([{"files": str(tmp_path)}], batch_size=rows, lanes=2, epochs=1) for rows in (2, 6)
    )
    before = list(itertools.islice(on_hosts(small), 9))
    assert sorted(texts_of(before) + texts_until_empty(on_hosts(large, 1, as_saved(before[-1])))) == sorted(
        texts
    )


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".parquet"])
def test_a_small_file_is_not_repeated_more_than_a_large_one(tmp_path, suffix):
    write_files(tmp_path, [(suffix, 3), (suffix, 300)])
    pipeline = make_pipeline([{"files": str(tmp_path)}], batch_size=16, lanes=4)
    seen = Counter(texts_of(itertools.islice(on_hosts(pipeline), 200)))

    assert len(seen) == 303
    assert max(seen.values()) < 1.15 * min(seen.values())


def test_repeating_data_is_all_but_seen_before_any_of_it_returns(tmp_path):
    write_files(tmp_path, [(".jsonl", 400)])
    seen = texts_of(itertools.islice(on_hosts(make_pipeline([{"files": str(tmp_path)}])), 200))

    assert len(set(seen[:360])) == 360
    assert seen[:50] != seen[400:450]
    assert len(set(seen[:50]) & set(seen[400:450])) < 25


def test_the_seed_decides_the_order_and_files_are_mixed_from_the_start(tmp_path):
    write_files(tmp_path, [(".jsonl", 200)] * 4)
    first, again, other = (
        texts_of([next(on_hosts(make_pipeline([{"files": str(tmp_path)}], batch_size=16, seed=seed)))])
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len({text[0] for text in first}) > 1


def by_host(pipeline, hosts):
    runs = np.array_split(range(pipeline.spec.lanes), hosts)
    return [texts_until_empty(pipeline.training_batches(lanes.tolist())) for lanes in runs]


def test_no_record_of_two_mixed_sources_is_on_two_hosts(tmp_path):
    files = {f"{name}/{n}.jsonl": documents(20, f"{name}{n}") for name in "ab" for n in range(4)}
    write(tmp_path, {name: encoded(name, texts) for name, texts in files.items()})
    pipeline = make_pipeline([{"files": str(tmp_path / name)} for name in "ab"], lanes=4, epochs=1)
    hosts = by_host(pipeline, 4)

    assert sorted(itertools.chain(*hosts)) == sorted(itertools.chain(*files.values()))
    assert all({text[0] for text in own} == {"a", "b"} for own in hosts)


def test_a_host_that_has_run_out_gives_padding_until_the_other_has(tmp_path):
    texts = [
        record["text"] for record in write_files(tmp_path, [(".array_record", 3), (".array_record", 30)])
    ]
    pipeline = make_pipeline([{"files": str(tmp_path)}], batch_size=2, lanes=2, epochs=1)
    batches = until_empty(on_hosts(pipeline, 2))

    assert sorted(texts_of(batches)) == sorted(texts)
    assert sorted(batches[-1].fields["segments"].any(axis=1)) == [False, True]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_file_feeds_every_host(tmp_path, suffix, monkeypatch):
    texts = [record["text"] for record in write_files(tmp_path, [(suffix, 100)])]
    pipeline = make_pipeline([{"files": str(tmp_path)}], lanes=4, epochs=1)
    hosts = by_host(pipeline, 4)

    assert sorted(itertools.chain(*hosts)) == sorted(texts)
    assert min(map(len, hosts)) > 15
    is_undivided = suffix.endswith((".json", ".gz", ".zst", ".csv", ".tfrecord"))
    assert survey(pipeline) == []  # So small a file costs nothing to read again.
    monkeypatch.setattr("trainer.data.stream.checks._MIN_REREAD_BYTES_WORTH_A_NOTE", 0)
    assert ["reading is 4.0 times the work" in note for note in survey(pipeline)] == [True] * is_undivided


def test_a_filter_that_keeps_one_stretch_of_a_sorted_corpus_feeds_every_host(tmp_path):
    write_files(tmp_path, [(".jsonl", 4000)])
    hosts = by_host(make_pipeline([{"files": str(tmp_path), "where": "n < 600"}], lanes=4, epochs=1), 4)
    assert sum(map(len, hosts)) == 600
    assert min(map(len, hosts)) > 80


def test_when_data_repeats_even_one_kept_record_feeds_every_host(tmp_path):
    write_files(tmp_path, [(".jsonl.gz", 50)] * 8)
    pipeline = make_pipeline([{"files": str(tmp_path), "where": "'3.7 ' in text"}], batch_size=8, lanes=8)
    assert all(batch.fields["segments"][:, 0].all() for batch in itertools.islice(on_hosts(pipeline, 8), 3))


def test_a_filtered_row_group_goes_on_at_the_next_kept_row(tmp_path):
    records = [{"text": f"{n:03}", "is_even": n % 2 == 0} for n in range(100)]
    write(tmp_path, {"a.parquet": encoded(".parquet", records, group=100)})
    source = {"files": str(tmp_path), "where": "is_even"}
    pipeline = make_pipeline([source], batch_size=1, sequence_length=4, shuffle=False)
    *_, fifth = itertools.islice(on_hosts(pipeline), 5)

    assert texts_of([fifth, next(on_hosts(pipeline, 1, as_saved(fifth)))]) == ["008", "010"]


def test_the_example_that_did_not_fit_comes_first_after_a_resume(tmp_path):
    write(tmp_path, {"a.txt": "first\nsecnd\nthird\n"})
    pipeline = make_pipeline(
        [{"files": str(tmp_path)}], batch_size=1, sequence_length=10, shuffle=False, epochs=1
    )
    assert texts_until_empty(on_hosts(pipeline, 1, as_saved(next(on_hosts(pipeline))))) == ["secnd", "third"]


def test_the_sampled_set_does_not_depend_on_lanes_order_epoch_or_folder(tmp_path):
    def kept(folder, **data):
        write_files(tmp_path / folder, [(".jsonl", 600), (".parquet", 600), (".csv", 600)])
        source = {"files": str(tmp_path / folder), "keep_probability": 0.25}
        return Counter(texts_until_empty(on_hosts(make_pipeline([source], batch_size=16, **data))))

    once = kept("a", lanes=1, epochs=1)
    assert 400 < len(once) < 500
    assert kept("b", lanes=16, epochs=2, shuffle=False) == once + once
    assert kept("a", lanes=1, epochs=1, seed=1) != once


def test_a_field_can_hold_the_probability(tmp_path):
    rng = random.Random(0)
    records = [{"text": f"{p} {n}", "meta": {"p": p}} for n in range(2000) for p in [rng.choice([0, 0.2, 1])]]
    write(tmp_path, {"a.jsonl": encoded(".jsonl", records)})
    pipeline = make_pipeline([{"files": str(tmp_path), "keep_probability": "meta.p"}], epochs=1)
    batches = until_empty(on_hosts(pipeline))
    kept, offered = (
        Counter(text.split()[0] for text in texts_of(batches)),
        Counter(str(r["meta"]["p"]) for r in records),
    )

    assert (kept["0"], kept["1"]) == (0, offered["1"])
    assert kept["0.2"] / offered["0.2"] == pytest.approx(0.2, abs=0.05)
    assert lane_totals([batches[-1].tallies])[0]["sampled"] == kept.total()


def test_held_out_documents_and_their_copies_are_never_trained_on(tmp_path):
    texts = documents(200)
    write(tmp_path, {"a.txt": encoded("a.txt", texts * 2)})
    pipeline = make_pipeline([{"files": str(tmp_path)}], epochs=1, held_out={"fraction": 0.2, "batches": 50})

    trained, held_out = (
        set(texts_until_empty(on_hosts(pipeline))),
        set(texts_of(held_out_batches(pipeline, [0]))),
    )

    assert trained | held_out == set(texts)
    assert not trained & held_out
    assert 25 < len(held_out) < 55


def test_a_held_out_file_that_the_training_glob_matches_is_left_out(tmp_path):
    write(tmp_path, {"a.txt": "seen\n", "b.txt": "unseen\n"})
    held_out = {"sources": [{"files": str(tmp_path / "b.txt")}]}
    pipeline = make_pipeline([{"files": str(tmp_path)}], epochs=1, held_out=held_out)

    assert texts_until_empty(on_hosts(pipeline)) == ["seen"]
    assert texts_of(held_out_batches(pipeline, [0])) == ["unseen"]
    assert f"training leaves out {tmp_path}/b.txt" in survey(pipeline)[0]


@pytest.mark.parametrize("suffix", [".txt.zst", ".txt.gz"])
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_resume_far_into_a_compressed_file_goes_on_at_the_same_line(tmp_path, suffix, is_cut_off):
    rng = random.Random(0)
    ends = ["\n", "\r\n", "\r", "\r\n" * 700]  # The last makes it likely that a block ends inside one.
    text = "".join(f"før {n} {rng.randbytes(40).hex()}{rng.choice(ends)}" for n in range(5000))
    codec = "zstd" if suffix.endswith("zst") else "gzip"
    content = pyarrow.compress(text.encode(), codec, asbytes=True)
    path = tmp_path / f"a{suffix}"
    path.write_bytes(content[: len(content) * 9 // 10] if is_cut_off else content)
    pipeline = make_pipeline([{"files": str(path), "on_error": "skip"}])
    (corpus,) = pipeline.training_corpora().values()

    def read(cursor):
        piece = Piece(corpus.files[0], 0, corpus.files[0].size)
        return corpus.documents(corpus.reader(piece), cursor, Counter())

    unbroken = list(read(None))
    assert 3000 < len(unbroken) <= 5000 - is_cut_off
    for index in [*range(0, len(unbroken), 173), *range(len(unbroken) - 3, len(unbroken))]:
        assert list(itertools.islice(read(unbroken[index][1]), 2)) == unbroken[index + 1 : index + 3]
