"""What earlier releases stored must open whole. The samples are never regenerated."""

import hashlib
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from etils import epath
from safetensors.numpy import load_file

from podctl.deploy.bundle import USER_FILES
from podctl.pods.gcp.compute.blueprint import ComputeEngineBlueprint
from podctl.pods.gcp.tpu_api.blueprint import TpuApiBlueprint
from podctl.pods.reference import PodRef
from podctl.pods.registry import find_pod
from podctl.remote.worker.system import disk, machine, pod_queue
from podctl.runs.records.bundles import unpack_bundle
from podctl.runs.records.presence import is_stopped
from podctl.runs.records.record import Run, find_run
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.supervisor.lease import seems_held
from podctl.runs.supervisor.policy import Hooks
from tests.support.cli import write
from tests.support.corpus import (
    as_array,
    as_saved,
    documents,
    make_pipeline,
    model_of,
    on_hosts,
    read_all,
    texts_until_empty,
)
from tests.support.damage import damaged
from tests.support.peer import opened
from tests.support.shards import encoded
from trainer.checkpoints.checkpoint import Checkpoints, DataPosition, SavedRun
from trainer.data.convert.conversion import Conversion, convert
from trainer.data.formats.records import write_example
from trainer.data.sources.conventions import LAYOUT_2_CONVENTIONS, MIGRATION_NOTICE, migrate
from trainer.data.sources.storage import Storage
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.errors import FinalError, UserError
from trainer.spec.recipe.loader import stored_recipe
from trainer.spec.recipe.source import Source
from trainer.spec.storage.claim import owner_of
from trainer.spec.storage.pins import pins_on
from trainer.spec.storage.queue_entries import read_entries
from trainer.training.input import open_pipeline
from trainer.weights.export import export
from trainer.weights.opened import InferenceModel

SAMPLES = Path(__file__).parent
MISREAD, RUN_FOLDER = SAMPLES / "checkpoint-3-misread", SAMPLES / "run-folder"
PREPARED_1, PREPARED_2, SMALL_FILES = (
    SAMPLES / "prepared-1",
    SAMPLES / "prepared-2",
    SAMPLES / "small-files-1",
)


def saved_input(checkpoint, sample):
    """The batches that follow a checkpoint."""
    settings = json.loads((checkpoint / "recipe/metadata").read_text())["settings"]
    recipe = stored_recipe(settings, "sample").resolve().recipe
    position, _ = migrate(json.loads((checkpoint / "data/metadata").read_text()))
    saved = SavedRun(0, recipe, DataPosition(**position))
    pipeline = open_pipeline(recipe, str(sample / "staged"), saved, Cluster(Membership()), print)
    return on_hosts(pipeline, 2, saved.data.lanes)


def latest(folder):
    return Checkpoints(epath.Path(folder), keep=3).latest()


