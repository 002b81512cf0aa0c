"""The trainer's own source files, which podctl deploys and which its cache keys depend on."""

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_IN_WHEEL = PACKAGE.parent / "podctl" / "project"
PROJECT = _IN_WHEEL if _IN_WHEEL.is_dir() else PACKAGE.parent  # This holds `uv.lock` and `recipes`.


def source_files() -> list[Path]:
    return sorted(PACKAGE.rglob("*.py"))


def source_digest(*others: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in [*others, *source_files()])).hexdigest()
