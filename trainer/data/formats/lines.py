"""JSON Lines and text."""

import abc
import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from trainer.data.formats import skipping
from trainer.data.formats.json_text import array_items, parse_json
from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    BadRecord,
    Cursor,
    Entry,
    Reader,
    Record,
    is_unicode,
    not_utf8,
    too_large,
)
from trainer.data.formats.text_file import decoded, is_plain, open_plain
from trainer.data.sources.text_shape import TextShape
from trainer.spec.errors import UserError

_MAX_BYTES_TO_COUNT_LINES = 1 << 30
_CHUNK = 1 << 20


def _skip_rest(stream: IO[Any], line: bytes | str) -> int:
    """Of a line that is too long. Returns how much that was."""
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
            with self.open(range(max(piece.start - 1, 0) if cursor is None else cursor, piece.end)) as stream:
                self._is_by_offset = is_plain(self, stream)
                if self._is_by_offset:
                    yield from self._by_offset(stream, cursor)
                    return
        if cursor:
            with self.open(range(piece.file.size)) as stream:
                if caught_up := self._catch_up(stream, cursor):
                    plain, shape, first = caught_up
                    yield from self._by_number(plain, shape, cursor, first)
                    return
        with self.open(range(piece.file.size)) as stream:
            plain, shape = open_plain(self, stream)
            self._is_array = shape.is_array
            yield from (self._by_item if self._is_array else self._by_number)(plain, shape, cursor or 0)

    def _catch_up(
        self, stream: io.BufferedReader, lines: int
    ) -> tuple[io.BufferedReader, TextShape, int] | None:
        """The bytes from a place in its first `lines` lines, and that index. None if each must be read."""
        try:
            plain, shape = open_plain(self, stream, skipping.BLOCK_BYTES)
            if shape.codec != "utf-8" or shape.is_array:
                return None
            return plain, shape, skipping.pass_blocks(self.path, plain, lines, shape.newline)
        except (UserError, MemoryError):
            raise
        except Exception:  # Damage takes a whole block with it, and these are larger than the first read's.
            return None

    def _by_offset(self, stream: io.BufferedReader, cursor: int | None) -> Iterator[Entry]:
        """A line belongs to the piece that holds its first byte."""
        offset, end = self._span.start, self.piece.end
        stream.seek(offset)
        if cursor is None and self.piece.start:
            offset += len(stream.readline(end - offset))
        while offset < end and (line := stream.readline(MAX_RECORD_BYTES + 1)):
            start, offset = offset, offset + len(line)
            if len(line) > MAX_RECORD_BYTES:
                yield start, start, too_large()
                offset += _skip_rest(stream, line)
            elif (record := self._record_in(line)) is not None:
                yield start, offset, record

    def _by_number(
        self, plain: io.BufferedReader, shape: TextShape, skipped: int, first: int = 0
    ) -> Iterator[Entry]:
        is_whole = self.piece.size == self.piece.file.size
        stream: IO[Any] = plain if shape.has_plain_lines else decoded(plain, shape)
        for index in itertools.count(first):
            if not (line := stream.readline(MAX_RECORD_BYTES + 1)):
                return
            is_own = index >= skipped and (is_whole or self.owns(index))
            if len(line) > MAX_RECORD_BYTES:
                if is_own or self.wanted.source.on_error == "fail":  # The rest of it may be very long.
                    yield index + 1, index + 1, too_large()
                _skip_rest(stream, line)
            elif is_own and (record := self._record_in(line)) is not None:
                yield index + 1, index + 1, record

    def _record_in(self, line: bytes | str) -> Record | BadRecord | None:
        try:
            text = line.decode() if isinstance(line, bytes) else line
        except UnicodeDecodeError:
            return not_utf8()
        if text is line and not is_unicode(text):
            return not_utf8()
        text = text.removeprefix("\ufeff").rstrip("\r\n")
        return self.parse(text) if text and not text.isspace() else None

    def _by_item(self, plain: io.BufferedReader, shape: TextShape, skipped: int) -> Iterator[Entry]:
        for index, item in enumerate(array_items(decoded(plain, shape), is_legacy=self.wanted.is_legacy)):
            if index >= skipped and self.owns(index):
                yield (
                    index + 1,
                    index + 1,
                    item if isinstance(item, dict) else BadRecord("this is not a JSON object"),
                )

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
        return parse_json(line, is_legacy=self.wanted.is_legacy)


class TextLinesReader(_LinesReader):
    def parse(self, line: str) -> Record:
        return {self.wanted.text_fields[0]: line}


class WholeTextReader(Reader):
    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        if self.piece.start == 0 and cursor is None:
            with self.open(range(self.piece.file.size)) as stream:
                plain, shape = open_plain(self, stream)
                lines = decoded(plain, replace(shape, newline=None))
                text = lines.read(MAX_RECORD_BYTES + 1).removeprefix("\ufeff")
                yield (
                    1,
                    1,
                    too_large() if len(text) > MAX_RECORD_BYTES else {self.wanted.text_fields[0]: text},
                )

    def place(self, number: int) -> str:
        return self.path