def resumed_losses(sample, folder, *options):
    shutil.copytree(sample, folder, dirs_exist_ok=True)
    command = [sys.executable, "-m", "trainer", "sample.yml", "--resume", "--staged-root", "staged", *options]
    result = subprocess.run([*command, "--events", "events"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [event["loss"] for event in events_in(folder) if event["event"] in ("step", "held_out")]


def events_in(folder):
    return list(map(json.loads, (folder / "events").read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3", pytest.param("10", id="own-layer"), "10-factory", "11"])
@pytest.mark.long_except("own-layer")
def test_a_checkpoint_goes_on_as_its_run_did(tmp_path, version):
    losses = resumed_losses(sample := SAMPLES / f"checkpoint-{version}", tmp_path)

    assert losses == pytest.approx(json.loads((sample / "losses.json").read_text()), abs=1e-4)
    old, new = (saved_input(tmp_path / "checkpoints/sample" / step, tmp_path) for step in ("40", "80"))
    np.testing.assert_array_equal(
        as_array(itertools.islice(new, 40)), as_array(itertools.islice(old, 40, 80))
    )


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.01)])
@pytest.mark.parametrize("kind", ["lora", "reference"])
def test_frozen_weights_move_unchanged_from_a_released_step_to_their_own_folder(
    tmp_path, kind, precision, tolerance
):
    sample, run = SAMPLES / f"checkpoint-10-{kind}", tmp_path / "checkpoints/sample"

    losses = resumed_losses(sample, tmp_path, "--set", f"train.precision={precision}")

    assert losses == pytest.approx(json.loads((sample / "losses.json").read_text()), abs=tolerance)
    old, new = (Checkpoints(epath.Path(run), keep=3).exactly(step) for step in (40, 80))
    is_frozen = {"lora": r"weights/(?!.*_adapter/)", "reference": "reference/"}[kind]
    assert (
        new.frozen == {name: stored for name, stored in old.types.items() if re.match(is_frozen, name)} != {}
    )
    assert all(new.checksums[name] == old.checksums[name] for name in new.frozen)
    shutil.rmtree(run / "40")
    assert opened(run).load()


@pytest.mark.parametrize("version", [10, 11])
def test_a_lora_run_is_loaded_and_exported_wherever_its_base_lies(tmp_path, version):
    run = opened(SAMPLES / f"checkpoint-{version}-lora/checkpoints/sample")

    export(run, str(tmp_path), "float32", 1 << 20)

    exported = load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    np.testing.assert_allclose(exported.T, run.load()["layers"]["feed_forward"]["up"][0], atol=1e-7)


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_whose_data_was_misread_goes_on_with_the_right_readers_and_says_so_once(tmp_path, workers):
    losses = resumed_losses(MISREAD, tmp_path, "--set", f"data.workers={workers}")

    assert losses == pytest.approx(json.loads((MISREAD / "losses.json").read_text()), abs=0.1)
    *_, notes = (event["notes"] for event in events_in(tmp_path) if event["event"] == "notes")
    assert notes.count(MIGRATION_NOTICE) == 1
    old, new = (saved_input(tmp_path / "checkpoints/sample" / step, tmp_path) for step in "36")
    np.testing.assert_array_equal(as_array(itertools.islice(new, 9)), as_array(itertools.islice(old, 3, 12)))
    saved = latest(tmp_path / "checkpoints/sample")
    assert (saved.step, saved.notice, saved.data.conventions) == (6, None, LAYOUT_2_CONVENTIONS)
    assert saved.recipe.data.max_segments == 32


@pytest.mark.parametrize(("name", "step"), [("checkpoint-3-misread", 3), ("checkpoint-10-layout-2", 6)])
def test_a_layout_2_run_keeps_its_tokenizers_ways_and_gets_the_right_readers(tmp_path, name, step):
    folder, storage = SAMPLES / name / "checkpoints/sample", Storage(str(MISREAD / "staged"))
    saved = latest(folder)
    model = saved.recipe.model.model_copy(update={"origin": f"run:{folder}"})

    tokenizer = InferenceModel.of(
        model_of(saved.recipe).model_copy(update={"model": model}), storage
    ).tokenizer
    batches = as_array(itertools.islice(saved_input(folder / str(step), MISREAD), 100))

    assert saved.notice == MIGRATION_NOTICE
    # The first release gave these ids. A new run starts with 1, and spells out the end token in the text.
    assert tokenizer.encode_documents(["old </s> new"])[0].tolist() == [2, 19, 16, 8, 4, 2, 4, 18, 9, 27, 2]
    for once_misread in ("first\rstill first", "a\nlist"):
        (ids,) = tokenizer.encode_documents([once_misread])
        assert ids[1:].tobytes() in batches[:, 1].tobytes()


def test_a_position_that_another_reader_saved_gives_whole_lines(tmp_path):
    texts = documents(20)
    write(tmp_path, {"a.jsonl": encoded(".jsonl", texts)})
    pipeline = make_pipeline([{"files": str(tmp_path)}], epochs=1, shuffle=False)
    positions = as_saved(next(on_hosts(pipeline)))
    (source,) = positions["0"]["block"]["mix"]["sources"]
    positions["0"]["rows"], source["window"]["cursor"], source["offset"] = 0, 3, 128

    assert sorted(texts_until_empty(on_hosts(pipeline, positions=positions))) == sorted(texts[1:])


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [
        ("checkpoint-3", "checkpoints/sample/40"),
        ("layout-2-every-format", "."),
        ("layout-3-odd-files", "."),
        ("layout-3-branch", "."),
    ],
)
def test_each_layout_still_gives_the_same_batches_many_epochs_on(name, checkpoint):
    sample = SAMPLES / name
    batches = as_array(itertools.islice(saved_input(sample / checkpoint, sample), 600))
    assert hashlib.sha256(batches).hexdigest() == (sample / "batches.sha256").read_text().strip()


