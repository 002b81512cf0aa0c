"""Folders as the Hub, `datasets`, Spark and `data prepare` leave them."""

from dataclasses import asdict

import datasets
import fsspec
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest

from tests.support.cli import write
from tests.support.corpus import documents, make_recipe, notes_of, read_all
from tests.support.shards import encoded, tfds_files
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.storage import Storage
from trainer.spec.errors import RequestError

pytestmark = pytest.mark.unit

TRAIN, TEST, OTHER = (sorted(documents(12, seed)) for seed in range(3))
PROSE = "# A data set\nAbout it.\n"
CARD = f"---\nlicense: mit\n---\n{PROSE}"
CONFIGS = """\
---
configs:
- config_name: absent
  data_files: absent/*
- config_name: no
  data_files:
  - {split: train, path: no/a.*}
  - {split: test, path: no/b.*}
- config_name: sv
  data_dir: sv
---
"""
LFS = "*.parquet filter=lfs diff=lfs merge=lfs -text\n"


def folder_of(root, files):
    """A list stands for a file of those documents."""
    return str(
        write(
            root, {name: encoded(name, own) if isinstance(own, list) else own for name, own in files.items()}
        )
    )


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ({"README.md": PROSE, "data/train-00000-of-00001.jsonl": TRAIN}, ["README.md"]),
        ({"README.md": PROSE, "LICENSE": "x", "a.jsonl": TRAIN[:5], "b.txt": TRAIN[5:]}, ["LICENSE"]),
        ({"README.md": PROSE, "train.txt": TRAIN, "valid.txt": TEST}, ["README.md", "valid.txt"]),
        ({"README.md": PROSE, "all.csv": TRAIN, "test.csv": TEST}, ["test.csv (the split test)"]),
        ({"README.md": CARD, "web.jsonl": TRAIN[:5], "dev-docs.jsonl": TRAIN[5:]}, ["README.md"]),
        ({"README.md": CARD, "corpus.txt": TRAIN, "make.py": "x", "logo.png": "x"}, ["logo.png", "make.py"]),
        ({"README.md": CARD, "a.parquet": TRAIN, "notes.txt": OTHER[:1]}, ["notes.txt"]),
        ({"README.md": CARD, "extra.jsonl": TRAIN}, ["README.md"]),
        (
            {"train.jsonl": TRAIN, "test.jsonl": TEST, "notes.md": "Notes"},
            ["test.jsonl", "notes.md (in no split)"],
        ),
        ({"train.txt": TRAIN, "dev.txt": TEST, "raw/all.txt": TRAIN + TEST}, ["dev.txt", "all.txt"]),
        ({"train.jsonl": TRAIN[:5], "more.jsonl": TRAIN[5:], "notes.md": "Notes"}, ["notes.md"]),
        ({"Train/a.csv": TRAIN, "TEST/a.csv": TEST, "Valid/a.csv": OTHER}, ["TEST/a.csv", "Valid/a.csv"]),
        ({"wiki.jsonl": TRAIN, "wiki_test_v2.jsonl.gz": TEST, "DevSet.csv": OTHER}, ["_test_v2", "DevSet"]),
        ({"training/a.txt": TRAIN[:5], "training/test.txt": TEST, "b.txt": TRAIN[5:]}, ["training/test.txt"]),
        (
            {"README.md": PROSE, "guide/training.md": encoded(".txt", TRAIN[:5]), "b.txt": TRAIN[5:]},
            ["README"],
        ),
        ({"README.md": encoded(".txt", TRAIN[:5]), "guide/a.md": encoded(".txt", TRAIN[5:])}, []),
        (
            {"training.txt": TRAIN[:4], "a.txt": TRAIN[4:8], "b.txt": TRAIN[8:], "testing.txt": TEST},
            ["testing.txt"],
        ),
        ({"contest.txt": TRAIN[:4], "dev-docs.txt": TRAIN[4:8], "latest.txt": TRAIN[8:]}, []),
        ({"README.md": CARD.replace("\n", "\r").encode("utf-8-sig"), "a.txt": TRAIN}, ["README.md"]),
        ({".gitattributes": LFS, "README.md": PROSE, "a.txt": TRAIN}, ["README.md"]),
        ({"README.md": CARD, "train/a.csv": TRAIN, "test/a.csv": TEST, "raw/a.csv": OTHER}, ["raw/a.csv"]),
        ({"train-00000-of-00001.parquet": TRAIN, "test-00000-of-00001.parquet": TEST}, ["test-00000"]),
        ({"c4-train.00000-of-00001.jsonl": TRAIN, "c4-validation.00000-of-00001.jsonl": TEST}, ["c4-valid"]),
        (
            {"one/README.md": CARD, "one/train.txt": TRAIN[:5], "one/test.txt": TEST, "b.txt": TRAIN[5:]},
            ["one/test"],
        ),
        (
            {"part-00000-1f-c000.json": encoded(".jsonl", TRAIN), "_SUCCESS": "", "_committed_7": "{}"},
            ["_committed_7"],
        ),
        ({"part-00000-1f.csv": TRAIN, "_temporary/0/part-00001-1f.csv": OTHER}, ["has not finished"]),
        ({"day=1/000000_0": encoded(".parquet", TRAIN), "_metadata": "PAR1"}, ["_metadata"]),
        (
            {"refs/main": "b2", "blobs/7f": "x", "snapshots/a1/a.txt": OTHER, "snapshots/b2/a.txt": TRAIN},
            ["a1/a.txt"],
        ),
        (
            {"README.md": PROSE, "README_zh.md": PROSE, "a.csv": TRAIN[:5], "license_plates.txt": TRAIN[5:]},
            ["_zh.md"],
        ),
        ({"split=train/a.parquet": TRAIN, "split=test/a.parquet": TEST}, ["split=test/a.parquet"]),
        ({"topic=test/a.parquet": TRAIN[:5], "topic=train/a.parquet": TRAIN[5:]}, []),
    ],
    ids=lambda value: ",".join(value),
)
def test_only_the_training_data_of_a_folder_is_read_and_the_rest_is_named(tmp_path, files, left_out):
    source = {"files": folder_of(tmp_path, files)}
    assert read_all(source) == TRAIN
    notes = notes_of(source)
    assert bool(left_out) == ("left out" in notes)
    assert all(name in notes for name in left_out), notes


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"wiki-00000-of-00002.jsonl": TRAIN, "_books-00000-of-00001.txt": TEST}, "only 1 of the 2 shards"),
        (
            {
                "a.jsonl": TRAIN + TEST,
                "b.jsonl": "",
                "c.csv": "text\n",
                "d.parquet": [],
                "e.txt.gz": [],
                "f.json": "[]",
            },
            "b.jsonl, ./c.csv, ./d.parquet, ./e.txt.gz, ./f.json.",
        ),
    ],
    ids=["shards", "empty"],
)
def test_a_plain_folder_is_read_whole_with_a_note_on_what_looks_wrong(tmp_path, files, note):
    source = {"files": folder_of(tmp_path, files)}
    assert read_all(source) == sorted(TRAIN + TEST)
    assert note in notes_of(source).replace(str(tmp_path), ".")


