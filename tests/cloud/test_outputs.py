"""Programs on a pod with storage: each stays what was launched, and nothing is deleted with the pod."""

import json
import shutil
import signal

import pytest

from podctl.runs.records.record import find_run
from podctl.runs.supervisor.lease import Lease
from tests.support.cli import processes_under, wait_for, write
from tests.support.queue import Programs, waits_for_next_run
from tests.support.storage import STORAGE, bucket_for, create_pod, rescued
from tests.support.web import Webhook

TRAIN = """
import os, sys, time
while os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print("rate", {rate})
open("model.bin", "w").write("rate {rate} on " + os.environ["PODCTL_WORKER"])
"""


@pytest.fixture
def buckets(podctl, cloud, cache):
    podctl.variables["PODCTL_POD"] = "tpu"
    with bucket_for(podctl, cloud, cache) as server:
        yield server


@pytest.fixture
def run(in_process):
    def must_succeed(*arguments):
        status, output, notes = in_process(*arguments)
        assert status == 0, output + notes
        return output

    return must_succeed


def launch_rate(run, tmp_path, rate, *options):
    write(tmp_path / "code", {"train.py": TRAIN.format(rate=rate)})
    run(
        "launch",
        "--name",
        f"r{rate}",
        "--code",
        "code",
        *options,
        "--",
        "python3",
        "train.py",
        tmp_path / "hold",
    )


def wait_until_deleted(cloud):
    wait_for(lambda: cloud.count("DELETE", "queuedResources/tpu") and not cloud.live_nodes())


@pytest.mark.slow
def test_queued_programs_come_back_as_they_were_launched_even_on_another_machine(
    podctl, cloud, buckets, run, in_process, tmp_path
):
    create_pod(in_process, "--spot", "--storage", STORAGE, accelerator="v4-8")
    (tmp_path / "hold").touch()
    for rate in (1, 2, 3):
        launch_rate(run, tmp_path, rate, "--queue", "--max-restarts", 1)
    cloud.preempt(*cloud.live_nodes())
    (tmp_path / "hold").unlink()
    write(tmp_path / "code", {"train.py": TRAIN.format(rate=4)})
    shutil.rmtree(podctl.home / "runs")

    run("watch", f"{STORAGE}/r2")

    assert [run("logs", f"r{rate}").splitlines()[0] for rate in (1, 2, 3)] == [
        f"[0] rate {n}" for n in (1, 2, 3)
    ]
    # A spot pod may go at any time, so a result does not wait there for a deletion.
    assert rescued(buckets, "r1", "model.bin") == "rate 1 on 0"


@pytest.mark.long
def test_queued_programs_with_no_storage_come_back_as_they_were_launched(
    cloud, buckets, run, in_process, tmp_path
):
    create_pod(in_process, "--spot", accelerator="v4-8")
    (tmp_path / "hold").touch()
    for rate in (1, 2, 3):
        launch_rate(run, tmp_path, rate, "--queue")
    cloud.preempt(*cloud.live_nodes())
    (tmp_path / "hold").unlink()

    run("watch", "r1")

    assert [run("logs", f"r{rate}") for rate in (1, 2, 3)] == [f"[0] rate {n}\n" for n in (1, 2, 3)]


@pytest.mark.slow
def test_a_detached_program_that_deletes_its_pod_leaves_its_files_logs_and_verdict_and_those_of_earlier_runs(
    podctl, cloud, buckets, run, in_process, refusal, tmp_path
):
    create_pod(in_process)
    earlier = "echo notes > notes.txt; echo KEY=a > prod.env; echo early"
    run("launch", "--name", "earlier", "--detach", "--", earlier)
    wait_for(lambda: not json.loads(run("queue", "--json")))
    assert "no storage" in refusal("launch", "--on-finish", "delete", "--", "true")

    launch_rate(run, tmp_path, 1, "--detach", "--on-finish", "delete", "--storage", STORAGE)
    wait_until_deleted(cloud)

    assert [rescued(buckets, "r1", "model.bin", n) for n in (0, 1)] == ["rate 1 on 0", "rate 1 on 1"]
    assert (rescued(buckets, "r1", "train.py"), rescued(buckets, "earlier", "prod.env")) == (None, None)
    assert rescued(buckets, "earlier", "notes.txt", 1) == "notes\n"
    for name, line in (("r1", "[1] rate 1"), ("earlier", "[1] early")):
        status = json.loads(run("status", name, "--json"))
        assert (status["state"], status["exit_status"]) == ("succeeded", 0)
        assert line in run("logs", name)
    run("pull", "--run", "r1")
    assert (tmp_path / "r1/worker-1/model.bin").read_text() == "rate 1 on 1"


