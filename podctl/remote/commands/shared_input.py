"""One input that many workers read, each at its own pace."""

import os
import tempfile
import threading
from collections.abc import Iterator

_CHUNK_BYTES = 32 << 10


class SharedInput:
    """Kept on disk, so that a slow worker costs no memory and holds up no other. Read only on demand."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the command)
        self._reading = threading.Lock()
        self._size, self._has_ended = 0, False

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        while offset < self._size or self._grow_past(offset):
            chunk = os.pread(self._copy.fileno(), min(_CHUNK_BYTES, self._size - offset), offset)
            offset += len(chunk)
            yield chunk

    def _grow_past(self, offset: int) -> bool:
        # Whoever holds the lock may be waiting for the user, after others have already read on.
        while offset == self._size and not self._has_ended:
            if self._reading.acquire(timeout=0.05):
                try:
                    if offset == self._size and not self._has_ended:
                        self._read()
                finally:
                    self._reading.release()
        return offset < self._size

    def _read(self) -> None:
        data = memoryview(os.read(self._descriptor, 8 * _CHUNK_BYTES))
        self._has_ended = not data
        while data:
            written = self._copy.write(data)
            self._size += written
            data = data[written:]
