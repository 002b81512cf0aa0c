"""`compare`, `report` and `show`, and what `branch` refuses, on the records of ended runs."""

import json
import os
import re
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from podctl.runs.records.record import EVENTS, Attempt, Run, copy_path, find_run
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.runs.supervisor.supervisor import Supervisor
from tests.support.corpus import make_recipe
from trainer.spec.events import encode
from trainer.spec.recipe.loader import read_recipe


@pytest.fixture
def ended(podctl):
    def record(name, loss=2.0, text="same", sweep=None, sources=({"files": "/a.txt"},), **sections):
        settings = make_recipe(sources, checkpoint={"dir": "/nowhere"}, **sections).to_settings()
        started = len(list(podctl.home.glob("runs/*")))
        attempt = Attempt(
            number=1, pod="lab", workers=1, platform=None, cpu_devices=1, settings=settings, started=started
        )
        run = Run(name=name, id="0a1b2c3d", attempts=[attempt], sweep=sweep)
        results = {
            "state": "succeeded",
            "step": 9,
            "checkpoint_step": 9,
            "loss": loss,
            "held_out_loss": loss + 1,
        }
        results["held_out"] = {
            "web": {"loss": loss + 1, "bits_per_byte": 1.5, "tokens": 99, "fingerprint": text}
        }
        results["loss_curve"] = [(step, loss + 1 / step) for step in range(1, 10)]
        recording.save_run(run)
        recording.save_final(
            run, attempt, Snapshot.model_validate(Snapshot.blank(name, "lab", 9).model_dump() | results)
        )
        return settings

    return record


def test_only_what_differs_is_shown_with_the_mean_and_spread_over_seeds(ended, in_process, refusal):
    for number, (rate, seed, loss) in enumerate(
        [(0.1, 0, 1.0), (0.1, 1, 2.0), (0.2, 0, 5.0), (0.2, 1, 5.0)], 9
    ):
        ended(f"lr-{number}", loss, sweep="lr", optimizer={"learning_rate": rate}, train={"seed": seed})

    _, shown, warnings = in_process("compare", "lr")
    first, *_ = listed = json.loads(in_process("compare", "lr", "lr-9", "--json")[1])

    assert [each["run"] for each in listed] == ["lr-9", "lr-10", "lr-11", "lr-12"]
    assert first["differs"] == {"optimizer.learning_rate": 0.1, "train.seed": 0}
    assert (first["loss"], first["held_out_loss"], first["held_out"]["web"]["bits_per_byte"]) == (1, 2, 1.5)
    assert re.search(r"\nlr-9 and 1 more +0.1 +2 +1.5000 ± 0.7071 +2.5000 ± 0.7071", shown)
    assert (warnings, "batch_size" in shown) == ("", False)
    assert [each["run"] for each in json.loads(in_process("status", "lr", "--json")[1])] == [
        each["run"] for each in listed
    ]
    assert "lr stands for 4 runs" in refusal("branch", "lr", "--name", "new")
    assert "'lr' already stands for some runs" in refusal("launch", "--pod", "local", "--name", "lr", "llama")
    assert "Every run of lr has succeeded" in refusal("resume", "lr")
    assert "name it: podctl resume lr-12 --set" in refusal("resume", "lr", "--set", "train.steps=9")


def test_runs_that_were_scored_on_other_text_are_warned_of_and_their_settings_stay_text(
    ended, in_process, tmp_path
):
    ended("a")
    ended("b", text="other", sources=[{"files": "/a.txt"}, {"hf": "<b>[red]x\x1b[2J"}])

    _, shown, warning = in_process("compare", "a", "b")
    in_process("report", "a", "b")

    page = (tmp_path / "comparison.html").read_text()
    assert "were scored on different text, so their held-out losses do not compare: a | b." in warning
    assert "<b>[red]x\\x1b[2J" in shown
    assert ("&lt;b&gt;[red]x" in page, "different text" in page) == (True, True)


def test_a_wrong_name_lists_the_latest_runs_and_counts_the_others(ended, podctl, refusal):
    for number in range(12):
        ended(f"lr-{number}")
        os.utime(podctl.home / f"runs/lr-{number}/run.json", (number, number))

    assert re.search(r"Valid runs: lr-11, lr-10, .*, lr-2 and 2 more\.", refusal("compare", "other"))


