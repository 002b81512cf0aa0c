"""A remote file as a seekable stream. It fetches byte ranges, and keeps the latest in memory."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

# It takes (start, end), and returns those bytes or a prefix of them.
Fetch = Callable[[int, int], bytes]

_MIN_REQUEST, _FIRST_REQUEST, _LARGEST_REQUEST = 4 << 10, 256 << 10, 4 << 20


class RangeCache:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._ranges: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._fetching: set[tuple[str, int]] = set()
        self._changed = threading.Condition()

    def read(self, url: str, start: int, end: int, fetch: Fetch) -> memoryview:
        """Return some bytes from `start` on. A range that is cached or in flight is not fetched again."""
        with self._changed:
            self._changed.wait_for(lambda: (url, start) not in self._fetching)
            for (name, first), content in reversed(self._ranges.items()):
                if name == url and first <= start < first + len(content):
                    self._ranges.move_to_end((name, first))
                    return memoryview(content)[start - first :]
                if name == url and start < first < end:
                    end = first
            self._fetching.add((url, start))
        try:
            content = fetch(start, end)
            self._keep(url, start, content)
        finally:
            with self._changed:
                self._fetching.remove((url, start))
                self._changed.notify_all()
        return memoryview(content)

    def _keep(self, url: str, start: int, content: bytes) -> None:
        with self._changed:
            self._size += len(content) - len(self._ranges.get((url, start), b""))
            self._ranges[url, start] = content
            while self._size > self._capacity or len(self._ranges) > 1024:
                self._size -= len(self._ranges.popitem(last=False)[1])


# Lanes that share a file move through it at about the same pace, so one fetch serves them all.
_shared_cache = RangeCache(64 << 20)


class RemoteFile(io.RawIOBase):
    """`span` is the range of bytes that will be read in order, and so is worth prefetching."""

    def __init__(self, url: str, size: int, fetch: Fetch, span: range, *, is_shared: bool) -> None:
        self._url, self._size, self._fetch, self._span = url, size, fetch, span
        self._cache = _shared_cache if is_shared else RangeCache(_LARGEST_REQUEST + _FIRST_REQUEST)
        self._offset, self._held, self._request = 0, memoryview(b""), _FIRST_REQUEST

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        if offset != self._offset:
            self._offset, self._held = offset, memoryview(b"")
        return offset

    def readinto(self, buffer: Any) -> int:
        if not self._held and self._offset < self._size:
            end = min(self._offset + self._bytes_to_ask(len(buffer)), self._size)
            self._held = self._cache.read(self._url, self._offset, end, self._fetch)
        count = min(len(buffer), len(self._held))
        buffer[:count] = self._held[:count]
        self._offset, self._held = self._offset + count, self._held[count:]
        return count

    def _bytes_to_ask(self, needed: int) -> int:
        if not self._span:
            # A long read comes through the buffer in two parts, of which the second is short.
            return needed + _MIN_REQUEST if needed > _MIN_REQUEST else needed
        if self._offset in self._span:
            count, self._request = self._request, min(2 * self._request, _LARGEST_REQUEST)
            return min(count, self._span.stop - self._offset)
        # Outside the span, a reader needs only the file's first bytes and the rest of the last line.
        return min(max(self._offset - self._span.stop, _MIN_REQUEST), _LARGEST_REQUEST)
