import dataclasses
import os
import socket
import subprocess
import sys
from pathlib import Path

import paramiko
import psutil
import pytest

from podctl.pods.reference import PodRef
from podctl.pods.registry import find_pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.ssh.connection import connect
from podctl.remote.transfer.bundle import Bundle, send_bundle
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.system.machine import find_tpus
from tests.support.cli import processes_under, provisioned
from tests.support.openssh import make_key
from trainer.spec.errors import WorkError


@pytest.fixture
def server(hosts):
    return hosts.server(provisioned("pythons/3.8"))


def describe(pod):
    with Fleet(find_pod(PodRef(pod)).workers()) as fleet:
        return fleet.call(calls.describe, python_versions=["3.8"])


def test_a_host_key_is_pinned_at_first_contact_and_the_hint_unpins_it(hosts, server):
    hosts.add_pod("lab", [server])
    describe("lab").require_all()
    server.stop()
    make_key(server.host_key)
    server.start()

    with pytest.raises(WorkError, match=r"worker 0 .* host key has changed") as caught:
        describe("lab").require_all()

    subprocess.run(caught.value.hint.partition(": ")[2], shell=True, check=True, capture_output=True)
    describe("lab").require_all()


def test_first_contact_respects_the_users_own_known_hosts(hosts, server, tmp_path):
    other = make_key(tmp_path / "other").with_suffix(".pub").read_text()
    (tmp_path / "known").write_text(f"[127.0.0.1]:{server.port} {other}")
    hosts.ssh_config.write_text(f"UserKnownHostsFile {tmp_path}/known\n")
    hosts.add_pod("lab", [server])
    assert "host key has changed" in describe("lab").describe_errors()


def test_each_worker_keeps_its_own_outcome(hosts, server):
    down, pythonless = hosts.server(sys.executable), hosts.server(None)
    down.stop()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts.add_pod("lab", [server, down, pythonless, f"127.0.0.1:{mute.getsockname()[1]}"])
        outcomes = describe("lab")

    assert list(outcomes.values[0]["pythons"]) == ["3.8"]
    assert "Connection refused" in outcomes.errors[1].message
    assert "python3: " in outcomes.errors[2].message
    assert "no SSH banner" in outcomes.errors[3].message


def test_a_wrong_key_is_a_failed_login(hosts, server):
    hosts.key = make_key(server.folder / "stranger")
    hosts.add_pod("lab", [server])
    assert "the login failed (tried " in describe("lab").describe_errors()


def test_a_login_script_may_print(hosts, server):
    (server.folder / "bin" / "python3").unlink()
    (server.folder / "bin" / "python3").write_text(
        f"#!/bin/sh\nprintf 'Hi\\n{{\\377'\nexec {sys.executable} \"$@\"\n"
    )
    (server.folder / "bin" / "python3").chmod(0o755)
    hosts.add_pod("lab", [server])
    assert describe("lab").require_all()[0]["free_bytes"] > 0


def test_a_worker_behind_a_jump_host_is_reached_through_it(hosts, server):
    gate = hosts.server(None)
    hosts.ssh_config.write_text(
        f"Host inner\n HostName 127.0.0.1\n Port {server.port}\n ProxyJump {gate.host}\n"
        f"Host *\n IdentityFile {hosts.key}\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n"
    )
    hosts.add_pod("lab", ["inner"])

    describe("lab").require_all()
    gate.stop()
    assert "Connection refused" in describe("lab").describe_errors()


def test_a_local_pod_is_loopback_and_key_only_and_rm_ends_it(podctl, tmp_path):
    workers = find_pod(PodRef("local:3")).workers()
    (server,) = processes_under(tmp_path)
    listening = [held.laddr for held in server.net_connections() if held.status == psutil.CONN_LISTEN]
    assert sorted(listening) == sorted(("127.0.0.1", worker.port) for worker in workers)

    homes = set()
    for worker in workers:
        with connect(worker) as connection:
            homes.add(connection.run("echo $HOME", hide=True, in_stream=False).stdout)
    assert len(homes) == 3
    with paramiko.Transport(("127.0.0.1", workers[0].port)) as transport:
        transport.start_client()
        with pytest.raises(paramiko.BadAuthenticationType) as caught:
            transport.auth_none(workers[0].user)
    assert caught.value.allowed_types == ["publickey"]
    with pytest.raises(WorkError, match="login failed"):
        connect(dataclasses.replace(workers[0], identity_files=(make_key(tmp_path / "stranger"),)))

    podctl("pod", "rm", "local:3")
    podctl.assert_nothing_runs()


def test_a_bundle_arrives_whole_and_only_changes_are_sent_again(hosts, server, tmp_path):
    contents = {
        "empty": b"",
        "one message": os.urandom(1 << 20),
        "a/$big": os.urandom(3_000_000),
        "b": b"1",
        "c": b"1",
    }
    files = {name: tmp_path / f"file-{index}" for index, name in enumerate(contents)}
    hosts.add_pod("lab", [server])

    def send():
        for name, path in files.items():
            path.write_bytes(contents[name])
        with Fleet(find_pod(PodRef("lab")).workers()) as fleet:
            delivery = fleet.each(lambda agent: send_bundle(agent, Bundle.of(files), print)).require_all()[0]
        assert {name: Path(delivery.folder, name).read_bytes() for name in contents} == contents
        return delivery.files_sent

    assert [send(), send()] == [4, 0]
    contents["b"] = b"2"
    assert send() == 1


@pytest.mark.parametrize(
    ("device", "subsystem", "functions", "family"),
    [
        ("0x0027", "0x004e", 1, "v2"),
        ("0x0027", "0x004f", 1, "v3"),
        ("0x005e", "0x0", 1, "v4"),
        ("0x0076", "0x0", 2, "tpu7x"),
    ],
)
def test_tpu_chips_are_counted_from_the_pci_bus(tmp_path, device, subsystem, functions, family):
    chips = {f"0000:00:0{slot}.{function}": device for slot in range(4) for function in range(functions)}
    for name, number in {**chips, "0000:00:09.0": "0x0042"}.items():  # The last is Google's network card.
        (tmp_path / "pci" / name).mkdir(parents=True)
        for file, text in {"vendor": "0x1ae0", "device": number, "subsystem_device": subsystem}.items():
            (tmp_path / "pci" / name / file).write_text(text + "\n")

    assert find_tpus(tmp_path / "pci") == (family, 4)
