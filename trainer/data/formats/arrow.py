"""Arrow's file format, and its stream format, which `datasets` saves. Only needed batches are fetched."""

import functools
import io
import struct
from collections.abc import Callable, Iterator

import pyarrow.ipc

from trainer.data.formats.columns import choose_columns, records_of
from trainer.data.formats.reader import Cursor, Entry, Reader

_FILE_MAGIC, _MESSAGE_MARK = b"ARROW1", b"\xff\xff\xff\xff"
_RECORD_BATCH = 3  # in Message.fbs, as are the next two
_KIND_FIELD, _BODY_LENGTH_FIELD = 1, 3
_ROW_BITS = 32

# The bytes over which a batch's rows are taken to be spread, and how to read it.
_Batch = tuple[range, Callable[[], pyarrow.RecordBatch]]


class ArrowReader(Reader):
    """A record's number, and the cursor after it, is its batch and its row in one."""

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
                batch = batch.select(choose_columns(self, batch.schema))
                low, high = (
                    len(batch) * min(max(at - span.start, 0), len(span)) // len(span)
                    for at in (piece.start, piece.end)
                )
                low = max(low, rows_read) if index == first_batch else low
                self._batch_bytes, self._batch_rows = span, len(batch)
                records = records_of(batch[low:high], self.wanted)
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
    """A stream has no index, and pyarrow cannot pass over a batch unread. So this walks the headers."""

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
        end = start + 8 + header_size + _field(header, _BODY_LENGTH_FIELD, "<Q")
        if _field(header, _KIND_FIELD, "<B") == _RECORD_BATCH:
            yield range(span_start, end), functools.partial(read_batch, preamble, start, end)
            span_start = end
        else:
            preamble += read(start, end)  # the schema, and dictionaries
        start = end


def _field(flatbuffer: bytes, index: int, struct_format: str) -> int:
    """A number in the root table. One that is left out is 0."""
    (table,) = struct.unpack_from("<I", flatbuffer)
    offsets = table - struct.unpack_from("<i", flatbuffer, table)[0]
    slot = 4 + 2 * index
    has_slot = slot < struct.unpack_from("<H", flatbuffer, offsets)[0]
    offset = struct.unpack_from("<H", flatbuffer, offsets + slot)[0] if has_slot else 0
    return struct.unpack_from(struct_format, flatbuffer, table + offset)[0] if offset else 0
