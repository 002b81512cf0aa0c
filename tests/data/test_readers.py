import gzip

import pytest

from tests.support.corpus import documents, encoded, make_pipeline, texts_until_empty
from trainer.data.catalog import build_catalog
from trainer.data.storage import Storage
from trainer.spec.errors import RequestError, UserError

TEXTS = documents(40)


def read(path, content, lanes=4, **source):
    path.write_bytes(content)
    pipeline = make_pipeline([{"files": str(path), **source}], epochs=1, lanes=lanes)
    return sorted(texts_until_empty(pipeline.training_batches(range(lanes))))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "A.JSONL", "a.jsonl.gz", "a.txt.gz"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom", "crlf", "cr", "blank-lines", "no-last-newline", "utf-16"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, save):
    content = save(encoded(name.lower().removesuffix(".gz"), TEXTS).decode())
    assert read(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content) == sorted(TEXTS)


def test_a_text_file_can_be_one_document(tmp_path):
    assert read(tmp_path / "a.md", b"one\r\n\r\ntwo", document="file") == ["one\n\ntwo"]


def test_another_field_can_hold_the_text(tmp_path):
    assert read(tmp_path / "a.jsonl", b'{"text": 1, "body": "two"}', text="body") == ["two"]


GOOD = encoded("a.jsonl", TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", GOOD + b'{"text": "cut', "a.jsonl:41: invalid JSON"),
        ("a.jsonl.gz", gzip.compress(GOOD + b"{"), "a.jsonl.gz:41: invalid JSON"),
        ("a.jsonl", GOOD + b'{"text": null}', "a.jsonl:41: 'text' is null"),
        ("a.jsonl", GOOD + b'{"text": "\\ud800"}', "a.jsonl:41: this is not UTF-8"),
        (
            "a.jsonl",
            b'{"id": 1, "body": "x"}',
            "a.jsonl:1: there is no field 'text'; the fields are id, body",
        ),
        ("a.jsonl", b"[" * 100_000, "a.jsonl:1: the JSON is nested too deeply"),
        ("a.json", b'[{"text": "x"}]', "a.json:1: this line is not a JSON object"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt:2: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(GOOD)[:-30], "Cannot read .*a.jsonl.gz"),
        ("a.parquet", encoded("a.parquet", TEXTS)[:-30], "Cannot read .*a.parquet"),
        ("a.parquet", encoded("a.parquet", [*TEXTS, None]), "a.parquet, row 41: 'text' is null"),
        ("a.csv", b"text\nx\n", "a.csv: cannot tell from the name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_with_its_file_and_line(tmp_path, name, content, expected):
    with pytest.raises(UserError, match=expected):
        read(tmp_path / name, content)


def test_a_huge_record_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a.txt:1: a record is larger than the limit of 64 MiB"):
        read(tmp_path / "a.txt", b"x" * (65 << 20), lanes=1)


@pytest.mark.parametrize("content", [b"", b"\n\n"])
def test_repeating_a_source_with_no_text_is_an_error_and_not_a_hang(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(RequestError, match="holds no text"):
        next(make_pipeline([{"files": str(tmp_path / "a.txt")}], lanes=4).training_batches([1]))


def test_a_changed_file_is_reported_and_not_misread(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    pipeline = make_pipeline([{"files": str(tmp_path)}])
    (tmp_path / "a.txt").write_text("two\n")

    with pytest.raises(UserError, match=r"a\.txt is not the same"):
        next(pipeline.training_batches([0]))
    with pytest.raises(RequestError, match=r"data.sources.0 changed since the checkpoint: .*a\.txt"):
        build_catalog(pipeline.recipe, Storage(), saved=pipeline.catalog)
