"""Hold the compile cache to its size limit."""

import contextlib
import math
import os
import re
from collections.abc import Collection

from etils import epath

from trainer.spec.errors import RequestError

OWN_FOLDER, PREFIX = ".compiled", "podctl-"

_LIMIT_VARIABLE, _DEFAULT_GIB = "PODCTL_COMPILE_CACHE_GIB", 4


def size_limit() -> float:
    """In bytes."""
    stated = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIB
    with contextlib.suppress(ValueError):
        if not (math.isnan(gib := float(stated)) or gib < 0):
            return gib * 2**30
    raise RequestError(
        f"{_LIMIT_VARIABLE} should be a number of GiB, not '{stated}'.",
        hint=f"The default is {_DEFAULT_GIB}.",
    )


def prune(folder: epath.Path, limit: float, in_use: Collection[str]) -> None:
    """Remove the entries that were written longest ago."""
    # Entries once had no prefix. But in a folder of the user's, such names may be anybody's.
    ours = re.compile(f"({PREFIX}){'?' * (folder.name == OWN_FOLDER)}[0-9a-f]{{64}}")
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another run may be pruning too.
            if ours.fullmatch(path.name):
                entries.append((path.stat(), path))
    excess = sum(stat.length for stat, _ in entries) - limit
    for stat, path in sorted(entries, key=lambda entry: entry[0].mtime):
        if excess > 0 and path.name not in in_use:
            path.unlink(missing_ok=True)
            excess -= stat.length
