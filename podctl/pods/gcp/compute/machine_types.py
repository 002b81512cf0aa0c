"""Between accelerators and Compute Engine's machine types, images and disks."""

import re
from typing import NamedTuple

from podctl.pods.gcp.compute.schema import InstanceProperties, last_part
from trainer.spec.accelerators import FAMILIES

_IMAGES = "projects/ubuntu-os-accelerator-images/global/images/family"
_OLDER_IMAGE = f"{_IMAGES}/ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
_TPU_MACHINE = re.compile(r"((?:ct|tpu)\d\w*-\w+)-(\d+)t(-tpu)?")
_OF_GKE = "goog-gke-node"


class Series(NamedTuple):
    name: str  # A machine type adds its number of chips.
    image: str
    disk_type: str


SERIES = {
    "v5p": Series("ct5p-hightpu", _OLDER_IMAGE, "pd-balanced"),
    "v6e": Series("ct6e-standard", _OLDER_IMAGE, "hyperdisk-balanced"),
    "tpu7x": Series("tpu7x-standard", f"{_IMAGES}/ubuntu-accel-2404-amd64-tpu-tpu7x", "hyperdisk-balanced"),
}


def chips_of(machine_type: str) -> int:
    """0 for one that is no TPU."""
    match = _TPU_MACHINE.fullmatch(last_part(machine_type))
    return int(match[2]) if match else 0


def is_pod_material(properties: InstanceProperties) -> bool:
    """Other VMs are never found, and so never deleted. GKE's nodes are GKE's to manage."""
    return chips_of(properties.machine_type) > 0 and _OF_GKE not in properties.labels


def accelerator_of(machine_type: str, hosts: int) -> str | None:
    """None for a generation that is newer than the table."""
    for family, series in SERIES.items():
        if hosts and last_part(machine_type).startswith(f"{series.name}-"):
            return f"{family}-{chips_of(machine_type) * hosts * FAMILIES[family].units_per_chip}"
    return None
