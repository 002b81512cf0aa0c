"""Read the TPU compiler's refusal of a program that is too large."""

import re

_UNITS = {"": 1, "B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_NEEDED = re.compile(r"(?:required for [\w ]+ \(|Used |Allocation \(size=)([\d.]+)([BKMGT]?)")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("RESOURCE_EXHAUSTED: ")[:300]


def is_out_of_device_memory(error: BaseException) -> bool:
    """HBM, that is. A kernel that overflows the chip's small memories is our fault, not the recipe's."""
    return str(error).startswith("RESOURCE_EXHAUSTED") and "hbm" in first_line(error).lower()


def needed_bytes(error: BaseException) -> int | None:
    found = _NEEDED.search(first_line(error))
    return round(float(found[1]) * _UNITS[found[2]]) if found else None
