"""Locate and check podctl's folders on a worker, and write, lock and remove files safely.

The control node uses the locks and the removals for its own disk too.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
from pathlib import Path
from typing import IO, Any, Iterable

from ..protocol.errors import Refusal

_MOVE_THE_CACHE = "set PODCTL_CACHE in the worker's login environment to a folder on another disk"

_in_use_descriptors: dict[Path, int] = {}


def root() -> Path:
    return Path.home() / ".podctl"


def cache() -> Path:
    """Return the folder for uv, Pythons and environments. Workers may share it."""
    return Path(os.environ.get("PODCTL_CACHE") or root() / "cache")


def write_atomically(path: Path | str, content: bytes, mode: int = 0o600) -> None:
    """This is the worker's form of `trainer.spec.stored.atomic_file`, which it cannot import."""
    temporary = Path(path).with_name(f".{os.urandom(8).hex()}")  # `tempfile` is slow to import
    temporary.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def read_versioned(path: Path, newest_version: int) -> dict[str, Any]:
    """Return a JSON file's fields, or none if it is missing or damaged. Refuse a file of a later version."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        fields = json.loads(path.read_bytes())
        if fields["version"] > newest_version:
            raise Refusal(f"{path} was written by a newer podctl.", "Upgrade podctl.")
        return fields
    return {}


def lock(path: Path, *, wait: bool = False) -> IO[str] | None:
    """Hold `path` until the result is closed, or return None if another process holds it.

    The kernel frees the lock however its holder ends, which a pid file cannot promise.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+", encoding="utf-8")
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def mark_in_use(folder: Path) -> None:
    """Protect `folder` from `podctl gc` for as long as this process, or a runner that it starts, lives."""
    if folder not in _in_use_descriptors:
        with contextlib.suppress(OSError):  # The disk may be full.
            use_lock(folder).parent.mkdir(parents=True, exist_ok=True)
            _in_use_descriptors[folder] = os.open(use_lock(folder), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(_in_use_descriptors[folder], fcntl.LOCK_SH)


def in_use_descriptors() -> list[int]:
    return list(_in_use_descriptors.values())


def use_lock(folder: Path) -> Path:
    return folder.parent.parent / "in-use" / folder.name


def home_fault() -> Refusal | None:
    return _unwritable(root(), "make ~/.podctl a link to a folder on another disk")


def unwritable_cache() -> Refusal | None:
    return _unwritable(cache(), _MOVE_THE_CACHE)


def noexec_cache() -> Refusal | None:
    folder = nearest_existing(cache())
    if not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):  # macOS has no such flag.
        return None
    return Refusal(
        f"the cache {cache()} is on a noexec mount, so the uv and Python in it cannot run.",
        f"Run `sudo mount -o remount,exec {_mount_point(folder)}` there, or {_MOVE_THE_CACHE}.",
    )


def _unwritable(path: Path, other_fix: str) -> Refusal | None:
    folder = nearest_existing(path)
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        cause, fix = "it is on a read-only mount", f"sudo mount -o remount,rw {_mount_point(folder)}"
    elif not os.access(folder, os.W_OK | os.X_OK):
        cause = f"{folder} is read-only for this user"
        is_ours = folder.stat().st_uid == os.getuid()
        fix = f"chmod u+wx {folder}" if is_ours else f"sudo chown $USER {folder}"
    else:
        return None
    return Refusal(f"cannot write to {path}: {cause}.", f"Run `{fix}` there, or {other_fix}.")


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place)).resolve()


def _mount_point(folder: Path) -> Path:
    """`ismount` misses a folder that is bound from the same disk, which may have flags of its own."""
    flags = os.statvfs(folder).f_flag
    while not os.path.ismount(folder) and os.statvfs(folder.parent).f_flag == flags:
        folder = folder.parent
    return folder


def files_below(folder: Path, *, with_links: bool = False) -> dict[str, int]:
    """Return each file's size by its relative path. No link below `folder` is followed."""
    sizes = {}
    for root, folders, names in os.walk(folder):
        for path in (Path(root, name) for name in (*names, *folders)):
            with contextlib.suppress(FileNotFoundError):
                info = path.lstat()
                if not stat.S_ISDIR(info.st_mode) and (with_links or not stat.S_ISLNK(info.st_mode)):
                    sizes[str(path.relative_to(folder))] = info.st_size
    return sizes


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove the files, and any folders that this leaves empty."""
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
