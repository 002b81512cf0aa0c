"""Read Parquet, and Arrow's file and stream formats. Only the needed row groups or batches are fetched."""

import functools
import io
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from trainer.data.formats.reader import (
    BadRecord,
    Cursor,
    Entry,
    Reader,
    ReadOptions,
    Record,
    TableStruct,
    not_utf8,
)

_BUFFER_BYTES = 4 << 20


class ParquetReader(Reader):
    """This assumes that rows are spread evenly over the file's bytes. A cursor counts the rows read."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        piece = self.piece
        with self.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_BUFFER_BYTES)
            columns = _choose_columns(self, table.schema_arrow)
            first, last = (table.metadata.num_rows * at // piece.file.size for at in (piece.start, piece.end))
            self._rows = range(first, last)
            first = first if cursor is None else cursor
            group_end = 0
            for group in range(table.num_row_groups):
                row, group_end = group_end, group_end + table.metadata.row_group(group).num_rows
                if max(row, first) >= min(group_end, last):
                    continue
                for batch in table.iter_batches(_ROWS_AT_A_TIME, [group], columns, use_threads=False):
                    low, high = max(row, first), min(row + len(batch), last)
                    if low < high:
                        records = _records_of(batch[low - row : high - row], self.options)
                        for number, record in enumerate(records, low + 1):
                            yield number, number, record
                    row += len(batch)
                    if row >= last:
                        return

    def place(self, number: int) -> str:
        return f"{self.path}, row {number}"

    def progress(self, number: int) -> float:
        return (number - self._rows.start) / len(self._rows)

    def largest_row_group_fraction(self) -> float:
        with self.open() as stream:
            metadata = pyarrow.parquet.read_metadata(stream)
        rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        return max(rows, default=0) / max(metadata.num_rows, 1)


_FILE_MAGIC, _MESSAGE_MARK = b"ARROW1", b"\xff\xff\xff\xff"
_RECORD_BATCH = 3  # This number and the next two come from Arrow's Message.fbs.
_KIND_FIELD, _BODY_LENGTH_FIELD = 1, 3
_ROW_BITS = 32

# A batch is the byte range over which its rows are assumed to be spread, and a function that reads it.
_Batch = tuple[range, Callable[[], pyarrow.RecordBatch]]


class ArrowReader(Reader):
    """One integer holds a record's batch and row. It is both the record's number and the cursor after it."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        first_batch, rows_read = divmod(cursor or 0, 1 << _ROW_BITS)
        piece = self.piece
        with self.open() as stream:
            is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
            batches = (_batches_of_file if is_file else _batches_of_stream)(stream, piece.file.size)
            for index, (span, read) in enumerate(batches):
                if span.start >= piece.end:
                    return
                if index < first_batch or span.stop <= piece.start:
                    continue
                batch = read()
                batch = batch.select(_choose_columns(self, batch.schema))
                low, high = (
                    len(batch) * min(max(at - span.start, 0), len(span)) // len(span)
                    for at in (piece.start, piece.end)
                )
                low = max(low, rows_read) if index == first_batch else low
                self._batch_bytes, self._batch_rows = span, len(batch)
                records = _records_of(batch[low:high], self.options)
                for number, record in enumerate(records, (index << _ROW_BITS) + low + 1):
                    yield number, number, record

    def place(self, number: int) -> str:
        batch, row = divmod(number, 1 << _ROW_BITS)
        return f"{self.path}, batch {batch + 1}, row {row}"

    def progress(self, number: int) -> float:
        span, rows = self._batch_bytes, number % (1 << _ROW_BITS)
        reached = span.start + len(span) * rows / self._batch_rows
        return min(max(reached - self.piece.start, 0) / self.piece.size, 1)


