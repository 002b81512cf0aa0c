"""From bytes to text: UTF-8, or UTF-16 that has a byte order mark. Nothing guesses a character set."""

from pathlib import Path

import webencodings

from trainer.spec.errors import RequestError

MAX_BYTES = 256 * 1024


def _decode(content: bytes, errors: str) -> tuple[str, webencodings.Encoding]:
    return webencodings.decode(content, webencodings.UTF8, errors)


def decode(content: bytes, errors: str = "strict") -> str:
    """Without the mark."""
    return _decode(content, errors)[0]


def codec_of(head: bytes) -> str:
    """The codec for a stream that starts so. It leaves the mark in the text."""
    return _decode(head[:2], "ignore")[1].name


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A small file, with any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise RequestError(
            f"{path} is larger than the limit of {max_bytes // 1024} KiB.", hint="Is it the right file?"
        )
    try:
        return decode(raw).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(
            f"{path}:{line}: this is not UTF-8 text.", hint="Save the file as UTF-8."
        ) from None
