"""Branches, stages and the manual's walk, with the real trainer."""

import json
import re

import pytest

from tests.support.buckets import BUCKET, Buckets
from tests.support.chaos import saved_weights
from tests.support.cli import wait_for, write
from tests.support.corpus import documents
from tests.support.pages import block_in, commands_under
from tests.support.queue import Programs

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_the_manuals_ablation_and_cooldown(podctl):
    recipe = block_in("docs/experiments.md", "yaml")
    code = "\n".join(f"x[{n}] = f(y{n % 7}, {n * n});" for n in range(900))
    write(podctl.folder, {"mix.yml": recipe, "prose.txt": "\n".join(documents(600)), "code.txt": code})

    *_, listed, _, ablation = [
        podctl.attempt(*words) for words in commands_under("experiments.md", "A data ablation")
    ]
    trials = podctl.json("compare", "mix", "--json")
    cooldown = [podctl(*words) for words in commands_under("experiments.md", "A cooldown")]

    assert re.search(r"3 +mix-4 +queued", listed.stdout)
    assert (ablation.code, ablation.stderr) == (0, "")  # which would say if the text differed
    assert [each["differs"] for each in trials] == [
        {"data.sources.0.weight": weight, "train.seed": seed} for weight in (0.25, 4) for seed in (0, 1)
    ]
    for name, less, more in (("prose", trials[:2], trials[2:]), ("code", trials[2:], trials[:2])):
        assert min(each["held_out"][name]["loss"] for each in less) > max(
            each["held_out"][name]["loss"] for each in more
        )
    parent, cool, on_prose = map(podctl.metrics, ("mix-3", "cool", "cool-prose"))
    assert [row["step"] for row in cool] == list(range(21, 31))
    assert (parent[-1]["learning_rate"], cool[-1]["learning_rate"]) == pytest.approx((3e-3, 3e-4))
    assert cool[0]["loss"] == parent[20]["loss"] != on_prose[0]["loss"]
    assert on_prose[-1]["held_out/code/loss"] > cool[-1]["held_out/code/loss"]
    assert (
        b"held_out/code/bits_per_byte"
        in next(podctl.home.glob("checkpoints/cool/tensorboard/*")).read_bytes()
    )
    assert (podctl.folder / "cooldown.html").read_text().count(">cool-prose</span>") > 5
    assert "branch_from" in cooldown[5]
    assert sorted(path.name for path in podctl.home.glob("checkpoints/mix*")) == ["mix-3", "mix-4"]


def test_an_unchanged_branch_repeats_its_parent_whose_checkpoint_waits_for_it(podctl, recipe, in_process):
    podctl.variables["PODCTL_POD"] = "local"
    folder, programs = podctl.home / "checkpoints", Programs(podctl, in_process)
    rules = ["--set", "checkpoint={every: 10, keep: 2}", "--set", "data.held_out={fraction: 0.2}"]
    podctl("launch", recipe, "--name", "parent", *rules)
    losses, weights = podctl.metrics("parent"), saved_weights(folder / "parent/20")
    programs.launch("gate", waits=True)
    before = {path: path.read_bytes() for path in (folder / "parent").rglob("*") if path.is_file()}

    podctl("branch", "parent@10", "--name", "same", "--queue")

    assert before == {path: path.read_bytes() for path in (folder / "parent").rglob("*") if path.is_file()}
    assert (
        "same has yet to start from a checkpoint of parent"
        in in_process("rm", "parent", "--checkpoints", "-y")[2]
    )
    assert "The saved steps are 10, 20." in in_process("branch", "parent@15", "--queue")[2]
    podctl("resume", "parent", "--pod", "local:1", "--set", "train.steps=50")
    kept = [(each["step"], each["needed_by"]) for each in podctl.json("checkpoints", "parent", "--json")]
    assert kept == [(10, ["same"]), (40, []), (50, [])]

    programs.let_go("gate")
    podctl("watch", "same")

    for name in ("step", "loss", "gradient_norm", "learning_rate", "held_out_loss"):
        assert [row.get(name) for row in podctl.metrics("same")] == [row.get(name) for row in losses[10:]]
    assert saved_weights(folder / "same/20") == weights
    assert not list(folder.glob(".pins/*/*"))


def test_a_branch_goes_on_from_its_checkpoints_rate_and_not_that_of_a_later_resume(podctl, recipe):
    podctl("launch", recipe, "--pod", "local:1", "--name", "parent", "--set", "optimizer.schedule=constant")
    ruinous = ["--set", "optimizer.learning_rate=3", "--set", "train.steps=30"]
    assert podctl.attempt("resume", "parent", *ruinous).code == 1

    podctl("branch", "parent@20", "--name", "cool", "--set", "optimizer.schedule=wsd")

    rates = [row["learning_rate"] for row in podctl.metrics("cool")]
    assert (rates[0], rates[-1]) == pytest.approx((3e-3, 3e-4))


