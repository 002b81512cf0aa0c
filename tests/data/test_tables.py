"""Tables from every usual writer give what it reads back itself, or a refusal that names the cause."""

import csv
import datetime
import decimal
import random
import uuid
from collections import Counter

import datasets
import pandas
import pyarrow
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.support.corpus import notes_of, read_all
from trainer.data.sources.catalog import list_files
from trainer.data.sources.data_file import Piece
from trainer.data.sources.storage import Storage
from trainer.data.stream.corpus import Corpus
from trainer.spec.errors import UserError
from trainer.spec.recipe.source import Source

pytestmark = pytest.mark.unit

PARTS = [
    "word",
    "før",
    "東京",
    "😀",
    " ",
    ",",
    ";",
    "|",
    "\t",
    "\n",
    '"',
    '""',
    "'",
    "\\",
    "3,5",
    "NA",
    "null",
    "007",
]
PARTS += ["\u2028", "\x85", "\x0c", "#", "=1", "{", "["]
AS_TEXT = {"dtype": str, "keep_default_na": False}


def with_csv(**dialect):
    def round_trip(columns, path):
        with path.open("w", newline="") as file:
            csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])
        with path.open(newline="") as file:
            return [row["text"] for row in csv.DictReader(file, **dialect)]

    return round_trip


def with_pandas(kind, written=(), **shared):
    def round_trip(columns, path):
        getattr(pandas.DataFrame(columns), f"to_{kind}")(path, **dict(written), **shared)
        exact = {"csv": AS_TEXT | {"skip_blank_lines": False}, "json": {"dtype": False}}.get(kind, {})
        return getattr(pandas, f"read_{kind}")(path, **shared, **exact)["text"].tolist()

    return round_trip


def with_pyarrow_csv(delimiter, **options):
    def round_trip(columns, path):
        pyarrow.csv.write_csv(
            pyarrow.table(columns), path, pyarrow.csv.WriteOptions(delimiter=delimiter, **options)
        )
        parsing = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
        types = pyarrow.csv.ConvertOptions(column_types={"text": pyarrow.string()})
        return pyarrow.csv.read_csv(path, parse_options=parsing, convert_options=types)["text"].to_pylist()

    return round_trip


def with_pyarrow(kind, **options):
    def round_trip(columns, path):
        table = pyarrow.table(columns | {"text": pyarrow.array(columns["text"]).cast(kind)})
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=3, **options)
        else:
            pyarrow.feather.write_feather(table, path, chunksize=3, **options)
        read = pyarrow.parquet.read_table if path.suffix == ".parquet" else pyarrow.feather.read_table
        return read(path)["text"].cast(pyarrow.string()).to_pylist()

    return round_trip


def with_datasets(method, **options):
    def round_trip(columns, path):
        getattr(datasets.Dataset.from_dict(columns), method)(path, **options)
        if method == "save_to_disk":
            return list(datasets.load_from_disk(path)["text"])
        exact = {"sep": options.get("sep", ","), "converters": {"text": str}} if method == "to_csv" else {}
        read = getattr(datasets.Dataset, method.replace("to_", "from_"))
        return list(read(str(path), cache_dir=path.with_name("cache"), **exact)["text"])

    return round_trip


