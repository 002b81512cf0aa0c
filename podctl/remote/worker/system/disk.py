"""Where podctl keeps things on a worker, and the locks and writes that keep them consistent."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import IO

_kept: dict[Path, int] = {}


def root() -> Path:
    return Path.home() / ".podctl"


def cache() -> Path:
    """uv, Pythons and environments. Workers may share this folder."""
    return Path(os.environ.get("PODCTL_CACHE") or root() / "cache")


def write_atomically(path: Path | str, content: bytes, mode: int = 0o600) -> None:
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


def keep(folder: Path) -> None:
    """Keep `podctl gc` from it, for as long as this process lives or a runner that it starts."""
    if folder not in _kept:
        with contextlib.suppress(OSError):  # The disk may be full.
            use_lock(folder).parent.mkdir(parents=True, exist_ok=True)
            _kept[folder] = os.open(use_lock(folder), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(_kept[folder], fcntl.LOCK_SH)


def kept_descriptors() -> list[int]:
    return list(_kept.values())


def use_lock(folder: Path) -> Path:
    return folder.parent.parent / "in-use" / folder.name
