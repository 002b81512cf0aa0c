"""The queue on a Cloud TPU: through preemptions, and `--on-finish delete`."""

import pytest

from podctl.runs.records.record import readable_runs
from podctl.runs.supervisor.attempts import start
from tests.support.cli import QUICK_COMPILE, wait_for
from tests.support.cloud import OTHER_ZONE, ZONE
from tests.support.queue import Programs, queued, waits_for_next_run
from tests.support.storage import STORAGE, bucket_for, create_pod


@pytest.fixture
def programs(podctl, cloud, in_process):
    podctl("pod", "create", "tpu", "--accelerator", "v4-16", "--zone", ZONE, "--spot")
    podctl.variables["PODCTL_POD"] = "tpu"
    return Programs(podctl, in_process)


def rank_of(name):
    return next(run.rank for run in readable_runs() if run.name == name)


@pytest.mark.long
def test_two_watchers_bring_the_queue_back_in_its_order_on_one_new_pod_in_another_zone(
    podctl, cloud, programs, in_process
):
    programs.launch("first", "--max-restarts", 1, waits=True, is_queued=False)
    for name in ("second", "withdrawn", "urgent"):
        programs.launch(name)
    in_process("queue", "move", "urgent", 1)
    while rank_of("urgent") >= rank_of("first"):  # Each move to the front lowers it.
        in_process("queue", "move", "second", 1)
        in_process("queue", "move", "urgent", 1)
    in_process("stop", "withdrawn")
    wait_for(programs.started)
    cloud.busy_zones = {ZONE}
    cloud.preempt(*cloud.live_nodes())
    assert queued(in_process) == [(None, "first"), (None, "urgent"), (None, "second")]

    options = ["--fallback-zones", OTHER_ZONE, "--patience", 1]
    watchers = [podctl.spawn("watch", name, *options) for name in ("second", "urgent")]
    wait_for(lambda: cloud.live_nodes() and programs.started() == ["first"] * 2)
    wait_for(lambda: queued(in_process) == [(0, "first"), (1, "urgent"), (2, "second")])
    programs.let_go("first")

    said = [watcher.communicate(timeout=90) for watcher in watchers]
    assert [watcher.returncode for watcher in watchers] == [0, 0], said
    assert programs.started() == ["first", "first", "urgent", "second"]
    (node,) = cloud.live_nodes()
    assert OTHER_ZONE in node["name"]
    assert [podctl.status(name)["restarts"] for name in ("first", "second")] == [1, 0]


@pytest.mark.parametrize("ending", ["fails", "is-stopped"])
@pytest.mark.long_except("fails")
@pytest.mark.usefixtures("spot_with_storage")
def test_a_pod_is_deleted_only_once_its_queue_is_empty(podctl, cloud, in_process, ending):
    podctl.variables["PODCTL_POD"], programs = "tpu", Programs(podctl, in_process)
    programs.launch("first", "--on-finish", "delete", waits=True, is_queued=False)
    programs.launch("second", waits=True, status=3)
    programs.let_go("first")
    podctl.wait_until_ended("first")
    wait_for(lambda: programs.started() == ["first", "second"])
    assert cloud.count("DELETE") == 0

    if ending == "fails":
        programs.let_go("second")
        wait_for(lambda: cloud.count("DELETE", "queuedResources/tpu"))
    else:
        in_process("stop", "second", "--force")
        programs.launch("third")
        podctl.wait_until_ended("third")
        assert cloud.count("DELETE") == 0


@pytest.mark.long
def test_a_sweep_whose_first_trial_ends_before_the_second_is_queued_keeps_its_pod(
    podctl, cloud, cache, recipe, in_process, monkeypatch
):
    def start_late(fleet, run, *others):
        if run.name == "trial-2":
            wait_for(lambda: cloud.count("DELETE") or waits_for_next_run(podctl, "trial-1"))
            assert not cloud.count("DELETE")
        start(fleet, run, *others)

    monkeypatch.setattr("podctl.runs.supervisor.attempts.start", start_late)
    cloud.worker_variables |= QUICK_COMPILE
    with bucket_for(podctl, cloud, cache):
        create_pod(in_process, "--storage", STORAGE, accelerator="v4-8")
        options = ["--pod=tpu", "--platform=cpu", "--name=trial", "--on-finish=delete", "--detach"]

        status, *said = in_process("sweep", recipe, *options, "--grid=train.steps=1,2")

        assert status == 0, said
        wait_for(lambda: not cloud.live_nodes())
        assert [podctl.status(f"trial-{number}")["state"] for number in (1, 2)] == ["succeeded"] * 2
