"""Decode text as UTF-8, or as UTF-16 if it has a byte order mark. The encoding is never guessed."""

import codecs
from pathlib import Path

import webencodings

from trainer.spec.errors import RequestError

MAX_BYTES = 256 * 1024
BYTE_ORDER_MARK = "\ufeff"
_CODECS_THAT_DROP_THE_MARK = {
    "utf-8": "utf-8-sig",
    **dict.fromkeys(("utf-16-le", "utf-16-be"), "utf-16"),
    **dict.fromkeys(("utf-32-le", "utf-32-be"), "utf-32"),
}


def decode(content: bytes, errors: str = "strict") -> str:
    """Return the text without its byte order mark."""
    return webencodings.decode(content, webencodings.UTF8, errors)[0]


def codec_of(head: bytes, encoding: str | None = None) -> str:
    """Name the codec that reads a stream with this head as `decode` would, or in the given encoding."""
    codec = codecs.lookup(encoding or webencodings.decode(head[:2], webencodings.UTF8)[1].name).name
    is_marked = head[:4].decode(codec, "ignore").startswith(BYTE_ORDER_MARK)
    return _CODECS_THAT_DROP_THE_MARK.get(codec, codec) if is_marked else codec


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Read a small text file, and normalize its line endings."""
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
