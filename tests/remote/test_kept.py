"""Connections that outlive a command. `test_exec.py` goes through them too."""

import json
import os
import shutil
import signal
import stat

import pytest

from tests.support.cli import is_alive, wait_for, write
from tests.support.relay import Relay


def test_a_second_command_needs_no_login_unless_asked_to(podctl, lab):
    podctl("exec", "--", "true", HF_TOKEN="secret")
    podctl("exec", "--workers", "1", "--", "true")

    assert [server.logins for server in lab] == [1, 1]
    (keeper,) = podctl.keepers()
    assert "secret" not in str(keeper.environ())
    folder = os.stat(os.path.dirname(max(link.laddr for link in keeper.net_connections("unix"))))
    assert (stat.S_IMODE(folder.st_mode), folder.st_uid) == (0o700, os.getuid())

    podctl("exec", "--", "true", PODCTL_KEEP_SECONDS="0")
    podctl("exec", "--fresh", "--", "true")

    assert [server.logins for server in lab] == [3, 3]
    wait_for(lambda: not is_alive(keeper.pid))
    assert "PODCTL_KEEP_SECONDS is 'nan'" in podctl.fails(2, "exec", "--", "true", PODCTL_KEEP_SECONDS="nan")


def test_the_keeper_ends_when_idle_or_with_its_pod_but_not_during_a_command(podctl, lab):
    assert podctl("exec", "--workers", "0", "--", "sleep 2; echo on", PODCTL_KEEP_SECONDS="0.1") == "[0] on\n"
    wait_for(lambda: not podctl.keepers(), seconds=20)

    podctl("exec", "--", "true")
    assert podctl.keepers()
    podctl("pod", "rm", "lab")
    wait_for(lambda: not podctl.keepers(), seconds=20)


def test_a_keeper_that_was_started_early_and_is_not_needed_ends_with_the_command(podctl, lab):
    podctl.fails(2, "exec", "--no-such-option")
    assert not podctl.keepers()

    process = podctl.spawn("exec", "--pod", "local:1", "--", "sleep 600")
    (spare,) = wait_for(podctl.keepers)
    process.kill()
    wait_for(lambda: not is_alive(spare.pid))


def test_a_command_runs_once_whatever_has_become_of_the_keeper_or_its_links(podctl, hosts, lab):
    with Relay(lab[0].port) as relay:
        hosts.add_pod("far", [relay.host, lab[1]])
        faults = [
            lambda: None,
            lambda: (relay.cut(), lab[1].stop(), lab[1].start()),
            lambda: podctl.keepers()[0].kill(),
            lambda: podctl.keepers()[0].send_signal(signal.SIGSTOP),
        ]
        for fault in faults:
            fault()
            podctl("exec", "--pod", "far", "--", "echo x >> f")

    assert [(server.home / "f").read_text() for server in lab] == ["x\n" * len(faults)] * 2


def test_a_keeper_that_dies_mid_command_leaves_the_outcome_unknown(podctl, lab):
    process = podctl.spawn("exec", "--json", "--workers", "0", "--", "echo x >> f; sleep 600")
    wait_for((lab[0].home / "f").exists)
    podctl.keepers()[0].kill()

    (lost,) = json.loads(process.communicate()[0])
    assert (lost["exit_code"], (lab[0].home / "f").read_text()) == (None, "x\n")
    assert "outcome is unknown" in lost["error"]


@pytest.mark.parametrize("way", ["Include {file}", 'Match exec "grep -q . {file}"\n Port {port}'])
def test_a_host_that_the_configuration_has_moved_is_reached_at_its_new_place(podctl, hosts, lab, way):
    file = podctl.folder / "more"
    file.touch()
    moved = way.format(file=file, port=lab[1].port).replace("Match", "Match originalhost b")
    hosts.ssh_config.write_text(
        f"{moved}\nHost *\n HostName 127.0.0.1\n Port {lab[0].port}\n UserKnownHostsFile /dev/null\n"
    )
    hosts.add_pod("named", ["a", "b"])

    def home_of_b():
        return podctl.json("exec", "--pod", "named", "--json", "--", "echo $HOME")[1]["stdout"].strip()

    assert home_of_b() == home_of_b() == str(lab[0].home)
    file.write_text(f"Host b\n Port {lab[1].port}\n")
    assert home_of_b() == str(lab[1].home)


def test_status_keeps_its_agents_and_finds_new_ones_after_a_restart(podctl, lab):
    podctl("launch", "--name", "job", "--detach", "--", "sleep", "600")
    podctl.status("job")
    before = [server.logins for server in lab]

    podctl.status("job")
    assert [server.logins for server in lab] == before

    lab[1].stop()
    lab[1].start()
    assert "unreachable" not in {worker["state"] for worker in podctl.status("job")["workers"]}


def test_copies_need_no_second_login_and_arrive_whatever_has_become_of_the_kept_agents(podctl, lab, tmp_path):
    def copy_both_ways(text):
        podctl("push", write(tmp_path / "src", {"f": text}), "there")
        podctl("pull", "there/f", tmp_path / "back")
        assert [(tmp_path / f"back/worker-{index}/f").read_text() for index in (0, 1)] == [text] * 2

    copy_both_ways("first")
    copy_both_ways("second")
    assert [server.logins for server in lab] == [1, 1]

    faults = [
        lambda: (lab[1].stop(), lab[1].start()),
        lambda: shutil.rmtree(lab[0].home / ".podctl"),
        lambda: podctl.keepers()[0].kill(),
        lambda: podctl.keepers()[0].send_signal(signal.SIGSTOP),
    ]
    for number, fault in enumerate(faults):
        fault()
        copy_both_ways("x" * number)


def test_a_push_that_is_killed_leaves_no_half_written_file_with_a_kept_agent(podctl, lab, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(1 << 29)
    process = podctl.spawn("push", tmp_path / "large", "there/", "--workers", "0")
    wait_for(lambda: list(lab[0].home.glob("there/*")), pause=0.01)

    process.kill()
    process.communicate()

    wait_for(lambda: not list(lab[0].home.glob("there/*")), seconds=20)
    assert podctl.keepers()
