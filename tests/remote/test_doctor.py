"""Each worker has a /dev, /sys and /tmp of its own here, so that nothing of this machine is ever fixed."""

import json
import subprocess
import sys

import pytest

from tests.support.cli import is_alive, provisioned, write

LOCK = "tmp/libtpu_lockfile"
HOLD = """
import fcntl, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
file = open(sys.argv[1], sys.argv[2])
if sys.argv[2] == "a":
    fcntl.lockf(file, fcntl.LOCK_EX)
print(flush=True)
time.sleep(600)
"""
V5E = {
    f"sys/bus/pci/devices/0000:00:04.0/{name}": value
    for name, value in {"vendor": "0x1ae0", "device": "0x0063"}.items()
}


@pytest.fixture
def machines(podctl, hosts, tmp_path):
    roots = [
        write(tmp_path / f"root-{n}", {"tmp/.keep": "", "etc/os-release": 'PRETTY_NAME="Ubuntu 22.04"'})
        for n in range(3)
    ]
    servers = [hosts.server(provisioned("pythons/3.8"), PODCTL_SYSTEM_ROOT=root) for root in roots]
    hosts.add_pod("lab", servers)
    podctl.variables["PODCTL_POD"] = "lab"
    return roots


@pytest.fixture
def hold():
    started = []

    def start(path, mode):
        started.append(
            subprocess.Popen(
                [sys.executable, "-c", HOLD, path, mode, "--token=hunter2"], stdout=subprocess.PIPE
            )
        )
        started[-1].stdout.readline()
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.communicate()


def faults(podctl, *options):
    result = podctl.attempt("doctor", "--json", *options)
    found = [each for each in json.loads(result.stdout) if each["level"] != "ok" and each["check"] != "disk"]
    assert result.code == any(each["level"] == "problem" for each in found), str(result)
    assert all(each["fix"] for each in found)
    return [(each["check"], each["workers"], each["message"]) for each in found]


def test_a_stale_lock_is_told_from_a_held_one_and_fix_ends_only_the_holder(podctl, machines, hold):
    assert faults(podctl) == []
    stale, held = (write(root, {LOCK: ""}) / LOCK for root in machines[:2])
    holder, onlookers = hold(held, "a"), [hold(path, "r") for path in (stale, held)]

    (first, second) = faults(podctl)

    assert first == ("tpu", [1], first[2])
    assert first[2].startswith(f"pid {holder} (python")
    assert second == ("tpu", [0], f"{stale} is stale: no process holds it.")
    assert podctl("doctor", "--fix", "--workers", "0").startswith("Removed the libtpu lock on worker 0.\n")
    assert (stale.exists(), held.exists(), is_alive(holder)) == (False, True, True)

    said = podctl("doctor", "--fix")

    assert said.index(f"worker 1: pid {holder} ") < said.index(f"Ended pid {holder} on worker 1.")
    assert "hunter2" not in said
    assert (held.exists(), is_alive(holder), all(map(is_alive, onlookers))) == (False, False, True)


def test_whoever_has_a_tpu_open_holds_it_but_a_live_run_is_left_alone(podctl, machines, hold):
    for root in machines:
        write(
            root,
            {
                **V5E,
                "dev/vfio/0": "",
                "dev/vfio/vfio": "",
                "sys/kernel/mm/transparent_hugepage/enabled": "[always]",
            },
        )
    write(machines[2], {"sys/kernel/mm/transparent_hugepage/enabled": "always [madvise]"})
    stray, unrelated = hold(machines[0] / "dev/vfio/0", "r"), hold(machines[0] / "dev/vfio/vfio", "r")
    step = '{"event": "step", "step": 1}'
    line = f"exec 3< $PODCTL_SYSTEM_ROOT/dev/vfio/0; echo '{step}' > $PODCTL_EVENTS; /bin/sleep 600"
    podctl("launch", "--name", "job", "--detach", "--", line)
    podctl.wait_for_status("job", lambda status: all(worker["step"] for worker in status["workers"]))

    said = podctl("doctor", "--fix")

    assert "workers 0-2: in use by the run job" in said
    assert "worker 2: transparent huge pages are off" in said
    assert (is_alive(stray), is_alive(unrelated), podctl.status("job")["state"]) == (False, True, "running")


def test_odd_versions_a_wrong_clock_and_workers_that_cannot_be_reached_stand_out(
    podctl, hosts, machines, tmp_path
):
    write(machines[1], {"etc/os-release": 'PRETTY_NAME="Ubuntu 20.04"'})
    write(
        hosts.servers[2].home,
        {".local/lib/python3.8/site-packages/jax-0.4.1.dist-info/METADATA": "Name: jax\nVersion: 0.4.1"},
    )
    # This worker's Python runs the same program with a clock that is ahead.
    python = hosts.servers[1].folder / "bin/python3"
    python.unlink()
    fast = "import time; real = time.time; time.time = lambda: real() + 90.2"
    python.write_text(f'#!/bin/sh\nexec {provisioned("pythons/3.8")} -I -c "{fast}; $6"\n')
    python.chmod(0o755)
    down = hosts.server(None)
    down.stop()
    hosts.add_pod("odd", hosts.servers)

    assert faults(podctl, "--pod", "odd") == [
        ("login", [3], "cannot connect: Connection refused."),
        ("clock", [1], "90 s ahead of this machine's clock."),
        ("versions", [2], "jax is 0.4.1, and missing on workers 0-1."),
        ("versions", [1], "system is Ubuntu 20.04, and Ubuntu 22.04 on workers 0,2."),
    ]


def test_workers_that_cannot_reach_each_other_and_a_full_disk_are_problems(podctl, hosts, machines):
    # As behind a firewall, or on a disk that is nearly full.
    python = hosts.servers[2].folder / "bin/python3"
    python.unlink()
    python.write_text(
        f'#!/bin/sh\nexec {provisioned("pythons/3.8")} -I -c "import shutil, socket, types\n'
        "def blocked(*_): raise socket.timeout\n"
        "socket.create_connection = blocked\n"
        "shutil.disk_usage = lambda _: types.SimpleNamespace(free=2**29)\n"
        '$6"\n'
    )
    python.chmod(0o755)
    hosts.add_pod("tpus", hosts.servers, "--accelerator", "v4-24")

    result = podctl.attempt("doctor", "--pod", "tpus")

    assert result.code == 1
    for expected in (
        "problem disk     worker 2: only 0.5 GiB is free",
        "problem network  worker 2: cannot reach worker 0 at 127.0.0.1: no answer.",
        "problem tpu      workers 0-2: there is no TPU on its PCI bus.",
    ):
        assert expected in result.stdout


def test_fix_never_guesses_the_pod(podctl, machines):
    del podctl.variables["PODCTL_POD"]
    podctl("exec", "--pod", "lab", "true")
    assert "No pod was named" in podctl.fails(2, "doctor", "--fix")
