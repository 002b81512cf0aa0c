"""Read the documents of one piece of a file, from its start or from a saved cursor."""

import gzip
import io
import itertools
import json
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO, TextIO, cast

import pyarrow.parquet

from trainer.data.shares import Piece
from trainer.data.storage import UTF16_MARKS, Storage
from trainer.spec.errors import WorkError
from trainer.spec.files import Format, format_of, is_gzip
from trainer.spec.recipe import Source

MAX_RECORD_BYTES = 64 << 20
_MOST_READ_AHEAD = 4 << 20
_LEAST_READ_AHEAD = 4 << 10
_MOST_BYTES_TO_COUNT_LINES = 1 << 30
_GOLDEN_RATIO = 0x9E3779B9  # of 2**32

# A document, and the cursor from which reading goes on after it.
Record = tuple[str, int]


class _BadRecord(Exception):
    def __init__(self, problem: str, hint: str = "Mend or remove it.") -> None:
        self.problem, self.hint = problem, hint

    def at(self, place: str) -> WorkError:
        return WorkError(f"{place}: {self.problem}.", hint=self.hint)


def read_piece(
    piece: Piece, cursor: int | None, source: Source, storage: Storage
) -> Generator[Record, None, None]:
    file_format = format_of(piece.file.path)
    if file_format == "parquet":
        read, read_ahead = _parquet_rows, _LEAST_READ_AHEAD  # pyarrow asks for exact ranges
    else:
        is_whole = file_format == "text" and source.document == "file"
        read = _whole_file if is_whole else _lines_by_offset if piece.file.seekable else _lines_by_number
        # A reader overshoots its piece by up to this much, so keep it a small part of the piece.
        read_ahead = min(max((piece.end - piece.start) // 16, _LEAST_READ_AHEAD), _MOST_READ_AHEAD)
    try:
        with storage.open(piece.file, read_ahead) as stream:
            yield from (record for record in read(stream, piece, cursor, source) if record[0].strip())
    except WorkError:
        raise
    except Exception as error:  # Each decoder and each remote file system has errors of its own.
        raise WorkError(
            f"Cannot read {piece.file.path}: {error}",
            hint="Check that the file is complete, reachable, and what its name says it is.",
        ) from error


def _lines_by_offset(stream: BinaryIO, piece: Piece, cursor: int | None, source: Source) -> Iterator[Record]:
    """A line belongs to the piece that holds its first byte."""
    offset = max(piece.start - 1, 0) if cursor is None else cursor
    stream.seek(offset)
    lines, file_format = io.BufferedReader(_Borrowed(stream)), format_of(piece.file.path)
    if cursor is None and piece.start:
        offset += len(lines.readline(piece.end - offset))
    while offset < piece.end and (line := lines.readline(MAX_RECORD_BYTES + 1)):
        try:
            _check_size(len(line))
            text = _document(line.decode("utf-8", "surrogateescape"), file_format, source)
        except _BadRecord as bad:
            raise bad.at(_line_at(stream, piece, offset)) from None
        offset += len(line)
        yield text, offset


def _lines_by_number(stream: BinaryIO, piece: Piece, cursor: int | None, source: Source) -> Iterator[Record]:
    """For a file that can only be read from its start: lines get evenly scattered places."""
    lines, file_format = _decoded(stream, piece), format_of(piece.file.path)
    for index in itertools.count():
        if not (line := lines.readline(MAX_RECORD_BYTES + 1)):
            return
        place = (index * _GOLDEN_RATIO % 2**32) * piece.file.size >> 32
        try:
            _check_size(len(line))
            if index >= (cursor or 0) and piece.start <= place < piece.end:
                yield _document(line, file_format, source), index + 1
        except _BadRecord as bad:
            raise bad.at(f"{piece.file.path}:{index + 1}") from None


def _whole_file(stream: BinaryIO, piece: Piece, cursor: int | None, source: Source) -> Iterator[Record]:
    if piece.start == 0 and cursor is None:
        text = _decoded(stream, piece).read(MAX_RECORD_BYTES + 1)
        try:
            _check_size(len(text))
            yield _valid_unicode(text), 1
        except _BadRecord as bad:
            raise bad.at(piece.file.path) from None


def _parquet_rows(stream: BinaryIO, piece: Piece, cursor: int | None, source: Source) -> Iterator[Record]:
    """Rows are spread evenly over the file's bytes. Only the text column of the needed groups is fetched."""
    table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_MOST_READ_AHEAD)
    if source.text not in table.schema_arrow.names:
        raise _missing_field(source, table.schema_arrow.names).at(piece.file.path)
    first, last = (table.metadata.num_rows * edge // piece.file.size for edge in (piece.start, piece.end))
    first = first if cursor is None else cursor
    group_end = 0
    for group in range(table.num_row_groups):
        row, group_end = group_end, group_end + table.metadata.row_group(group).num_rows
        if max(row, first) >= min(group_end, last):
            continue
        for batch in table.iter_batches(256, row_groups=[group], columns=[source.text], use_threads=False):
            low, high = max(row, first), min(row + len(batch), last)
            values = batch.column(0).slice(low - row, high - low).to_pylist() if low < high else []
            for number, value in enumerate(values, low + 1):
                try:
                    yield _text_of(value, source), number
                except _BadRecord as bad:
                    raise bad.at(f"{piece.file.path}, row {number}") from None
            row += len(batch)
            if row >= last:
                return


class _Borrowed(io.RawIOBase):
    """Lets `io` buffer any stream, without closing it. fsspec's own `readline` takes no limit."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _decoded(stream: BinaryIO, piece: Piece) -> TextIO:
    plain = cast(BinaryIO, gzip.GzipFile(fileobj=stream)) if is_gzip(piece.file.path) else stream
    buffered = io.BufferedReader(_Borrowed(plain))
    if buffered.peek(2).startswith(UTF16_MARKS):
        return io.TextIOWrapper(buffered, "utf-16")
    return io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape")


def _document(line: str, file_format: Format, source: Source) -> str:
    line = _valid_unicode(line).removeprefix("\ufeff").rstrip("\r\n")
    if file_format == "text" or not line.strip():
        return line
    hint = "JSON Lines holds one whole JSON object on each line."
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise _BadRecord(f"invalid JSON at column {error.colno}: {error.msg}", hint) from None
    except (RecursionError, ValueError):
        raise _BadRecord("the JSON is nested too deeply, or holds a number that is too long") from None
    if not isinstance(record, dict):
        raise _BadRecord("this line is not a JSON object", hint)
    if source.text not in record:
        raise _missing_field(source, list(record))
    return _text_of(record[source.text], source)


def _text_of(value: Any, source: Source) -> str:
    if not isinstance(value, str):
        raise _BadRecord(f"'{source.text}' is {'null' if value is None else f'{value!r:.40}'}, not text")
    _check_size(len(value))
    return _valid_unicode(value)


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _BadRecord("this is not UTF-8 text", "Save the file as UTF-8.") from None
    return text


def _check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise _BadRecord(f"a record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB", "Split it.")


def _missing_field(source: Source, fields: list[str]) -> _BadRecord:
    return _BadRecord(
        f"there is no field '{source.text}'; the fields are {', '.join(fields[:20]) or 'none'}",
        "Name the right one in the source, as `text: FIELD`.",
    )


def _line_at(stream: BinaryIO, piece: Piece, offset: int) -> str:
    if offset > _MOST_BYTES_TO_COUNT_LINES:
        return f"{piece.file.path}, the line at byte {offset}"
    stream.seek(0)
    blocks = (stream.read(min(_MOST_READ_AHEAD, offset - at)) for at in range(0, offset, _MOST_READ_AHEAD))
    newlines = sum(block.count(b"\n") for block in blocks)
    return f"{piece.file.path}:{newlines + 1}"
