"""Read a small text file as people save it."""

import codecs
from pathlib import Path

from trainer.spec.errors import RequestError

MAX_BYTES = 256 * 1024


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A small text file in UTF-8 or UTF-16, with or without a byte order mark, with any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise RequestError(
            f"{path} is larger than the limit of {max_bytes // 1024} KiB.", hint="Is it the right file?"
        )
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RequestError(
            f"{path}:{line}: this is not UTF-8 text.", hint="Save the file as UTF-8."
        ) from None
