"""The sending side of a transfer: list a folder's files with their digests, and read them as messages.

The control node sends with this too. `mirror` is the receiving side.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
import os
import stat
import time
import zlib
from typing import Callable, Iterable, Iterator, NamedTuple

from ..protocol.errors import Refusal
from . import records

FILE, FOLDER, LINK = "file", "folder", "link"
MESSAGE_BYTES = 1 << 20
MAX_ENTRIES = 200_000

_PLAIN, _DEFLATED = b"p", b"z"
_SAMPLE_BYTES = 16 << 10
_MIN_CACHED_BYTES = 1 << 20
_MAX_CACHED_DIGESTS = 20_000
# A file written again within one tick of its file system's clock would look the same.
_SETTLED_NANOSECONDS = 2_000_000_000


class Entry(NamedTuple):
    path: str  # within the tree; its folder is an earlier entry
    kind: str
    mode: int
    size: int = 0
    modified: int = 0  # in nanoseconds
    content: str = ""  # a file's SHA-256, or a link's target


def walk(root: str, names: Iterable[str], is_ignored: Callable[[str, bool], bool] | None) -> Iterator[Entry]:
    """Yield `names` and everything below them, without digests. Skip sockets, pipes and devices."""
    waiting = sorted(names, reverse=True)
    for count in itertools.count():
        if not waiting:
            return
        if count == MAX_ENTRIES:
            raise Refusal(f"{root} holds more than the limit of {MAX_ENTRIES:,} files.", "Name a part of it.")
        path = waiting.pop()
        source = f"{root}/{path}"
        try:
            info = os.lstat(source)
            is_folder = stat.S_ISDIR(info.st_mode)
            if is_ignored and is_ignored(path, is_folder):
                continue
            if is_folder:
                waiting += (f"{path}/{name}" for name in sorted(os.listdir(source), reverse=True))
                yield Entry(path, FOLDER, info.st_mode & 0o777)
            elif stat.S_ISLNK(info.st_mode):
                yield Entry(path, LINK, 0, content=os.readlink(source))
            elif stat.S_ISREG(info.st_mode):
                yield file_entry(path, info)
        except FileNotFoundError:  # A running program may remove its files at any time.
            continue
        except OSError as error:
            raise unreadable(source, error) from None


def file_entry(path: str, info: os.stat_result) -> Entry:
    return Entry(path, FILE, info.st_mode & 0o777, info.st_size, info.st_mtime_ns)


def unreadable(path: str, error: OSError) -> Refusal:
    return Refusal(f"cannot read {path}: {error.strerror}.", "Check its permissions, or leave it out.")


def read_chunks(path: str, size: int) -> Iterator[bytes]:
    """Read at most `size` bytes, so that a growing log is copied as it was when it was listed."""
    with open(path, "rb", buffering=0) as file:
        while size:
            chunk = file.read(min(size, MESSAGE_BYTES))
            if not chunk:
                return
            size -= len(chunk)
            yield chunk


def digest(path: str, size: int) -> str:
    total = hashlib.sha256()
    for chunk in read_chunks(path, size):
        total.update(chunk)
    return total.hexdigest()


def with_digests(entries: Iterable[Entry], locate: Callable[[str], str], cache_path: str) -> list[Entry]:
    """Fill in each file's digest. Those of large files are cached in `cache_path`."""
    known = records.load(cache_path).get("digests", {})
    learned = {}

    def complete(entry: Entry) -> Entry:
        source = locate(entry.path)
        try:
            if entry.size < _MIN_CACHED_BYTES:
                return entry._replace(content=digest(source, entry.size))
            info = os.stat(source)
            key = repr([entry.size, info.st_dev, *records.signature(info)])
            content = known.get(key) or digest(source, entry.size)
        except OSError as error:
            raise unreadable(source, error) from None
        if key not in known and time.time_ns() - info.st_ctime_ns > _SETTLED_NANOSECONDS:
            learned[key] = content
        return entry._replace(content=content)

    completed = [complete(entry) if entry.kind == FILE else entry for entry in entries]
    if learned:
        records.save(cache_path, {"digests": dict([*known.items(), *learned.items()][-_MAX_CACHED_DIGESTS:])})
    return completed


class Stream:
    """Concatenates files and cuts them into messages, so that small files share a round trip."""

    def __init__(self, files: list[tuple[str, int]]) -> None:
        self._files = files
        self._ends = list(itertools.accumulate(size for _, size in files))
        self.size = self._ends[-1] if files else 0

    def message(self, start: int) -> bytes:
        end, parts = min(start + MESSAGE_BYTES, self.size), []
        while start < end:
            index = bisect.bisect_right(self._ends, start)
            path, size = self._files[index]
            length = min(end, self._ends[index]) - start
            try:
                with open(path, "rb") as file:
                    file.seek(start - (self._ends[index] - size))
                    # If the file shrank, the receiver's digest check fails.
                    parts.append(file.read(length).ljust(length, b"\0"))
            except OSError as error:
                raise unreadable(path, error) from None
            start += length
        return _pack(b"".join(parts))


def _pack(content: bytes) -> bytes:
    """Compress the content if a sample of it shrinks, since all workers' copies share one uplink."""
    sample = content[len(content) // 2 :][:_SAMPLE_BYTES]
    if len(zlib.compress(sample, 1)) > 0.8 * len(sample):
        return _PLAIN + content
    return _DEFLATED + zlib.compress(content, 1)


def unpack(message: bytes) -> bytes:
    if message[:1] == _PLAIN:
        return message[1:]
    return zlib.decompressobj().decompress(message[1:], MESSAGE_BYTES)
