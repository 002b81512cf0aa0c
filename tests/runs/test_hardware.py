import pytest

from podctl.deploy.hardware import choose_hardware
from podctl.pods.hosts import HostListPod, HostListSettings
from trainer.spec.errors import WorkError


def choose(workers, accelerator=None, platform=None, slices=1):
    kind = type("Sliced", (HostListPod,), {"slices": slices})
    pod = kind("lab", HostListSettings(hosts=["a"], accelerator=accelerator))
    keys = ("tpu_family", "tpu_chips", "gpus")
    return choose_hardware(
        pod, {n: dict(zip(keys, w, strict=True)) for n, w in enumerate(workers)}, platform, 1
    )


@pytest.mark.parametrize(
    ("workers", "platform", "devices", "sections"),
    [
        ([("v3", 4, 0)] * 16, None, 128, ["tpu", "v3", "v3-128"]),
        ([("v4", 4, 0)] * 8, None, 32, ["tpu", "v4", "v4-64"]),
        ([("v6e", 4, 0)] * 4, None, 16, ["tpu", "v6e", "v6e-16"]),
        ([("v3", 4, 0)] * 16, "cpu", 16, ["cpu"]),
        ([(None, 0, 8)] * 2, None, 16, ["gpu"]),
    ],
)
def test_the_workers_chips_name_the_pod(workers, platform, devices, sections):
    hardware = choose(workers, platform=platform)
    assert (hardware.devices, hardware.section_names) == (devices, sections)


def test_several_slices_take_the_sections_of_one():
    hardware = choose([("v4", 4, 0)] * 4, "v4-16", slices=2)
    assert (str(hardware), hardware.section_names[-1]) == ("16 v4-16 devices in 2 slices", "v4-16")


@pytest.mark.parametrize(
    ("workers", "accelerator", "expected"),
    [
        ([("v3", 4, 0)] * 4, "v3-128", "should be a v3-128, but its workers make a v3-32"),
        ([("v3", 4, 0), (None, 0, 0)], None, "there is none on worker 1"),
        ([("v3", 4, 0), ("v4", 4, 0)], None, "4 x v3 on worker 0; 4 x v4 on worker 1"),
    ],
)
def test_a_pod_that_is_not_what_it_should_be_is_refused(workers, accelerator, expected):
    with pytest.raises(WorkError, match=expected):
        choose(workers, accelerator)
