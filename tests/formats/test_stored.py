"""What earlier releases stored must open whole. The samples are never regenerated."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from podctl.runs.record import Run
from trainer.spec.loader import stored_recipe

V1, V2 = (Path(__file__).with_name(name) for name in ("v1", "v2"))


def resume_sample(folder):
    command = [sys.executable, "-m", "trainer", "sample.yml", "--resume", "--staged-root", "staged"]
    return subprocess.run([*command, "--events", "events"], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_a_version_1_checkpoint_goes_on_as_its_run_did(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)

    result = resume_sample(tmp_path)

    assert result.returncode == 0, result.stderr
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    losses = [event["loss"] for event in events if event["event"] == "step"]
    assert losses == pytest.approx(json.loads((V1 / "losses.json").read_text()), abs=1e-4)


@pytest.mark.slow
def test_a_checkpoint_from_a_newer_release_is_refused(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoints/sample/40/recipe/metadata").write_text('{"version": 99}')
    assert "saved by a newer podctl" in resume_sample(tmp_path).stderr


def test_a_version_1_run_record_and_pod_list_open(podctl):
    shutil.copytree(V1 / "state", podctl.home, dirs_exist_ok=True)

    status = podctl.status("old")

    assert (status["state"], status["checkpoint"]) == ("succeeded", "/data/checkpoints/old/3")
    assert podctl.losses("old") == pytest.approx([5.5619, 5.5327, 5.4786], abs=1e-4)
    assert "[1] resuming after step 2" in podctl("logs", "old")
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


@pytest.mark.parametrize(
    ("content", "expected"), [('{"version": 99}', "a newer podctl"), ("{", "is damaged")]
)
def test_a_record_that_cannot_be_read_is_named_and_hides_no_other(podctl, content, expected):
    shutil.copytree(V1 / "state", podctl.home, dirs_exist_ok=True)
    (podctl.home / "runs/bad").mkdir()
    (podctl.home / "runs/bad/run.json").write_text(content)

    assert expected in podctl.fails(1, "status", "bad")
    assert [run["run"] for run in json.loads(podctl("runs", "--json"))] == ["old"]
