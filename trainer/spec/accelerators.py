"""TPU names, and how many devices each stands for."""

import re
from dataclasses import dataclass

from trainer.spec.errors import RequestError

PLATFORMS = ("cpu", "gpu", "tpu")
_CHIPS_PER_WORKER = 4


@dataclass(frozen=True)
class Family:
    name: str
    units_per_chip: int  # The number in an accelerator's name counts cores in some families, chips in others.
    devices_per_chip: int


FAMILIES = {
    family.name: family
    for family in (
        Family("v2", 2, 2),
        Family("v3", 2, 2),
        Family("v4", 2, 1),
        Family("v5e", 1, 1),
        Family("v5p", 2, 1),
        Family("v6e", 1, 1),
        Family("tpu7x", 2, 2),
    )
}
_ALIASES = {"v5litepod": "v5e"}


@dataclass(frozen=True)
class Accelerator:
    family: Family
    chips: int

    @property
    def name(self) -> str:
        return f"{self.family.name}-{self.chips * self.family.units_per_chip}"

    @property
    def devices(self) -> int:
        return self.chips * self.family.devices_per_chip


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
    """The one spelling of a key under `hardware`: a platform, a family or an accelerator."""
    name = _ALIASES.get(name, name)
    return name if name in PLATFORMS or name in FAMILIES else parse_accelerator(name).name
