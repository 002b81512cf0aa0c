"""`podctl data preview` and `podctl data prepare`."""

import json
import os
import random
import signal
from collections import Counter

import pytest
from array_record.python.array_record_module import ArrayRecordReader

from tests.support.buckets import BUCKET, Buckets
from tests.support.cli import wait_for, write
from tests.support.corpus import (
    documents,
    make_pipeline,
    make_recipe,
    on_hosts,
    read_all,
    texts_of,
    until_empty,
)
from tests.support.shards import encoded, example
from trainer.data.convert import conversion
from trainer.data.sources.storage import Storage
from trainer.data.stream.checks import survey
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.operations.data import preview
from trainer.spec.errors import RequestError
from trainer.spec.storage.store import open_store

GPT2 = "openai-community/gpt2"
TEXTS = documents(400)
RECIPE = """\
model: {preset: llama-tiny}
data:
  sequence_length: 128
  epochs: 1
  sources:
    - {files: a.jsonl, where: n < 100, weight: 3}
    - {files: b.txt, transform: "own code/own.py:shout"}
train: {batch_size: 8}
hardware: {cpu: {data: {sources: [{files: b.txt}]}}}
"""
FILES = {
    "r.yml": RECIPE,
    "a.jsonl": encoded(".jsonl", [{"text": text, "n": n} for n, text in enumerate(TEXTS)]),
    "b.txt": "[bold]b\x1b[2J\n",
    "own code/own.py": "from helper import loud\ndef shout(row):\n    print('{')\n    return loud(row)\n",
    "own code/helper.py": "def loud(record):\n    return record['text'].upper()\n",
    "trainer.py": "raise SystemExit('the folder of the user is on the path')",
}


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "it's $HOME", FILES)


def rows_of(podctl, *arguments, **variables):
    return [
        json.loads(line) for line in podctl("data", "preview", "--json", *arguments, **variables).splitlines()
    ]


