"""The runners, on Python 3.8 behind real OpenSSH servers, with small programs in place of the trainer."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from podctl.deploy.reservation import reserve
from podctl.pods.reference import PodRef
from podctl.pods.registry import find_pod
from podctl.remote.agents.fleet import Fleet
from podctl.runs.monitor.observer import RunObserver
from podctl.runs.records.record import find_run
from tests.support.cli import is_alive, provisioned, wait_for
from tests.support.relay import Relay
from tests.support.stand_in import SLEEP, assert_only_servers_run, begin, running_pids
from trainer.spec.errors import WorkError

pytestmark = pytest.mark.usefixtures("three_bare_workers")


def test_a_run_outlives_its_ssh_servers_and_waits_for_its_slowest_worker(podctl, hosts, tmp_path):
    begin(f"step()\nwhile worker == 1 and not os.path.exists('{tmp_path}/go'): time.sleep(0.1)")
    podctl.wait_for_status(
        "job",
        lambda status: (
            [(each["step"], each["phase"] == "exited") for each in status["workers"]]
            == [(1, True), (1, False), (1, True)]
        ),
    )
    hosts.servers[2].stop()
    assert [worker["state"] for worker in podctl.status("job")["workers"]] == [
        "running",
        "running",
        "unreachable",
    ]
    hosts.close()
    unknown = podctl.status("job")
    assert (unknown["state"], unknown["step"]) == ("stalled", 1)
    assert "No worker of lab can be reached" in podctl.fails(1, "resume", "job")

    (tmp_path / "go").touch()
    assert_only_servers_run(podctl)
    for server in hosts.servers:
        server.start()
    assert podctl.status("job")["state"] == "succeeded"


@pytest.mark.parametrize("culprit", [0, 2])
def test_one_death_with_no_client_ends_all_and_their_children(podctl, culprit):
    begin(f"""
subprocess.Popen(["/bin/sleep", "600"])
sys.exit("[red]boom") if worker == {culprit} else time.sleep(600)
""")
    assert_only_servers_run(podctl)

    status = podctl.status("job")

    assert (status["state"], status["exit_status"]) == ("failed", 1)
    assert status["cause"] == f"worker {culprit}: exited with status 1. Its log ends:\n[red]boom"
    assert [worker["state"] == "failed" for worker in status["workers"]] == [n == culprit for n in range(3)]
    assert "[red]boom" in podctl("status")


def test_the_cause_is_the_real_failure_even_if_its_a_secondary_error_comes_first(podctl):
    begin("""
if worker == 0:
    emit("error", message="Gloo all-reduce failed: Connection reset by peer", hint=None, is_explained=False)
    sys.exit(1)
time.sleep(0.5 if worker == 2 else 600)
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert podctl.wait_until_ended("job")["cause"] == "worker 2: was killed by SIGKILL."


@pytest.mark.parametrize(
    ("victims", "with_program"), [([1], True), ([0], True), ([2], False), ([0, 1, 2], True)]
)
def test_killed_runners_end_the_run_and_free_the_pod(podctl, victims, with_program):
    begin(SLEEP)
    programs = [psutil.Process(pid) for pid in running_pids(podctl)]
    runners = [programs[victim].parent() for victim in victims]
    assert all(runner.exe() == str(provisioned("pythons/3.8").resolve()) for runner in runners)

    for pid in [runner.pid for runner in runners]:
        os.kill(pid, signal.SIGSTOP)
    for victim in victims if with_program else []:
        programs[victim].kill()
    for runner in runners:
        runner.kill()
    status = podctl.wait_until_ended("job")

    assert status["state"] == "failed"
    assert status["cause"].startswith(f"worker {victims[0]}: its runner")
    assert_only_servers_run(podctl)
    with Fleet(find_pod(PodRef("lab")).workers()) as fleet:
        reserve(fleet, "lab", "next")


def test_a_server_that_goes_down_before_the_start_rolls_the_others_back(podctl, hosts, tmp_path):
    with pytest.raises(WorkError, match=r"(?s)worker 2 .*started on no worker"):
        begin(f"open('{tmp_path}/started', 'w')", before_start=hosts.servers[2].stop)

    assert_only_servers_run(podctl)
    assert not (tmp_path / "started").exists()
    assert json.loads(podctl("runs", "--json")) == []


