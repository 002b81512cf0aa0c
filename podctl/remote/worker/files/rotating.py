"""A growing file whose oldest parts are dropped. Offsets never change, so a reader keeps its position."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import time
from pathlib import Path

LOG_PART_BYTES = 8 << 20
LOG_PARTS = 8
_TAIL_BYTES = 1 << 16


class RotatingFile:
    """The parts are `NAME`, which starts at offset 0, and `NAME.OFFSET`. No part is ever renamed."""

    def __init__(self, path: Path, part_bytes: int = LOG_PART_BYTES, parts: int = LOG_PARTS) -> None:
        self._path, self._part_bytes, self._max_parts = path, part_bytes, parts

    @classmethod
    def named(cls, path: Path) -> RotatingFile:
        """Return a file that rotates only if its name is that of a log."""
        return cls(path) if path.name.endswith("log") else cls(path, 1 << 62)

    def end(self) -> int:
        return max((end for _, end in self._parts()), default=0)

    def read(self, offset: int, size: int) -> tuple[int, bytes]:
        """Return an offset and the bytes there. It is later than `offset` if that part has been dropped."""
        for start, end in self._parts():
            if end > offset:
                with contextlib.suppress(FileNotFoundError), self._part(start).open("rb") as file:
                    file.seek(max(offset - start, 0))
                    return max(offset, start), file.read(size)
        return offset, b""

    def write(self, offset: int, data: bytes) -> None:
        """Write at an offset instead of appending, so that two commands can make the same copy at once."""
        while data:
            parts = self._parts()
            # A part takes the data if the offset is within it or at its end, and it is not yet full.
            fitting = (
                start for start, end in parts if start <= offset <= min(end, start + self._part_bytes - 1)
            )
            start = next(fitting, offset)
            descriptor = os.open(self._part(start), os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                written = os.pwrite(descriptor, data[: start + self._part_bytes - offset], offset - start)
            finally:
                os.close(descriptor)
            offset, data = offset + written, data[written:]
            for old in sorted({start, *(start for start, _ in parts)})[: -self._max_parts]:
                self._part(old).unlink(missing_ok=True)

    def _part(self, start: int) -> Path:
        return self._path.with_name(f"{self._path.name}.{start}") if start else self._path

    def _parts(self) -> list[tuple[int, int]]:
        """Return the start and end offset of each part, in order."""
        try:
            names = os.listdir(self._path.parent)
        except FileNotFoundError:
            return []
        prefix, parts = f"{self._path.name}.", []
        later = [name[len(prefix) :] for name in names if name.startswith(prefix)]
        for start in sorted([0, *map(int, filter(str.isdecimal, later))]):
            with contextlib.suppress(FileNotFoundError):
                parts.append((start, start + self._part(start).stat().st_size))
        return parts


def main() -> None:
    """Print the end of a log and then whatever is added, as plain text. `attach --logs` runs this."""
    from ..system.text import printable

    path = Path(sys.argv[-1])
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    if not path.parent.exists():
        sys.exit("This worker has no log of that run.")
    log = RotatingFile(path)
    offset, data = log.read(max(0, log.end() - _TAIL_BYTES), _TAIL_BYTES)
    if offset:
        offset += data.find(b"\n") + 1
    with contextlib.suppress(KeyboardInterrupt, OSError):
        while True:
            offset, data = log.read(offset, _TAIL_BYTES)
            offset += len(data)
            # A carriage return only redraws a progress bar, within this pane.
            print("\r".join(map(printable, decoder.decode(data).split("\r"))), end="", flush=True)
            if not data:
                time.sleep(0.2)
