"""Runs on servers that pass for TPU VMs, with programs that treat the lock file as libtpu does."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from podctl.remote.doctor.findings import stale_lock_findings
from tests.support.cli import ROOT, is_alive, provisioned, wait_for, write
from tests.support.openssh import ONE_V5E_CHIP
from tests.support.web import WebServer

LOCK = "tmp/libtpu_lockfile"
TAKE_LOCK = """
import os, sys, time
lock = os.open(os.environ["PODCTL_SYSTEM_ROOT"] + "/tmp/libtpu_lockfile", os.O_CREAT | os.O_RDWR, 0o600)
os.lockf(lock, os.F_TLOCK, 0)
print("locked", flush=True)
"""
# JAX asks for metadata, here of the test's own server, only where it finds chips and libtpu.
BARE = """
import jax, os
from jax._src.clusters import cloud_tpu_cluster
assert os.environ["GCE_METADATA_IP"].startswith("127.0.0.1:")
os.environ.pop("TPU_SKIP_MDS_QUERY", None)
cloud_tpu_cluster.running_in_cloud_tpu_vm = True
jax.distributed.initialize(initialization_timeout=40)
print("process", jax.process_index(), "of", jax.process_count(), "=", os.environ["PODCTL_PROCESS_ID"])
"""


class Metadata(WebServer):
    """The attributes that JAX's `GceTpuCluster` reads."""

    def __init__(self, number):
        super().__init__()
        self._values = {
            "agent-worker-number": str(number),
            "worker-network-endpoints": "unknown:unknown:127.0.0.2,unknown:unknown:127.0.0.3",
            "tpu-env": "ACCELERATOR_TYPE: 'v5litepod-16'\n",
        }

    def answer(self, request):
        return 200, {}, self._values[request.path.rpartition("/")[2]].encode()


@pytest.fixture
def vm(podctl, hosts, tmp_path):
    root = write(tmp_path / "root", {**ONE_V5E_CHIP, "tmp/.keep": "", "dev/vfio/0": ""})
    hosts.add_pod("lab", [hosts.server(provisioned("pythons/3.8"), PODCTL_SYSTEM_ROOT=root)])
    podctl.variables["PODCTL_POD"] = "lab"
    return root


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_a_program_that_skips_its_exit_handlers_leaves_no_lock(podctl, vm, ending):
    result = podctl.attempt("launch", "--", "python3", "-c", TAKE_LOCK + ending)
    assert "[0] locked" in result.stdout
    assert not (vm / LOCK).exists()


@pytest.mark.parametrize("ending", ["stop", "killed runner"])
def test_a_run_that_is_ended_from_outside_leaves_no_lock(podctl, vm, ending):
    podctl("launch", "--name", "job", "--detach", "--", "python3", "-c", TAKE_LOCK + "time.sleep(600)")
    (worker,) = podctl.wait_for_status("job", lambda status: status["workers"][0]["pid"])["workers"]
    wait_for((vm / LOCK).exists)

    if ending == "stop":
        podctl("stop", "job", "--force")
        assert not (vm / LOCK).exists()
    else:
        psutil.Process(worker["pid"]).parent().send_signal(signal.SIGKILL)
        wait_for(lambda: not (vm / LOCK).exists())
    assert not is_alive(worker["pid"])


def test_the_trainer_by_hand_removes_the_lock_only_if_it_has_it(vm):
    def end_after(code):
        line = f"{code}\nfrom trainer.runtime.hardware import remove_own_lock; remove_own_lock()"
        variables = os.environ | {"PODCTL_SYSTEM_ROOT": str(vm)}
        subprocess.run([sys.executable, "-c", line], cwd=ROOT, env=variables, check=True)
        return (vm / LOCK).exists()

    assert end_after(TAKE_LOCK.replace("os.lockf", "# os.lockf"))
    assert not end_after(TAKE_LOCK)


