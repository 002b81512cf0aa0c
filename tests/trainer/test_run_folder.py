"""A user may keep anything in a run's folder. podctl removes only what it wrote."""

import os
import shutil
import subprocess
import sys

import pytest
from etils import epath

from tests.support.buckets import BUCKET, Buckets
from tests.support.cli import ROOT, wait_for, write
from trainer.checkpoints.step_folders import first_foreign_file, list_step_folders, remove_checkpoint

SAMPLES = sorted(path.parent for path in ROOT.glob("tests/formats/checkpoint-*/**/weights"))
USERS = (
    *("exported/model.safetensors", "corpus/a.jsonl", "2024/data/a.jsonl", "7", "record/notes.txt"),
    "tensorboard/events.out.tfevents.1767225600.laptop",
)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.relative_to(ROOT).parts[2])
def test_all_files_of_each_version_are_removed_and_no_other(sample, tmp_path):
    users = [".DS_Store", "data/a.jsonl", "exported/model.safetensors", "weights/mine.npy"]
    whole, shared = (shutil.copytree(sample, tmp_path / name) for name in "12")
    for frozen in ("reference", "reward_model"):
        shutil.copytree(sample / "weights", whole / frozen, dirs_exist_ok=True)
    write(shared, dict.fromkeys(users, "mine"))
    assert list_step_folders(epath.Path(tmp_path)) == ([1, 2], [], [])

    for path in (whole, shared):
        remove_checkpoint(epath.Path(path))

    assert (os.listdir(tmp_path), files_in(shared)) == (["2"], users)
    assert list_step_folders(epath.Path(tmp_path)) == ([], [], ["2"])


def test_what_a_link_leads_to_stays(tmp_path):
    elsewhere = shutil.copytree(SAMPLES[-1], tmp_path / "elsewhere")
    before = files_in(elsewhere)
    (tmp_path / "1").symlink_to(elsewhere)
    (write(tmp_path / "2", {"_CHECKPOINT_METADATA": "{}"}) / "weights").symlink_to(elsewhere / "weights")

    for name in "12":
        remove_checkpoint(epath.Path(tmp_path / name))

    assert files_in(elsewhere) == before
    assert first_foreign_file(epath.Path(tmp_path / "2")) == tmp_path / "2/weights"


def test_an_empty_bucket_takes_a_run_with_rights_to_objects_alone_through_the_usual_gcsfs_class():
    code = f"""
from trainer.runtime.buckets import configure_buckets
configure_buckets(for_orbax=True)
import fsspec
from etils import epath
from gcsfs.extended_gcsfs import ExtendedGcsFileSystem
from trainer.runtime.cluster import Cluster, Membership
from trainer.training.start import check_shared_folder
assert isinstance(fsspec.filesystem("gs"), ExtendedGcsFileSystem)
for folder in ("gs://{BUCKET}/first", "gs://{BUCKET}/runs/first", "gs://missing/runs/first"):
    check_shared_folder(epath.Path(folder), Cluster(Membership()))
    print(folder, "will do", flush=True)
"""
    with Buckets() as store:
        variables = os.environ | {"STORAGE_EMULATOR_HOST": store.url}
        result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)

    assert result.stdout.count("will do") == 2, result.stderr
    assert "Cannot write to the checkpoint folder gs://missing/runs" in result.stderr


@pytest.mark.slow
@pytest.mark.long
def test_a_run_in_a_bucket_removes_only_its_own_files_and_only_once_it_owns_the_folder(podctl, recipe):
    def plant(*names):
        for name in names:
            store.put(f"runs/first/{name}", b"planted")

    def stored():
        wait_for(lambda: not any("trainer.uploader" in line for line in podctl.command_lines()))
        inside = (name for name in store.objects if name.startswith("runs/first/"))
        return {name.removeprefix("runs/first/"): store.objects[name] for name in inside}

    def planted():
        return {name for name, content in stored().items() if content == b"planted"}

    def finished_steps():
        return {name.partition("/")[0] for name in stored() if name.endswith("commit_success.txt")}

    def unfinished(step):
        return f"{step}/_CHECKPOINT_METADATA", f"{step}/weights/ocdbt.process_0/d/0f3a"

    launch = ("launch", "--pod", "local", recipe, "--name", "first", "--storage", f"gs://{BUCKET}/runs")
    launch += ("--set", "checkpoint={every: 10, keep: 1}")
    with Buckets() as store:
        podctl.variables["STORAGE_EMULATOR_HOST"] = store.url
        plant(*USERS, "15/mine.txt")
        plant(*unfinished(3), *unfinished(10), *unfinished(15), "record/attempt-2/final.json")

        podctl(*launch)

        assert (planted(), finished_steps()) == ({*USERS, "15/mine.txt"}, {"20"})
        assert "record/run.json" in stored()

        # The same name from another control node, as if the run were saving step 30.
        plant(*unfinished(30), "30/exported/model.safetensors", "20/exported/model.safetensors")
        before, other = stored(), podctl.folder / "other"
        other.mkdir()
        (other / "cache").symlink_to(podctl.home / "cache")
        refused = podctl.attempt(*launch, PODCTL_HOME=str(other))
        assert (refused.code, "already holds the checkpoints" in str(refused)) == (2, True), str(refused)
        assert stored() == before

        resume = ("resume", "first", "--set", "train.steps=30")
        refused = podctl.attempt(*resume)
        assert "first/30/exported/model.safetensors lies where a checkpoint must go" in str(refused)
        assert len(podctl.losses("first")) == 20
        assert before.keys() <= stored().keys()

        del store.objects["runs/first/30/exported/model.safetensors"]
        podctl(*resume)

        assert planted() == {*USERS, "15/mine.txt", "20/exported/model.safetensors"}
        assert finished_steps() == {"30"}

        podctl("resume", "first", "--set", "train.steps=40", "--set", "checkpoint.keep=2")
        name = max(
            filter(lambda name: "/40/weights/" in name, store.objects),
            key=lambda name: len(store.objects[name]),
        )
        store.put(
            name,
            flipped := store.objects[name][:999]
            + bytes([store.objects[name][999] ^ 1])
            + store.objects[name][1000:],
        )
        assert "moved to gs://" in podctl("resume", "first", "--set", "train.steps=41")
        assert store.objects[name.replace("/40/", "/40.damaged/")] == flipped
        assert finished_steps() == {"40.damaged", "40", "41"}
