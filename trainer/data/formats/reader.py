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
from trainer.spec.text import BYTE_ORDER_MARK

MAX_RECORD_BYTES = 64 << 20
_GOLDEN_RATIO = 0x9E3779B9  # of 2**32


class BadRecord(Exception):
    """Readers yield this in a record's place, so that reading can go on after it."""

    def __init__(self, problem: str, hint: str = "Fix or remove it.") -> None:
        super().__init__(problem)
        self.problem, self.hint = problem, hint


class MissingColumns(BadRecord):
    """A fault in a table's heading shows so, and the reader has a hint for that."""


class Inexpressible(BadRecord):
    """The record is sound, and the recipe's template is at fault. So a launch that meets one is refused."""


class Unconfirmed(BadRecord):
    """The fault may lie in the transfer or in the user's code, and may not recur. So a run tries again."""


def too_large() -> BadRecord:
    return BadRecord(f"a record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB", "Split it.")


def not_utf8() -> BadRecord:
    return BadRecord(
        "this is not UTF-8 text", "Save the file as UTF-8, or name its `encoding` in the source."
    )


def is_unicode(text: str) -> bool:
    """False for the lone surrogates that stand for undecodable bytes, or that JSON can spell."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class Padded(dict[str, Any]):
    """This is a table's struct, which has a null for each key that only other rows have."""


Record = dict[str, Any]
Cursor = Any  # a JSON value that only the reader which made it understands
# The record's number, which identifies it in its file; the cursor from which reading goes on; the record.
Entry = tuple[int, Cursor, Record | BadRecord]


@dataclass(frozen=True)
class ReadOptions:
    source: Source
    text_fields: Sequence[str]  # A record without fields holds its text under the first.
    fields: frozenset[str] | None  # the top-level ones that are used, or None for all
    compared: frozenset[str]  # those of them that `where` looks at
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
        """The piece's records, from its start or from a cursor. Any exception means a damaged file."""

    @abc.abstractmethod
    def place(self, number: int) -> str:
        """Where a record is, for a person."""

    def missing_field_hint(self) -> str:
        """What else may be wrong, when a record lacks the field that the recipe names."""
        return ""

    def progress(self, number: int) -> float:
        """About what part of the piece lies before the latest record."""
        assert self._stream is not None
        return min((self._stream.tell() - self._span.start) / max(len(self._span), 1), 1)

    def open(self, span: range = range(0)) -> io.BufferedReader:
        """`span` is the bytes that will be read in order."""
        is_shared = self.piece.size < self.piece.file.size
        self._stream, self._span = self.storage.open(self.piece.file, span, is_shared=is_shared), span
        return self._stream

    def owns(self, index: int) -> bool:
        """For a file that can only be read from its start: records get evenly scattered places."""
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
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` makes
_GZIP_FORMAT = 31  # zlib's `wbits`
_INPUT_BYTES, _OUTPUT_BYTES = 16 << 10, 64 << 10


def decompress(stream: io.BufferedReader, compression: Compression) -> io.BufferedReader:
    if compression == "gzip":
        return io.BufferedReader(_Gunzip(stream), _OUTPUT_BYTES)
    return cast(io.BufferedReader, zstd.ZstdFile(stream, options=_ANY_WINDOW))


class _Gunzip(io.RawIOBase):
    """ISA-L inflates faster than zlib, but its `igzip` file object is not used.

    That one drops the last records of a cut-off file, and fetches 512 KiB just to read a file's head.
    """

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._member = stream, isal_zlib.decompressobj(_GZIP_FORMAT)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._member.eof:
                rest = self._member.unused_data.lstrip(b"\0")  # A tape's blocks are padded so.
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
    """Leave `stream` at its start. Damage ends the head, and the reader then meets it again."""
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
    """Bytes that are not text spoil only their own record, if the codec allows that."""
    errors = "strict" if shape.codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(plain, shape.codec, errors, shape.newline)


def line_text(line: bytes | str, errors: str = "strict") -> str:
    """Any line may start with a byte order mark, since `cat` keeps that of each file that it joins."""
    text = line.decode("utf-8", errors) if isinstance(line, bytes) else line
    return text.removeprefix(BYTE_ORDER_MARK)