def test_launch_names_whoever_holds_the_tpu_and_leaves_their_lock(podctl, vm, recipe):
    (vm / "notebook.py").write_text(TAKE_LOCK + "time.sleep(600)")
    variables = os.environ | {"PODCTL_SYSTEM_ROOT": str(vm)}
    command = [sys.executable, "notebook.py"]
    with subprocess.Popen(command, cwd=vm, env=variables, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        try:
            refusals = [podctl.fails(1, "launch", recipe), podctl.fails(1, "bench")]
            warned = podctl("launch", "--", "true")
        finally:
            holder.kill()

    for said in (*refusals, warned):
        assert f"worker 0: pid {holder.pid} (python notebook.py, of " in said
        assert "podctl doctor --pod lab --fix" in said
    assert (vm / LOCK).exists()
    assert [run["state"] for run in podctl.json("runs", "--json")] == ["succeeded"]


def test_a_colleagues_stale_lock_takes_sudo():
    facts = {3: {"holders": [], "lock": {"path": f"/{LOCK}", "is_ours": False}}}
    (finding,) = stale_lock_findings("lab", facts)
    assert finding.fix == f"Remove it: podctl exec --pod lab --workers 3 -- 'sudo rm /{LOCK}'"


def test_locked_memory_is_raised_and_checked_and_each_attempt_has_its_own_logs(podctl, hosts, vm):
    psutil.Process(hosts.servers[0].process.pid).rlimit(resource.RLIMIT_MEMLOCK, (16 << 10, 64 << 10))
    line = 'ulimit -l; [ -d "$TPU_LOG_DIR" ] && echo "${TPU_LOG_DIR#*/attempt-}" "$LIBTPU_INIT_ARGS"'
    line += '; [ "$AGAIN" ]'

    first = podctl.attempt("launch", "--name", "job", "--", line, LIBTPU_INIT_ARGS="--xla_a=1 --xla_b").stdout
    second = podctl("resume", "job", "--env", "AGAIN=1")

    assert "[0] 64\n[0] 1/worker-0/tpu_logs --xla_a=1 --xla_b\n" in podctl("logs", "job")
    assert "[0] 2/worker-0/tpu_logs --xla_a=1 --xla_b\n" in second
    for said in (first, podctl.attempt("doctor").stdout):
        assert "a process may lock only 64 KiB of memory" in said
        assert "memlock unlimited" in said


def test_a_failure_to_pin_memory_is_not_blamed_on_another_process():
    code = """
import resource
from trainer.runtime import hardware
resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 64 << 10))
hardware.allow_locked_memory()
print(hardware.hint_for("TPU initialization failed: Couldn't mmap: Resource temporarily unavailable"))
"""
    assert "may lock 64 KiB" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


@pytest.mark.slow
def test_a_bare_initialize_works_on_a_host_list_in_any_order(podctl, hosts, tmp_path):
    with Metadata(1) as first, Metadata(0) as second:
        servers = []
        for number, metadata in ((1, first), (0, second)):
            files = {**ONE_V5E_CHIP, "proc/sys/kernel/hostname": f"t1v-n-0a1b2c3d-w-{number}\n"}
            variables = {
                "PODCTL_SYSTEM_ROOT": write(tmp_path / f"root-{number}", files),
                "OWN_ADDRESS": f"127.0.0.{2 + number}",
                "GCE_METADATA_IP": metadata.url.removeprefix("http://"),
            }
            servers.append(hosts.server(sys.executable, addresses=[f"127.0.0.{2 + number}"], **variables))
        hosts.add_pod("lab", servers)
        # As on two machines, only process 0's own address leads to its service.
        line = 'JAX_COORDINATOR_BIND_ADDRESS=$OWN_ADDRESS:${PODCTL_COORDINATOR##*:} exec "$0" -c "$1"'

        said = podctl(
            "launch", "--pod", "lab", "--platform", "cpu", "--", "/bin/sh", "-c", line, sys.executable, BARE
        )

    assert "[0] process 1 of 2 = 1" in said
    assert "[1] process 0 of 2 = 0" in said


@pytest.mark.slow
def test_generate_uses_the_cpus_while_a_run_has_the_tpu(podctl, hosts, tmp_path):
    from tests.support.checkpoints import save_random_model

    root = write(tmp_path / "root", {**ONE_V5E_CHIP, "tmp/.keep": "", "dev/vfio/0": ""})
    server = hosts.server(
        Path(sys.executable).resolve(), PODCTL_SYSTEM_ROOT=root, PODCTL_CACHE=podctl.home / "cache"
    )
    server.add_system_programs()
    hosts.add_pod("lab", [server])
    command = ["generate", save_random_model(podctl.folder / "model"), "a", "--max-tokens", 3, "--pod", "lab"]
    podctl("launch", "--pod", "lab", "--name", "job", "--detach", "--", "sleep 600")

    result = podctl.attempt(*command)

    assert (result.code, "So the workers' CPUs do this" in result.stderr) == (0, True), result
    assert "lab is busy: the run 'job'" in podctl.fails(1, *command, "--platform", "tpu")
