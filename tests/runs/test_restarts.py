"""What the runners fix by themselves, and what a watcher fixes on a list of hosts."""

import json
import os
import re
import signal

import psutil
import pytest

from podctl.remote.worker.coordination.coordinator import Restarts
from podctl.remote.worker.files.rotating import LOG_PART_BYTES
from tests.support.cli import is_alive, wait_for
from tests.support.openssh import power_off
from tests.support.stand_in import (
    SLEEP,
    WITH_A_HEARTBEAT,
    assert_only_servers_run,
    begin,
    causes,
    running_pids,
)
from tests.support.web import Webhook, WebServer

pytestmark = pytest.mark.usefixtures("three_bare_workers")
# For the user's own program: it says so when it starts, and ends once there is a file `go`.
UNTIL_GO = "import os, sys, time\nprint('up')\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.05)"


def launch_until_go(podctl, *options):
    program = ["python3", "-c", UNTIL_GO, podctl.folder / "go"]
    podctl("launch", "--pod", "lab", "--name", "job", "--detach", *options, "--", *program)
    return wait_until_running(podctl, restarts=0)


def wait_until_running(podctl, restarts):
    status = podctl.wait_for_status(
        "job",
        lambda status: (
            (status["state"], status["restarts"]) == ("running", restarts)
            and all(worker["pid"] for worker in status["workers"])
        ),
    )
    # A program that has a pid may not have run its first line yet.
    wait_for(lambda: podctl("logs", "job").count("] up\n") == len(status["workers"]) * (restarts + 1))
    return [psutil.Process(worker["pid"]) for worker in status["workers"]]


def test_crashes_restart_all_with_no_client_at_growing_intervals_until_the_budget_is_spent(podctl):
    """The same signal at the same step, which unlike an exception is not final."""
    begin("step()\nos.kill(os.getpid(), 9) if worker == 1 else time.sleep(600)", max_restarts=3)
    assert_only_servers_run(podctl)

    status = podctl.status("job")

    assert (status["state"], status["restarts"], status["restarts_left"], status["culprit"]) == (
        "failed",
        3,
        0,
        1,
    )
    assert causes(status) == ["worker 1: was killed by SIGKILL."] * 3
    assert "used up its restarts" in status["hint"]
    times = [restart["time"] for restart in status["restart_causes"]]
    assert times[2] - times[1] >= 1


@pytest.mark.parametrize(("step", "state", "restarts"), [("4", "failed", 1), ("4 + life", "succeeded", 2)])
def test_an_exception_is_final_only_if_it_comes_twice_at_one_step(podctl, step, state, restarts):
    begin(f"step({step})\nassert worker != 2 or life == 2, f'at {{id(step):x}}'", max_restarts=9)

    status = podctl.wait_until_ended("job")

    assert (status["state"], status["restarts"]) == (state, restarts)
    assert ("twice after step 4" in str(status["hint"])) == (state == "failed")


def test_a_stalled_source_is_named_and_not_those_that_wait_and_all_stacks_are_kept(podctl):
    begin(
        WITH_A_HEARTBEAT
        + """
def read_a_batch(): time.sleep(600)
def wait_in_a_collective(): time.sleep(600)
step()
heartbeat.begin("input" if worker == 1 else "step", is_waiting=worker != 1)
life or (read_a_batch if worker == 1 else wait_in_a_collective)()
""",
        max_restarts=1,
        hang_seconds=6,
    )
    assert podctl.wait_for_status("job", lambda status: status["state"] == "stalled")["culprit"] == 1

    status = podctl.wait_until_ended("job")

    assert status["state"] == "succeeded"
    assert re.fullmatch(r"worker 1: stood still for \d+ s, waiting for its data.", *causes(status))
    folds = podctl("logs", "--errors").split("--- ")
    assert [fold.partition("\n")[0] for fold in folds if "in wait_in_a_collective" in fold] == ["workers 0,2"]
    assert [fold.partition("\n")[0] for fold in folds if "in read_a_batch" in fold] == ["worker 1"]


