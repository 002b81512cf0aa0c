"""List and open data files, wherever they are: this disk, the staged bundle, a URL or built in."""

import contextlib
import functools
import glob
import hashlib
import io
import os
from dataclasses import dataclass, field
from typing import Any

from trainer.data.sources.data_file import HUB_PREFIX, HUB_SCHEME, DataFile, remote_file
from trainer.data.sources.remote_file import Fetch, RemoteFile
from trainer.data.sources.text_shape import shape_of
from trainer.spec.errors import WorkError, summary
from trainer.spec.faults import pause_if_transient, with_retries
from trainer.spec.sources.files import compression_of, is_url, match_files

PYTHON_DOCS = "builtin:python-docs.jsonl"
_SAMPLE_BYTES = 64 * 1024


def filesystem_of(url: str) -> tuple[Any, str]:
    import fsspec  # It is slow to import, and local files do not need it.

    return fsspec.core.url_to_fs(url)


@dataclass(frozen=True)
class Storage:
    staged_root: str | None = None  # Paths below it mirror the control node's, so errors show those.
    python_docs: bytes = field(default=b"", repr=False)

    def locate(self, path: str) -> str:
        staged = f"{self.staged_root}{path}"
        return staged if self.staged_root and os.path.exists(staged) else path

    def find(self, pattern: str) -> str | None:
        """Return the path or glob under which `pattern` matches on this machine, or None."""
        places = [self.staged_root + pattern, pattern] if self.staged_root else [pattern]
        return next((place for place in places if os.path.exists(place) or match_files(place)), None)

    def match(self, pattern: str) -> list[DataFile]:
        if is_url(pattern):
            return with_retries(lambda: _match_url(pattern), pattern, functools.partial(_pause_for, pattern))
        return [self.describe(path) for path in self.paths(pattern)]

    def paths(self, pattern: str) -> list[str]:
        if is_url(pattern):
            return [file.path for file in self.match(pattern)]
        root = self.staged_root
        staged = (
            [path.removeprefix(root) for path in match_files(glob.escape(root) + pattern)] if root else []
        )
        return staged or match_files(pattern)

    def read_start(self, path: str, count: int) -> bytes:
        with self.open(describe_url(path) if is_url(path) else self.describe(path)) as stream:
            return stream.read(count)

    def describe(self, path: str) -> DataFile:
        with self._open_local(path) as file:
            head = file.read(_SAMPLE_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _SAMPLE_BYTES))
            fingerprint = hashlib.sha256(head + file.read()).hexdigest()[:16]
        return DataFile(
            path, size, not compression_of(path) and shape_of(path, head).has_plain_lines, fingerprint
        )

    def check_unchanged(self, file: DataFile) -> None:
        if file.path.startswith(HUB_PREFIX):
            return  # Its address names a commit.
        try:
            now = describe_url(file.path) if is_url(file.path) else self.describe(file.path)
        except OSError as error:
            raise _unreachable(file.path, error) from error
        if not file.is_unchanged(now):
            raise WorkError(
                f"{file.path} is not the same here as when and where the run started.",
                hint="Give every worker the same, unchanged file.",
            )

    def open(self, file: DataFile, span: range = range(0), *, is_shared: bool = False) -> io.BufferedReader:
        """Open `file`, if it is unchanged since the run started. See `RemoteFile` for the arguments."""
        self.check_unchanged(file)
        if not is_url(file.path):
            return self._open_local(file.path)
        remote = RemoteFile(file.path, file.size, range_fetcher(file.path), span, is_shared=is_shared)
        return io.BufferedReader(remote, _SAMPLE_BYTES if span else 4096)

    def _open_local(self, path: str) -> io.BufferedReader:
        if path == PYTHON_DOCS:
            return io.BufferedReader(io.BytesIO(self.python_docs))
        return io.BufferedReader(io.FileIO(self.locate(path)), _SAMPLE_BYTES)


IN_PLACE = Storage()  # for files that were not copied to a worker


def _match_url(pattern: str) -> list[DataFile]:
    filesystem, path = filesystem_of(pattern)
    if not glob.has_magic(path) and filesystem.isdir(path):
        path = f"{path.rstrip('/')}/**"
    return [
        _listed(filesystem.unstrip_protocol(name), details)
        for name, details in sorted(filesystem.glob(path, detail=True).items())
        if details["type"] == "file" and not name.endswith("/")  # The console makes such "folders".
    ]


def _listed(url: str, details: dict[str, Any]) -> DataFile:
    return remote_file(url, details["size"], details.get("crc32c") or details.get("md5Hash") or "")


def describe_url(url: str) -> DataFile:
    filesystem, path = filesystem_of(url)
    return _listed(url, _remotely(url, lambda: filesystem.info(path)))


def size_of_url(url: str) -> int | None:
    filesystem, path = filesystem_of(url)
    return _remotely(url, lambda: filesystem.size(path) if filesystem.isfile(path) else None)


def streaming(file: DataFile) -> contextlib.AbstractContextManager[None]:
    """Keep one Hub request open during the block, for a reader that goes through `file` without pause."""
    if not file.path.startswith(HUB_SCHEME):
        return contextlib.nullcontext()
    from trainer.data.sources.hub import hub_file

    return hub_file(file.path).streaming(file.size)


def range_fetcher(url: str) -> Fetch:
    if url.startswith(HUB_SCHEME):
        from trainer.data.sources.hub import hub_file

        return lambda start, end: _remotely(url, lambda: hub_file(url).fetch(start, end))
    filesystem, path = filesystem_of(url)
    return lambda start, end: _remotely(url, lambda: filesystem.cat_file(path, start, end))


def _remotely(url: str, action: Any) -> Any:
    """Retry `action`, and raise a `WorkError`, so that a network fault is not taken for a damaged file."""
    try:
        return with_retries(action, url, functools.partial(_pause_for, url))
    except Exception as error:  # Each remote file system has errors of its own.
        raise _unreachable(url, error) from error


def _pause_for(url: str, fault: Exception) -> float | None:
    if url.startswith(HUB_SCHEME):
        from trainer.data.sources.hub import pause_for

        return pause_for(fault)
    return pause_if_transient(fault)


def _unreachable(path: str, error: Exception) -> WorkError:
    reason = "it is gone" if isinstance(error, FileNotFoundError) else summary(error)
    access = "A gated one needs HF_TOKEN." if path.startswith(HUB_SCHEME) else "Then resume the run."
    return WorkError(f"Cannot read {path}: {reason}.", hint=f"Check that the workers can reach it. {access}")
