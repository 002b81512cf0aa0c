"""`podctl data check`."""

import itertools
import json
from collections import Counter

import pytest

from tests.support.cli import write
from tests.support.corpus import documents, make_pipeline, make_recipe, on_hosts, texts_of, until_empty
from tests.support.shards import encoded
from trainer.data.stream.mixing import count_epochs
from trainer.operations.data import check

TEXTS = documents(300)
RECIPE = """\
model: {preset: llama-tiny}
data:
  sequence_length: 128
  sources:
    - {files: web, weight: 3}
    - {files: "[[]bold]b.tsv", where: "lang != 'sv'"}
  held_out: {sources: [{files: held.jsonl}]}
train: {steps: 50, batch_size: 8}
"""


def report_of(sources, *, reads_all=True, **sections):
    *_, last = check(make_recipe(sources, **sections), None, reads_all, 2)
    return last["summary"]


def test_the_report_counts_each_source_and_places_its_faults(podctl, tmp_path):
    files = {
        "r.yml": RECIPE,
        "web/README.md": "The card.",
        "web/a.jsonl": encoded(".jsonl", TEXTS[:200]) + b'{"text": "cut\n{"text": null}\n{"text": " "}\n',
        "web/b.parquet": encoded(".parquet", TEXTS[190:]),
        "web/c.jsonl": "\n",
        "[bold]b.tsv": 'lang\ttext\nno\tone\nno\t"It is far.\nno\tThen home."\n',
        "held.jsonl": encoded(".jsonl", [{"input_ids": [*TEXTS[0].encode()]}, TEXTS[195], "unseen"]),
    }
    write(tmp_path, files)

    result = podctl.attempt("data", "check", "r.yml", "--json")

    report, read = json.loads(result.stdout), TEXTS + TEXTS[190:200]
    web, table, held = report["sources"]
    lengths = [len(text.encode()) + 1 for text in read]
    assert (result.code, len(report["problems"])) == (1, 3)
    assert [web[name] for name in ("records", "documents", "tokens", "is_whole")] == [
        313,
        310,
        sum(lengths),
        True,
    ]
    assert (web["duplicates"], web["overlap"], held["overlap"], held["epochs"]) == (10, 3, 2, None)
    assert web["epochs"] == pytest.approx(0.75 * 50 * 8 * 128 / sum(lengths), rel=0.25)
    for bucket in web["lengths"]:
        assert bucket["documents"] == sum(bucket["from"] <= length <= bucket["to"] for length in lengths)
    assert sum(bucket["documents"] for bucket in web["lengths"]) == 310
    assert [bad["place"].rpartition("/")[2] for bad in web["bad"] + table["bad"]] == [
        "a.jsonl:201",
        "a.jsonl:202",
        "[bold]b.tsv:3",
    ]
    assert web["files_without_records"] == [f"{tmp_path}/web/c.jsonl"]
    assert "README.md" in report["notes"][0]

    said = podctl("data", "check", "r.yml", "--set", "data.sources={0: {on_error: skip}, 1: {quoting: none}}")
    for part in (
        "a.jsonl:202: 'text' is null",
        "10 documents (3.2%) the same as another in this source",
        "3 documents (0.97%) also in a held-out source",
        "2 records that cannot be read or used",
        "lang is 'no'",
        "bold]b.tsv",
        "█",
    ):
        assert part in said


def test_a_sample_gives_estimates_and_all_finds_what_lies_past_it(tmp_path):
    texts = documents(40_000)
    for suffix in (".jsonl", ".jsonl.gz", ".jsonl.zst", ".csv", ".parquet", ".arrow"):
        records = [*texts, None] if suffix == ".parquet" else texts
        (tmp_path / f"a{suffix}").write_bytes(encoded(suffix, records, group=3000))
    sources = [{"files": str(path)} for path in sorted(tmp_path.iterdir())]
    held_out = {"held_out": {"fraction": 0.1}}

    sample, whole = (report_of(sources, reads_all=reads_all, data=held_out) for reads_all in (False, True))

    assert (len(sample["problems"]), len(whole["problems"])) == (0, 1)
    for estimate, exact in zip(sample["sources"], whole["sources"], strict=True):
        assert exact["documents"] + exact["held_out_documents"] == 40_000
        assert exact["held_out_documents"] == pytest.approx(4000, rel=0.05)
        assert estimate["read"]["records"] < 40_000 or estimate["is_whole"]
        for name in ("records", "documents", "tokens", "epochs"):
            assert estimate[name] == pytest.approx(exact[name], rel=0.15), (exact["label"], name)
    assert sum(not source["is_whole"] for source in sample["sources"]) >= 5


def test_examples_overlap_by_their_prompts(tmp_path):
    chats = [
        {"prompt": f"Question number {n}:", "completion": f" {answer}"}
        for n, answer in ((1, "a"), (1, "a"), (1, "b"), (2, "a"))
    ]
    write(tmp_path, {"a.jsonl": encoded(".jsonl", chats), "b.jsonl": encoded(".jsonl", chats[2:3])})
    held_out = {"sources": [{"files": str(tmp_path / "b.jsonl")}]}
    source, _ = report_of([{"files": str(tmp_path / "a.jsonl")}], task="sft", data={"held_out": held_out})[
        "sources"
    ]
    assert (source["documents"], source["duplicates"], source["overlap"], source["tokens"]) == (
        4,
        1,
        3,
        4 * 22,
    )


@pytest.mark.parametrize(
    ("first", "second", "data"),
    [
        ({"weight": 3}, {}, {}),
        ({"weight": {1: 1, 101: 0}}, {"weight": {1: 0, 51: 1}}, {}),
        ({}, {"epochs": 2}, {}),
        ({}, {"when_exhausted": "stop", "epochs": 3}, {}),
        ({}, {"when_exhausted": "repeat"}, {"epochs": 2}),
        ({"weight": 0}, {}, {"max_segments": 5}),
    ],
)
def test_the_epochs_are_those_that_the_stream_makes(tmp_path, first, second, data):
    write(tmp_path, {"x.txt": ("x" * 19 + "\n") * 1000, "y.txt": ("y" * 9 + "\n") * 500})
    sources = [{"files": str(tmp_path / "x.txt"), **first}, {"files": str(tmp_path / "y.txt"), **second}]
    data = {"sequence_length": 100, **data}
    batches = until_empty(itertools.islice(on_hosts(make_pipeline(sources, batch_size=8, **data)), 400))
    seen = Counter(text[0] for text in texts_of(batches))

    recipe = make_recipe(sources, data=data, train={"batch_size": 8, "steps": 400})
    epochs, last_step = count_epochs(recipe, [20_000, 5000], [1000, 500])

    assert epochs == pytest.approx([seen["x"] / 1000, seen["y"] / 500], rel=0.02)
    assert last_step == pytest.approx(len(batches), abs=1)
