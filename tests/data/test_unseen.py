"""Held-out text that is the training text is refused, however it is named or stored."""

import json

import fsspec
import pytest

from tests.support.cli import write
from tests.support.corpus import documents, held_out_batches, make_pipeline, make_recipe, texts_of
from tests.support.shards import encoded
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.storage import Storage
from trainer.data.stream.checks import survey
from trainer.data.tokenization.tokenizer import BYTES
from trainer.operations.data import check
from trainer.spec.errors import RequestError
from trainer.tasks.registry import pipeline_for

pytestmark = pytest.mark.unit

SEEN, ALSO_SEEN, UNSEEN = (documents(40, seed) for seed in range(3))


@pytest.fixture
def pipeline_of(tmp_path):
    files = {
        "corpus/a.jsonl": SEEN,
        "corpus/b.jsonl": ALSO_SEEN,
        "copy.jsonl": SEEN,
        "copy.jsonl.gz": SEEN,
        "reversed.parquet": SEEN[::-1],
        "part.csv": ALSO_SEEN[5:15],
        "mostly-new.jsonl": SEEN[:3] + UNSEEN,
        "splits/train.jsonl": SEEN,
        "splits/test.jsonl": UNSEEN,
        "scored/valid.txt": UNSEEN[:9],
        "scored/test.txt": UNSEEN[9:],
    }
    write(tmp_path, {name: encoded(name, texts) for name, texts in files.items()})
    records = (json.dumps({"text": text, "n": n}) + "\n" for n, text in enumerate(SEEN))
    write(
        tmp_path,
        {"numbered.jsonl": "".join(records), "corpus/none.csv": "text\n", "scored/none.csv": "text\n"},
    )
    (tmp_path / "link").symlink_to("corpus")

    def source(given):
        keys = given if isinstance(given, dict) else {"files": given}
        return keys | {"files": keys["files"] if "://" in keys["files"] else f"{tmp_path}/{keys['files']}"}

    return lambda trained, scored: make_pipeline([source(trained)], held_out={"sources": [source(scored)]})


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        ("corpus/a.jsonl", "corpus/a.jsonl"),
        ("corpus", "corpus/*"),
        ("corpus/a.jsonl", "corpus"),
        ("corpus", "link/b.jsonl"),
        ("corpus", "copy.jsonl"),
        ("corpus", "copy.jsonl.gz"),
        ({"files": "corpus", "keep_probability": 0.5}, "reversed.parquet"),
        ("corpus", "part.csv"),
        ("splits", "splits"),
        ("numbered.jsonl", {"files": "numbered.jsonl", "where": "n < 5"}),
        ({"files": "numbered.jsonl", "where": "n < 5"}, "numbered.jsonl"),
    ],
    ids=str,
)
def test_held_out_text_that_is_trained_on_is_refused(pipeline_of, trained, scored):
    with pytest.raises(
        RequestError, match=r"held_out.sources.0 is not unseen text, since data.sources.0 trains"
    ):
        survey(pipeline_of(trained, scored))


def test_a_remote_copy_is_refused(pipeline_of, tmp_path):
    fsspec.filesystem("memory").put(str(tmp_path / "copy.jsonl"), f"/{tmp_path.name}/a.jsonl")

    with pytest.raises(RequestError, match="is not unseen text"):
        survey(pipeline_of("corpus", f"memory:///{tmp_path.name}/a.jsonl"))


def test_data_check_reports_it_and_calls_sources_by_their_names(pipeline_of, tmp_path):
    held_out = {"sources": [{"files": f"{tmp_path}/copy.jsonl"}]}
    recipe = make_recipe([{"name": "web", "files": f"{tmp_path}/corpus"}], data={"held_out": held_out})

    *_, last = check(recipe, None, reads_all=True, jobs=1)

    (problem,) = last["summary"]["problems"]
    assert f"{tmp_path}/copy.jsonl is the same as {tmp_path}/corpus/a.jsonl" in problem
    assert [source["label"] for source in last["summary"]["sources"]] == ["web", f"{tmp_path}/copy.jsonl"]


def test_a_copy_of_chats_is_refused(tmp_path):
    records = [json.dumps({"prompt": text, "completion": "yes"}) + "\n" for text in SEEN]
    write(tmp_path, {"a.jsonl": "".join(records), "b.jsonl": "".join(records[::-2])})
    held_out = {"sources": [{"files": f"{tmp_path}/b.jsonl"}]}
    stream = make_recipe([{"files": f"{tmp_path}/a.jsonl"}], task="sft", data={"held_out": held_out}).stream

    with pytest.raises(RequestError, match="is not unseen text"):
        survey(pipeline_for(stream, build_catalog(stream, Storage()), BYTES, Storage()))


@pytest.mark.parametrize(
    ("trained", "scored", "expected"),
    [
        ("corpus", "corpus/b.jsonl", ALSO_SEEN),
        ("corpus", "scored", UNSEEN),
        ("corpus", "mostly-new.jsonl", SEEN[:3] + UNSEEN),
        ("splits", {"files": "splits", "split": "test"}, UNSEEN),
        ("splits", "splits/test.jsonl", UNSEEN),
        (
            {"files": "numbered.jsonl", "where": "n >= 5"},
            {"files": "numbered.jsonl", "where": "n < 5"},
            SEEN[:5],
        ),
    ],
    ids=["left-out", "two-splits", "a-few-shared", "split", "named", "filters"],
)
def test_held_out_text_that_is_kept_apart_is_scored(pipeline_of, trained, scored, expected):
    pipeline = pipeline_of(trained, scored)

    notes = survey(pipeline)

    assert sorted(texts_of(held_out_batches(pipeline, [0]))) == sorted(expected)
    assert "all are read" not in "".join(notes)
