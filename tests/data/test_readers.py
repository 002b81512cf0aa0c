"""Files as people save them, and files that are broken."""

import datetime
import gzip
import io
import itertools
import json
import random
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.cli import write
from tests.support.corpus import (
    documents,
    make_pipeline,
    on_hosts,
    read_all,
    texts_of,
    texts_until_empty,
    until_empty,
)
from tests.support.shards import SUFFIXES, array_record, encoded, example, tfds_files, tfrecord
from trainer.data.formats.reader import DAMAGE, decompress, zstd
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.storage import Storage
from trainer.data.stream.batch import lane_totals
from trainer.data.stream.checks import survey
from trainer.spec.errors import FinalError, RequestError, UserError

pytestmark = pytest.mark.unit

TEXTS = documents(40)


def read(path, content, lanes=4, **source):
    path.write_bytes(content)
    return read_all({"files": str(path), **source}, lanes)


def label(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.txt", "a.csv", "a.json", "A.JSONL", "A.CSV.GZ", "a.jsonl.gz", "a.txt.zst"]
)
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
    _, kind, *packing = name.lower().split(".")
    content = save(encoded(f".{kind}", TEXTS).decode())
    if packing:  # in two members, as `cat` joins them
        codec = {"gz": "gzip", "zst": "zstd"}[packing[0]]
        content = b"".join(
            pyarrow.compress(part, codec, asbytes=True) for part in (content[:99], content[99:])
        )
    assert read(tmp_path / name, content) == sorted(TEXTS)


@pytest.mark.parametrize(
    "content",
    [
        'text,score\n"a, b; ""c""\nd",3.5\nlow,1\nnone,\n',
        'text;score\r\n"a, b; ""c""\r\nd";3,5\r\n;\r\nlow;1\r\nnone\r\n',
        'text,score\r"a, b; ""c""\nd",3.5\rlow,NaN\r',
        'sep=;\n text ; score ;\n"a, b; ""c""\nd";3,5;\nlow;1;\n',
        ',,\nscore\ttext\n3.5\t"a, b; ""c""\nd"\n1\tlow\n',
    ],
)
def test_csv_reads_alike_with_any_delimiter(tmp_path, content):
    assert read(tmp_path / "a.csv", content.encode(), where="score > 3.2") == ['a, b; "c"\nd']


def test_one_column_of_csv_may_leave_its_commas_unquoted(tmp_path):
    assert read(tmp_path / "a.csv", b'text\na, b\n"c\nd"\n') == ["a, b", "c\nd"]


def test_a_json_array_may_be_long_and_on_one_line(tmp_path):
    texts = documents(9000)
    assert read(tmp_path / "a.json", json.dumps([{"text": text} for text in texts]).encode(), 1) == sorted(
        texts
    )
    assert read(tmp_path / "b.json", encoded(".jsonl", TEXTS)) == sorted(TEXTS)


def test_parquets_dates_and_maps_can_be_filtered(tmp_path):
    labels = pyarrow.array([[("lang", "no")]] * 2, pyarrow.map_(pyarrow.string(), pyarrow.string()))
    days = [datetime.date(2023, 12, 31), datetime.date(2024, 1, 1)]
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a", "b"], "day": days, "m": labels}), tmp_path / "a.parquet"
    )
    assert read_all({"files": str(tmp_path), "where": "day >= '2024-01-01' and m.lang == 'no'"}) == ["b"]


