"""podctl's state folder on this machine, and helpers that write and lock the files in it."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from podctl.notices import notify
from trainer.spec.errors import RequestError, WorkError
from trainer.spec.stored import atomic_file

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def home() -> Path:
    path = (
        Path(os.environ.get("PODCTL_HOME") or platformdirs.user_state_dir("podctl")).expanduser().absolute()
    )
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise WorkError(
            f"Cannot use {path}: {error.strerror}.", hint="Set PODCTL_HOME to another folder."
        ) from None
    return path


def socket_folder() -> Path | None:
    """Return a private folder in /tmp, or None. The state folder would exceed a socket path's ~100 bytes."""
    folder = Path(f"/tmp/podctl-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return folder if is_private else None


def check_name(name: str, noun: str) -> str:
    """Refuse a name that is unsafe as a folder's name, here, on workers or in a bucket."""
    if not NAME_PATTERN.fullmatch(name):
        raise RequestError(
            f"'{name}' cannot be the name of a {noun}.",
            hint="Use up to 63 letters, digits, '.', '_' and '-', starting with a letter or a digit.",
        )
    return name


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` atomically with a file that only the user can read."""
    with atomic_file(path, is_private=True) as draft:
        draft.write_bytes(content)


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path` during the block, against other threads and processes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class DamagedFile(WorkError):
    def __init__(self, place: Path | str, fix: str | None, message: str | None = None) -> None:
        super().__init__(message or f"{place} is damaged.", hint=fix)

    def warn(self) -> None:
        """Report the damage as a warning, if the command can go on without the file."""
        notify(self.with_hint)