def _batches_of_file(stream: io.BufferedReader, size: int) -> Iterator[_Batch]:
    file = pyarrow.ipc.open_file(stream, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
    count = file.num_record_batches
    for index in range(count):
        span = range(size * index // count, size * (index + 1) // count)
        yield span, functools.partial(file.get_batch, index)


def _batches_of_stream(stream: io.BufferedReader, size: int) -> Iterator[_Batch]:
    """Walk the message headers, since a stream has no index and pyarrow cannot skip a batch unread."""

    def read(start: int, end: int) -> bytes:
        if end > size:
            raise EOFError("it is cut off")
        stream.seek(start)
        return stream.read(end - start)

    def read_batch(preamble: bytes, start: int, end: int) -> pyarrow.RecordBatch:
        return pyarrow.ipc.open_stream(preamble + read(start, end)).read_next_batch()

    preamble, start, span_start = b"", 0, 0
    while start < size:
        mark, header_size = struct.unpack("<4sI", read(start, start + 8))
        if mark != _MESSAGE_MARK:
            raise ValueError("it is not in one of Arrow's formats")
        if not header_size:
            if start + 8 < size:
                raise ValueError("there is more after the end of its stream, as if two files had been joined")
            return
        header = read(start + 8, start + 8 + header_size)
        end = start + 8 + header_size + _flatbuffer_field(header, _BODY_LENGTH_FIELD, "<Q")
        if _flatbuffer_field(header, _KIND_FIELD, "<B") == _RECORD_BATCH:
            yield range(span_start, end), functools.partial(read_batch, preamble, start, end)
            span_start = end
        else:
            preamble += read(start, end)  # the schema, and dictionaries
        start = end


def _flatbuffer_field(flatbuffer: bytes, index: int, struct_format: str) -> int:
    """Read a number from a FlatBuffer's root table. An absent field is 0."""
    (table,) = struct.unpack_from("<I", flatbuffer)
    offsets = table - struct.unpack_from("<i", flatbuffer, table)[0]
    slot = 4 + 2 * index
    has_slot = slot < struct.unpack_from("<H", flatbuffer, offsets)[0]
    offset = struct.unpack_from("<H", flatbuffer, offsets + slot)[0] if has_slot else 0
    return struct.unpack_from(struct_format, flatbuffer, table + offset)[0] if offset else 0


_ROWS_AT_A_TIME = 256


def _choose_columns(reader: Reader, schema: pyarrow.Schema) -> list[str]:
    fields = reader.options.fields
    chosen = [name for name in schema.names if fields is None or name.partition(".")[0] in fields]
    chosen = chosen or schema.names[:1]  # With no column there would be no rows to report as bad.
    reader.unread_fields = [name for name in schema.names if name not in chosen]
    return chosen


def _records_of(batch: pyarrow.RecordBatch, options: ReadOptions) -> Iterator[Record | BadRecord]:
    rows = _rows_of(batch, options)
    return (_as_written(row, batch.schema) for row in rows) if options.makes_examples else rows


def _as_written(row: Record | BadRecord, schema: pyarrow.Schema) -> Record | BadRecord:
    if isinstance(row, BadRecord):
        return row
    try:
        return {field.name: _decoded(row[field.name], field.type) for field in schema}
    except (ValueError, RecursionError):
        return BadRecord("a column of the type JSON holds something else")


def _decoded(value: Any, kind: pyarrow.DataType) -> Any:
    """Parse the `Json` feature of `datasets`, and mark structs, to tell them from parsed objects."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.StructType):
        return TableStruct({field.name: _decoded(value[field.name], field.type) for field in kind})
    if isinstance(value, list):
        item_type = kind.value_type
        if item_type.num_fields or isinstance(item_type, pyarrow.JsonType):
            return [_decoded(item, item_type) for item in value]
    return value


def _rows_of(batch: pyarrow.RecordBatch, options: ReadOptions) -> Iterator[Record | BadRecord]:
    if options.compared:
        batch = _with_floats_as_printed(batch, options.compared)
    # Asking for maps as dicts slows every column down.
    maps = "lossy" if any("map<" in str(kind) for kind in batch.schema.types) else None
    for start in range(0, len(batch), _ROWS_AT_A_TIME):
        part = batch.slice(start, _ROWS_AT_A_TIME)
        try:
            yield from part.to_pylist(maps_as_pydicts=maps)
        except UnicodeDecodeError:
            yield from (_one_record(part.slice(row, 1)) for row in range(len(part)))


def _with_floats_as_printed(batch: pyarrow.RecordBatch, names: frozenset[str]) -> pyarrow.RecordBatch:
    """Widen float32 by way of text. Cast directly, 0.7 becomes 0.699999988 and fails `score >= 0.7`."""
    for index, field in enumerate(batch.schema):
        as_text = _replacing_float32(field.type, pyarrow.string())
        if field.name.partition(".")[0] in names and as_text != field.type:
            column = batch[index].cast(as_text).cast(_replacing_float32(field.type, pyarrow.float64()))
            batch = batch.set_column(index, field.name, column)
    return batch


def _replacing_float32(kind: pyarrow.DataType, other: pyarrow.DataType) -> pyarrow.DataType:
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_replacing_float32(field.type, other)) for field in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(_replacing_float32(kind.value_type, other)))
    return other if pyarrow.types.is_float32(kind) else kind


def _one_record(row: pyarrow.RecordBatch) -> Record | BadRecord:
    try:
        return row.to_pylist(maps_as_pydicts="lossy")[0]
    except UnicodeDecodeError:
        return not_utf8()
