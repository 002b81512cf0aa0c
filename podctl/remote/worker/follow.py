"""Print the end of a log and then whatever is added, as plain text. A pane of `attach --logs` runs this."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import time

from .text import printable

_TAIL_BYTES = 1 << 16


def main() -> None:
    path, decoder = sys.argv[-1], codecs.getincrementaldecoder("utf-8")("replace")
    if not os.path.exists(path):
        sys.exit("This worker has no log of that run.")
    with contextlib.suppress(KeyboardInterrupt, OSError), open(path, "rb") as log:
        if log.seek(max(0, os.path.getsize(path) - _TAIL_BYTES)):
            log.readline()
        while True:
            text = decoder.decode(log.read(_TAIL_BYTES))
            # A carriage return only redraws a progress bar, within this pane.
            print("\r".join(map(printable, text.split("\r"))), end="", flush=True)
            if not text:
                time.sleep(0.2)
