"""Pass over the lines before a resumed lane's place, in a file that can only be read from its start."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator

import numpy as np

_inflating: list[str] = []  # the file of each lane that has its turn
_turns = threading.Condition()


def pass_blocks(path: str, stream: io.BufferedReader, lines: int, newline: str | None) -> int:
    """Pass the blocks that end within the first `lines` lines, undecoded. Returns the next byte's line."""
    passed, is_after_carriage_return = 0, False
    with _turn(path):
        while block := stream.peek(1):
            passed -= is_after_carriage_return and block.startswith(b"\n")  # The two end one line.
            ends = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # faster than `count`
            if newline is None and b"\r" in block:
                ends += block.count(b"\r") - block.count(b"\r\n")
            if passed + ends >= lines:
                break
            stream.read(len(block))
            passed, is_after_carriage_return = passed + ends, newline is None and block.endswith(b"\r")
    return passed


@contextlib.contextmanager
def _turn(path: str) -> Iterator[None]:
    """Many more decoders than cores take twice as long. A file's lanes go together, and share its bytes."""
    with _turns:
        _turns.wait_for(lambda: path in _inflating or len(_inflating) < (os.cpu_count() or 1))
        _inflating.append(path)
        _turns.notify_all()
    try:
        yield
    finally:
        with _turns:
            _inflating.remove(path)
            _turns.notify_all()