NO_INDEX, RECORDS = {"index": False}, {"orient": "records"}
# A file's name, its writer, and the keys that settle a refusal.
WRITERS = [
    ("excel.csv", with_csv(), {}),
    ("unix.csv", with_csv(dialect="unix"), {}),
    ("excel-tab.tsv", with_csv(dialect="excel-tab"), {}),
    ("semicolon.csv", with_csv(delimiter=";"), {}),
    ("pipe.csv", with_csv(delimiter="|", lineterminator="\n"), {}),
    ("colon.csv", with_csv(delimiter=":"), {"delimiter": ":"}),
    ("nonnumeric.tsv", with_csv(delimiter="\t", quoting=csv.QUOTE_NONNUMERIC), {}),
    (
        "raw.tsv",
        with_csv(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None, lineterminator="\n"),
        {"quoting": "none"},
    ),
    ("pandas.csv", with_pandas("csv"), {}),
    ("pandas.csv.gz", with_pandas("csv", NO_INDEX), {}),
    ("pandas.tsv", with_pandas("csv", NO_INDEX, sep="\t"), {}),
    ("pandas-index.tsv.gz", with_pandas("csv", sep="\t"), {}),
    ("pandas-decimal.csv", with_pandas("csv", NO_INDEX, sep=";", decimal=","), {}),
    ("pandas-bom.csv", with_pandas("csv", NO_INDEX, encoding="utf-8-sig"), {}),
    ("pandas-16.tsv", with_pandas("csv", NO_INDEX, encoding="utf-16", sep="\t"), {}),
    ("pandas-16le.csv", with_pandas("csv", NO_INDEX, encoding="utf-16-le"), {"encoding": "utf-16-le"}),
    ("pandas-32.csv", with_pandas("csv", NO_INDEX, encoding="utf-32"), {"encoding": "utf-32"}),
    ("pandas-gb.csv", with_pandas("csv", NO_INDEX, encoding="gb18030"), {"encoding": "gb18030"}),
    ("pandas.jsonl", with_pandas("json", lines=True, **RECORDS), {}),
    ("pandas-unicode.jsonl.gz", with_pandas("json", {"force_ascii": False}, lines=True, **RECORDS), {}),
    ("pandas.json", with_pandas("json", {"indent": 2}, **RECORDS), {}),
    ("pandas-array.jsonl", with_pandas("json", **RECORDS), {}),
    ("pandas.parquet", with_pandas("parquet"), {}),
    ("pandas.feather", with_pandas("feather"), {}),
    ("pyarrow.csv", with_pyarrow_csv(","), {}),
    ("pyarrow.tsv", with_pyarrow_csv("\t", quoting_style="all_valid"), {}),
    ("binary.parquet", with_pyarrow(pyarrow.binary(), compression="zstd"), {}),
    (
        "dictionary.parquet",
        with_pyarrow(pyarrow.dictionary(pyarrow.int32(), pyarrow.string()), flavor="spark"),
        {},
    ),
    ("large.feather", with_pyarrow(pyarrow.large_string(), compression="zstd"), {}),
    ("view.arrow", with_pyarrow(pyarrow.string_view()), {}),
    ("datasets.csv", with_datasets("to_csv"), {}),
    ("datasets.tsv", with_datasets("to_csv", sep="\t"), {}),
    ("datasets.jsonl", with_datasets("to_json"), {}),
    ("datasets.parquet", with_datasets("to_parquet"), {}),
    ("datasets-saved", with_datasets("save_to_disk"), {}),
]


def random_table(rng, parts):
    count, parts = rng.randint(1, 8), rng.sample(parts, rng.randint(2, 9))

    def cells():
        return ["".join(rng.choices(parts, k=rng.randint(0, 5))) for _ in range(count)]

    others = {"id": list(range(count)), "title": cells(), "score": [rng.random() for _ in range(count)]}
    columns = [("text", [f"{cell}a{other}" for cell, other in zip(cells(), cells(), strict=True)])]
    columns += rng.sample([*others.items()], rng.randint(0, 3))
    return dict(rng.sample(columns, len(columns)))


def documents_in(path, **keys):
    source = Source(files=str(path), **keys)
    corpus = Corpus(source, list_files(source, Storage())[0], Storage(), 0, 259)
    readers = (corpus.reader(Piece.whole(file)) for file in corpus.files)
    return [text for reader in readers for _, _, (text,) in corpus.documents(reader, None, Counter())]