def test_a_text_file_can_be_one_document(tmp_path):
    assert read(tmp_path / "a.md", b"\xef\xbb\xbfone\r\n\r\ntwo", document="file") == ["one\n\ntwo"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_nested_field_can_hold_the_text(tmp_path, suffix):
    content = encoded(suffix, [{"text": 1, "page": {"body": "two"}, "p": 0.7}])
    assert read(tmp_path / f"a{suffix}", content, text="page.body", where="p >= 0.7") == ["two"]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow", ".array_record", ".tfrecord"])
def test_token_ids_give_the_rows_that_their_text_would(tmp_path, suffix):
    ids = [[97], [257, 98, 99], [100, 258], [257, 101, 258]]
    assert read(tmp_path / f"a{suffix}", encoded(suffix, [{"input_ids": own} for own in ids])) == [
        "a",
        "bc",
        "d",
        "e",
    ]
    (batch,) = until_empty(on_hosts(make_pipeline([{"files": str(tmp_path)}], epochs=1)))
    assert (batch.fields["segments"] > 0).sum() == 5 + 4


@pytest.mark.parametrize("pack", [array_record, tfrecord])
def test_records_may_also_be_json_or_plain_text(tmp_path, pack):
    path = tmp_path / f"a.{pack.__name__}"
    assert read(path, pack([b"\nplain", b"{x"])) == ["\nplain", "{x"]
    assert read(path, pack([b'{"text": "one"}'])) == ["one"]
    with pytest.raises(UserError, match="record 2: invalid JSON"):
        read(path, pack([b'{"text": "one"}', b"{x"]))


def test_what_datasets_saves_to_disk_is_read(tmp_path):
    table = pyarrow.table({"text": TEXTS, "lang": pyarrow.array(["no", "en"] * 20).dictionary_encode()})
    datasets.Dataset.from_dict(table.to_pydict()).save_to_disk(tmp_path / "saved", num_shards=3)
    with pyarrow.ipc.new_stream(tmp_path / "coded.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)

    for name in ("saved", "coded.arrow"):
        assert read_all({"files": str(tmp_path / name), "where": "lang == 'no'"}) == sorted(TEXTS[::2])


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_tfds_data_set_is_read_at_its_newest_version(tmp_path, file_format):
    records = [
        {"text": text, "meta": {"lang": "no"}, "tags": [["ab"], ["a"]][n % 2]} for n, text in enumerate(TEXTS)
    ]
    write(tmp_path, tfds_files(file_format, {"train": records, "test": records[:3]}, "demo/en/1.10.0"))
    write(tmp_path, tfds_files(file_format, {"train": records[:3]}, "demo/en/1.9.0"))
    source = {"tfds": str(tmp_path / "demo")}

    assert read_all(source | {"where": "meta.lang == 'no' and 'a' in tags"}) == sorted(TEXTS[1::2])
    assert read_all(source | {"split": "test"}) == sorted(TEXTS[:3])
    write(tmp_path, tfds_files(file_format, {"train": records}, "demo/no/1.0.0"))
    next(tmp_path.glob("demo/no/*/*00001-of*")).unlink()
    for change, expected in [
        ({}, "holds several configurations"),
        ({"config": "en", "split": "tset"}, "has no split 'tset'"),
        ({"config": "no"}, "lacks 1 of its 3 shards"),
        ({"tfds": str(tmp_path / "none")}, "There is no dataset_info.json"),
    ]:
        with pytest.raises(RequestError, match=expected):
            read_all(source | change)


GOOD = encoded(".jsonl", TEXTS)
FRAMES = encoded(".tfrecord", TEXTS)
BAD_RECORDS = [
    ("a.jsonl", GOOD + b'{"text": "cut', "a.jsonl:41: invalid JSON"),
    ("a.jsonl.gz", gzip.compress(b"\n{\n" + GOOD), "a.jsonl.gz:2: invalid JSON"),
    ("a.jsonl", GOOD + b'{"text": null}', "a.jsonl:41: 'text' is null"),
    ("a.jsonl", GOOD + b'{"text": "\xed\xa0\x80"}', "a.jsonl:41: this is not UTF-8"),
    ("a.jsonl", GOOD + b'{"text": ["a", 1]}', "a.jsonl:41: 'text' is .* not text"),
    (
        "a.jsonl",
        GOOD + b'{"tokens": ["EU", "rejects"]}',
        "a.jsonl:41: there is no field 'text', and 'tokens'",
    ),
    ("a.jsonl", GOOD + b'{"input_ids": "[1, 2]"}', "a.jsonl:41: 'input_ids' is the text"),
    (
        "a.jsonl",
        GOOD + b'{"input_ids": [1, 2], "attention_mask": [1]}',
        "a.jsonl:41: 'attention_mask' is not",
    ),
    (
        "a.jsonl",
        b'{"id": 1, "m": {"x": 2}}\n' + GOOD,
        "a.jsonl:1: there is no field 'text'; the fields are id, m.x",
    ),
    ("a.jsonl", b"[" * 100_000 + b"\n" + GOOD, "a.jsonl:1: the JSON is nested too deeply"),
    ("a.jsonl", b'[{"text": "x"}]\n' + GOOD, "a.jsonl:1: this line is not a JSON object"),
    ("a.json", encoded(".json", TEXTS)[:-1] + b", 5]", "a.json, item 41: this is not a JSON object"),
    ("a.json", encoded(".json", TEXTS)[:-1] + b', {"te', "the next item is not valid JSON"),
    ("a.json", encoded(".json", TEXTS)[:-1], "a comma or the last ] is missing"),
    ("a.json", encoded(".json", TEXTS) * 2, "there is more after the array"),
    ("a.jsonl", GOOD + b'{"text": [1, 259]}', "a.jsonl:41: the token id 259 is beyond the vocabulary of 259"),
    ("a.jsonl", GOOD + b'{"text": [1, -100]}', "a.jsonl:41: the token id -100"),
    ("a.jsonl", GOOD + b'{"text": [1, [2]]}', "a.jsonl:41: 'text' is .* not text or a list of token ids"),
    ("a.jsonl", GOOD + b'{"text": [1, 2.5]}', "a.jsonl:41: 'text' is .* not text or a list of token ids"),
    ("a.txt", b"caf\xe9\n" + encoded(".txt", TEXTS), "a.txt:1: this is not UTF-8"),
    ("a.parquet", encoded(".parquet", [*TEXTS, None]), "a.parquet, row 41: 'text' is null"),
    ("a.arrow", encoded(".arrow", [*TEXTS, None]), "a.arrow, batch 6, row 6: 'text' is null"),
    ("a.csv", encoded(".csv", TEXTS) + b'"open\n\n', "a.csv:42: a quote that opens here is never closed"),
    (
        "a.csv",
        encoded(".csv", [{"text": text, "n": 1} for text in TEXTS]) + b"a,b,c",
        "a.csv:42: this row has 3 cells",
    ),
    (
        "a.tfrecord",
        FRAMES + tfrecord([example({"text": "x"})])[:-1] + b"?",
        "record 41: its checksum is wrong",
    ),
    (
        "a.array_record",
        array_record([*(example({"text": text}) for text in TEXTS), b"x"]),
        "record 41: this is not a tf",
    ),
    (
        "a.jsonl.gz",
        gzip.compress(GOOD)[:-8],
        r"a.jsonl.gz:\d+: cannot read on from here: Compressed file ended",
    ),
    ("a.tfrecord", FRAMES + FRAMES[:20], "it is cut off in record 41"),
]


@pytest.mark.parametrize(("name", "content", "expected"), BAD_RECORDS, ids=label)
def test_a_bad_record_is_named_or_else_skipped_and_counted(tmp_path, name, content, expected):
    with pytest.raises(UserError, match=expected) as fault:
        read(tmp_path / name, content)
    may_be_the_transfer = re.search("checksum|cannot read", fault.value.message)
    assert isinstance(fault.value, FinalError) == (not may_be_the_transfer)

    pipeline = make_pipeline([{"files": str(tmp_path), "on_error": "skip"}], lanes=4, epochs=1)
    batches = until_empty(on_hosts(pipeline))
    assert sorted(texts_of(batches)) == sorted(TEXTS)
    assert lane_totals([batches[-1].tallies])[0]["skipped"] == 1


@pytest.mark.parametrize(
    "suffix", [".jsonl.gz", ".jsonl.zst", ".parquet", ".arrow", ".feather", ".array_record"]
)
def test_a_cut_off_file_is_named(tmp_path, suffix):
    content = encoded(suffix, TEXTS)
    with pytest.raises(UserError, match=rf"a{suffix}.*: cannot read"):
        read(tmp_path / f"a{suffix}", content[: len(content) // 2 + 1])


def test_two_arrow_streams_in_one_file_are_not_taken_for_the_first(tmp_path):
    with pytest.raises(UserError, match="there is more after the end of its stream"):
        read(tmp_path / "a.arrow", encoded(".arrow", TEXTS) * 2)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_huge_record_is_refused_or_skipped(tmp_path, name):
    content = b"x" * (65 << 20) + b"\nsmall\n"
    content = gzip.compress(content, 1) if name.endswith(".gz") else content
    with pytest.raises(UserError, match=rf"{name}:1: a record is larger than the limit of 64 MiB"):
        read(tmp_path / name, content, lanes=1)
    assert read(tmp_path / name, content, lanes=1, on_error="skip") == ["small"]


RECORDS = [{"text": text, "lang": "en", "meta": {"score": 2}} for text in TEXTS]


@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"where": "lang == 'no'"}, "holds no text to train on: no record passes the filter `lang == 'no'`"),
        ({"where": "meta.scor != 1"}, "no field 'meta.scor'; the fields are text, meta.score, lang"),
        ({"where": "lang == en"}, "there is no field 'en'"),
        ({"where": "lang > 3"}, r"a.parquet, row \d+: `where` cannot order 'en' and 3"),
        ({"text": "body"}, "there is no field 'body'; the fields are text, lang, meta"),
        ({"keep_probability": "meta.score"}, "'meta.score' is 2, not a probability"),
        ({"keep_probability": 1e-9}, "keep_probability keeps no record"),
        ({"files": "/no/such/*.jsonl"}, "No data file matches"),
    ],
    ids=label,
)
def test_a_source_that_gives_nothing_says_why(tmp_path, source, expected, epochs):
    write(tmp_path, {"a.parquet": encoded(".parquet", RECORDS)})
    with pytest.raises(UserError, match=expected):
        read_all({"files": str(tmp_path)} | source, epochs=epochs)