def test_stop_asks_first_and_kills_at_its_deadline(podctl, hosts):
    begin(f"signal.signal(signal.SIGTERM, lambda *_: print('asked'))\n{SLEEP}")
    pids = running_pids(podctl)
    hosts.servers[0].stop()

    said = podctl("stop", "job", "--timeout", "1")

    assert "stopped at step 1" in said
    assert "before it could save" in said
    assert podctl("logs", "job", "--workers", "1-2") == "[1] asked\n[2] asked\n"
    assert not any(map(is_alive, pids))


def test_a_runner_without_a_stop_pipe_as_in_the_first_release_is_stopped_through_a_file(podctl, hosts):
    begin(SLEEP)
    pids = running_pids(podctl)
    pipes = list(podctl.folder.rglob("stop.pipe"))
    assert len(pipes) == len(pids)
    for pipe in pipes:
        pipe.unlink()

    assert "stopped at step 1" in podctl("stop", "job")
    assert not any(map(is_alive, pids))


def test_a_save_that_fails_during_a_stop_is_a_failure(podctl):
    begin(f"signal.signal(signal.SIGTERM, lambda *_: worker == 1 and sys.exit('disk full'))\n{SLEEP}")
    running_pids(podctl)
    assert "disk full" in podctl.fails(1, "stop", "job")


def test_a_frozen_connection_shows_as_unreachable_and_is_made_again(podctl, hosts):
    with Relay(hosts.servers[1].port) as relay:
        podctl("pod", "rm", "lab")
        hosts.add_pod("lab", [hosts.servers[0], relay.host, hosts.servers[2]])
        begin(SLEEP)
        pids = running_pids(podctl)
        with RunObserver(find_run("job")) as observer:
            observer.update()
            relay.freeze()
            frozen = observer.update()
            wait_for(lambda: [worker.pid for worker in observer.update().workers] == pids, seconds=30)

    assert (frozen.state, [worker.state for worker in frozen.workers]) == (
        "running",
        ["running", "unreachable", "running"],
    )


def test_a_stranger_at_the_coordinators_port_changes_nothing(podctl):
    begin(SLEEP)
    runner = psutil.Process(running_pids(podctl)[0]).parent()
    (address,) = [held.laddr for held in runner.net_connections() if held.status == psutil.CONN_LISTEN]
    assert address.ip == "127.0.0.1"
    hello = b'{"kind": "hello", "worker": 1, "attempt": 1, "token": "guess"}\n'
    for message in (b"GET / HTTP/1.1\r\n\r\n", b"[]\n", hello + b'{"kind": "stop", "seconds": 0}\n'):
        with socket.create_connection(address, timeout=10) as stranger:
            stranger.sendall(message)
            assert b"verdict" not in stranger.makefile("rb").read()
    time.sleep(0.5)

    assert all(map(is_alive, running_pids(podctl)))


def test_following_logs_gives_each_line_once_and_as_plain_text(podctl):
    begin(r"""
for n in range(20):
    os.write(1, b"line "); time.sleep(0.1); print(n)
os.write(1, b"\x1b]0;title\x07 \xff [/b]")
""")
    expected = [*(f"[1] line {n}" for n in range(20)), "[1] \\x1b]0;title\\x07 \ufffd [/b]"]
    assert podctl("logs", "-f", "--workers", "1").splitlines() == expected
    assert podctl("logs", PYTHONIOENCODING="ascii").endswith("\\ufffd [/b]\n")


def test_removing_a_busy_pod_needs_consent_and_keeps_the_runs_history(podctl):
    begin(f"print('hello')\n{SLEEP}")
    running_pids(podctl)

    assert "--yes" in podctl.fails(2, "pod", "rm", "lab")
    podctl("pod", "rm", "lab", "--yes")

    assert_only_servers_run(podctl)
    assert podctl("logs", "job") == "[0] hello\n[1] hello\n[2] hello\n"
    assert podctl.metrics("job") == [{"step": 1, "loss": 2.5, "tokens_per_second": 10.0}]
    assert podctl("runs").splitlines()[1].split()[:4] == ["job", "lab", "stopped", "1/9"]