@pytest.mark.parametrize(("name", "round_trip", "keys"), WRITERS, ids=[name for name, *_ in WRITERS])
def test_a_random_table_gives_what_its_writer_reads_back(tmp_path, monkeypatch, name, round_trip, keys):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    # With no quoting, a cell cannot hold a tab or a line break. One that looks quoted is past telling.
    parts = [part for part in PARTS if name != "raw.tsv" or part not in ("\t", "\n", '""')]
    tables, refused = 8 if name.startswith("datasets") else 60, 0
    for seed in range(tables):
        path = tmp_path / f"{seed}-{name}"
        expected = round_trip(random_table(random.Random(seed), parts), path)
        try:
            found, hint = documents_in(path), None
        except UserError as error:
            found, hint = None, error.hint
        if hint:
            refused += 1
            assert any(f"`{key}" in hint for key in [*keys, "quoting"]), (seed, hint)
            found = documents_in(path, **{"quoting": "minimal"} | keys)
        assert found == expected, seed
    assert keys or refused <= tables // 5


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize(
    ("name", "heading", "texts"),
    [
        ("a.tsv", "id\t", ['"It is far.', "We walked.", 'Then home."']),
        ("a.tsv", "id\t", ['"It is far.', 'An empty "" string.', 'Then home."']),
        ("a.tsv", "id\t", ["Plain.", '"Hello, world"']),
        ("a.tsv", "id\t", ['"Go," she said.']),
        ("a.tsv", "id\t", ['"Never closed', "and more"]),
        ("a.tsv", "", ['"It is far.', 'Then home."']),
        ("a.csv", "id|", ['"It is far.', 'Then home."']),
        ("a.csv", "id,", ['"It is far.', "We walked.", 'Then home."']),
    ],
)
def test_quotation_marks_that_may_be_text_are_refused_until_quoting_is_given(
    tmp_path, name, heading, texts, on_error
):
    rows = "".join(f"{heading.replace('id', str(number))}{text}\n" for number, text in enumerate(texts))
    (tmp_path / name).write_text(f"{heading}text\n{rows}")
    source = {"files": str(tmp_path), "on_error": on_error}

    with pytest.raises(UserError, match=rf"{name}:[23]: a cell starts with a quotation mark") as refusal:
        read_all(source)

    assert "`quoting`" in refusal.value.hint
    assert read_all(source | {"quoting": "none"}) == sorted(texts)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\ttext\r\n1\t"a, b"\r\n'.encode("utf-16"), "a, b"),  # Excel's "Unicode text"
        ("a.tsv", b"text\tscore (low, mid, high)\na, b\t1\n", "a, b"),
        ("a.csv", b"text;size (x, y, z)\na, b;1\n", "a, b"),
        ("a.csv", b'id,text\n1,"a\r\nb\rc"\n', "a\r\nb\rc"),
    ],
)
def test_a_table_that_is_not_ambiguous_needs_no_key(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert documents_in(tmp_path) == [expected]


def test_a_delimiter_in_doubt_and_a_key_for_no_file_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("a;text;b,text,c\n1;2;3,4,5\n")
    with pytest.raises(UserError, match="may be divided by ',' or by ';'"):
        documents_in(tmp_path)
    assert documents_in(tmp_path, delimiter=";") == ["2"]

    (tmp_path / "a.csv").rename(tmp_path / "a.txt")
    with pytest.raises(UserError, match="no file that `delimiter` applies to"):
        documents_in(tmp_path, delimiter=r"\t")


NOON = datetime.datetime(2024, 1, 31, 12)
DAY = NOON.replace(hour=0)


@pytest.mark.parametrize(
    ("values", "kind", "where"),
    [
        ([b"no", b"sv"], pyarrow.binary(), "x != 'sv'"),
        ([b"no", b"sv"], pyarrow.binary(2), "x in ['no'] and len(x) == 2 and 'n' in x"),
        ([[b"no"], [b"sv"]], pyarrow.list_(pyarrow.large_binary()), "'no' in x"),
        ([{"y": b"no"}, {"y": b"sv"}], None, "x.y == 'no'"),
        ([0.7, 0.6], pyarrow.float32(), "x >= 0.7"),
        (
            [{"y": [0.1]}, {"y": [0.2]}],
            pyarrow.struct({"y": pyarrow.list_(pyarrow.float32())}),
            "x.y[0] == 0.1",
        ),
        ([decimal.Decimal("0.10"), decimal.Decimal("0.20")], None, "x == 0.1"),
        ([DAY, NOON], None, "x == '2024-01-31' and x <= '2024-01-31' and x > '2024-01'"),
        ([DAY, NOON], pyarrow.timestamp("ns", "UTC"), "x < '2024-01-31 06:00'"),
        ([NOON.time(), DAY.time()], None, "x == '12:00:00'"),
        ([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes], pyarrow.uuid(), f"x == '{uuid.UUID(int=1)}'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_filter_sees_a_value_whatever_type_its_writer_chose(tmp_path, values, kind, where):
    table = pyarrow.table({"text": ["kept", "dropped"], "x": pyarrow.array(values, kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert documents_in(tmp_path, where=where) == ["kept"]


@pytest.mark.parametrize(
    "where",
    ["x == ''", "x is null", "len(x) == 0", "not x", "y == '3,5'", "y == 3.5", "y > 3", "not x != ''"],
)
def test_a_filter_sees_a_cell_as_its_text_and_as_what_it_means(tmp_path, where):
    (tmp_path / "a.csv").write_text("text;x;y\nkept;;3,5\ndropped;full;2\n")
    assert documents_in(tmp_path, where=where) == ["kept"]


def test_a_comparison_that_never_varies_is_noted_with_its_values(tmp_path):
    (tmp_path / "a.csv").write_text("text,lang,n\na,nb,1\nbb, sv,2\n")

    notes = notes_of({"files": str(tmp_path), "where": "(lang != 'sv' and n > 1) or len(text) > 9"})

    assert notes.replace("data.sources.0.where: ", "").splitlines() == [
        "`lang != 'sv'` holds for all of the first 2 records, in which lang is 'nb', ' sv'.",
        "`len(text) > 9` holds for none of the first 2 records, in which len(text) is 1, 2.",
    ]
