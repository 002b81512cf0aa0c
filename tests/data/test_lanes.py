import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpus import documents, encoded, make_pipeline, segments_of, texts_until_empty
from trainer.data.pipeline import FIELDS
from trainer.data.shares import lane_pieces
from trainer.data.storage import DataFile
from trainer.data.tokenizer import BYTES

FILES = st.lists(
    st.tuples(st.sampled_from(["jsonl", "txt", "parquet", "jsonl.gz"]), st.integers(0, 60)),
    min_size=1,
    max_size=5,
).filter(lambda files: any(count for _, count in files))


def write_files(folder, files, **options):
    Path(folder).mkdir(exist_ok=True)
    texts = [documents(count, seed, **options) for seed, (_, count) in enumerate(files)]
    for index, (suffix, _) in enumerate(files):
        Path(folder, f"{index}.{suffix}").write_bytes(encoded(f".{suffix}", texts[index]))
    return list(itertools.chain(*texts))


def global_batches(pipeline, hosts, steps, positions=None):
    """What a pod of `hosts` trains on, and the positions that it would save after each step."""
    streams = [
        pipeline.training_batches(lanes.tolist(), positions)
        for lanes in np.array_split(np.arange(pipeline.recipe.lanes), hosts)
    ]
    steps = [[next(stream) for stream in streams] for _ in range(steps)]
    for stream in streams:
        stream.close()
    rows = [
        np.concatenate([[part.fields[name] for name in FIELDS] for part in parts], axis=1) for parts in steps
    ]
    saved = [
        json.dumps({lane: at for part in parts for lane, at in part.positions.items()}) for parts in steps
    ]
    return np.array(rows), list(map(json.loads, saved))


@given(st.lists(st.integers(0, 40 << 20), min_size=1, max_size=30), st.integers(1, 64), st.integers(0, 3))
def test_the_lanes_shares_tile_every_file(sizes, lanes, epoch):
    files = [DataFile(f"{index}.txt", size, seekable=True) for index, size in enumerate(sizes)]
    shares = [lane_pieces(files, lane, lanes, epoch, seed=0) for lane in range(lanes)]

    for file in files:
        spans = sorted((piece.start, piece.end) for share in shares for piece in share if piece.file == file)
        assert [start for start, _ in spans] + [file.size] == [0] + [end for _, end in spans]
    assert (
        max(sum(piece.end - piece.start for piece in share) for share in shares)
        <= 1.2 * sum(sizes) / lanes + 1
    )


@settings(max_examples=40)
@given(FILES, st.sampled_from([1, 2, 3, 8]), st.integers(1, 2))
def test_every_document_is_seen_once_in_each_epoch(files, lanes, epochs):
    with tempfile.TemporaryDirectory() as folder:
        texts = write_files(folder, files)
        pipeline = make_pipeline([{"files": folder}], batch_size=2 * lanes, lanes=lanes, epochs=epochs)
        assert Counter(texts_until_empty(pipeline.training_batches(range(lanes)))) == Counter(texts * epochs)


@settings(max_examples=12)
@given(FILES, st.sampled_from([1, 2, 4]), st.sampled_from([None, 1]), st.integers(1, 20), st.integers(1, 39))
def test_a_resume_on_any_number_of_hosts_gives_an_unbroken_runs_batches(files, hosts, epochs, window, stop):
    with tempfile.TemporaryDirectory() as folder:
        write_files(f"{folder}/a", files, most_words=20)
        write_files(f"{folder}/b", [("txt", 30)])
        sources = [{"files": f"{folder}/a", "weight": 3}, {"files": f"{folder}/b"}]
        shape = {"batch_size": 8, "lanes": 4, "sequence_length": 24}
        pipeline = make_pipeline(sources, epochs=epochs, shuffle_window=window, **shape)

        unbroken, positions = global_batches(pipeline, hosts=2, steps=40)
        resumed, _ = global_batches(pipeline, hosts, steps=40 - stop, positions=positions[stop - 1])

    np.testing.assert_array_equal(resumed, unbroken[stop:])


@settings(max_examples=30)
@given(st.integers(2, 50), st.integers(1, 5), st.integers(1, 60))
def test_packing_keeps_every_token_and_marks_every_boundary(length, max_segments, count):
    with tempfile.TemporaryDirectory() as folder:
        texts = write_files(folder, [("txt", count)])
        pipeline = make_pipeline(
            [{"files": folder}], epochs=1, sequence_length=length, max_segments=max_segments
        )
        batches = list(itertools.takewhile(lambda batch: not batch.is_empty, pipeline.training_batches([0])))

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
    assert found == Counter(
        tuple(own[at : at + length]) for own in pairs for at in range(0, len(own), length)
    )


def test_a_small_file_is_not_repeated_more_than_a_large_one(tmp_path):
    write_files(tmp_path, [("jsonl", 3), ("parquet", 300)])
    batches = make_pipeline([{"files": str(tmp_path)}], batch_size=16, lanes=4).training_batches(range(4))
    seen = Counter(text for batch in itertools.islice(batches, 500) for text in segments_of(batch))

    assert len(seen) == 303
    assert max(seen.values()) < 1.5 * min(seen.values())


def test_weights_share_tokens_and_not_documents(tmp_path):
    (tmp_path / "long.txt").write_text(("x" * 999 + "\n") * 20)
    (tmp_path / "short.txt").write_text(("y" * 9 + "\n") * 20)
    sources = [
        {"files": str(tmp_path / "long.txt"), "weight": 0.3},
        {"files": str(tmp_path / "short.txt"), "weight": 0.7},
    ]
    batches = itertools.islice(make_pipeline(sources, batch_size=64).training_batches([0]), 10)
    tokens = Counter()
    for segment in (segment for batch in batches for segment in segments_of(batch)):
        tokens[segment[:1]] += len(segment) + 1

    assert abs(tokens[b"x"] / tokens.total() - 0.3) < 0.01


def test_held_out_documents_and_their_copies_are_never_trained_on(tmp_path):
    texts = documents(200)
    (tmp_path / "a.txt").write_bytes(encoded("a.txt", texts * 2))
    pipeline = make_pipeline([{"files": str(tmp_path)}], epochs=1, held_out={"fraction": 0.2, "batches": 50})

    trained = set(texts_until_empty(pipeline.training_batches([0])))
    held_out = set(texts_until_empty(iter(pipeline.held_out_batches([0]))))

    assert trained | held_out == set(texts)
    assert not trained & held_out
    assert 25 < len(held_out) < 55