def test_names_of_splits_count_in_a_glob_and_a_bucket_and_a_named_file_is_still_read(tmp_path):
    files = {"train.jsonl": TRAIN, "test.jsonl": TEST, "notes.md": "Notes"}
    root = folder_of(tmp_path / "eval", files)

    assert read_all({"files": f"{root}/*"}) == read_all({"files": f"{root}/*.jsonl"}) == TRAIN
    assert read_all({"files": f"{root}/test.jsonl"}) == read_all({"files": root, "split": "test"}) == TEST
    assert read_all({"files": f"{root}/notes.md"}) == ["Notes"]
    bucket = fsspec.filesystem("memory")
    bucket.put(root, f"/{tmp_path.name}", recursive=True)
    assert read_all({"files": f"memory:///{tmp_path.name}"}) == TRAIN


def test_a_folder_of_nothing_but_test_data_is_trained_on_only_if_the_source_names_it(tmp_path):
    root = folder_of(tmp_path / "data", {"test/test-0.jsonl": TEST})

    for pattern in (root, f"{root}/*/*.jsonl"):
        with pytest.raises(RequestError, match="has no split 'train'"):
            read_all({"files": pattern})
    for keys in ({"files": f"{root}/test"}, {"files": f"{root}/*/test-*"}, {"files": root, "split": "test"}):
        assert read_all(keys) == TEST