def test_sources_that_have_names_are_shown_by_them(ended, in_process):
    for run, name in (("a", "web"), ("b", "books")):
        ended(run, sources=[{"name": name, "files": f"/long/path/to/{name}/*.txt"}])
    for run, name in (("c", "one"), ("d", "two")):
        ended(run, sources=[{"name": "web", "files": f"/long/path/to/{name}/*.txt"}])

    named, renamed = in_process("compare", "a", "b")[1], in_process("compare", "c", "d")[1]

    assert re.search(r"\na +web *\nb +books *\n", named)
    assert re.search(r"\nc +…/one/\*.txt *\nd +…/two/\*.txt *\n", renamed)
    assert "/long/path/to/web/*.txt" in in_process("compare", "a", "b", "--json")[1]


@pytest.mark.parametrize(
    "command", [["report", "a"], ["report", "a", "b"], ["compare", "a", "b"]], ids=" ".join
)
def test_the_rows_of_a_long_run_are_never_all_in_memory(ended, podctl, in_process, command):
    ended("a")
    ended("b")
    for path in podctl.home.glob("runs/a/*/final.json"):  # as an earlier release stored it
        path.write_text(json.dumps(json.loads(path.read_text()) | {"loss_curve": []}))
    run = find_run("a")

    def peak(steps):
        events = (
            {"version": 1, "event": "step", "step": n + 1, "loss": 2.0, "tokens": 7} for n in range(steps)
        )
        copy_path(run, run.latest, 0, EVENTS).write_bytes(b"".join(map(encode, events)))
        tracemalloc.start()
        try:
            assert in_process(*command)[0] == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _, few, many = map(peak, (10, 2000, 12_000))  # The first pays for the imports.

    assert many - few < 10_000 * 32  # The index of events takes 16 bytes a step, and a row over 300.
    assert command != ["report", "a"] or "84,000" in (podctl.folder / "a.html").read_text()


def test_runs_of_a_release_without_fingerprints_may_have_had_other_text(ended, podctl, in_process):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        ended(name, train={"seed": seed})
    for path in podctl.home.glob("runs/*/**/*.json"):
        stored = json.loads(path.read_text())
        stored.pop("held_out", None)
        for attempt in stored.get("attempts", ()):
            del attempt["settings"]["task"]
        path.write_text(json.dumps(stored))

    assert in_process("compare", "a", "b")[::2] == (0, "")
    assert "may have been scored on different text" in in_process("compare", "a", "c")[2]


def test_a_shown_recipe_resolves_to_the_runs_own(ended, in_process, tmp_path):
    sources = [
        {"files": "/d[[]1]/*.txt", "weight": {1: 0.5, 9: 0}, "where": "lang == 'no'"},
        {"builtin": "python-docs"},
    ]
    settings = ended(
        "a", sources=sources, data={"held_out": {"sources": sources[1:]}}, optimizer={"epsilon": 1e-9}
    )

    (tmp_path / "again.yml").write_text(in_process("show", "a")[1])

    assert read_recipe(tmp_path / "again.yml").resolve(["cpu"]).recipe.to_settings() == settings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--set", "model.dim=64"], "A branch cannot change these keys: model.dim (32 -> 64)."),
        (["a", "--set", "train.seed=1"], "A branch cannot change these keys: train.seed (0 -> 1)."),
        (["a@1000"], "nothing to train, since train.steps is 1000.\nName an earlier step, or add --set"),
        (["a@x"], "There is no run named 'a@x'"),
    ],
)
def test_a_wrong_branch_is_refused_before_any_pod_is_asked(ended, refusal, arguments, message):
    ended("a")

    assert message in refusal("branch", *arguments, "--name", "new")


@pytest.mark.parametrize("steps", [9, 5000])
def test_metrics_are_read_even_when_the_disk_is_full(ended, monkeypatch, steps):
    ended("a")
    run = find_run("a")
    events = ({"version": 1, "event": "step", "step": n + 1, "loss": 2.0} for n in range(steps))
    copy_path(run, run.latest, 0, EVENTS).write_bytes(b"".join(map(encode, events)))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115

    with Supervisor(run) as supervisor:
        assert len(list(supervisor.metrics(supervisor.update()).rows())) == steps
