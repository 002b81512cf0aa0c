"""Read ArrayRecord and TFRecord files, whose records are tf.train.Examples, JSON or plain text."""

import contextlib
import functools
import io
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import google_crc32c
from array_record.python import array_record_module
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from trainer.data.formats.json_text import parse_json
from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    BadRecord,
    Cursor,
    Entry,
    Reader,
    Record,
    RetryableFault,
    not_utf8,
    too_large,
)
from trainer.data.sources.data_file import BUCKET_PREFIXES
from trainer.spec.errors import RequestError, WorkError, summary
from trainer.spec.faults import with_retries
from trainer.spec.sources.files import compression_of, is_url

_BYTES_AT_A_TIME, _MAX_RECORDS_AT_A_TIME = 1 << 20, 1024
# By default each open file holds 16 MiB for each core, and a host has many open.
_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"


class ArrayRecordReader(Reader):
    """This assumes that records are spread evenly over the bytes. A cursor counts the records read."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        piece = self.piece
        if is_url(self.path) and not self.path.startswith(BUCKET_PREFIXES):
            raise RequestError(
                f"{self.path}: ArrayRecord can be read only from a disk or from gs://.",
                hint="Copy it to one.",
            )
        self.storage.check_unchanged(piece.file)
        self._file: Any = None
        try:
            count = self._call(lambda file: file.num_records())
            first, last = (count * at // piece.file.size for at in (piece.start, piece.end))
            self._records = range(first, last)
            step = min(max(_BYTES_AT_A_TIME * count // piece.file.size, 1), _MAX_RECORDS_AT_A_TIME)
            start, parse = first if cursor is None else cursor, None
            while start < last:
                end = min(start - start % step + step, last)  # A resume then meets damage at the same record.
                parse = parse or _parser_for(self._read(0, 1)[0], self)
                for number, content in enumerate(self._read(start, end), start + 1):
                    yield number, number, parse(content)
                start = end
        finally:
            self._close()

    def progress(self, number: int) -> float:
        return (number - self._records.start) / len(self._records)

    def _read(self, start: int, end: int) -> list[bytes]:
        return self._call(lambda file: file.read(start, end))

    def _call(self, action: Callable[[Any], Any]) -> Any:
        attempt = functools.partial(self._attempt, action)
        if not is_url(self.path):
            return attempt()
        try:
            return with_retries(attempt, self.path)
        except RuntimeError as error:  # It may be the network's fault, so `on_error: skip` must not apply.
            raise WorkError(
                f"Cannot read {self.path}: {summary(error)}.", hint="Check that it is complete and reachable."
            ) from error

    def _attempt(self, action: Callable[[Any], Any]) -> Any:
        try:
            if self._file is None:
                path = self.storage.locate(self.path).replace("gcs://", "gs://", 1)
                self._file = array_record_module.ArrayRecordReader(path, _OPTIONS)
            if not self._file.ok():
                self._file.close()  # raises the reason
            return action(self._file)
        except RuntimeError:
            self._close()  # A reader that has failed cannot be used again.
            raise

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(RuntimeError):
                file.close()


_HEADER, _CHECKSUM = struct.Struct("<8sI"), struct.Struct("<I")
_FRAME_BYTES = _HEADER.size + _CHECKSUM.size


class TfRecordReader(Reader):
    """Each record follows its length, and both have checksums. A cursor is the [records, bytes] read."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        records_read, bytes_read = cursor or (0, 0)
        can_seek = not compression_of(self.path)
        with self.open(range(bytes_read if can_seek else 0, self.piece.file.size)) as raw:
            stream, index, offset, parse = self.decompressed(raw), 0, 0, None
            while (frame := _read_frame(stream, index + 1)) is not None:
                content, checksum = frame
                parse = parse or _parser_for(content, self)
                index, offset = index + 1, offset + len(content) + _FRAME_BYTES
                if index <= records_read and can_seek:
                    index, offset = records_read, stream.seek(bytes_read)
                elif index > records_read and self.owns(index - 1):
                    is_intact = _masked_checksum(content) == checksum
                    record = parse(content) if is_intact else RetryableFault("its checksum is wrong")
                    yield index, [index, offset], record