def test_a_long_compile_and_a_long_save_are_no_hang(podctl):
    work = "heartbeat.begin(['compiling', 'saving', 'step'][worker], is_waiting=worker == 2); time.sleep(9)"
    begin(WITH_A_HEARTBEAT + work, max_restarts=1, hang_seconds=6)
    status = podctl.wait_for_status("job", lambda status: status["state"] != "starting")
    assert (status["state"], status["restarts"]) == ("succeeded", 0)


@pytest.mark.long
def test_a_worker_that_takes_20_seconds_longer_to_exit_changes_nothing(podctl):
    leave = "step(9); heartbeat.begin('leaving'); time.sleep(20 * (worker == 1)); print('bye')"
    begin(WITH_A_HEARTBEAT + leave, max_restarts=5)
    status = podctl.wait_for_status("job", lambda status: status["state"] not in ("starting", "running"))
    assert (status["state"], status["restarts"]) == ("succeeded", 0)
    assert podctl("logs", "--workers", "1") == "[1] bye\n"


def test_a_worker_that_falls_silent_is_named_and_takes_part_again_once_it_is_back(podctl):
    """To the others, a stopped runner is the same as a cut link: the connection stays, and nothing comes."""
    begin(f"{WITH_A_HEARTBEAT}life or exec({SLEEP!r})", max_restarts=1, hang_seconds=9)
    runner = psutil.Process(running_pids(podctl)[2]).parent()

    runner.suspend()
    podctl.wait_for_status("job", lambda status: status["restarts"])
    runner.resume()

    status = podctl.wait_until_ended("job")
    assert status["state"] == "succeeded"
    assert causes(status)[0].startswith("worker 2: its runner was silent")


class Metadata(WebServer):
    event = b"NONE"

    def answer(self, request):
        assert request.headers["Metadata-Flavor"] == "Google"
        return 200, {}, self.event if request.path.endswith("/maintenance-event") else b"FALSE"


def test_a_maintenance_notice_has_the_program_save_and_restarts_it_once_at_no_cost(podctl):
    program = """
def save(*_):
    emit("interrupted", step=1, signalled=True); sys.exit(75)
signal.signal(signal.SIGTERM, save)
step(); time.sleep(3 if life else 600)
"""
    with Metadata() as server:
        begin(program, orders={"metadata_server": server.url.removeprefix("http://")}, max_restarts=5)
        running_pids(podctl)
        server.event = b"TERMINATE_ON_HOST_MAINTENANCE"
        status = podctl.wait_until_ended("job")
    assert (status["state"], status["restarts"], status["restarts_left"]) == ("succeeded", 1, 5)
    assert re.fullmatch(
        r"worker \d: got a maintenance notice, so all workers saved step 1 .*", *causes(status)
    )


def test_a_sigterm_that_finds_the_runner_reading_events_is_passed_on(podctl):
    program = """
def save(*_):
    emit("interrupted", step=1, signalled=True); sys.exit(75)
def is_reading():
    files = f"/proc/{os.getppid()}/fd"
    try:
        return any(os.readlink(f"{files}/{name}").endswith("events.jsonl") for name in os.listdir(files))
    except FileNotFoundError:
        return False
signal.signal(signal.SIGTERM, save)
if worker == 1 and not life:
    with open("backlog", "w") as file:
        file.write('{"event": "other"}\\n' * 200_000)
    os.rename("backlog", os.environ["PODCTL_EVENTS"])
    while not is_reading():
        pass
    os.kill(os.getppid(), signal.SIGTERM)
time.sleep(0 if life else 10)
"""
    begin(program, max_restarts=1)
    status = podctl.wait_until_ended("job")
    assert (status["state"], status["restarts"]) == ("succeeded", 1)
    assert causes(status)[0].startswith("worker 1: got SIGTERM")


