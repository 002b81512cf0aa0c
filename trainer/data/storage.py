"""List and open data files, wherever they are: this disk, the staged bundle, a URL or built in."""

import codecs
import glob
import hashlib
import io
import os
from dataclasses import dataclass
from typing import BinaryIO

import fsspec

from trainer.spec.errors import WorkError
from trainer.spec.files import is_gzip, match_files
from trainer.spec.loader import is_url

PYTHON_DOCS = "builtin:python-docs.jsonl"
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SAMPLE_BYTES = 64 * 1024


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    seekable: bool  # whether a reader can start at any byte and find the next line
    fingerprint: str = ""  # of both ends of a local file


def remote_file(url: str, size: int) -> DataFile:
    return DataFile(url, size, seekable=not is_gzip(url))


@dataclass(frozen=True)
class Storage:
    staged_root: str | None = None  # mirrors the control node's paths, so errors keep the user's own names
    python_docs: bytes = b""

    def locate(self, path: str) -> str:
        staged = f"{self.staged_root}{path}"
        return staged if self.staged_root and os.path.exists(staged) else path

    def match(self, pattern: str) -> list[DataFile]:
        if is_url(pattern):
            return self._match_url(pattern)
        root = self.staged_root
        staged = (
            [path.removeprefix(root) for path in match_files(glob.escape(root) + pattern)] if root else []
        )
        return [self.describe(path) for path in staged or match_files(pattern)]

    def describe(self, path: str) -> DataFile:
        with self._open_local(path) as file:
            head = file.read(_SAMPLE_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _SAMPLE_BYTES))
            fingerprint = hashlib.sha256(head + file.read()).hexdigest()[:16]
        only_carriage_returns = b"\r" in head[:-1] and b"\n" not in head
        seekable = not (is_gzip(path) or head.startswith(UTF16_MARKS) or only_carriage_returns)
        return DataFile(path, size, seekable, fingerprint)

    def open(self, file: DataFile, read_ahead: int) -> BinaryIO:
        """Open `file`, provided that it is still what the run started with."""
        if is_url(file.path):
            filesystem, path = fsspec.core.url_to_fs(file.path)
            stream = filesystem.open(path, "rb", block_size=read_ahead, cache_type="readahead")
            if stream.size == file.size:
                return stream
            stream.close()
        elif self.describe(file.path) == file:
            return self._open_local(file.path)
        raise WorkError(
            f"{file.path} is not the same here as when and where the run started.",
            hint="Give every worker the same, unchanged file.",
        )

    def _open_local(self, path: str) -> BinaryIO:
        return io.BytesIO(self.python_docs) if path == PYTHON_DOCS else open(self.locate(path), "rb")

    @staticmethod
    def _match_url(pattern: str) -> list[DataFile]:
        filesystem, path = fsspec.core.url_to_fs(pattern)
        if not glob.has_magic(path) and filesystem.isdir(path):
            path = f"{path.rstrip('/')}/**"
        return [
            remote_file(filesystem.unstrip_protocol(name), details["size"])
            for name, details in sorted(filesystem.glob(path, detail=True).items())
            if details["type"] == "file"
        ]
