"""The control node's state folder, and the versioned JSON files in it."""

import fcntl
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

import platformdirs
from pydantic import BaseModel

from podctl.notices import notify
from trainer.spec.errors import RequestError, WorkError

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
    """Not under podctl's home, because a socket's path holds only about 100 characters."""
    folder = Path(f"/tmp/podctl-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
    return folder if is_private else None


def check_name(name: str, noun: str) -> str:
    """Names become folders, on workers and in buckets too."""
    if not NAME_PATTERN.fullmatch(name):
        raise RequestError(
            f"'{name}' cannot be the name of a {noun}.",
            hint="Use up to 63 letters, digits, '.', '_' and '-', starting with a letter or a digit.",
        )
    return name


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` atomically with a file that only the user can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Wait until no other thread or process is in a block for `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class DamagedFile(WorkError):
    def __init__(self, place: Path | str, fix: str) -> None:
        super().__init__(f"{place} is damaged.", hint=fix)

    def warn(self) -> None:
        """For a command that goes on without it."""
        notify(self.with_hint)


class Stored(BaseModel):
    """A file format. Raise `VERSION` and migrate in `load` when an old file would be misread."""

    VERSION: ClassVar[int] = 1
    FIX: ClassVar[str] = "Restore it, or move it away to forget it."

    def encode(self) -> bytes:
        return json.dumps({"version": self.VERSION, **self.model_dump(mode="json")}, indent=1).encode()

    def save(self, path: Path) -> None:
        write_private(path, self.encode())

    @classmethod
    def decode(cls, content: bytes, place: Path | str) -> Self:
        try:
            fields = json.loads(content)
            if fields["version"] > cls.VERSION:
                raise WorkError(f"{place} was written by a newer podctl.", hint="Upgrade podctl.")
            stored = cls.model_validate(fields)
            if stored.is_valid():
                return stored
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise DamagedFile(place, cls.FIX)

    def is_valid(self) -> bool:
        """Beyond what its fields' types say."""
        return True

    @classmethod
    def load_or_warn(cls, path: Path) -> Self | None:
        """For a file that can be done without."""
        try:
            return cls.load(path)
        except DamagedFile as damage:
            damage.warn()
            return None

    @classmethod
    def load(cls, path: Path) -> Self | None:
        try:
            return cls.decode(path.read_bytes(), path)
        except (FileNotFoundError, NotADirectoryError):
            return None