@pytest.mark.long
def test_a_pod_stays_if_its_files_cannot_be_copied_and_pod_delete_tries_again(
    podctl, cloud, buckets, run, in_process, tmp_path, monkeypatch
):
    create_pod(in_process, "--storage", STORAGE, accelerator="v4-8")
    answer, statuses = buckets.answer, [503, 503, 403]

    def refusing(request):
        is_refused = statuses and b"model.bin" in request.body and b"files/worker-0" in request.body
        return (statuses.pop(0), {}, b"{}") if is_refused else answer(request)

    monkeypatch.setattr(buckets, "answer", refusing)
    with Webhook() as hook:
        launch_rate(run, tmp_path, 1, "--detach", "--on-finish", "delete", "--webhook", hook.url)
        status = podctl.wait_until_ended("r1")

    assert (status["state"], hook.events, cloud.count("DELETE")) == (
        "succeeded",
        ["succeeded", "undeleted"],
        0,
    )
    assert "could not copy its files" in status["undeleted"]
    assert "undeleted" in run("status", "r1")
    assert f"The files of r1 are now in {STORAGE}/r1." in run("pod", "delete", "tpu", "--yes")
    assert (rescued(buckets, "r1", "model.bin"), cloud.nodes) == ("rate 1 on 0", {})


@pytest.mark.long
def test_pod_delete_keeps_the_only_copy_and_a_resume_on_a_new_pod_gets_it_back(
    podctl, cloud, buckets, run, in_process, refusal, tmp_path
):
    create_pod(in_process, accelerator="v4-8")
    write(tmp_path / "code", {"ckpt": "stale"})
    line = 'read step < ckpt; echo "from $step"; [ "$step" = 7 ] || { echo 7 > ckpt; exit 1; }'
    assert in_process("launch", "--name", "job", "--code", "code", "--", line)[0] == 1
    run("gc", "--yes")

    assert "the only copy of 1 file of job" in refusal("pod", "delete", "tpu", "--yes")
    assert cloud.count("DELETE") == 0
    run("pod", "add", "tpu", "--storage", STORAGE)
    run("pod", "delete", "tpu", "--yes")
    create_pod(in_process, accelerator="v4-8")

    assert "[0] from 7" in run("resume", "job")
    run("launch", "--name", "scratch", "--", "echo a > b")
    run("pod", "delete", "tpu", "--yes", "--discard")
    assert (rescued(buckets, "scratch", "b"), cloud.nodes) == (None, {})


@pytest.mark.parametrize(("state", "is_kept"), [("STOPPED", True), ("REPAIRING", True), ("PREEMPTED", False)])
def test_pod_delete_keeps_a_pod_that_is_down_for_as_long_as_its_disks_may_come_back(
    cloud, buckets, run, in_process, state, is_kept
):
    create_pod(in_process, accelerator="v4-8")
    run("launch", "--name", "job", "--", "echo a > b")
    cloud.preempt(*cloud.live_nodes(), state, "ACTIVE")

    status, _, notes = in_process("pod", "delete", "tpu", "--yes")

    assert (status, bool(cloud.nodes)) == ((1, True) if is_kept else (0, False))
    assert (f"job may have files only on tpu, which is {state}" in notes) == is_kept
    if is_kept:
        run("pod", "delete", "tpu", "--yes", "--discard")
        assert not cloud.nodes


def test_pod_delete_keeps_the_files_on_the_live_slices_of_a_failed_multislice(
    cloud, buckets, run, in_process
):
    create_pod(in_process, "--slices", "2", accelerator="v4-8")
    run("launch", "--name", "job", "--", "echo a > b")
    cloud.preempt(cloud.live_nodes()[0], "TERMINATED", "FAILED")

    status, _, notes = in_process("pod", "delete", "tpu", "--yes")

    assert (status, cloud.count("DELETE")) == (1, 0)
    assert "job may have files only on tpu, which is FAILED" in notes
    run("pod", "delete", "tpu", "--yes", "--discard")
    assert not cloud.nodes


