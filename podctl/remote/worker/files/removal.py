"""List a folder's files, and remove chosen ones. The control node uses this for its own disk too."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import Iterable


def files_below(folder: Path, *, with_links: bool = False) -> dict[str, int]:
    """Their sizes, by their relative paths. No link below `folder` is followed."""
    sizes = {}
    for root, folders, names in os.walk(folder):
        for path in (Path(root, name) for name in (*names, *folders)):
            with contextlib.suppress(FileNotFoundError):
                mode, size = (found := path.lstat()).st_mode, found.st_size
                if not stat.S_ISDIR(mode) and (with_links or not stat.S_ISLNK(mode)):
                    sizes[str(path.relative_to(folder))] = size
    return sizes


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """And each folder that held one of them, once it is empty."""
    emptied: set[Path] = set()
    for name in names:
        (folder / name).unlink(missing_ok=True)
        emptied.update(Path(name).parents)
    for inner in sorted(emptied, reverse=True):
        with contextlib.suppress(OSError):
            (folder / inner).rmdir()


def remove_empty_folders(folder: Path) -> None:
    for root, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(root)
