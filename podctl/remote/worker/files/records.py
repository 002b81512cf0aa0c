"""What was last put in a folder, and how each file then looked.

This is all that an unchanged push runs on a worker, so it imports little. See `agent/server.py`.
"""

from __future__ import annotations

import functools
import json
import os
import stat
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ON_WORKERS = "~/.podctl/mirrors"
_FIELDS = {"folder": str, "name": str, "entries": dict, "digests": dict}


def signature(found: os.stat_result) -> list[int]:
    """Differs after any change. The time of the last status change cannot be set back."""
    if stat.S_ISDIR(found.st_mode):
        return [found.st_mode]
    return [found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]


def path_of(folder: str, records: str) -> str:
    """Named by checksums, as `hashlib` is slow to import. The record names its folder in full."""
    name = os.fsencode(folder)
    return f"{records}/{zlib.crc32(name):08x}{zlib.adler32(name):08x}.json"


def holds(folder: str, records: str, name: str) -> bool:
    """Whether the tree of this name was the last one put in `folder`, and nothing has touched it since."""
    place = path_of(folder, records)
    try:
        record = _load_if_changed(place, *signature(os.stat(place)))
        if (record.get("folder"), record.get("name")) != (folder, name):
            return False
        top = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # so that the way there is walked only once
        try:
            entries = record["entries"].items()
            return all(signature(os.lstat(path, dir_fd=top)) == seen for path, (seen, _) in entries)
        finally:
            os.close(top)
    except (OSError, KeyError):
        return False


@functools.lru_cache(maxsize=1)
def _load_if_changed(path: str, *its_signature: int) -> dict[str, Any]:
    """For an agent whose connection is kept."""
    return load(path)


def load(path: str) -> dict[str, Any]:
    """A record only saves work, so one that is missing, damaged or of another version is empty."""
    try:
        with open(path, "rb") as file:
            record = json.loads(file.read())
        is_valid = record["version"] == 1 and all(
            isinstance(record.get(key, kind()), kind) for key, kind in _FIELDS.items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return record if is_valid else {}


def save(path: str, fields: dict[str, Any]) -> None:
    import contextlib

    from ..system import disk

    with contextlib.suppress(OSError):
        disk.write_atomically(path, json.dumps({"version": 1, **fields}).encode())
