"""The first calls of a transfer. An unchanged push makes no others, so this module imports little."""

from __future__ import annotations

import os

from ..files import records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol import calls


def is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def check_mirror(folder: str, name: str) -> calls.CheckedMirror:
    folder = os.path.abspath(os.path.expanduser(folder))
    if os.path.dirname(folder) == os.path.abspath(os.path.expanduser("~/.podctl/bundles")):
        from pathlib import Path

        from ..system import disk

        disk.mark_in_use(Path(folder))
    is_current = records.holds(folder, os.path.expanduser(records.ON_WORKERS), name)
    return {"folder": folder, "is_current": is_current}


if TYPE_CHECKING:
    calls.implements(calls.is_folder)(is_folder)
    calls.implements(calls.check_mirror)(check_mirror)
