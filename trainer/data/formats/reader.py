"""What all readers have in common: records, their faults, and opening, decompressing and decoding a file."""

import abc
import contextlib
import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from isal import isal_zlib

from trainer.data.sources.data_file import Piece
from trainer.data.sources.storage import Storage
from trainer.data.sources.text_shape import HEAD_BYTES, TextShape, settles_shape, shape_of
from trainer.spec.errors import RequestError
from trainer.spec.recipe.source import Source
from trainer.spec.sources.files import Compression, compression_of

MAX_RECORD_BYTES = 64 << 20
_GOLDEN_RATIO = 0x9E3779B9  # 2**32 divided by the golden ratio, for Fibonacci hashing


class BadRecord(Exception):
    """Readers yield this in a record's place, so that reading can go on after it."""

    def __init__(self, problem: str, hint: str = "Fix or remove it.") -> None:
        super().__init__(problem)
        self.problem, self.hint = problem, hint


class MissingColumns(BadRecord):
    """A record lacks the expected columns. The reader adds a hint, since a bad heading may be the cause."""


class TemplateLimitation(BadRecord):
    """The record is valid, but the chat template cannot render it. A launch that meets one is refused."""


class RetryableFault(BadRecord):
    """The transfer or the user's code may have failed only this once, so the run restarts and retries."""


def too_large() -> BadRecord:
    return BadRecord(f"a record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB", "Split it.")


def not_utf8() -> BadRecord:
    return BadRecord(
        "this is not UTF-8 text", "Save the file as UTF-8, or name its `encoding` in the source."
    )


def is_unicode(text: str) -> bool:
    """Return False if the text has a lone surrogate, from an undecodable byte or a JSON escape."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class TableStruct(dict[str, Any]):
    """This is a table's struct, which has a null for each key that only other rows have."""


Record = dict[str, Any]
Cursor = Any  # a JSON value that only the reader which made it understands
# An entry is a record's number, which identifies it in its file, the cursor after it, and the record.
Entry = tuple[int, Cursor, Record | BadRecord]


@dataclass(frozen=True)
class ReadOptions:
    source: Source
    text_fields: Sequence[str]  # A record without fields holds its text under the first.
    fields: frozenset[str] | None  # the top-level fields that are used, or None for all
    compared: frozenset[str]  # the fields that `where` compares
    makes_examples: bool = False  # for post-training


class Reader(abc.ABC):
    def __init__(self, piece: Piece, storage: Storage, options: ReadOptions) -> None:
        self.piece, self.storage, self.options = piece, storage, options
        self.path = piece.file.path
        self.unread_fields: list[str] = []  # columns that the file has, and that are not fetched
        self._stream: io.BufferedReader | None = None
        self._span = range(0)

    @abc.abstractmethod
    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        """Yield the piece's records, from its start or from a cursor. An exception means a damaged file."""

    def place(self, number: int) -> str:
        """Describe where a record is, for a message."""
        return f"{self.path}, record {number}"

    def missing_field_hint(self) -> str:
        """Suggest another cause for a record that lacks the field that the recipe names."""
        return ""

    def progress(self, number: int) -> float:
        """Estimate the fraction of the piece that has been read."""
        assert self._stream is not None
        return min((self._stream.tell() - self._span.start) / max(len(self._span), 1), 1)

    def open(self, span: range = range(0)) -> io.BufferedReader:
        """Open the file. `span` is the range of bytes that will be read in order."""
        is_shared = self.piece.size < self.piece.file.size
        self._stream, self._span = self.storage.open(self.piece.file, span, is_shared=is_shared), span
        return self._stream

    def owns(self, index: int) -> bool:
        """Return whether a record belongs to this piece. In a file that cannot seek, a hash decides that."""
        piece = self.piece
        return piece.start <= (index * _GOLDEN_RATIO % 2**32) * piece.file.size >> 32 < piece.end

    def decompressed(self, stream: io.BufferedReader) -> io.BufferedReader:
        compression = compression_of(self.path)
        return decompress(stream, compression) if compression else stream


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE: tuple[Any, ...] = (EOFError, isal_zlib.error, zstd.ZstdError)
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # allows `zstd --long=31`
_GZIP_FORMAT = 31  # zlib's `wbits`
_INPUT_BYTES, _OUTPUT_BYTES = 16 << 10, 64 << 10


def decompress(stream: io.BufferedReader, compression: Compression) -> io.BufferedReader:
    if compression == "gzip":
        return io.BufferedReader(_Gunzip(stream), _OUTPUT_BYTES)
    return cast(io.BufferedReader, zstd.ZstdFile(stream, options=_ANY_WINDOW))


class _Gunzip(io.RawIOBase):
    """Decompresses gzip with ISA-L, which is faster than zlib.

    ISA-L's own `igzip` drops the last records of a truncated file, and fetches 512 KiB to read a file's head.
    """

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._member = stream, isal_zlib.decompressobj(_GZIP_FORMAT)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._member.eof:
                rest = self._member.unused_data.lstrip(b"\0")  # Archivers pad blocks with zeros.
                while not rest and (more := self._stream.read(_INPUT_BYTES)):
                    rest = more.lstrip(b"\0")
                if not rest:
                    return 0
                self._member = isal_zlib.decompressobj(_GZIP_FORMAT)
            else:
                rest = self._member.unconsumed_tail or self._stream.read(_INPUT_BYTES)
            if plain := self._member.decompress(rest, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)
            if not rest and not self._member.eof:
                raise EOFError("Compressed file ended before the end-of-stream marker was reached")


def read_shape(reader: Reader, stream: io.BufferedReader, *, reads_whole_head: bool = False) -> TextShape:
    """Inspect the file's head, and rewind `stream`. Damage is ignored here, since the reader reports it."""
    head, plain = b"", reader.decompressed(stream)
    with contextlib.suppress(*DAMAGE):
        while len(head) < HEAD_BYTES and (more := plain.read1(HEAD_BYTES - len(head))):
            head += more
            if not reads_whole_head and settles_shape(head):
                break
    stream.seek(0)
    encoding = reader.options.source.encoding
    shape = shape_of(reader.path, head, encoding)
    # Zero bytes are valid UTF-8, so the decoder would let a run train on such a file.
    start = head[:64].decode(shape.codec, "ignore")
    if not encoding and start.count("\0") > max(len(start) // 4, 1):
        raise RequestError(
            f"{reader.path} is not UTF-8 text: it is full of zero bytes.",
            hint="If it is text, name its `encoding` in the source, such as utf-16-le or utf-32.",
        )
    return shape


def decoded(plain: io.BufferedReader, shape: TextShape) -> io.TextIOWrapper:
    """Decode so that an invalid byte spoils only its own record, if the codec allows that."""
    errors = "strict" if shape.codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(plain, shape.codec, errors, shape.newline)
