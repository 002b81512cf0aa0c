"""Files stored by their SHA-256, and bundles: folders of links to them."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from . import disk
from .errors import Refusal


def _blob(digest: str) -> Path:
    return disk.root() / "blobs" / digest


def missing_blobs(digests: list[str]) -> list[str]:
    return [digest for digest in digests if not _blob(digest).exists()]


class Receiver:
    """Takes blobs in parts, several to a message, and keeps each only once it is whole."""

    def __init__(self) -> None:
        self._partial: IO[bytes] | None = None
        self._hash = hashlib.sha256()

    def receive(self, parts: list[tuple[str, int, bool]], payload: bytes) -> None:
        offset = 0
        for digest, size, is_last in parts:
            if self._partial is None:
                _blob(digest).parent.mkdir(parents=True, exist_ok=True)
                self._partial = tempfile.NamedTemporaryFile(dir=_blob(digest).parent, prefix=".")  # noqa: SIM115
                self._hash = hashlib.sha256()
            self._partial.write(payload[offset : offset + size])
            self._hash.update(payload[offset : offset + size])
            offset += size
            if is_last:
                with self._partial as file:
                    self._partial = None
                    if self._hash.hexdigest() != digest:
                        raise Refusal("a file changed while it was being sent.", "Launch again.")
                    file.flush()
                    _link(Path(file.name), _blob(digest))


def assemble(name: str, files: dict[str, str]) -> str:
    """The folder of the bundle `name`, which maps paths to digests. It appears whole or not at all."""
    folder = disk.root() / "bundles" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
        for path, digest in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            _link(_blob(digest), draft / path)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)
            if not folder.exists():  # Otherwise a worker with the same home was faster.
                raise
    return str(folder)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError:  # Some file systems have no hard links.
        disk.write_atomically(target, source.read_bytes())