@pytest.mark.long
def test_a_deletion_that_was_left_to_the_queue_outlasts_a_preemption(podctl, cloud, buckets, run, in_process):
    create_pod(in_process, "--spot", "--storage", STORAGE, accelerator="v4-8")
    programs = Programs(podctl, in_process)
    programs.launch("first", "--on-finish", "delete", waits=True)
    programs.launch("second", "--max-restarts", 1, waits=True)
    programs.let_go("first")
    podctl.wait_until_ended("first")
    wait_for(lambda: programs.started() == ["first", "second"])
    cloud.preempt(*cloud.live_nodes())
    shutil.rmtree(podctl.home / "runs")

    watch = podctl.spawn("watch", f"{STORAGE}/second")
    wait_for(lambda: programs.started() == ["first", "second", "second"])
    watch.kill()  # The new pod has the order, and needs no watcher to carry it out.
    programs.let_go("second")

    wait_for(lambda: not cloud.live_nodes())
    assert [podctl.status(name)["state"] for name in ("first", "second")] == ["succeeded"] * 2


@pytest.mark.long
def test_a_new_pod_is_not_deleted_before_the_watcher_has_queued_every_run(
    podctl, cloud, buckets, run, in_process
):
    create_pod(in_process, "--spot", "--storage", STORAGE, accelerator="v4-8")
    programs = Programs(podctl, in_process)
    programs.launch("first", "--on-finish", "delete", "--max-restarts", 1, waits=True)
    programs.launch("second")
    wait_for(programs.started)
    cloud.preempt(*cloud.live_nodes())
    programs.let_go("first")
    delay = Lease(find_run("second"))  # While this is held, the watcher cannot queue that run.
    assert delay.take(None)

    watch = podctl.spawn("watch", "first")
    wait_for(lambda: programs.started() == ["first", "first"])
    deletions = cloud.count("DELETE")
    wait_for(lambda: cloud.count("DELETE") > deletions or waits_for_next_run(podctl, "first"))
    assert cloud.count("DELETE") == deletions
    delay.release()

    wait_for(lambda: programs.started() == ["first", "first", "second"])
    watch.kill()  # The pod has kept the order.
    wait_for(lambda: not cloud.live_nodes())
    assert [podctl.status(name)["state"] for name in ("first", "second")] == ["succeeded"] * 2


@pytest.mark.long
def test_a_shutdown_is_a_preemption_and_starts_no_run_that_is_waiting(
    podctl, cloud, buckets, run, in_process
):
    """The notice comes first, and a program with no restarts ends on it while its pod is still there."""
    create_pod(in_process, "--spot", "--storage", STORAGE, accelerator="v4-8")
    programs = Programs(podctl, in_process)
    programs.launch("first", waits=True)
    programs.launch("second")
    wait_for(programs.started)
    (server,) = cloud.servers[cloud.live_nodes()[0]["name"]]
    for process in processes_under(server.home):
        if "runner.main" in " ".join(process.cmdline()):
            process.send_signal(signal.SIGTERM)

    assert podctl.wait_until_ended("first")["state"] == "preempted"
    assert programs.started() == ["first"]
    cloud.preempt(*cloud.live_nodes())
    programs.let_go("first")
    run("watch", "first")
    assert programs.started() == ["first", "first", "second"]


@pytest.mark.long
def test_a_program_is_refused_the_folder_of_another_run_that_saved_there(buckets, run, in_process, refusal):
    create_pod(in_process, "--storage", STORAGE, accelerator="v4-8")
    for _ in range(2):  # A run that saved nothing leaves its name free.
        run("launch", "--name", "job", "--", "true")
        run("rm", "job", "--yes")
    buckets.put("runs/job/ckpt", b"")

    assert f"{STORAGE}/job belongs to another run" in refusal("launch", "--name", "job", "--", "true")


@pytest.mark.parametrize(("request_state", "state"), [("FAILED", "FAILED"), ("ACTIVE", "REPAIRING")])
def test_pod_delete_keeps_the_files_of_a_multislice_whose_lost_slice_is_no_longer_listed(
    cloud, buckets, run, in_process, request_state, state
):
    create_pod(in_process, "--slices", "2", accelerator="v4-8")
    run("launch", "--name", "job", "--", "echo a > b")
    lost, live = cloud.live_nodes()
    cloud.preempt(lost, "TERMINATED", request_state)
    cloud.remove_node(lost["name"])

    status, _, notes = in_process("pod", "delete", "tpu", "--yes")

    assert (status, cloud.count("DELETE")) == (1, 0)
    assert f"job may have files only on tpu, which is {state}" in notes
    assert "--pod tpu-N" in notes
    run("pull", "--pod", live["name"].rpartition("/")[2], "b", "saved")
    run("pod", "delete", "tpu", "--yes", "--discard")
    assert not cloud.nodes