@pytest.mark.parametrize("names", [["train.txt", "test.txt"], ["valid.txt", "test.txt"]])
def test_a_run_keeps_the_files_that_an_earlier_release_pinned(tmp_path, names):
    root = folder_of(tmp_path / "data", dict.fromkeys([*names, "dev.txt"], TRAIN))
    saved = {"data.sources.0": [asdict(Storage().describe(f"{root}/{name}")) for name in names]}

    assert build_catalog(make_recipe([{"files": root}]).stream, Storage(), saved) == saved


def test_config_and_split_choose_from_a_repository_that_is_only_partly_downloaded(tmp_path):
    files = {"README.md": CONFIGS, "no/a.jsonl": TRAIN, "no/b.jsonl": TEST, "sv/train.jsonl": OTHER}
    root = folder_of(tmp_path / "a [b]", files).replace("[", "[[]")

    assert read_all({"files": root, "config": "no"}) == TRAIN
    assert read_all({"files": root, "config": "no", "split": "test"}) == TEST
    assert read_all({"files": root, "config": "sv"}) == OTHER
    assert read_all({"files": f"{root}/no/b.*"}) == TEST
    assert "configs:" in read_all({"files": f"{root}/README.md"})
    for keys, expected in [
        ({}, "holds several configurations"),
        ({"config": "absent"}, "none of the files of the config 'absent'"),
        ({"config": "nb"}, "has no config 'nb'"),
        ({"config": "no", "split": "tset"}, "has no split 'tset'"),
        ({"config": "sv", "split": "test"}, "has no split 'test'"),
        ({"files": f"{root}/sv", "config": "sv"}, "has no card that lists configs"),
    ]:
        with pytest.raises(RequestError, match=expected):
            read_all({"files": root} | keys)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"README.md": CARD}, "No data file matches"),
        ({"README.md": CARD, "a.csv": TRAIN[:1], "b.jsonl.xz": "x" * 999}, "b.jsonl.xz: cannot tell"),
        (
            {"README.md": "---\nlicense: mit\nconfigs: [\n---\n", "a.txt": TRAIN},
            r"README.md:\d: invalid YAML",
        ),
        (
            {"README.md": "---\nconfigs:\n- data_files: 3\n---\n", "a.txt": TRAIN},
            "cannot read the data set's card",
        ),
        (
            {"README.md": "---\nconfigs:\n- {config_name: a, data_files: ../*}\n---\n", "a.txt": TRAIN},
            "No data",
        ),
        (
            {"train_sft-00000-of-00001.jsonl": TRAIN, "test_sft-00000-of-00001.jsonl": TEST},
            "has no split 'train'",
        ),
        ({"part-00000-a.parquet": TRAIN, "_delta_log/00.json": "{}"}, "is a Delta table"),
        ({"a.parquet": TRAIN, ".hoodie/hoodie.properties": ""}, "is a Hudi table"),
        ({"a.arrow": TRAIN, "state.json": "{"}, "state.json is damaged"),
        (
            {"a.txt": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"},
            "LFS pointer",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(tmp_path, files, expected):
    with pytest.raises(RequestError, match=expected):
        read_all({"files": folder_of(tmp_path, files)})


@pytest.fixture
def saved(tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"text": own}) for name, own in (("train", TRAIN), ("test", TEST))
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    loaded = datasets.load_from_disk(tmp_path / "saved")
    loaded.map(lambda record: {"text": record["text"].upper()}).shuffle(0).filter(lambda record: True)
    assert list(tmp_path.glob("saved/train/cache-*"))
    return tmp_path / "saved"


@pytest.mark.parametrize("pattern", ["", "/", "/train", "/**", "/*/*.arrow", "/train/*", "/.."])
def test_what_datasets_saved_gives_each_document_once(saved, pattern):
    source = {"files": f"{saved}{pattern}"}
    assert read_all(source) == TRAIN
    assert "(a cache of `datasets`)" in notes_of(source)


def test_saved_splits_stay_apart_and_a_lost_shard_is_named(saved):
    assert read_all({"files": str(saved), "split": "test"}) == read_all({"files": f"{saved}/test"}) == TEST
    (saved / "dataset_dict.json").unlink()
    assert read_all({"files": str(saved)}) == TRAIN

    (saved / "train/data-00001-of-00003.arrow").unlink()
    assert read_all({"files": f"{saved}/train/data-00000-*"}) == TRAIN[:4]
    with pytest.raises(RequestError, match=r"data-00001-of-00003\.arrow is missing"):
        read_all({"files": str(saved)})


def test_a_cache_that_appears_later_does_not_stop_a_resume_but_new_data_does(saved):
    stream = make_recipe([{"files": str(saved.parent)}]).stream
    catalog = build_catalog(stream, Storage())
    datasets.load_from_disk(saved).map(lambda record: {"text": "other"})
    assert build_catalog(stream, Storage(), catalog) == catalog

    write(saved.parent, {"new.txt": "new"})
    with pytest.raises(RequestError, match=r"new\.txt was added"):
        build_catalog(stream, Storage(), catalog)


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_a_builders_folder_gives_one_split(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    given = folder_of(tmp_path / "given", {"train.jsonl": TRAIN, "test.jsonl": TEST})
    builder = datasets.load_dataset_builder(given, cache_dir=tmp_path / "cache")
    builder.download_and_prepare(str(tmp_path / "built"), file_format=file_format)
    write(
        tmp_path / "tfds",
        tfds_files("tfrecord", {"train": [{"text": text} for text in TRAIN], "test": [{"text": "x"}]}),
    )

    assert (
        read_all({"files": str(tmp_path / "built")}) == read_all({"files": str(tmp_path / "tfds")}) == TRAIN
    )
    assert read_all({"files": str(tmp_path / "built"), "split": "test"}) == TEST


@pytest.mark.parametrize("file_format", ["parquet", "csv", "feather"])
def test_partition_columns_are_fields(tmp_path, file_format):
    columns = {"text": TRAIN, "site": ["a/b c", "sv", None] * 4, "year": [2023] * 6 + [2024] * 6}
    partitions = {"partitioning": ["site", "year"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(pyarrow.table(columns), tmp_path / "t", format=file_format, **partitions)
    write(tmp_path, {"own.py": "def year(record):\n    return str(record['year'] + 1)\n"})

    def kept(**keys):
        return read_all({"files": str(tmp_path / "t")} | keys)

    assert kept(where="site == 'a/b c' and year >= 2024") == TRAIN[6::3]
    assert kept(where="site is null") == TRAIN[2::3]
    assert kept(files=f"{tmp_path}/t/site=sv", where="site == 'sv'") == TRAIN[1::3]
    assert set(kept(transform=f"{tmp_path}/own.py:year")) == {"2024", "2025"}


def test_a_filter_on_a_partition_named_split_chooses_for_itself(tmp_path):
    root = folder_of(tmp_path, {"split=train/a.parquet": TRAIN, "split=test/a.parquet": TEST})
    assert (
        read_all({"files": root, "where": "split == 'test'"})
        == read_all({"files": root, "split": "test"})
        == TEST
    )