def test_a_field_that_only_some_records_have_is_null_in_the_others(tmp_path):
    content = GOOD + b'{"text": "rare", "spam": true}\n'
    assert read(tmp_path / "a.jsonl", content, where="not spam") == sorted(TEXTS)
    assert read(tmp_path / "a.jsonl", GOOD, where="spam == null or not spam") == sorted(TEXTS)


@pytest.mark.parametrize("content", [b"", b"\n\n"])
def test_repeating_a_source_with_no_text_is_an_error_and_not_a_hang(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(RequestError, match="holds no text"):
        next(make_pipeline([{"files": str(tmp_path / "a.txt")}], lanes=4).training_batches([1]))


def test_a_wrong_id_far_into_a_small_source_fails_before_training(tmp_path):
    write(tmp_path, {"a.jsonl": '{"tokens": [1, 2]}\n' * 9000 + '{"tokens": [300]}\n'})
    with pytest.raises(UserError, match=r"a\.jsonl:9001: the token id 300"):
        survey(make_pipeline([{"files": str(tmp_path)}]))


def test_an_unknown_kind_of_file_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"a\.zip: cannot tell from the name"):
        read(tmp_path / "a.zip", b"PK")


@pytest.mark.parametrize("name", ["a.txt", "own.py", "helper.py"])
def test_a_changed_file_is_reported_and_not_misread(tmp_path, name):
    write(tmp_path, {"a.txt": "one\n", "own.py": "from helper import same\n", "helper.py": "same = dict\n"})
    pipeline = make_pipeline([{"files": str(tmp_path / "a.txt"), "transform": f"{tmp_path}/own.py:same"}])
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("\n", " "))

    with pytest.raises(RequestError, match=rf"changed since the checkpoint: .*{re.escape(name)} was edited"):
        build_catalog(pipeline.spec, Storage(), saved=json.loads(json.dumps(pipeline.catalog)))
    if name == "a.txt":
        with pytest.raises(UserError, match=r"a\.txt is not the same"):
            next(pipeline.training_batches([0]))