@pytest.mark.parametrize(
    ("item", "change", "expected"),
    [
        ("recipe", {"version": 99}, "was written by a newer podctl"),
        ("recipe", {"version": 2}, "has format version 2, which no release of podctl wrote"),
        ("recipe", {"version": 9, "digest": "0"}, "has format version 9, which no release"),
        ("data", {"layout": 1}, "has format version 1, which no release"),
    ],
)
def test_a_checkpoint_that_no_release_so_far_wrote_is_refused(tmp_path, item, change, expected):
    shutil.copytree(SAMPLES / "checkpoint-3/checkpoints/sample", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "40" / item / "metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(FinalError, match=f"{tmp_path}/40 {expected}") as refusal:
        latest(tmp_path)
    assert refusal.value.hint


def test_unfinished_prepared_data_of_version_1_is_finished_with_the_tokens_that_it_began_with(tmp_path):
    source, out = Source(files="/corpus/cr.txt.gz"), tmp_path / "out"
    conversion = Conversion(
        source, str(out), "/corpus/tokenizer.json", 0, 1 << 20, 1, str(MISREAD / "staged")
    )
    list(convert(conversion))
    manifest = json.loads((out / "podctl-data.json").read_text())
    shutil.rmtree(out)
    write(
        out, {"podctl-data.json": json.dumps(manifest | {"version": 1, "is_complete": False, "shards": []})}
    )

    notes = [message["note"] for message in convert(conversion) if "note" in message]

    (shard,) = out.glob("*.array_record")
    last = ArrayRecordReader(str(shard)).read_all()[-1]
    assert (notes, last) == (
        [MIGRATION_NOTICE],
        write_example("tokens", [2, 19, 16, 8, 4, 2, 4, 18, 9, 27, 2]),
    )


def test_version_1_of_prepared_data_opens_and_a_newer_one_is_refused(tmp_path):
    shutil.copytree(PREPARED_1 / "prepared", tmp_path, dirs_exist_ok=True)
    assert read_all({"files": str(tmp_path)}) == sorted((PREPARED_1 / "d.txt").read_text().splitlines())

    (tmp_path / "podctl-data.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="written by a newer podctl"):
        read_all({"files": str(tmp_path)})


def test_version_2_of_prepared_data_opens():
    source = SAMPLES / "layout-3-odd-files/staged/corpus/repo"
    assert read_all({"files": str(PREPARED_2 / "prepared")}) == read_all({"files": str(source)})


@pytest.mark.parametrize("sample", [PREPARED_1, PREPARED_2], ids=["version-1", "version-2"])
def test_each_file_of_prepared_data_damaged_in_turn_is_named(tmp_path, sample):
    shutil.copytree(sample / "prepared", tmp_path, dirs_exist_ok=True)
    for path in sorted(tmp_path.iterdir()):
        for content in damaged(whole := path.read_bytes(), random.Random(0)):
            path.write_bytes(content)
            with pytest.raises(UserError, match=path.name) as refusal:
                read_all({"files": str(tmp_path)})
            assert refusal.value.hint, (path, content)
        path.write_bytes(whole)


def test_a_version_2_run_record_and_pod_open(podctl, here, cloud):
    shutil.copytree(SAMPLES / "run-record-2-pod-2", podctl.home, dirs_exist_ok=True)

    assert here.status("own")["state"] == "succeeded"
    assert here("logs", "own") == "[0] 3e-4\n"
    attempt = Run.load(podctl.home / "runs/own/run.json").latest
    assert (attempt.program.command, attempt.variables) == (
        ["echo $RATE"],
        {"RATE": "3e-4", "MY_TOKEN": None},
    )
    assert here.json("pod", "ls", "--offline", "--json")[0]["storage"] == "gs://bucket/runs"
    here("pod", "create", "tpu", "--detach")
    (request,) = cloud.queued.values()
    assert "spot" in request
    assert request["tpu"]["nodeSpec"][0]["node"]["metadata"] == {"startup-script": "echo up\n"}


@pytest.mark.parametrize("version", [2, 4])
def test_a_host_list_opens_as_each_release_stored_it(podctl, here, version):
    shutil.copytree(SAMPLES / f"host-list-pod-{version}", podctl.home, dirs_exist_ok=True)

    assert here.json("pod", "ls", "--offline", "--json") == [
        {"name": "lab", "kind": "hosts", "size": 2, "accelerator": "v4-16", "storage": "gs://bucket/runs"}
    ]
    settings = find_pod(PodRef("lab")).settings
    assert (settings.hosts, settings.coordinator) == (["127.0.0.1:2201", "me@127.0.0.1:2202"], "127.0.0.2")


def test_a_run_record_and_its_folder_open(podctl, here, tmp_path):
    """The second release wrote this sample. Its paths were shortened, and its bundle has only the corpus."""
    folder = shutil.copytree(RUN_FOLDER / "folder/sample", tmp_path / "sample")
    later = json.loads((RUN_FOLDER / "losses.json").read_text())

    from_folder = here.status(folder), here.losses(folder), here("logs", folder)
    shutil.rmtree(podctl.home / "runs")
    shutil.copytree(RUN_FOLDER / "state", podctl.home, dirs_exist_ok=True)

    for status, losses, logs in (
        from_folder,
        (here.status("sample"), here.losses("sample"), here("logs")),
    ):
        assert (status["state"], status["restarts_left"], losses[40:]) == ("succeeded", 7, later)
        assert logs.endswith("[0] step 80: saved /data/checkpoints/sample/80\n")
    run = find_run("sample")
    assert "Training loss\nsample\n" in here("compare", "sample")
    assert stored_recipe(run.latest.settings, "sample").resolve().recipe.model.dim == 4
    assert Hooks.of(run).notify == "true"
    assert [event["loss"] for event in RunFolder(str(folder)).saved_steps([range(41, 81)])] == later
    assert unpack_bundle(run, run.latest.bundle, tmp_path / "bundle", RunFolder(str(folder)))
    assert (tmp_path / "bundle" / USER_FILES / "corpus/d.txt").read_bytes() == (
        RUN_FOLDER / "staged/corpus/d.txt"
    ).read_bytes()


def test_a_stop_and_a_rank_beside_a_record_hold(podctl):
    shutil.copytree(SAMPLES / "run-record-7-pod-4", podctl.home, dirs_exist_ok=True)
    (podctl.home / "runs/own/stop-1").touch()
    shutil.copy(SMALL_FILES / "rank", podctl.home / "runs/own/attempt-1")

    assert is_stopped(run := find_run("own"))
    assert (run.rank, run.latest.policy.hang_seconds) == (1798594076.5365224, 90)


def test_a_version_1_claim_queue_entry_and_pin_hold():
    storage = SMALL_FILES / "storage"
    assert owner_of(RunFolder(str(SMALL_FILES / "claimed")).store) == "5a3f9c01"
    assert list(read_entries(RunFolder(str(storage)).store, "local:1", pytest.fail)) == ["waiting"]
    assert [(pin.step, pin.holder) for pin in pins_on(str(storage / "s-1"))] == [(10, "waiting")]


def test_a_version_7_run_record_a_version_4_pod_and_compute_engines_blueprint_open(podctl, here, cloud):
    shutil.copytree(SAMPLES / "run-record-7-pod-4", podctl.home, dirs_exist_ok=True)
    assert (here.status("own")["state"], find_run("own").latest.pod_ref.kind) == ("succeeded", "compute")
    blueprint = ComputeEngineBlueprint.load(podctl.home / "runs/own/attempt-1/blueprint.json")

    here("pod", "create", "tpu", "--detach")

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
    shutil.copytree(SAMPLES / "run-record-8", podctl.home, dirs_exist_ok=True)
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


def test_version_1_of_kept_scores_opens_and_a_damaged_file_hides_no_other(podctl, here):
    shutil.copytree(RUN_FOLDER / "state", podctl.home, dirs_exist_ok=True)
    folder = shutil.copytree(SMALL_FILES / "scores", podctl.home / "runs/sample/scores")
    (folder / "1-1.json").write_text('{"version": 1, "step": 1, "found": {"results": {"a": 3}}}')

    shown = here.attempt("status", "sample")

    assert (
        "choices at step 20: acc 0.3333, acc_norm 0.3333 (2-shot, first 3 documents, float32)" in shown.stdout
    )
    assert "1-1.json is damaged" in shown.stderr


def test_a_version_1_blueprint_asks_for_the_same_pod_and_a_version_1_lease_holds(tmp_path, monkeypatch):
    request = TpuApiBlueprint.load(SMALL_FILES / "watching/blueprint.json").request(
        "projects/p/locations/us-east5-b", {}
    )
    (spec,) = request.tpu.node_spec
    assert (spec.node_id, spec.node.accelerator_type, request.as_json()["spot"]) == ("tpu", "v4-16", {})
    assert spec.node.network_config.enable_external_ips

    shutil.copytree(SMALL_FILES / "watching", tmp_path / "record")
    for now, is_held in ((1_798_285_190, True), (1_798_285_290, False)):
        monkeypatch.setattr("time.time", lambda now=now: now)
        assert seems_held(RunFolder(str(tmp_path))) is is_held


@pytest.mark.parametrize(
    ("content", "expected"), [('{"version": 99}', "a newer podctl"), ("{", "is damaged")]
)
def test_a_record_that_cannot_be_read_is_named_and_hides_no_other(podctl, here, content, expected):
    shutil.copytree(SAMPLES / "run-record-2-pod-2", podctl.home, dirs_exist_ok=True)
    (podctl.home / "runs/bad").mkdir()
    (podctl.home / "runs/bad/run.json").write_text(content)

    assert expected in here.fails(1, "status", "bad")
    assert [run["run"] for run in json.loads(here("runs", "--json"))] == ["own"]
