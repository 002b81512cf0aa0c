import contextlib

import psutil
import pytest

from podctl.deploy.hardware import Hardware
from podctl.operations.bench import combine_measurements
from tests.support.cli import processes_under, wait_for
from trainer.spec.accelerators import parse_accelerator


@pytest.mark.slow
@pytest.mark.long
def test_a_local_pod_is_measured(podctl):
    found = podctl.json("bench", "--pod", "local", "--json")

    assert (found["devices"], found["mfu"]) == (2, None)
    assert found["collective_bytes_per_second"].keys() == {"all-gather", "all-reduce", "all-to-all"}
    assert min(found["step_flops"], *found["collective_bytes_per_second"].values()) > 0
    for worker in found["workers"]:
        assert worker["kernel_errors"].keys() == {"attention", "grouped_matmul"}
        assert 0 < max(worker["kernel_errors"].values()) < 1e-4
    podctl.assert_nothing_runs()


@pytest.mark.slow
def test_it_has_the_pod_to_itself_and_a_worker_that_dies_is_named_and_ends_the_rest(podctl):
    def victims():
        with contextlib.suppress(
            psutil.NoSuchProcess
        ):  # The deployment's short processes end while they are read.
            everyone = (
                each for each in processes_under(podctl.folder) if "trainer.operations" in each.cmdline()
            )
            return [each for each in everyone if each.environ().get("PODCTL_PROCESS_ID") == "1"]

    process = podctl.spawn("bench", "--pod", "local")
    (victim,) = wait_for(victims, seconds=240)
    assert "is busy" in podctl.fails(1, "launch", "--pod", "local", "--", "true")
    victim.kill()

    assert "error: worker 1: " in process.communicate()[1]
    assert process.returncode == 1
    podctl.assert_nothing_runs()


def test_a_slow_worker_is_named_and_mfu_is_against_one_devices_peak():
    usual = {
        "device_kind": "TPU v4",
        "precision": "bfloat16",
        "kernel_sizes": "released",
        "collective_bytes_per_second": {},
    }
    usual |= {"kernel_errors": {"attention": 0.004}, "kernels_agree": True, "matmul_flops": 250e12}
    usual |= {"step_flops": 137.5e12, "pod_step_flops": 110e12}
    odd = {1: {"matmul_flops": 150e12}, 2: {"kernel_errors": {"attention": float("nan")}}}
    hardware = Hardware("tpu", 16, parse_accelerator("v4-32"))

    found = combine_measurements("pod", hardware, {index: usual | odd.get(index, {}) for index in range(4)})

    assert found.slow_workers == [1]
    assert (found.mfu, found.workers[0].mfu) == pytest.approx((0.4, 0.5))
    assert found.workers[2].kernel_errors == {"attention": None}
