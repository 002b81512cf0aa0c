"""CSV with a heading row, as spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from trainer.data.formats.csv_dialect import DELIMITERS, Doubt, find_delimiter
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
from trainer.data.formats.text_file import decoded, line_text, read_shape
from trainer.spec.errors import counted
from trainer.spec.sources.fields import Spelled

_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*")
_QUOTING_HINT = "If quotation marks in this file are text, set the source's `quoting` to none."

csv.field_size_limit(MAX_RECORD_BYTES)


class _Lines:
    """Counts and keeps what `csv` takes, since a row may span lines."""

    def __init__(self, stream: IO[Any], *, keeps_crlf: bool) -> None:
        self._stream, self._keeps_crlf, self.number = stream, keeps_crlf, 0
        self.again: str | None = None
        self.taken: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line, self.again = self.again or self._stream.readline(MAX_RECORD_BYTES + 1), None
        if not line:
            raise StopIteration
        if len(line) > MAX_RECORD_BYTES:
            raise ValueError(too_large().problem)
        self.number += 1
        text = line_text(line, "surrogateescape")
        self.taken.append(text)
        return text if self._keeps_crlf else text.replace("\r\n", "\n")


class CsvReader(Reader):
    """A cursor is [rows, lines, bytes] read so far. Only a plain UTF-8 file has the last."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        rows_read, lines_read, offset = cursor or (0, 0, None)
        with self.open(range(offset or 0, self.piece.file.size)) as stream:
            shape = read_shape(self, stream, reads_whole_head=True)
            has_offsets = self.piece.file.seekable and shape.has_plain_lines
            head = shape.head if shape.newline else re.sub(r"\r\n?", "\n", shape.head)
            # If every line ends with CRLF, the file was saved so, and those within cells mean no more.
            keeps_crlf = head.count("\n") > head.count("\r\n")
            lines = _Lines(
                stream if has_offsets else decoded(self.decompressed(stream), shape), keeps_crlf=keeps_crlf
            )
            delimiter, quoting = self._delimiter(lines), self.wanted.source.quoting
            rows = csv.reader(
                lines,
                delimiter=delimiter,
                quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
                strict=True,
                # Whoever types a space after each comma of the heading does so in every row.
                skipinitialspace=_is_spaced(lines.again or "", delimiter),
            )
            headings = [heading.strip() for heading in next(rows, [])]
            if twice := [name for name, count in Counter(headings).items() if name and count > 1]:
                raise ValueError(f"two columns are named '{twice[0]}'")
            doubt = Doubt(self.path, delimiter, len(headings))
            is_in_doubt = not (quoting or doubt.is_settled_by(head))
            index = 0
            if offset is not None:
                index, lines.number = rows_read, lines_read
                stream.seek(offset)
            while True:
                number, lines.taken = lines.number + 1, []
                try:
                    cells: list[str] | BadRecord = next(rows)
                except StopIteration:
                    return
                except csv.Error as error:
                    cells = _bad_row(error)
                if is_in_doubt and '"' in lines.taken[0]:
                    doubt.check(number, lines.taken, cells if isinstance(cells, list) else None)
                if isinstance(cells, list) and not any(map(str.strip, cells)):
                    continue
                if index >= rows_read and self.owns(index):
                    after = [index + 1, lines.number, stream.tell() if has_offsets else None]
                    record = self._record(headings, cells, delimiter) if isinstance(cells, list) else cells
                    yield number, after, record
                index += 1

    def place(self, number: int) -> str:
        return f"{self.path}:{number}"

    def missing_field_hint(self) -> str:
        return "The first row must name the columns. If they were not told apart, name the `delimiter`."

    def _delimiter(self, lines: _Lines) -> str:
        """The heading row is left to be read."""
        given = self.wanted.source.delimiter
        line = next((line for line in lines if line.strip(f"{DELIMITERS} \r\n")), "")
        if declared := re.fullmatch(r"sep=(.)\r?\n", line):  # Excel's own way to say it
            return given or declared[1]
        lines.again, lines.number = line, lines.number - 1
        return given or find_delimiter(self.path, line, self.wanted.text_fields)

    def _record(self, headings: list[str], cells: list[str], delimiter: str) -> Record | BadRecord:
        if any(map(str.strip, cells[len(headings) :])):
            return BadRecord(
                f"this row has {counted(len(cells), 'cell')}, and the heading row {len(headings)}",
                "Quote a cell that holds the delimiter, or check the source's `delimiter` and `quoting`. "
                "The first row must name the columns.",
            )
        if not all(map(is_unicode, cells)):
            return not_utf8()
        wanted = self.wanted
        keeps_spelling = not wanted.source.transform  # A transform gets plain values.
        record: Record = dict.fromkeys(filter(None, headings))
        for name, cell in zip(headings, cells, strict=False):
            # Semicolons part the cells where the comma is the decimal mark.
            is_number = delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell)
            if name in wanted.text_fields or (name and cell.strip() and not is_number):
                record[name] = cell
            elif name:
                value = cell.replace(",", ".") if is_number else None
                record[name] = Spelled.of(cell, value) if keeps_spelling else value
        return record


def _is_spaced(heading: str, delimiter: str) -> bool:
    return heading.count(f"{delimiter} ") == heading.count(delimiter) > 0


def _bad_row(error: csv.Error) -> BadRecord:
    if "field limit" in str(error):
        return too_large()
    if "end of data" in str(error):
        return BadRecord("a quote that opens here is never closed", f"Close it. {_QUOTING_HINT}")
    if "new-line character" in str(error):
        return BadRecord("a cell holds a carriage return, and is not quoted", "Quote the whole cell.")
    return BadRecord(
        "this row is not valid CSV",
        f'Quote the whole cell, and write a quote inside it as "". {_QUOTING_HINT}',
    )