def _read_frame(stream: io.BufferedReader, number: int) -> tuple[bytes, int] | None:
    if not (header := stream.read(_HEADER.size)):
        return None
    if len(header) == _HEADER.size:
        length_bytes, checksum = _HEADER.unpack(header)
        if _masked_checksum(length_bytes) != checksum:
            raise ValueError(f"record {number} does not start as a TFRecord does")
        if (length := int.from_bytes(length_bytes, "little")) > MAX_RECORD_BYTES:
            raise ValueError(f"at record {number}, {too_large().problem}")
        content, footer = stream.read(length), stream.read(_CHECKSUM.size)
        if len(footer) == _CHECKSUM.size:
            return content, _CHECKSUM.unpack(footer)[0]
    raise EOFError(f"it is cut off in record {number}")


def _masked_checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = {"bytes_list": _Field.TYPE_BYTES, "float_list": _Field.TYPE_FLOAT, "int64_list": _Field.TYPE_INT64}


@functools.cache
def _example_type() -> Any:
    """Define a message with the wire format of tf.train.Example, whose own class needs TensorFlow."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    repeated, nested = {"label": _Field.LABEL_REPEATED}, {"type": _Field.TYPE_MESSAGE}
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (name, kind) in enumerate(_LISTS.items(), 1):
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, **repeated)
        feature.field.add(name=name, number=number, type_name=f".{name}", oneof_index=0, **nested)
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature", **nested)
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name=".Entry", **repeated, **nested)
    file.message_type.add(name="Example").field.add(
        name="features", number=1, type_name=".Features", **nested
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def write_example(name: str, value: str | Sequence[int]) -> bytes:
    example = _example_type()()
    feature = example.features.feature.add(key=name).value
    if isinstance(value, str):
        feature.bytes_list.value.append(value.encode())
    else:
        feature.int64_list.value.extend(value)
    return example.SerializeToString()


def _parser_for(first: bytes, reader: Reader) -> Callable[[bytes], Record | BadRecord]:
    """Choose the format by the file's first record, so that a broken one is never read as plain text."""
    is_example = isinstance(_parse_example(first, ()), dict)
    is_json = first.startswith(b"{") and isinstance(parse_json(first.decode(errors="replace")), dict)
    options, lists = reader.options, {*reader.piece.file.lists, "tokens", "input_ids"}

    def parse(content: bytes) -> Record | BadRecord:
        if len(content) > MAX_RECORD_BYTES:
            return too_large()
        if is_example:
            return _parse_example(content, lists)
        try:
            text = content.decode()
        except UnicodeDecodeError:
            return not_utf8()
        return parse_json(text) if is_json else {options.text_fields[0]: text}

    return parse


def _parse_example(content: bytes, lists: Any) -> Record | BadRecord:
    try:
        entries = _example_type().FromString(content).features.feature
    except message.DecodeError:
        entries = None
    if not entries:
        return BadRecord("this is not a tf.train.Example, as the file's first record is")
    record: Record = {}
    for entry in entries:
        kind = entry.value.WhichOneof("kind")
        values = getattr(entry.value, kind).value[:] if kind else []
        if kind == "bytes_list":
            values = list(map(_text_or_bytes, values))
        elif kind == "float_list":
            values = [float(f"{value:.7g}") for value in values]  # A stored 0.7 must be >= 0.7.
        *parents, name = entry.key.split("/")  # TFDS joins the names of nested features with slashes.
        holder = functools.reduce(lambda outer, key: outer.setdefault(key, {}), parents, record)
        holder[name] = values[0] if len(values) == 1 and entry.key not in lists else values
    return record


def _text_or_bytes(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value
