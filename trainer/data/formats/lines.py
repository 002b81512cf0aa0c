"""Read JSON Lines and text, from any byte of a plain file or from any line of a compressed one."""

import abc
import contextlib
import io
import itertools
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from trainer.data.formats.json_text import array_items, parse_json
from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    BadRecord,
    Cursor,
    Entry,
    Reader,
    Record,
    decoded,
    is_unicode,
    not_utf8,
    read_shape,
    too_large,
)
from trainer.data.sources.text_shape import TextShape
from trainer.spec.errors import UserError
from trainer.spec.text import BYTE_ORDER_MARK

_MAX_BYTES_TO_COUNT_LINES = 1 << 30
_CHUNK = 1 << 20


def _skip_rest_of_line(stream: IO[Any], line: bytes | str) -> int:
    skipped = 0
    while line and line[-1] not in ("\n", ord("\n")):
        line = stream.readline(_CHUNK)
        skipped += len(line)
    return skipped


class _LinesReader(Reader):
    _is_by_offset = _is_array = False

    @abc.abstractmethod
    def parse(self, line: str) -> Record | BadRecord: ...

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        piece = self.piece
        if piece.file.seekable:
            start = piece.start if cursor is None else cursor
            with self.open(range(max(start - 1, 0), piece.end)) as stream:
                self._is_by_offset = read_shape(self, stream).has_plain_lines
                if self._is_by_offset:
                    yield from self._by_offset(stream, start)
                    return
        with self.open(range(piece.file.size)) as stream:
            shape = read_shape(self, stream)
            self._is_array = shape.is_array
            if shape.is_array:
                yield from self._by_item(self.decompressed(stream), shape, cursor or 0)
            else:
                plain, first = self._catch_up(stream, shape, cursor or 0)
                yield from self._by_number(plain, shape, cursor or 0, first)

    def _catch_up(
        self, stream: io.BufferedReader, shape: TextShape, lines: int
    ) -> tuple[io.BufferedReader, int]:
        """Skip quickly to somewhere in the first `lines` lines. Return the stream, and its line's index."""
        if lines and shape.is_utf8:
            try:
                plain = self.decompressed(stream)
                return plain, _skip_blocks(self.path, plain, lines, shape.newline)
            except (UserError, MemoryError):
                raise
            except Exception:  # Read line by line instead, to stop at the same damage as the first read.
                stream.seek(0)
        return self.decompressed(stream), 0

    def _by_offset(self, stream: io.BufferedReader, first_byte: int) -> Iterator[Entry]:
        """Read the lines that start from `first_byte` on. A line belongs to the piece in which it starts."""
        offset, end = stream.seek(max(first_byte - 1, 0)), self.piece.end
        if 0 < first_byte <= end:
            offset += len(stream.readline(end - offset))
        while offset < end and (line := stream.readline(MAX_RECORD_BYTES + 1)):
            start, offset = offset, offset + len(line)
            if len(line) > MAX_RECORD_BYTES:
                yield start, start, too_large()
                offset += _skip_rest_of_line(stream, line)
            elif (record := self._record_in(line)) is not None:
                yield start, offset, record

    def _by_number(
        self, plain: io.BufferedReader, shape: TextShape, skipped: int, first: int
    ) -> Iterator[Entry]:
        is_whole = self.piece.size == self.piece.file.size
        stream: IO[Any] = plain if shape.has_plain_lines else decoded(plain, shape)
        for index in itertools.count(first):
            if not (line := stream.readline(MAX_RECORD_BYTES + 1)):
                return
            is_in_piece = index >= skipped and (is_whole or self.owns(index))
            if len(line) > MAX_RECORD_BYTES:
                if is_in_piece or self.options.source.on_error == "fail":  # The rest of it may be very long.
                    yield index + 1, index + 1, too_large()
                _skip_rest_of_line(stream, line)
            elif is_in_piece and (record := self._record_in(line)) is not None:
                yield index + 1, index + 1, record

    def _record_in(self, line: bytes | str) -> Record | BadRecord | None:
        """This runs for every line, where one more Python call makes the reader about 20% slower."""
        if isinstance(line, bytes):
            try:
                line = line.decode()
            except UnicodeDecodeError:
                return not_utf8()
        elif not is_unicode(line):
            return not_utf8()
        # Any line may start with a byte order mark, since `cat` keeps that of each file that it joins.
        text = line.removeprefix(BYTE_ORDER_MARK).rstrip("\r\n")
        return self.parse(text) if text and not text.isspace() else None

    def _by_item(self, plain: io.BufferedReader, shape: TextShape, skipped: int) -> Iterator[Entry]:
        for index, item in enumerate(array_items(decoded(plain, shape))):
            if index >= skipped and self.owns(index):
                record = item if isinstance(item, dict) else BadRecord("this is not a JSON object")
                yield index + 1, index + 1, record

    def place(self, number: int) -> str:
        if not self._is_by_offset:
            return f"{self.path}, item {number}" if self._is_array else f"{self.path}:{number}"
        if number > _MAX_BYTES_TO_COUNT_LINES:
            return f"{self.path}, the line at byte {number}"
        with self.storage.open(self.piece.file, range(number)) as stream:
            blocks = (stream.read(min(_CHUNK, number - at)) for at in range(0, number, _CHUNK))
            newlines = sum(block.count(b"\n") for block in blocks)
        return f"{self.path}:{newlines + 1}"


class JsonLinesReader(_LinesReader):
    def parse(self, line: str) -> Record | BadRecord:
        return parse_json(line)


class TextLinesReader(_LinesReader):
    def parse(self, line: str) -> Record:
        return {self.options.text_fields[0]: line}


class WholeTextReader(Reader):
    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        if self.piece.start == 0 and cursor is None:
            with self.open(range(self.piece.file.size)) as stream:
                shape = replace(read_shape(self, stream), newline=None)
                text = decoded(self.decompressed(stream), shape).read(MAX_RECORD_BYTES + 1)
                record = too_large() if len(text) > MAX_RECORD_BYTES else {self.options.text_fields[0]: text}
                yield 1, 1, record

    def place(self, number: int) -> str:
        return self.path


_decompressing: list[str] = []  # the file of each lane that holds a slot
_slots_changed = threading.Condition()


def _skip_blocks(path: str, stream: io.BufferedReader, lines: int, newline: str | None) -> int:
    """Skip undecoded blocks that end within the first `lines` lines. Return the lines skipped."""
    skipped, is_after_carriage_return = 0, False
    with _decoder_slot(path):
        while block := stream.peek(1):
            if is_after_carriage_return and block.startswith(b"\n"):
                skipped -= 1  # A CRLF that spans two blocks ends only one line.
            ends = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # faster than `count`
            if newline is None and b"\r" in block:
                ends += block.count(b"\r") - block.count(b"\r\n")
            if skipped + ends >= lines:
                break
            stream.read(len(block))
            skipped += ends
            is_after_carriage_return = newline is None and block.endswith(b"\r")
    return skipped


@contextlib.contextmanager
def _decoder_slot(path: str) -> Iterator[None]:
    """Allow about one decoder for each core, since many more take twice as long in all.

    Lanes that read the same file never wait for each other, so that they share the fetched bytes.
    """
    with _slots_changed:
        _slots_changed.wait_for(lambda: path in _decompressing or len(_decompressing) < (os.cpu_count() or 1))
        _decompressing.append(path)
        _slots_changed.notify_all()
    try:
        yield
    finally:
        with _slots_changed:
            _decompressing.remove(path)
            _slots_changed.notify_all()
