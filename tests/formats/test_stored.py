"""What earlier releases stored must open whole. The samples are never regenerated."""

import hashlib
import itertools
import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from podctl.deploy.bundle import STAGED_ROOT
from podctl.pods.gcp.compute.blueprint import Blueprint as ComputeBlueprint
from podctl.pods.gcp.tpu_api.blueprint import Blueprint
from podctl.remote.worker.system import disk, machine, pod_queue
from podctl.runs.records.bundles import unpack_bundle
from podctl.runs.records.presence import is_stopped
from podctl.runs.records.record import Run, find_run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor.lease import seems_held
from podctl.runs.supervisor.policy import Hooks
from tests.support.cli import write
from tests.support.corpus import as_array, on_hosts, read_all
from tests.support.damage import damaged
from trainer.checkpoints.checkpoint import Checkpoints, DataPosition
from trainer.data.sources.catalog import build_catalog
from trainer.data.sources.storage import Storage
from trainer.data.stream.pipeline import is_legacy
from trainer.data.tokenization.tokenizer import load_tokenizer
from trainer.spec.errors import UserError
from trainer.spec.recipe.loader import stored_recipe
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.pins import pins_on
from trainer.spec.storage.queue_entries import read_entries
from trainer.tasks.registry import pipeline_for

V1, V2, V3, V4, V5, V6, V7, V8, V9, V10 = (Path(__file__).with_name(f"v{number}") for number in range(1, 11))
V11, V12 = V10.with_name("v11"), V10.with_name("v12")
FACTORY = V10.with_name("v10-factory")
MISREAD = V3.with_name("v3-misread")


def saved_input(checkpoint, sample):
    """The batches that follow a checkpoint."""
    settings = json.loads((checkpoint / "recipe/metadata").read_text())["settings"]
    recipe = stored_recipe(settings, "sample").resolve().recipe
    data, storage = (
        DataPosition(**json.loads((checkpoint / "data/metadata").read_text())),
        Storage(str(sample / "staged")),
    )
    tokenizer = load_tokenizer(recipe.tokenizer, storage, is_legacy=is_legacy(data.layout))
    pipeline = pipeline_for(
        recipe.stream, build_catalog(recipe.stream, storage, data.catalog), tokenizer, storage, data.layout
    )
    return on_hosts(replace(pipeline, shuffle_keys=data.shuffle_keys), 2, data.lanes)


