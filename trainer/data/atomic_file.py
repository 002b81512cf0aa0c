"""Write a large file so that it appears whole or not at all, even after a power cut."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_file(folder: str, prefix: str, publish: Callable[[str], object]) -> Iterator[str]:
    """A temporary path in `folder` to write to. `publish` moves or uploads it, once it is on the disk."""
    path = os.path.join(folder, prefix + secrets.token_hex(8))
    try:
        yield path
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        publish(path)
    finally:
        Path(path).unlink(missing_ok=True)
