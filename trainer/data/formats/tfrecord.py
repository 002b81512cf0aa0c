"""TFRecord: each record has its length before it, and both have a checksum."""

import io
import struct
from collections.abc import Iterator

import google_crc32c

from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    Cursor,
    Entry,
    Reader,
    Unconfirmed,
    too_large,
)
from trainer.data.formats.tf_example import parser_for
from trainer.spec.sources.files import compression_of

_HEADER, _CHECKSUM = struct.Struct("<8sI"), struct.Struct("<I")
_FRAME_BYTES = _HEADER.size + _CHECKSUM.size


class TfRecordReader(Reader):
    """A cursor is [records, bytes] read so far."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        records_read, bytes_read = cursor or (0, 0)
        can_seek = not compression_of(self.path)
        with self.open(range(bytes_read * can_seek, self.piece.file.size)) as raw:
            stream, index, offset, parse = self.decompressed(raw), 0, 0, None
            while (frame := _read_frame(stream, index + 1)) is not None:
                content, checksum = frame
                parse = parse or parser_for(content, self)
                index, offset = index + 1, offset + len(content) + _FRAME_BYTES
                if index <= records_read and can_seek:
                    index, offset = records_read, stream.seek(bytes_read)
                elif index > records_read and self.owns(index - 1):
                    is_intact = _masked_checksum(content) == checksum
                    yield (
                        index,
                        [index, offset],
                        parse(content) if is_intact else Unconfirmed("its checksum is wrong"),
                    )

    def place(self, number: int) -> str:
        return f"{self.path}, record {number}"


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