def in_parts(content, codec, rng):
    cuts = [0, *sorted(rng.choices(range(len(content) + 1), k=rng.randint(0, 4))), len(content)]
    return b"".join(pyarrow.compress(content[a:b], codec, asbytes=True) for a, b in itertools.pairwise(cuts))


@pytest.mark.parametrize("kind", ["txt", "jsonl", "csv"])
def test_the_same_bytes_give_the_same_documents_however_they_are_packed_and_divided(tmp_path, kind):
    breaks = ["\n", "\n", "\r", "\r\n", "\n\ufeff", "\u2028", "\x85", "\x0b", " "]
    forms = {
        "txt": ["a", "bø"],
        "jsonl": ['{"text": "a"}', '{"text":\r"b"}', "["],
        "csv": ["a", '"b\rc"', '"d\r\ne"'],
    }
    for seed in range(25):
        rng = random.Random(seed)
        own = rng.sample(breaks, 2)
        text = f"text{own[0]}" * (kind == "csv") + "".join(
            rng.choice(forms[kind]) + rng.choice(own) for _ in range(9)
        )
        content = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))
        files = {"": content, ".gz": in_parts(content, "gzip", rng), ".zst": in_parts(content, "zstd", rng)}
        found = []
        for (ending, packed), lanes in itertools.product(files.items(), (1, 3)):
            (path := tmp_path / f"a.{kind}{ending}").write_bytes(packed)
            source = {"files": str(path), "on_error": "skip"}
            found.append(
                sorted(
                    texts_until_empty(
                        on_hosts(make_pipeline([source], batch_size=lanes, lanes=lanes, epochs=1))
                    )
                )
            )
        assert all(each == found[0] for each in found), (seed, content)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_carriage_return_among_line_feeds_is_text_also_after_a_resume(tmp_path, name):
    texts = [text.replace(" ", "\r", 1) for text in documents(9000)]
    assert read(tmp_path / name, encoded(name, texts), lanes=1) == sorted(texts)

    pipeline = make_pipeline([{"files": str(tmp_path / name)}], batch_size=1000, epochs=1)
    first, second, third = itertools.islice(on_hosts(pipeline), 3)
    assert (
        texts_of([next(on_hosts(pipeline, positions=second.positions))])
        == texts_of([third])
        != texts_of([first])
    )