def test_preview_gives_the_rows_of_a_run_with_their_hosts(podctl, project):
    rows = rows_of(podctl, project / "r.yml", "--hosts", 4, "--steps", 99)

    steps = len(rows) // 8
    assert 1 < steps < 99
    assert [(row["step"], row["row"], row["host"]) for row in rows] == [
        (step + 1, row, row // 2) for step in range(steps) for row in range(8)
    ]
    found = Counter((segment["source"], segment["text"]) for row in rows for segment in row["segments"])
    assert found == Counter([*((0, text) for text in TEXTS[:100]), (1, "[BOLD]B\x1b[2J")])
    assert all(
        row["padding"] + sum(len(one["text"].encode()) + 1 for one in row["segments"]) == 128 for row in rows
    )
    assert not list(podctl.home.glob("pods/*"))


@pytest.mark.parametrize("max_rows", [None, 45])
def test_preview_of_many_lanes_gives_a_runs_rows_though_it_reads_a_few_lanes_at_a_time(project, max_rows):
    sources = [{"files": str(project / "a.jsonl"), "where": "n < 150"}]
    recipe = make_recipe(sources, data={"lanes": 20, "epochs": 1}, train={"batch_size": 20})
    batches = until_empty(on_hosts(make_pipeline(sources, batch_size=20, lanes=20, epochs=1)))

    rows = [message["row"] for message in preview(recipe, None, 1, 99, max_rows) if "row" in message]

    assert len(batches) > 3
    assert [(row["step"], row["row"], row["padding"]) for row in rows] == [
        (step, row, (segments == 0).sum())
        for step, batch in enumerate(batches, 1)
        for row, segments in enumerate(batch.fields["segments"])
    ][:max_rows]
    texts = [segment["text"] for row in rows for segment in row["segments"]]
    assert texts == texts_of(batches)[: len(texts)]


def test_preview_sums_up_and_keeps_text_as_text(podctl, project):
    said = podctl("data", "preview", project / "r.yml", "--steps", 99, "--rows", 999)
    words = " ".join(said.split())

    assert (
        "weight share of tokens records read, over all passes kept by where 0 a 75.0% 99.7% 400 25.0% 1 b"
        in words
    )
    assert "The data ends there." in said
    assert "[BOLD]B" in said
    assert "\x1b" not in said
    assert "[bold]b" in podctl("data", "preview", project / "r.yml", "--hardware", "cpu", "--rows", 8)


@pytest.mark.parametrize(
    ("status", "setting", "expected"),
    [
        (2, "1.where=text == 'x'", "data.sources.1 (b.txt) holds no text to train on: no record passes"),
        (2, "0.where=n = 1", "--set data.sources.0.where: data.sources.0.where: expected"),
        (2, "0.transform=gone.py:f", "there is no file"),
        (1, "0.text=n", "'n' is"),
    ],
)
def test_preview_refuses_what_a_run_would(podctl, project, status, setting, expected):
    error = podctl.fails(status, "data", "preview", project / "r.yml", "--set", f"data.sources.{setting}")
    assert expected in error.replace(f"{project}/", "")


@pytest.mark.slow
def test_preview_on_a_pod_gives_the_same_rows(podctl, project):
    # Only a hidden file, which no glob matches, shows this one to be a repository.
    write(
        project / "repo", {".gitattributes": "* filter=lfs", "README.md": "card", "LICENSE": "", "a.txt": "a"}
    )
    arguments = (project / "r.yml", "--set", f"data.sources.1.files={project}/repo")
    assert rows_of(podctl, *arguments, "--pod", "local:1") == rows_of(podctl, *arguments)
    assert (
        podctl.json("data", "check", *arguments, "--json", "--pod", "local:1")["sources"][1]["records"] == 1
    )
    podctl.assert_nothing_runs()


def test_prepared_text_is_what_the_source_keeps(podctl, refusal, project, tmp_path):
    arguments = ("data", "prepare", project / "a.jsonl", "out", "--set", "where=n >= 100")
    assert "holds 300 documents as text" in podctl(*arguments)

    (shard,) = tmp_path.glob("out/*.array_record")
    assert ArrayRecordReader(str(shard)).read_all() == [example({"text": text}) for text in TEXTS[100:]]
    assert read_all({"files": str(tmp_path / "out")}) == sorted(TEXTS[100:])
    assert "already complete" in podctl.attempt(*arguments).stderr
    assert "was begun with another source" in refusal(*arguments[:4])
    assert "already holds other files" in refusal("data", "prepare", project / "a.jsonl", project)
    assert "--set wher: unknown key 'wher'" in refusal(*arguments[:4], "--set", "wher=1")
    assert "no record passes" in refusal(*arguments[:3], "none", "--set", "where=n < 0")
    assert not os.listdir(tmp_path / "none")


def test_prepared_tokens_train_like_their_text_and_only_with_their_tokenizer(podctl, project, tmp_path):
    podctl("data", "prepare", project / "a.jsonl", "out", "--tokenizer", GPT2)

    def segments(path):
        pipeline = make_pipeline([{"files": str(path)}], epochs=1, tokenizer=load_tokenizer(GPT2, Storage()))
        survey(pipeline)
        rows = (
            zip(*(batch.fields[name] for name in ("inputs", "targets", "segments")), strict=True)
            for batch in until_empty(on_hosts(pipeline))
        )
        return sorted(
            [*inputs[numbers == n], *targets[numbers == n]]
            for batch in rows
            for inputs, targets, numbers in batch
            for n in range(1, numbers.max() + 1)
        )

    assert segments(tmp_path / "out/*") == segments(project / "a.jsonl")
    with pytest.raises(RequestError, match=f"another tokenizer, {GPT2}"):
        read_all({"files": str(tmp_path / "out")})


GATE = """\
import os, time

def wait(record):
    with open("calls", "a") as file:
        file.write(".")
    while record["n"] == 2500 and not os.path.exists("open"):
        open("waiting", "w").close()
        time.sleep(0.05)
    return record
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_prepare_goes_on_where_it_was(podctl, refusal, tmp_path, how):
    rng = random.Random(0)
    records = [{"text": rng.randbytes(500).hex(), "n": n} for n in range(3000)]
    write(tmp_path, {"in/a.jsonl.gz": encoded(".jsonl.gz", records), "in/b.txt": "", "gate.py": GATE})
    arguments = ("data", "prepare", "in", "out", "--set", "transform=gate.py:wait", "--shard-size", 1)
    first = podctl.spawn(*arguments, HOME=str(tmp_path))
    wait_for((tmp_path / "waiting").exists)
    assert "Another `podctl data prepare` is at work" in refusal(*arguments)
    os.kill(first.pid, how)
    first.communicate()
    podctl.assert_nothing_runs()
    with pytest.raises(RequestError, match="only partly prepared"):
        read_all({"files": str(tmp_path / "out")})
    write(tmp_path, {"open": "", "calls": ""})

    assert "holds 3,000 documents as text, in 3 shards" in podctl(*arguments, "--jobs", 1)

    assert 500 <= (tmp_path / "calls").stat().st_size < 1000
    assert sorted(os.listdir(tmp_path / "out"))[-1:] == ["podctl-data.json"]
    assert len(os.listdir(tmp_path / "out")) == 4
    pipeline = make_pipeline(
        [{"files": str(tmp_path / "out")}], epochs=1, batch_size=64, sequence_length=1001
    )
    assert sorted(texts_of(until_empty(on_hosts(pipeline)))) == sorted(record["text"] for record in records)


def test_prepare_writes_shards_to_a_bucket_in_parallel(podctl, project, tmp_path):
    texts = documents(6000)
    write(tmp_path, {"large.jsonl": encoded(".jsonl", texts)})
    with Buckets() as store:
        podctl.variables["STORAGE_EMULATOR_HOST"] = store.url
        podctl("data", "prepare", "large.jsonl", f"gs://{BUCKET}/ready", "--jobs", 2)
        sources = f"data.sources=[{{files: 'gs://{BUCKET}/ready'}}]"
        rows = rows_of(podctl, project / "r.yml", "--set", sources, "--steps", 999)

    assert sum(name.endswith(".array_record") for name in store.objects) == len(store.objects) - 1 > 3
    assert sorted(segment["text"] for row in rows for segment in row["segments"]) == sorted(texts)


def test_a_prepared_folder_must_match_its_manifest_and_prepare_repairs_it(podctl, tmp_path):
    texts, out = documents(6000), tmp_path / "out"
    write(tmp_path, {"large.jsonl": encoded(".jsonl", texts)})
    podctl("data", "prepare", "large.jsonl", out, "--jobs", 1)
    whole = {path.name: path.read_bytes() for path in out.iterdir()}
    first, second, third, *_ = sorted(out.glob("part-*"))

    def refused():
        with pytest.raises(RequestError) as refusal:
            read_all({"files": str(out)})
        return refusal.value.message

    write(out, {"more.array_record": whole[first.name]})
    assert "more.array_record is not in podctl-data.json" in refused()
    (out / "more.array_record").replace(third)
    assert refused().startswith(f"{third} is damaged, or not the file")
    second.unlink()
    assert refused().startswith(f"{second} is missing")
    assert read_all({"files": f"{out}/{first.name[:11]}*"})

    assert second.name in podctl.attempt("data", "prepare", "large.jsonl", out, "--jobs", 1).stderr
    assert {path.name: path.read_bytes() for path in out.iterdir()} == whole


def test_a_bucket_takes_one_prepare_at_a_time_and_a_dead_ones_lease_lapses(monkeypatch):
    monkeypatch.setattr(conversion, "_SECONDS_BETWEEN_RENEWALS", 0.2)
    monkeypatch.setattr(conversion, "_SECONDS_TO_LAPSE", 1.5)
    with Buckets() as store:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.url)
        folder = f"gs://{BUCKET}/ready"
        open_store(folder).write(conversion.LEASE, b"of one that was killed")
        with (
            conversion.exclusively(folder),
            pytest.raises(RequestError, match="is at work"),
            conversion.exclusively(folder),
        ):
            pass
        assert not store.objects