def test_two_hosts_fit_the_schedule_to_their_data_and_a_shown_cooldown_launches_the_same_run(podctl, recipe):
    finite = [
        "--set",
        "data.epochs=1",
        "--set",
        "train.steps=2000",
        "--set",
        "checkpoint={every: 20, keep: 9}",
    ]
    podctl("launch", recipe, "--pod", "local:2", "--name", "parent", *finite)
    podctl("branch", "parent@20", "--name", "cool", "--pod", "local:1", "--set", "optimizer.schedule=wsd")
    write(podctl.folder, {"shown.yml": podctl("show", "cool")})
    podctl("launch", "shown.yml", "--pod", "local:1", "--name", "again")

    parent, cool, again = (
        [row["learning_rate"] for row in podctl.metrics(run)] for run in ("parent", "cool", "again")
    )
    assert podctl.status("parent")["steps"] == len(parent) == 20 + len(cool) < 100
    assert (max(parent), parent[-1], cool[-1]) == pytest.approx((3e-3, 3e-4, 3e-4))
    assert max(cool) == cool[0] == parent[19]
    assert (again, podctl.losses("again")) == (cool, podctl.losses("cool"))


def test_a_bucket_holds_the_queue_and_the_pins_of_stages_and_their_export(podctl, recipe, in_process):
    def stored(prefix):
        return {name.removeprefix(prefix) for name in list(store.objects) if name.startswith(prefix)}

    stages = "stages=[{name: base}, {name: tune, set: {train.steps: 2}, export: true}]"
    with Buckets() as store:
        podctl.variables |= {"STORAGE_EMULATOR_HOST": store.url, "PODCTL_POD": "local:1"}
        programs = Programs(podctl, in_process)
        programs.launch("gate", waits=True, is_queued=False)
        podctl("launch", recipe, "--name", "two", "--set", stages, "--storage", f"gs://{BUCKET}/r", "--queue")

        wait_for(lambda: stored("r/.queues/local+1/") == {"two-base.json", "two-tune.json"})
        assert stored("r/.pins/") == {"two-base/newest.two-tune"}

        programs.let_go("gate")
        podctl.wait_until_ended("two-base")
        podctl("watch", "two")

        assert {"config.json", "model.safetensors"} <= stored("r/two-tune/export/")
        wait_for(lambda: not stored("r/.queues/") | stored("r/.pins/"))
    assert podctl.losses("two-tune")[0] < podctl.losses("two-base")[0]


def test_a_stage_that_another_waits_for_is_not_removed(podctl, recipe, in_process, refusal):
    podctl.variables["PODCTL_POD"] = "local:1"
    Programs(podctl, in_process).launch("gate", waits=True, is_queued=False)
    podctl("launch", recipe, "--name", "two", "--set", "stages=[{name: base}, {name: tune}]", "--queue")
    podctl("stop", "two-base")

    assert "two-tune waits to start from two-base" in refusal("rm", "two-base", "--yes")


def test_trials_may_not_export_to_one_folder(podctl, recipe, refusal):
    said = refusal("sweep", recipe, "--pod", "local:1", "--name", "grid", "--seeds", 2, "--set", "export=out")

    assert "export: grid-1 writes to out too" in said
    assert not list(podctl.home.glob("runs/*"))


def test_the_chat_recipe_goes_on_from_its_first_unfinished_stage_to_a_score_and_an_export(podctl, peer):
    launch, generate = commands_under("experiments.md", "Stages")
    diverging = "stages.1.set.optimizer={weight_decay: 1e30}"

    failure = podctl.fails(1, *launch, "--set", diverging, "--max-restarts", 0)

    assert "the run that it waited for, toy-sft, did not succeed" in failure
    stages = podctl.json("status", "toy", "--json")
    assert [(each["state"], each["has_started"]) for each in stages] == [
        ("succeeded", True),
        ("failed", True),
        ("failed", False),
    ]
    assert "`podctl resume toy` goes on" in podctl.fails(2, "resume", "toy-dpo")

    podctl("resume", "toy", "--set", "optimizer.weight_decay=0.1")

    _, sft, dpo = podctl.json("status", "toy", "--json")
    assert len(json.loads((podctl.home / "runs/toy-pretrain/run.json").read_text())["attempts"]) == 1
    assert f"weights from run:{podctl.home}/checkpoints/toy-sft" in podctl("logs", "toy-dpo")
    assert podctl.losses("toy-sft")[0] < podctl.losses("toy-pretrain")[0] - 0.5
    assert (sft["scores"], dpo["scores"][0]["task"]) == ([], "shout")
    assert dpo["scores"][0]["value"] > 0.9
    assert peer.logits(dpo["export"], [[1, 2, 3]]).shape[:2] == (1, 3)
    assert podctl(*generate).strip()
