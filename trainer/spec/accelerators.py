"""The TPU generations: their names, topologies, memory and speed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from trainer.spec.errors import RequestError

PLATFORMS = ("cpu", "gpu", "tpu")
_CHIPS_PER_WORKER = 4


@dataclass(frozen=True)
class TpuFamily:
    name: str
    units_per_chip: int  # The number in an accelerator's name counts cores in some families, chips in others.
    devices_per_chip: int
    hbm_gib_per_device: int
    usable_hbm_mib: int  # the part of a device's HBM that the compiler lets a program use
    vmem_mib: int  # per core
    teraflops_per_chip: int  # the peak, in bfloat16
    hbm_gb_per_second: int  # per chip
    link_gb_per_second: int  # what a chip can send over all of its links
    runtime_version: str | None  # None if the Cloud TPU API does not offer the family
    topologies: Mapping[int, str] = field(compare=False)  # by the number of chips
    # A 2D slice wraps round only along a side that is as long as its pod's. This is None for a 3D family,
    # whose slices wrap round in every dimension if they consist of whole cubes, and otherwise in none.
    pod_side: int | None = None
    max_chips_on_one_host: int = _CHIPS_PER_WORKER

    @property
    def cores_per_device(self) -> int:
        return self.units_per_chip // self.devices_per_chip

    @property
    def link_bytes_per_second(self) -> float:
        """What one link carries in one direction."""
        return 1e9 * self.link_gb_per_second / (4 if self.pod_side else 6)

    @property
    def ridge(self) -> float:
        """The roofline's ridge point: the FLOPs per HBM byte at which compute and transfer take as long."""
        return 1000 * self.teraflops_per_chip / self.hbm_gb_per_second


def _by_chips(topologies: str) -> dict[int, str]:
    return {math.prod(map(int, topology.split("x"))): topology for topology in topologies.split()}


_V2_GRIDS = _by_chips("2x2 4x4 8x8 8x16 16x16")
_V3_GRIDS = _by_chips("2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32")
_LITE_GRIDS = _by_chips("1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16")
_CUBES = _by_chips("2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16")

FAMILIES = {
    family.name: family
    for family in (
        TpuFamily("v2", 2, 2, 8, 7662, 16, 46, 700, 248, "tpu-ubuntu2204-base", _V2_GRIDS, 16),
        TpuFamily("v3", 2, 2, 16, 15854, 16, 123, 900, 328, "tpu-ubuntu2204-base", _V3_GRIDS, 32),
        TpuFamily("v4", 2, 1, 32, 31485, 16, 275, 1200, 300, "tpu-ubuntu2204-base", _CUBES),
        TpuFamily("v5e", 1, 1, 16, 16126, 128, 197, 819, 200, "v2-alpha-tpuv5-lite", _LITE_GRIDS, 16, 8),
        TpuFamily("v5p", 2, 1, 95, 98025, 64, 459, 2765, 600, "v2-alpha-tpuv5", _CUBES),
        TpuFamily("v6e", 1, 1, 32, 31992, 128, 918, 1640, 400, "v2-alpha-tpuv6e", _LITE_GRIDS, 16, 8),
        TpuFamily("tpu7x", 2, 2, 96, 97012, 64, 2307, 7380, 600, None, _CUBES),
    )
}
_ALIASES = {"v5litepod": "v5e"}
_DEVICE_KINDS = {"TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e", "TPU7x": "tpu7x"}


def family_of(device_kind: str) -> TpuFamily | None:
    return FAMILIES.get(_DEVICE_KINDS.get(device_kind, device_kind.removeprefix("TPU ")))


class AcceleratorSummary(TypedDict):
    """`podctl pod accelerators --json` prints a list of TPU types."""

    name: str
    """The type's name, such as `v6e-16`."""
    chips: int
    """Chips in one slice."""
    devices: int
    """JAX devices in one slice."""
    hosts: int
    """Hosts in one slice."""
    topology: str | None
    """The usual layout of the chips, such as `4x4`, or null if this size has none. Those of v2 and v3 are
    unconfirmed, except for 8, 32 and 128 cores."""
    hbm_bytes_per_device: int
    """The memory of one device."""
    peak_flops: float
    """Google's stated bfloat16 peak for the whole slice, in FLOPs per second."""
    runtime_version: str | None
    """The default image in the Cloud TPU API. Null if that API does not offer the type."""


@dataclass(frozen=True)
class Accelerator:
    family: TpuFamily
    chips: int

    @property
    def name(self) -> str:
        return f"{self.family.name}-{self.chips * self.family.units_per_chip}"

    @property
    def devices(self) -> int:
        return self.chips * self.family.devices_per_chip

    @property
    def hosts(self) -> int:
        return 1 if self.chips <= self.family.max_chips_on_one_host else self.chips // _CHIPS_PER_WORKER

    @property
    def topology(self) -> str | None:
        return self.family.topologies.get(self.chips)

    @property
    def hbm_bytes_per_device(self) -> int:
        return self.family.hbm_gib_per_device << 30

    @property
    def usable_hbm_bytes(self) -> int:
        return self.family.usable_hbm_mib << 20

    @property
    def peak_flops(self) -> float:
        return self.chips * self.family.teraflops_per_chip * 1e12

    @property
    def cloud_name(self) -> str:
        return self.name.replace("v5e", "v5litepod")

    def summary(self) -> AcceleratorSummary:
        return {
            "name": self.name,
            "chips": self.chips,
            "devices": self.devices,
            "hosts": self.hosts,
            "topology": self.topology,
            "hbm_bytes_per_device": self.hbm_bytes_per_device,
            "peak_flops": self.peak_flops,
            "runtime_version": self.family.runtime_version,
        }


def usual_accelerators() -> list[Accelerator]:
    return [Accelerator(family, chips) for family in FAMILIES.values() for chips in family.topologies]


def parse_accelerator(name: str) -> Accelerator:
    match = re.fullmatch(r"(\w+)-([1-9]\d{0,5})", name)
    family = FAMILIES.get(_ALIASES.get(match[1], match[1])) if match else None
    if match and family:
        chips, odd_cores = divmod(int(match[2]), family.units_per_chip)
        if not odd_cores and (chips == family.units_per_chip == 1 or chips % _CHIPS_PER_WORKER == 0):
            return Accelerator(family, chips)
    raise RequestError(
        f"'{name}' is not a TPU accelerator.",
        hint=f"Write a family and a size, such as v3-128. Families: {', '.join(FAMILIES)}.",
    )


def canonical_hardware_name(name: str) -> str:
    """Normalize a key of a recipe's `hardware`, which names a platform, a family or an accelerator."""
    name = _ALIASES.get(name, name)
    return name if name in PLATFORMS or name in FAMILIES else parse_accelerator(name).name
