"""Whole launches on local pods, checked against one unbroken run."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.chaos import damage
from tests.support.cli import is_alive, processes_under, wait_for, write
from tests.support.corpus import documents, write_small_recipe
from tests.support.openssh import free_port
from tests.support.shards import encoded
from tests.support.web import WebServer

pytestmark = pytest.mark.slow
LONG = ("--set", "train.steps=200")


@pytest.fixture(scope="module")
def reference(podctl_in, tmp_path_factory):
    """Launches `small.yml` in a state folder of its own, and returns the losses."""
    with podctl_in(tmp_path_factory.mktemp("reference")) as podctl:
        recipe = write_small_recipe(podctl.folder)

        def train(name, *options):
            podctl("launch", recipe, "--name", name, *options)
            return podctl.losses(name)

        yield train


@pytest.fixture(scope="module")
def one_worker(reference):
    losses = reference("one", "--pod", "local:1")
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 1
    return losses


@pytest.fixture(scope="module")
def unbroken(reference):
    return reference("unbroken", "--pod", "local", *LONG)


def reach_step(podctl, step):
    return podctl.wait_for_status(
        "job", lambda status: status["state"] == "running" and status["step"] >= step
    )


@pytest.mark.long
def test_four_workers_that_split_rows_and_heads_give_the_same_losses(podctl, recipe, one_worker):
    podctl("launch", recipe, "--name", "job", "--pod", "local:4", "--set", "mesh.tensor=2")
    assert podctl.losses("job") == pytest.approx(one_worker, abs=1e-4)


@pytest.mark.long
def test_process_indices_may_be_in_another_order_than_the_workers(recipe, one_worker, tmp_path):
    """As on a TPU. The runners number processes like workers, so these two are started by hand."""
    shared = {"PODCTL_COORDINATOR": f"127.0.0.1:{free_port()}", "PODCTL_ADDRESS": "127.0.0.1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "trainer", recipe, "--events", f"events-{worker}"],
            cwd=tmp_path,
            env=os.environ
            | shared
            | {
                "PODCTL_WORKER": str(worker),
                "PODCTL_PROCESS_ID": str(process_id),
                "PODCTL_PROCESS_COUNT": "2",
            },
        )
        for worker, process_id in enumerate([1, 0])
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    for worker, lanes in enumerate([[2, 3], [0, 1]]):
        events = list(map(json.loads, (tmp_path / f"events-{worker}").read_text().splitlines()))
        assert [event["lanes"] for event in events if event["event"] == "start"] == [lanes]
        assert [event["loss"] for event in events if event["event"] == "step"] == pytest.approx(
            one_worker, abs=1e-4
        )


def test_a_stopped_run_resumes_bit_for_bit(podctl, recipe, unbroken):
    following = podctl.spawn("launch", "--pod", "local", recipe, "--name", "job", *LONG)
    wait_for(lambda: "Started job" in following.stdout.readline() or following.poll() is not None)
    following.stdout.readline()
    following.send_signal(signal.SIGINT)
    assert "Detached from job" in following.communicate()[0]
    assert following.returncode == 130
    assert "local:2 is busy: the run 'job'" in podctl.fails(1, "launch", "--pod", "local:2", recipe)
    assert "already a run named 'job'" in podctl.fails(
        2, "launch", "--pod", "local:1", recipe, "--name", "job"
    )
    assert "is still" in podctl.fails(2, "resume", "job")
    pids = [worker["pid"] for worker in reach_step(podctl, 5)["workers"]]

    podctl("stop", "job")

    stopped = podctl.status("job")
    assert (stopped["state"], stopped["cause"]) == ("stopped", None)
    assert 5 <= stopped["checkpoint_step"] == stopped["step"] < 200
    assert not any(map(is_alive, pids))
    assert "model.layers (2 -> 3)" in podctl.fails(2, "resume", "job", "--set", "model.layers=3")
    assert "sent 0 of" in podctl("resume", "job")
    assert podctl.losses("job") == unbroken
    assert "already finished" in podctl.fails(2, "resume", "job")


@pytest.mark.long
def test_a_new_control_node_reads_a_killed_run_from_its_folder_and_goes_on_on_a_smaller_pod(
    podctl, recipe, unbroken, tmp_path
):
    folder = tmp_path / "bucket/job"
    options = [*LONG, "--set", "checkpoint.every=25", "--max-restarts", 0, "--storage", folder.parent]
    podctl("launch", "--pod", "local", recipe, "--name", "job", "--detach", *options)
    status = podctl.wait_for_status("job", lambda status: (status["checkpoint_step"] or 0) >= 50)
    trainers = [psutil.Process(worker["pid"]) for worker in status["workers"]]
    addresses = {held.laddr.ip for trainer in trainers for held in trainer.net_connections()}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}

    trainers[1].kill()

    failed, metrics, logs = podctl.wait_until_ended("job"), podctl.metrics("job"), podctl("logs", "job")
    assert failed["cause"] == "worker 1: was killed by SIGKILL."
    for process in processes_under(podctl.folder):
        process.kill()
    for name in ("runs", "pods"):
        shutil.rmtree(podctl.home / name)
    (tmp_path / "corpus.jsonl").unlink()
    found = podctl.status(folder)
    assert [found[key] for key in ("state", "cause", "step")] == ["failed", failed["cause"], failed["step"]]
    assert podctl("logs", folder) == logs
    assert podctl.losses(folder)[:50] == [row["loss"] for row in metrics[:50]]

    newest = max(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
    damage(folder / str(newest))
    assert f"{newest} is damaged, and is passed over" in podctl("resume", folder, "--pod", "local:1")
    assert f"resuming after step {newest - 25}" in podctl("logs", "job")
    assert [row["step"] for row in podctl.metrics("job")] == list(range(1, 201))
    assert podctl.losses("job") == pytest.approx(unbroken, abs=1e-3)
    assert set(os.listdir(folder)) == {f"{newest}.damaged", "150", "175", "200", "record", "tensorboard"}

    for step in ("150", "175", "200"):
        damage(folder / step)
    before = {path: path.read_bytes() for path in folder.glob("[0-9]*/**/*") if path.is_file()}
    assert "No checkpoint in" in podctl.fails(1, "resume", "job", "--set", "train.steps=300")
    assert {path: path.read_bytes() for path in folder.glob("[0-9]*/**/*") if path.is_file()} == before
    assert podctl.status("job")["restarts"] == 0


def test_a_worker_that_dies_before_jax_is_up_ends_all_with_no_client_attached(podctl, recipe):
    podctl("launch", "--pod", "local", recipe, "--name", "job", "--detach", "--max-restarts", 0)
    state = next((podctl.home / "pods").glob("*/worker-1/.podctl/runs/*/*/*/state.json"))
    os.kill(wait_for(lambda: json.loads(state.read_text())["pid"]), signal.SIGKILL)

    wait_for(lambda: len(processes_under(podctl.folder)) == 1, seconds=20)  # the SSH servers

    assert "checking" not in "".join(path.read_text() for path in podctl.home.glob("pods/**/events.jsonl"))
    assert podctl.status("job")["cause"] == "worker 1: was killed by SIGKILL."


@pytest.mark.long
def test_neither_a_trace_nor_a_slow_and_failing_tracker_changes_the_training(
    podctl, recipe, unbroken, tmp_path
):
    """And then: lost checkpoints never start a run again from step 1."""
    with WebServer() as tracker:
        tracker.fault = lambda _: time.sleep(4 * (len(tracker.requests) < 2)) or (400, {}, b"out of order")
        podctl.variables |= {"WANDB_BASE_URL": tracker.url, "WANDB_API_KEY": "5" * 40}
        options = ["--set", "train.steps=200", "--set", "tracking.wandb={project: demo}"]
        podctl("launch", "--pod", "local", recipe, "--name", "job", "--detach", *options)
        reach_step(podctl, 1)
        podctl("profile", "--steps", 2, "--workers", 1, "--output", "trace")
        status = podctl.wait_until_ended("job")

    assert (status["state"], status["restarts"], podctl.losses("job")) == ("succeeded", 0, unbroken)
    assert tracker.requests
    assert "Cannot update Weights & Biases" in status["warnings"][0]
    (trace,) = tmp_path.glob("trace/worker-1/**/perfetto_trace.json.gz")
    names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert any("all-reduce" in str(name) or "all_reduce" in str(name) for name in names)
    assert "is not training" in podctl.fails(2, "profile", "job")

    shutil.rmtree(status["checkpoint"])
    refusal = podctl.fails(1, "resume", "job", "--pod", "local:1", "--set", "train.steps=300")
    assert "holds no checkpoint to resume from" in refusal


@pytest.mark.long
def test_a_bad_record_is_named_by_its_worker_and_a_resume_can_skip_it(podctl, recipe, tmp_path):
    """One lane meets the file's last line, well into training. The lanes end at different steps."""
    texts = documents(900)
    write(
        tmp_path,
        {
            "large.jsonl.gz": encoded("a.jsonl.gz", [*texts, {"text": 5}]),
            "own/code.py": "from twice import twice\n",
            "own/twice.py": "def twice(record):\n    return [record, record]\n",
        },
    )
    settings = {
        "data": "{epochs: 1, sources: [{files: large.jsonl.gz, transform: 'own/code.py:twice'}]}",
        "train": "{steps: 5000, batch_size: 64}",
        "mesh.data": 2,
    }
    options = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    options += ["--cpu-devices", 2]

    failed = podctl.attempt("launch", "--pod", "local", recipe, "--name", "job", *options)

    assert failed.code == 1
    assert re.search(
        rf"failed on worker \d: {tmp_path}/large.jsonl.gz:901: 'text' is 5, not text", failed.stderr
    )
    status = podctl.status("job")
    assert status["checkpoint_step"] == status["step"] >= 8
    assert status["restarts"] == 0
    podctl.assert_nothing_runs()

    assert "Records skipped: 1." in podctl("resume", "job", "--set", "data.sources.0.on_error=skip")

    status, metrics = podctl.status("job"), podctl.metrics("job")
    assert [worker["step"] for worker in status["workers"]] == [len(metrics)] * 2
    assert status["skipped_records"] == metrics[-1]["skipped_records"] == 1
    assert sum(row["tokens"] for row in metrics) == 2 * sum(len(text.encode()) + 1 for text in texts)
