"""Open a file of text, JSON or CSV, and tell how its lines and characters are written."""

import contextlib
import io
from collections.abc import Callable

from trainer.data.formats.compression import DAMAGE
from trainer.data.formats.reader import Reader
from trainer.data.sources.text_shape import HEAD_BYTES, TextShape, is_named_json, settles_shape, shape_of
from trainer.spec.errors import RequestError
from trainer.spec.sources.files import is_url
from trainer.spec.text import codec_of, decode


def read_head(
    reader: Reader, stream: io.BufferedReader, is_enough: Callable[[bytes], bool] = settles_shape
) -> bytes:
    """Decompressed. `stream` is left at its start. Damage ends the head, and is met again by the reader."""
    head, plain = b"", reader.decompressed(stream)
    with contextlib.suppress(*DAMAGE):
        while (
            not is_enough(head) and len(head) < HEAD_BYTES and (more := plain.read1(HEAD_BYTES - len(head)))
        ):
            head += more
    stream.seek(0)
    return head


def checked_shape(reader: Reader, head: bytes) -> TextShape:
    encoding, start = reader.wanted.source.encoding, head[:64]
    # These would pass for UTF-8, or for UTF-16, with zeros between their letters.
    if not encoding and (text := start.decode(codec_of(start), "ignore")).count("\0") > max(
        len(text) // 4, 1
    ):
        width = 32 if start.count(0) > len(start) * 0.6 else 16
        order = "" if text.startswith("\ufeff") else "-le" if start[0] else "-be"
        raise RequestError(
            f"{reader.path} is not UTF-8 text: it is full of zero bytes.",
            hint=f"If it is text, name its encoding in the source, probably `encoding: utf-{width}{order}`.",
        )
    return shape_of(reader.path, head, encoding)


def is_plain(reader: Reader, stream: io.BufferedReader) -> bool:
    """Whether lines can be found by their bytes. A remote file was listed by its name alone."""
    file = reader.piece.file
    if reader.wanted.is_legacy:
        return file.seekable and (not is_url(file.path) or _had_plain_lines(file.path, stream.peek(1)[:4096]))
    return file.seekable and checked_shape(reader, read_head(reader, stream)).has_plain_lines


def open_plain(
    reader: Reader, stream: io.BufferedReader, buffer_bytes: int = 1 << 16
) -> tuple[io.BufferedReader, TextShape]:
    """The decompressed bytes, from the start."""
    if not reader.wanted.is_legacy:
        shape = checked_shape(reader, read_head(reader, stream))
        return reader.decompressed(stream), shape
    plain = reader.decompressed(stream, buffer_bytes)
    head = plain.peek(2)
    return plain, TextShape(codec_of(head), None, _was_array(reader.path, head))


def decoded(plain: io.BufferedReader, shape: TextShape) -> io.TextIOWrapper:
    """A byte order mark stays. Bytes that are not text spoil only their own record, if the codec allows."""
    errors = "strict" if shape.codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(plain, shape.codec, errors, shape.newline)


def _was_array(path: str, head: bytes) -> bool:
    return is_named_json(path) and decode(head, "ignore").lstrip("\ufeff\0 \t\r\n").startswith("[")


def _had_plain_lines(path: str, head: bytes) -> bool:
    sample = head.partition(b"\n")[0] if path.lower().endswith((".csv", ".tsv")) else head
    only_carriage_returns = b"\r" in sample[:-1] and b"\n" not in sample
    return codec_of(head) == "utf-8" and not (only_carriage_returns or _was_array(path, head))