def test_gzip_of_any_members_and_padding_gives_its_bytes_and_any_cut_is_an_error():
    for seed in range(60):
        rng = random.Random(seed)
        parts = [
            rng.randbytes(rng.choice([0, 1, 20_000])) * rng.choice([1, 30]) for _ in range(rng.randint(1, 4))
        ]
        members = [gzip.compress(part, 1) + bytes(rng.choice([0, 0, 3, 40_000])) for part in parts]
        last = gzip.compress(b"last" * 9999)
        assert decompress(io.BytesIO(b"".join(members)), "gzip").read() == b"".join(parts)
        with pytest.raises(EOFError):
            decompress(io.BytesIO(b"".join(members) + last[: rng.randrange(1, len(last))]), "gzip").read()
    for content in (b"plain text, with no header", last[:-5] + b"wrong"):
        with pytest.raises(DAMAGE):
            decompress(io.BytesIO(content), "gzip").read()


def test_zstd_with_the_longest_window_is_read(tmp_path):
    packed = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = packed.compress(GOOD) + packed.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert read(tmp_path / "a.jsonl.zst", content) == sorted(TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.tfrecord"])
def test_half_an_emoji_in_json_becomes_the_replacement_character(tmp_path, name):
    record = rb'{"text": "cut \ud83d here \uDCA9, \ud83d\ud83d\ude00 \\ud83d"}'
    content = {"a.jsonl": record, "a.json": b"[%b]" % record, "a.tfrecord": tfrecord([record])}[name]
    assert read(tmp_path / name, content, where="'\ufffd' in text") == [
        "cut \ufffd here \ufffd, \ufffd😀 \\ud83d"
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_may_hold_what_python_writes_and_strict_parsers_refuse(tmp_path, name):
    records = [
        {"text": "nan", "n": float("nan")},
        {"text": "inf", "n": float("inf")},
        {"text": "big", "n": 2**70 + 1},
    ]
    content = json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))
    assert read(tmp_path / name, content.encode(), where=f"n > {2**70}") == ["big", "inf"]
    assert read(tmp_path / name, content.encode()) == ["big", "inf", "nan"]


