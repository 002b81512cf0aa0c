"""JSON Lines and text."""

import abc
import io
import itertools
import json
from collections.abc import Iterator
from typing import IO, AnyStr

import pydantic_core

from trainer.data.formats import skipping
from trainer.data.formats.json_array import array_items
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
from trainer.data.sources.data_file import has_plain_lines, is_json_array
from trainer.spec.errors import UserError
from trainer.spec.sources.files import is_url
from trainer.spec.text import codec_of

_MAX_BYTES_TO_COUNT_LINES = 1 << 30
_CHUNK = 1 << 20


def decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    """A byte order mark stays. Bytes that are not UTF-8 spoil only their own record."""
    encoding = codec_of(stream.peek(2))
    return io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict")


def is_plain(reader: Reader, stream: io.BufferedReader) -> bool:
    """Whether lines can be found by their bytes. A remote file was listed by its name alone."""
    file = reader.piece.file
    return file.seekable and (not is_url(file.path) or has_plain_lines(file.path, stream.peek(1)[:4096]))


def parse_json(text: str) -> Record | BadRecord:
    hint = "JSON Lines holds one whole JSON object on each line."
    try:
        try:
            record = pydantic_core.from_json(text, cache_strings="keys")
        except ValueError:
            record = json.loads(text)  # which is slower, but reads more and explains better
    except json.JSONDecodeError as error:
        return BadRecord(f"invalid JSON at column {error.colno}: {error.msg}", hint)
    except (RecursionError, ValueError):
        return BadRecord("the JSON is nested too deeply, or holds a number that is too long")
    return record if isinstance(record, dict) else BadRecord("this line is not a JSON object", hint)


def _skip_rest(stream: IO[AnyStr], line: AnyStr, newline: AnyStr) -> int:
    """Of a line that is too long. Returns how much that was."""
    skipped = 0
    while line and not line.endswith(newline):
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
                    yield from self._by_number(caught_up[0], cursor, first=caught_up[1])
                    return
        with self.open(range(piece.file.size)) as stream:
            plain = self.decompressed(stream)
            self._is_array = is_json_array(self.path, plain.peek(1))
            yield from (self._by_item if self._is_array else self._by_number)(decoded(plain), cursor or 0)

    def _catch_up(self, stream: io.BufferedReader, lines: int) -> tuple[io.TextIOWrapper, int] | None:
        """The text from a place in its first `lines` lines, and that index. None if each must be read."""
        try:
            plain = self.decompressed(stream, skipping.BLOCK_BYTES)
            head = plain.peek(2)
            if codec_of(head) != "utf-8" or is_json_array(self.path, head):
                return None
            return decoded(plain), skipping.pass_blocks(self.path, plain, lines)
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
                offset += _skip_rest(stream, line, b"\n")
                continue
            try:
                text = line.decode().removeprefix("\ufeff").rstrip("\r\n")
            except UnicodeDecodeError:
                yield start, offset, not_utf8()
                continue
            if text and not text.isspace():
                yield start, offset, self.parse(text)

    def _by_number(self, stream: io.TextIOWrapper, skipped: int, first: int = 0) -> Iterator[Entry]:
        is_whole = self.piece.size == self.piece.file.size
        for index in itertools.count(first):
            if not (line := stream.readline(MAX_RECORD_BYTES + 1)):
                return
            is_own = index >= skipped and (is_whole or self.owns(index))
            if len(line) > MAX_RECORD_BYTES:
                if is_own or not self.wanted.skips:  # The rest of it may be very long.
                    yield index + 1, index + 1, too_large()
                _skip_rest(stream, line, "\n")
            elif is_own and (text := line.removeprefix("\ufeff").rstrip("\r\n")) and not text.isspace():
                yield index + 1, index + 1, self.parse(text) if is_unicode(text) else not_utf8()

    def _by_item(self, stream: io.TextIOWrapper, skipped: int) -> Iterator[Entry]:
        for index, item in enumerate(array_items(stream)):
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
        return parse_json(line)


class TextLinesReader(_LinesReader):
    def parse(self, line: str) -> Record:
        return {self.wanted.text_field: line}


class WholeTextReader(Reader):
    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        if self.piece.start == 0 and cursor is None:
            with self.open(range(self.piece.file.size)) as stream:
                lines = decoded(self.decompressed(stream))
                text = lines.read(MAX_RECORD_BYTES + 1).removeprefix("\ufeff")
                yield 1, 1, too_large() if len(text) > MAX_RECORD_BYTES else {self.wanted.text_field: text}

    def place(self, number: int) -> str:
        return self.path