def test_hooks_hear_of_a_recovery_and_the_end_and_the_webhook_stays_secret(podctl, hosts, tmp_path):
    with Webhook() as hook:
        podctl.variables["PODCTL_WEBHOOK"] = f"{hook.url}/s3cret"
        notify = f'read -r facts; echo "$PODCTL_EVENT $facts" >> {tmp_path}/told'
        programs = launch_until_go(podctl, "--max-restarts", 2, "--notify", notify)
        assert not any("s3cret" in line for line in podctl.command_lines())
        programs[2].kill()
        wait_until_running(podctl, restarts=1)
        (tmp_path / "go").touch()
        podctl.wait_until_ended("job")

    assert hook.events == ["recovering", "recovered", "succeeded"]
    assert hook.news[0]["cause"] == "worker 2: was killed by SIGKILL."
    told = [line.split(" ", 1) for line in (tmp_path / "told").read_text().splitlines()]
    assert [(event, json.loads(facts)) for event, facts in told] == list(
        zip(hook.events, hook.news, strict=True)
    )
    files = [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in files] == [("hooks.json", 0o600)]


def test_a_watcher_fixes_a_killed_runner_and_a_reboot_within_the_same_budget(podctl, hosts):
    programs = launch_until_go(podctl, "--max-restarts", 2)
    assert "watches job" in podctl("watch", "job", "--detach")

    programs[0].parent().kill()
    wait_until_running(podctl, restarts=1)
    power_off(hosts.servers)
    podctl.wait_for_status("job", lambda status: status["state"] == "stalled")
    for server in hosts.servers:
        server.start()
    os.kill(wait_until_running(podctl, restarts=2)[1].ppid(), signal.SIGKILL)

    status = podctl.wait_until_ended("job")
    assert (status["state"], status["is_recoverable"]) == ("failed", False)
    wait_for(lambda: "job failed on worker 1" in (podctl.home / "runs/job/watch.log").read_text())
    assert podctl("logs", "job", "--workers", "1") == "[1] up\n" * 3


def test_stop_ends_a_run_whose_runner_is_frozen(podctl):
    begin(SLEEP, max_restarts=5, hang_seconds=9)
    psutil.Process((pids := running_pids(podctl))[1]).parent().suspend()
    podctl.attempt("stop", "job", "--force")
    assert not any(map(is_alive, pids))
    assert podctl.status("job")["state"] == "stopped"
    assert_only_servers_run(podctl)


def test_no_line_is_lost_or_repeated_when_the_log_rotates_while_it_is_followed(podctl, hosts, tmp_path):
    lines = 5 * LOG_PART_BYTES // 2 // 1000
    begin(f"""
for n in range({lines} * (worker == 1)):
    print(n, "x" * 995)
    while n == 100 and not os.path.exists("{tmp_path}/go"): time.sleep(0.05)
    n % 1000 or time.sleep(0.1)
""")
    following = podctl.spawn("logs", "-f")
    first = following.stdout.readline()
    (tmp_path / "go").touch()

    assert [first, *following.stdout] == [f"[1] {n} {'x' * 995}\n" for n in range(lines)]
    assert len(list(hosts.servers[1].home.glob(".podctl/runs/*/*/*/log*"))) == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--on-finish", "delete"], "--on-finish delete is for Cloud TPU pods"),
        (["--fallback-zones", "us-east1-d"], "--fallback-zones is for Cloud TPU pods"),
        (["--webhook", "file:///etc/passwd"], "not an address"),
    ],
)
def test_options_that_cannot_work_are_refused_before_anything_starts(podctl, options, expected):
    assert expected in podctl.fails(2, "launch", "--pod", "lab", *options, "--", "true")
    assert podctl.json("runs", "--json") == []


def test_a_restart_waits_only_if_nothing_was_saved_since_the_last():
    restarts = Restarts(budget=50, spent=0)

    pauses = [restarts.spend(saved_step, is_free=False) for saved_step in [0] * 9 + [5, 5, 10]]

    assert pauses == [0, 1, 2, 4, 8, 16, 32, 60, 60, 0, 1, 0]


@pytest.mark.parametrize("has_diverged", [False, True])
def test_a_plain_resume_is_offered_unless_the_trainer_reports_divergence(podctl, has_diverged):
    error = f"message='It broke.', hint=None, is_explained=True, has_diverged={has_diverged}"
    begin(f"step(2); emit('checkpoint', step=2, path='/nowhere/job/2'); emit('error', {error}); sys.exit(1)")

    assert ("podctl resume job" in podctl.fails(1, "watch", "job")) != has_diverged
    assert podctl.status("job")["has_diverged"] == has_diverged
