"""A sweep of 12 through faults, against the same launches made alone."""

import copy
import itertools
import json
import os
import signal
import sys

import pytest

from tests.support.chaos import saved_weights
from tests.support.cli import QUICK_COMPILE, wait_for
from tests.support.cloud import ZONE

pytestmark = [pytest.mark.slow, pytest.mark.long]
RATES, DECAYS, SEEDS = (1e-3, 3e-3, 1e-2), (0, 0.1), (0, 1)
STEPS = 30


def state_of(cloud, run):
    """Worker 0's, from its disk, so that no command of podctl's need be running."""
    homes = [cloud.servers[node["name"]][0].home for node in cloud.live_nodes()]
    paths = sorted(
        path for home in homes for path in home.glob(f".podctl/runs/{run}-{'?' * 8}/*/worker-0/state.json")
    )
    return json.loads(paths[-1].read_bytes()) if paths else {}


def once_it_trains(cloud, run):
    """Its trainer is then held still, since the whole run takes a moment."""
    homes = [cloud.servers[node["name"]][0].home for node in cloud.live_nodes()]
    pid = wait_for(lambda: state_of(cloud, run).get("pid"), 300)
    (events,) = wait_for(lambda: list(homes[0].glob(f".podctl/runs/{run}-{'?' * 8}/*/worker-0/events.jsonl")))
    wait_for(lambda: b'"event": "checkpoint"' in events.read_bytes(), pause=0.005)
    os.kill(pid, signal.SIGSTOP)
    assert b'"event": "finished"' not in events.read_bytes()
    return state_of(cloud, run)


@pytest.mark.timeout(1200)
def test_each_trial_finishes_once_and_equals_the_same_launch_made_alone(
    podctl, cloud, recipe, cache, tmp_path
):
    cloud.python, cloud.worker_variables = sys.executable, {"PODCTL_CACHE": cache, **QUICK_COMPILE}
    podctl("pod", "create", "tpu", "--accelerator", "v4-16", "--zone", ZONE, "--spot")
    storage, told = tmp_path / "bucket", tmp_path / "told"
    shared = [recipe, "--pod", "tpu", "--platform", "cpu", "--storage", storage]
    shared += ["--set", f"train.steps={STEPS}", "--set", "checkpoint={every: 10, keep: 1}"]
    grid = [
        "--grid",
        "optimizer.learning_rate=1e-3,3e-3,1e-2",
        "--grid",
        "optimizer.weight_decay=0,0.1",
        "--seeds",
        2,
    ]
    news = ["--notify", f"echo $PODCTL_RUN $PODCTL_EVENT >> {told}"]
    podctl("sweep", *shared, *grid, *news, "--name", "grid", "--detach", HF_TOKEN="hf_hush")
    assert len(list(storage.glob(".queues/tpu/*.json"))) >= 11
    podctl.end_keepers()

    for run in ("grid-1", "grid-2"):
        os.kill(once_it_trains(cloud, run)["pid"], signal.SIGKILL)
    wait_for(lambda: state_of(cloud, "grid-3").get("pid"), 300)
    # From another machine, which has only the storage.
    elsewhere = copy.copy(podctl)
    elsewhere.variables = podctl.variables | {"PODCTL_HOME": str(tmp_path / "elsewhere")}
    with (tmp_path / "watch.log").open("w") as log:
        watch = elsewhere.spawn("watch", storage / "grid-12", *news, "--recreate", output=log)
    os.kill(once_it_trains(cloud, "grid-4")["runner"][0], signal.SIGKILL)
    once_it_trains(cloud, "grid-7")
    cloud.preempt(*cloud.live_nodes())

    assert watch.wait(600) == 0, (tmp_path / "watch.log").read_text()
    trials = podctl.json("status", "grid", "--json")
    assert [trial["state"] for trial in trials] == ["succeeded"] * 12
    assert [number for number, trial in enumerate(trials, 1) if trial["restarts"]] == [1, 2, 4, 7]
    finished = [line.split()[0] for line in told.read_text().splitlines() if line.endswith("succeeded")]
    assert sorted(finished) == sorted(trial["run"] for trial in trials)
    assert not list(storage.glob(".queues/tpu/*"))
    assert not any(b"hf_hush" in path.read_bytes() for path in storage.rglob("*") if path.is_file())
    for trial, (rate, decay, seed) in zip(trials, itertools.product(RATES, DECAYS, SEEDS), strict=True):
        own = f"optimizer={{learning_rate: {rate}, weight_decay: {decay}}}"
        podctl(
            "launch", *shared, "--set", own, "--set", f"train.seed={seed}", "--name", f"alone-{trial['run']}"
        )
        assert podctl.losses(trial["run"]) == podctl.losses(f"alone-{trial['run']}")
        assert saved_weights(trial["checkpoint"]) == saved_weights(storage / f"alone-{trial['run']}/{STEPS}")
