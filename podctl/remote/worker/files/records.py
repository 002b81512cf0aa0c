"""Records of the last tree that was written to each folder, with the signature of each file.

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


def signature(info: os.stat_result) -> list[int]:
    """Return values that differ after any change to the file, since ctime cannot be set back."""
    if stat.S_ISDIR(info.st_mode):
        return [info.st_mode]
    return [info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino]


def path_of(folder: str, records: str) -> str:
    """Return the path of a folder's record. It is named by checksums, as `hashlib` is slow to import."""
    name = os.fsencode(folder)
    return f"{records}/{zlib.crc32(name):08x}{zlib.adler32(name):08x}.json"


def holds(folder: str, records: str, name: str) -> bool:
    """Return whether the tree called `name` was the last one put in `folder`, and is unchanged since."""
    place = path_of(folder, records)
    try:
        record = _load_if_changed(place, *signature(os.stat(place)))
        if (record.get("folder"), record.get("name")) != (folder, name):
            return False
        top = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # This resolves the folder's path only once.
        try:
            entries = record["entries"].items()
            return all(signature(os.lstat(path, dir_fd=top)) == seen for path, (seen, _) in entries)
        finally:
            os.close(top)
    except (OSError, KeyError):
        return False


@functools.lru_cache(maxsize=1)
def _load_if_changed(path: str, *file_signature: int) -> dict[str, Any]:
    """Cache the record for an agent whose connection is reused. The signature is only part of the key."""
    return load(path)


def load(path: str) -> dict[str, Any]:
    """Return an empty record if the file is missing, damaged or of another version. It is only a cache."""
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
