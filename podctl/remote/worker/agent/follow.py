"""Print the end of a log and then whatever is added, as plain text. A pane of `attach --logs` runs this."""

from __future__ import annotations

import codecs
import contextlib
import sys
import time
from pathlib import Path

from ..files.rotating import RotatingFile
from ..system.text import printable

_TAIL_BYTES = 1 << 16


def main() -> None:
    path, decoder = Path(sys.argv[-1]), codecs.getincrementaldecoder("utf-8")("replace")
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
