"""What all readers have in common."""

import abc
import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import pyarrow

from trainer.data.sources.data_file import Piece
from trainer.data.sources.storage import Storage
from trainer.spec.sources.files import compression_of

MAX_RECORD_BYTES = 64 << 20
_GOLDEN_RATIO = 0x9E3779B9  # of 2**32


class BadRecord(Exception):
    """Readers yield this in a record's place, so that reading can go on after it."""

    def __init__(self, problem: str, hint: str = "Fix or remove it.") -> None:
        super().__init__(problem)
        self.problem, self.hint = problem, hint


def too_large() -> BadRecord:
    return BadRecord(f"a record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB", "Split it.")


def not_utf8() -> BadRecord:
    return BadRecord("this is not UTF-8 text", "Save the file as UTF-8.")


def is_unicode(text: str) -> bool:
    """False for the lone surrogates that stand for undecodable bytes, or that JSON can spell."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


Record = dict[str, Any]
Cursor = Any  # a JSON value that only the reader which made it understands
# The record's number, which identifies it in its file; the cursor from which reading goes on; the record.
Entry = tuple[int, Cursor, Record | BadRecord]


@dataclass(frozen=True)
class Wanted:
    text_field: str  # under which a record without fields holds its text
    fields: frozenset[str] | None  # the top-level ones that are used, or None for all
    whole_files: bool
    skips: bool  # whether reading goes on after a bad record


class Reader(abc.ABC):
    def __init__(self, piece: Piece, storage: Storage, wanted: Wanted) -> None:
        self.piece, self.storage, self.wanted = piece, storage, wanted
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

    def decompressed(self, stream: io.BufferedReader, buffer_bytes: int = 1 << 16) -> io.BufferedReader:
        match compression_of(self.path):
            case "gzip":
                return cast(io.BufferedReader, gzip.GzipFile(fileobj=stream))
            case "zstd":
                return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"), buffer_bytes)
        return stream