def test_an_undecodable_byte_in_an_array_is_not_taken_for_half_an_emoji(tmp_path):
    content = b'[{"text": "\xe9 \\ud83d"}, {"text": "\\ud83d", "note": "\xe9"}]'
    assert read(tmp_path / "a.json", content, on_error="skip") == ["\ufffd"]


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_is_dropped_in_a_named_encoding_too(tmp_path, name, encoding):
    content = f"\ufeff{encoded(name, TEXTS).decode()}".encode(encoding)
    assert read(tmp_path / name, content, encoding=encoding) == sorted(TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson.gz"])
@pytest.mark.parametrize("between", [", ", ",\n"])
def test_a_json_array_is_read_under_the_name_of_json_lines(tmp_path, name, between):
    content = f"[{between.join(json.dumps({'text': text}) for text in TEXTS)}]\n".encode()
    assert read(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content) == sorted(TEXTS)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.json", "a.csv"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "utf-32"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding):
    content = encoded(name.removesuffix(".gz"), TEXTS).decode().encode(encoding)
    content = gzip.compress(content) if name.endswith(".gz") else content
    with pytest.raises(UserError, match="not UTF-8") as refusal:
        read(tmp_path / name, content)
    assert "`encoding`" in refusal.value.hint
    assert read(tmp_path / name, content, encoding=encoding) == sorted(TEXTS)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_text_may_be_several_fields_or_a_list_of_strings(tmp_path, suffix):
    records = [{"title": "T", "page": {"lines": ["a", None, "b"]}}, {"title": None, "page": {"lines": ["c"]}}]
    path, content = tmp_path / f"a{suffix}", encoded(suffix, records)

    assert read(path, content, text="page.lines") == ["a\nb", "c"]
    assert read(path, content, text=["page.lines", "title"]) == ["a\nb\nT", "c"]
    with pytest.raises(UserError, match=r"data\.sources\.0\.text: .* there is no field 'titel'"):
        read(path, content, text=["titel", "page.lines"])


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow", ".tfrecord"])
def test_padding_under_an_attention_mask_is_not_text(tmp_path, suffix):
    records = [
        {"input_ids": [97, 98] + [258] * 30, "attention_mask": [1, 1] + [0] * 30},
        {"input_ids": [999, 0, 99, 258], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [100], "attention_mask": [1]},
        {"input_ids": [0, 0], "attention_mask": [0, 0]},
    ]
    assert read(tmp_path / f"a{suffix}", encoded(suffix, records)) == ["ab", "c", "d"]
    (batch,) = until_empty(on_hosts(make_pipeline([{"files": str(tmp_path)}], epochs=1)))
    assert (batch.fields["segments"] > 0).sum() == 3 + 2 + 2