def resumed_losses(sample, folder, *options):
    shutil.copytree(sample, folder, dirs_exist_ok=True)
    command = [sys.executable, "-m", "trainer", "sample.yml", "--resume", "--staged-root", "staged", *options]
    result = subprocess.run([*command, "--events", "events"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    events = map(json.loads, (folder / "events").read_text().splitlines())
    return [event["loss"] for event in events if event["event"] in ("step", "held_out")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample", [V1, V2, V3, V4, V5, V6, V7, V8, V9, V10, FACTORY, V12], ids=lambda sample: sample.name
)
@pytest.mark.long_except("v10")
def test_a_checkpoint_goes_on_as_its_run_did(tmp_path, sample):
    losses = resumed_losses(sample, tmp_path)

    assert losses == pytest.approx(json.loads((sample / "losses.json").read_text()), abs=1e-4)
    old, new = (saved_input(tmp_path / "checkpoints/sample" / step, tmp_path) for step in ("40", "80"))
    np.testing.assert_array_equal(
        as_array(itertools.islice(new, 40)), as_array(itertools.islice(old, 40, 80))
    )


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_whose_data_was_misread_goes_on_reading_it_so(tmp_path, workers):
    losses = resumed_losses(MISREAD, tmp_path, "--set", f"data.workers={workers}")

    assert losses == pytest.approx(json.loads((MISREAD / "losses.json").read_text()), abs=1e-5)
    old, new = (saved_input(tmp_path / "checkpoints/sample" / step, tmp_path) for step in "36")
    np.testing.assert_array_equal(as_array(itertools.islice(new, 9)), as_array(itertools.islice(old, 3, 12)))


@pytest.mark.parametrize(
    ("sample", "step", "count"),
    [(V2, 40, 600), (MISREAD, 3, 300), (V8, 40, 600), (V9, 40, 600)],
    ids=["v2", "misread", "v8", "branch"],
)
def test_each_layout_still_gives_the_same_batches_many_epochs_on(tmp_path, sample, step, count):
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    batches = as_array(
        itertools.islice(saved_input(tmp_path / f"checkpoints/sample/{step}", tmp_path), count)
    )
    assert hashlib.sha256(batches).hexdigest() == (sample / "batches.sha256").read_text().strip()


def test_a_checkpoint_from_a_newer_release_is_refused(tmp_path):
    shutil.copytree(V1 / "checkpoints/sample", tmp_path, dirs_exist_ok=True)
    (tmp_path / "40/recipe/metadata").write_text('{"version": 99}')
    with pytest.raises(UserError, match="saved by a newer podctl"):
        Checkpoints(epath.Path(tmp_path), keep=3).latest()


def test_version_1_of_prepared_data_opens_and_a_newer_one_is_refused(tmp_path):
    shutil.copytree(V1 / "prepared", tmp_path, dirs_exist_ok=True)
    assert read_all({"files": str(tmp_path)}) == sorted((V1 / "staged/corpus/d.txt").read_text().splitlines())

    (tmp_path / "podctl-data.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="prepared by a newer podctl"):
        read_all({"files": str(tmp_path)})


def test_version_2_of_prepared_data_opens():
    assert read_all({"files": str(V8 / "prepared")}) == read_all({"files": str(V8 / "staged/corpus/repo")})


@pytest.mark.parametrize("sample", [V1, V8], ids=["version-1", "version-2"])
def test_each_file_of_prepared_data_damaged_in_turn_is_named(tmp_path, sample):
    shutil.copytree(sample / "prepared", tmp_path, dirs_exist_ok=True)
    for path in sorted(tmp_path.iterdir()):
        for content in damaged(whole := path.read_bytes(), random.Random(0)):
            path.write_bytes(content)
            with pytest.raises(UserError, match=path.name) as refusal:
                read_all({"files": str(tmp_path)})
            assert refusal.value.hint, (path, content)
        path.write_bytes(whole)


def test_a_version_1_run_record_and_pod_list_open(podctl):
    shutil.copytree(V1 / "state", podctl.home, dirs_exist_ok=True)

    status = podctl.status("old")

    assert (status["state"], status["checkpoint"]) == ("succeeded", "/data/checkpoints/old/3")
    assert podctl.losses("old") == pytest.approx([5.5619, 5.5327, 5.4786], abs=1e-4)
    assert "[1] resuming after step 2" in podctl("logs", "old")
    assert "Training loss\nold\n" in podctl("compare", "old")
    settings = Run.load(podctl.home / "runs/old/run.json").latest.settings
    assert stored_recipe(settings, "old").resolve().recipe.model.dim == 32
    assert json.loads(podctl("pod", "ls", "--json")) == [
        {"name": "lab", "kind": "hosts", "size": 2, "accelerator": "v4-16", "storage": "gs://bucket/runs"}
    ]


def test_a_version_2_run_record_and_pod_open(podctl, cloud):
    shutil.copytree(V2 / "state", podctl.home, dirs_exist_ok=True)

    assert podctl.status("own")["state"] == "succeeded"
    assert podctl("logs", "own") == "[0] 3e-4\n"
    attempt = Run.load(podctl.home / "runs/own/run.json").latest
    assert (attempt.program.command, attempt.variables) == (
        ["echo $RATE"],
        {"RATE": "3e-4", "MY_TOKEN": None},
    )
    assert podctl.json("pod", "ls", "--offline", "--json")[0]["storage"] == "gs://bucket/runs"
    podctl("pod", "create", "tpu", "--detach")
    (request,) = cloud.queued.values()
    assert "spot" in request
    assert request["tpu"]["nodeSpec"][0]["node"]["metadata"] == {"startup-script": "echo up\n"}


def test_a_version_3_pod_is_ordered_again_from_its_reservation(podctl, cloud):
    shutil.copytree(V5 / "state", podctl.home, dirs_exist_ok=True)

    podctl("pod", "create", "tpu", "--detach")

    (request,) = cloud.queued.values()
    assert request["reservationName"].endswith("/reservations/ours")
    assert not request["tpu"]["nodeSpec"][0]["node"]["networkConfig"].get("enableExternalIps")


def test_a_version_3_run_record_and_its_folder_open(podctl, tmp_path):
    """The sample's bundle has been cut down to the user's files."""
    folder = shutil.copytree(V4 / "folder/sample", tmp_path / "sample")
    later = json.loads((V4 / "losses.json").read_text())

    from_folder = podctl.status(folder), podctl.losses(folder), podctl("logs", folder)
    shutil.rmtree(podctl.home / "runs")
    shutil.copytree(V4 / "state", podctl.home, dirs_exist_ok=True)

    for status, losses, logs in (
        from_folder,
        (podctl.status("sample"), podctl.losses("sample"), podctl("logs")),
    ):
        assert (status["state"], status["restarts_left"], losses[40:]) == ("succeeded", 7, later)
        assert logs.endswith("[0] step 80: saved /data/checkpoints/sample/80\n")
    run = find_run("sample")
    assert Hooks.of(run).notify == "true"
    assert [event["loss"] for event in RunFolder(str(folder)).saved_steps([range(41, 81)])] == later
    assert unpack_bundle(run, run.latest.bundle, tmp_path / "bundle", RunFolder(str(folder)))
    assert (tmp_path / "bundle" / STAGED_ROOT / "corpus/d.txt").read_bytes() == (
        V4 / "staged/corpus/d.txt"
    ).read_bytes()


def test_a_version_4_run_record_opens_and_a_version_1_claim_holds(podctl):
    shutil.copytree(V6 / "state", podctl.home, dirs_exist_ok=True)

    shown = podctl.attempt("logs", "own")

    assert (shown.stdout, shown.stderr) == ("[0] hello\n", "")
    assert (podctl.status("own")["state"], podctl.losses("own")) == ("stopped", [2.5])
    assert is_stopped(run := find_run("own"))
    assert run.latest.policy.heartbeat_seconds == 60
    assert owner_of(RunFolder(str(V6 / "checkpoints/sample")).store) == "5a3f9c01"


def test_a_version_5_run_record_opens_and_a_version_1_queue_entry_and_pin_hold(podctl):
    shutil.copytree(V9 / "state", podctl.home, dirs_exist_ok=True)

    (trial,), (stage,) = podctl.json("status", "s", "--json"), podctl.json("status", "toy", "--json")

    assert (trial["run"], list(trial["held_out"]), stage["state"]) == ("s-4", ["corpus", "bee"], "succeeded")
    assert find_run("toy-sft").follows == "toy-pretrain"
    assert find_run("s-4").rank < find_run("s-4").latest.queue.rank  # It had been moved.
    assert list(read_entries(RunFolder(str(V9 / "storage")).store, "local:1", pytest.fail)) == ["waiting"]
    assert [(pin.step, pin.holder) for pin in pins_on(str(V9 / "storage/s-1"))] == [(10, "waiting")]


def test_a_version_6_run_record_opens(podctl):
    shutil.copytree(V10 / "state", podctl.home, dirs_exist_ok=True)

    assert (podctl.status("loop")["state"], find_run("loop").latest.program.with_trainer) == (
        "succeeded",
        True,
    )


def test_a_version_7_run_record_a_version_4_pod_and_compute_engines_blueprint_open(podctl, cloud):
    shutil.copytree(V11 / "state", podctl.home, dirs_exist_ok=True)
    assert (podctl.status("own")["state"], find_run("own").latest.pod_ref.kind) == ("succeeded", "compute")
    blueprint = ComputeBlueprint.load(podctl.home / "runs/own/attempt-1/blueprint.json")

    podctl("pod", "create", "tpu", "--detach")

    (template,), (policy,) = map(cloud.compute.all, ("instanceTemplates", "resourcePolicies"))
    given = template["properties"]
    assert given["scheduling"]["maxRunDuration"] == {"seconds": str(48 * 3600)}
    assert given["disks"][0]["initializeParams"]["diskSizeGb"] == "300"
    assert (blueprint.hosts, blueprint.topology) == (2, policy["workloadPolicy"]["acceleratorTopology"])
    assert blueprint.scheduling.provisioning_model == "FLEX_START"
    # By these, a later release knows what to delete.
    assert (template["name"], template["description"]) == (
        "podctl-tpu-c0e664ea",
        "Made by podctl for the pod tpu in europe-west4-a.",
    )


def test_a_version_8_run_record_resumes_from_its_bundle(podctl):
    shutil.copytree(V12 / "state", podctl.home, dirs_exist_ok=True)
    assert "launched with the file .env" in podctl.fails(2, "resume", "own")
    write(podctl.folder, {".env": "X=1"})

    assert "[0] launched\n" in podctl.attempt("resume", "own").stdout
    assert find_run("own").latest.variables == {"RATE": "3"}


@pytest.mark.parametrize(("after", "expected"), [("null", []), ('"first-0a1b2c3d"', ["first-0a1b2c3d"])])
def test_a_version_1_ticket_keeps_its_place_in_the_queue(tmp_path, monkeypatch, after, expected):
    monkeypatch.setenv("HOME", str(tmp_path))
    with disk.lock(disk.root() / "queue" / machine.name() / "5.0_next-4e5f6a7b") as ticket:
        ticket.write(f'{{"version": 1, "run": "next", "after": {after}, "since": 1798630386.9}}')
        ticket.flush()

        assert [(each["run"], each["after"]) for each in pod_queue.waiting()] == [("next", expected)]
        assert pod_queue.is_next("next-4e5f6a7b")


def test_version_1_of_kept_scores_opens_and_a_damaged_file_hides_no_other(podctl):
    shutil.copytree(V4 / "state", podctl.home, dirs_exist_ok=True)
    folder = shutil.copytree(V7 / "scores", podctl.home / "runs/sample/scores")
    (folder / "1-1.json").write_text('{"version": 1, "step": 1, "found": {"results": {"a": 3}}}')

    shown = podctl.attempt("status", "sample")

    assert (
        "choices at step 20: acc 0.3333, acc_norm 0.3333 (2-shot, first 3 documents, float32)" in shown.stdout
    )
    assert "1-1.json is damaged" in shown.stderr


def test_a_version_1_blueprint_asks_for_the_same_pod_and_a_version_1_lease_holds(tmp_path, monkeypatch):
    request = Blueprint.load(V5 / "watching/blueprint.json").request("projects/p/locations/us-east5-b", {})
    (spec,) = request.tpu.node_spec
    assert (spec.node_id, spec.node.accelerator_type, request.as_json()["spot"]) == ("tpu", "v4-16", {})
    assert spec.node.network_config.enable_external_ips

    shutil.copytree(V5 / "watching", tmp_path / "record")
    for now, is_held in ((1_798_285_190, True), (1_798_285_290, False)):
        monkeypatch.setattr("time.time", lambda now=now: now)
        assert seems_held(RunFolder(str(tmp_path))) is is_held


@pytest.mark.parametrize(
    ("content", "expected"), [('{"version": 99}', "a newer podctl"), ("{", "is damaged")]
)
def test_a_record_that_cannot_be_read_is_named_and_hides_no_other(podctl, content, expected):
    shutil.copytree(V1 / "state", podctl.home, dirs_exist_ok=True)
    (podctl.home / "runs/bad").mkdir()
    (podctl.home / "runs/bad/run.json").write_text(content)

    assert expected in podctl.fails(1, "status", "bad")
    assert [run["run"] for run in json.loads(podctl("runs", "--json"))] == ["old"]
