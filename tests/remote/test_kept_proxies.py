"""Connections that are kept through a real jump host. `cloud/test_finding.py` has IAP."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.cli import is_alive, wait_for
from tests.support.openssh import make_key

JUMP, COMMAND = "ProxyJump gate", "ProxyCommand ssh -F {config} -W %h:%p gate"


@pytest.fixture
def gate(hosts):
    return hosts.server(None)


@pytest.fixture
def route(hosts, lab):
    """Sends the workers, and not the jump host, this way."""

    def write(way, gate, key=None):
        hosts.ssh_config.write_text(
            f"Host gate\n HostName 127.0.0.1\n Port {gate.port}\n IdentityFile {key or hosts.key}\n"
            f"Host 127.0.0.1\n {way.format(config=hosts.ssh_config)}\n"
            "Host *\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n"
        )

    return write


def proxies(podctl):
    """With the connection to the jump host that they share."""
    return [
        process
        for process in psutil.process_iter(["environ", "cmdline", "status"])
        if (process.info["environ"] or {}).get("PODCTL_HOME") == str(podctl.home)
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


@pytest.mark.parametrize("way", [JUMP, COMMAND], ids=["jump", "command"])
def test_they_are_kept_until_a_proxy_dies_or_the_configuration_changes(podctl, hosts, lab, gate, route, way):
    def logins_after_a_command(*options):
        podctl("exec", *options, "--", "echo x >> f", HF_TOKEN="secret")
        return [server.logins for server in lab]

    route(way, gate)
    assert logins_after_a_command() == logins_after_a_command() == [1, 1]
    assert gate.logins == (1 if way == JUMP else 2)
    assert "secret" not in str(podctl.keepers()[0].environ())

    for process in proxies(podctl):
        process.kill()
    assert logins_after_a_command() == [2, 2]

    route(way, other := hosts.server(None))
    assert logins_after_a_command() == [3, 3]
    assert (before := other.logins)
    assert logins_after_a_command("--fresh") == [4, 4]
    assert other.logins == 2 * before
    assert [(server.home / "f").read_text() for server in lab] == ["x\n" * 5] * 2


def test_agents_are_kept_through_a_jump_host_too(podctl, lab, gate, route, tmp_path):
    route(JUMP, gate)
    for text in ("first", "second"):
        (tmp_path / "f").write_text(text)
        podctl("push", "f", "f")

    assert [(server.logins, (server.home / "f").read_text()) for server in lab] == [(1, "second")] * 2


def test_a_proxy_has_the_commands_variables_and_folder_and_ends_with_an_idle_keeper(podctl, gate, route):
    # This one would outlive its input.
    (podctl.folder / "proxy").write_text('ssh -F "$CONFIG" -W "$1" gate; exec sleep 600\n')
    route("ProxyCommand sh proxy %h:%p", gate)
    config = str(podctl.folder / "hosts/ssh_config")

    podctl("exec", "--", "true", CONFIG=config, PODCTL_KEEP_SECONDS="2")

    assert len(proxies(podctl)) == 4
    wait_for(lambda: not proxies(podctl) and not podctl.keepers(), seconds=20)


def test_a_jump_host_asks_once_on_the_terminal_which_may_then_be_closed(podctl, hosts, lab, gate, route):
    locked = make_key(podctl.folder / "locked")
    subprocess.run(
        ["ssh-keygen", "-qp", "-a1", "-N", "sesame", "-f", locked], check=True, capture_output=True
    )
    with hosts.key.with_suffix(".pub").open("a") as authorized:
        authorized.write(locked.with_suffix(".pub").read_text())
    route(COMMAND, gate, locked)
    ours, theirs = os.openpty()
    on_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", on_terminal, *podctl.command, "exec", "-n", "--workers", "0", "true"]

    with subprocess.Popen(command, stdin=theirs, env=podctl.variables) as process:
        shown = b""
        while b"Enter passphrase" not in shown:
            shown += os.read(ours, 1000)
        os.write(ours, b"sesame\n")
    os.close(theirs)
    os.close(ours)
    (proxy,) = proxies(podctl)
    for how in (signal.SIGHUP, signal.SIGINT, signal.SIGTSTP):
        proxy.send_signal(how)

    assert process.returncode == 0
    assert podctl("exec", "--workers", "0", "--", "echo", "in") == "[0] in\n"
    assert (gate.logins, lab[0].logins) == (1, 1)
    assert "Permission denied" in podctl.fails(1, "exec", "--workers", "1", "--", "true")


def test_ctrl_c_ends_a_command_through_the_proxy_that_it_has_started(podctl, lab, gate, route):
    route(COMMAND, gate)
    process = podctl.spawn("exec", "--workers", "0", "--", "echo $$; sleep 600")
    shell = int(process.stdout.readline().split()[1])

    os.killpg(process.pid, signal.SIGINT)

    assert "may still be running" not in process.communicate()[1]
    assert (process.returncode, is_alive(shell)) == (130, False)
