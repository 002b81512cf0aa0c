"""CSV with a heading row, as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator

from trainer.data.formats.lines import decoded, is_plain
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

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # A table of one column may leave its commas unquoted.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*")

csv.field_size_limit(MAX_RECORD_BYTES)


class _Lines:
    """Counts what `csv` takes, since a row may span lines."""

    def __init__(self, read_line: Callable[[], str]) -> None:
        self._read_line, self.number = read_line, 0
        self.again: str | None = None

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line, self.again = self.again or self._read_line(), None
        if not line:
            raise StopIteration
        self.number += 1
        return line


class CsvReader(Reader):
    """A cursor is [rows, lines, bytes] read so far. Only a plain UTF-8 file has the last."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        rows_read, lines_read, offset = cursor or (0, 0, None)
        with self.open(range(offset or 0, self.piece.file.size)) as stream:
            has_offsets = is_plain(self, stream)
            lines = _Lines(_plain_lines(stream) if has_offsets else self._decoded_lines(stream))
            delimiter = _find_delimiter(lines)
            rows = csv.reader(lines, delimiter=delimiter, strict=True)
            headings = [heading.strip() for heading in next(rows, [])]
            if twice := [name for name, count in Counter(headings).items() if name and count > 1]:
                raise ValueError(f"two columns are named '{twice[0]}'")
            index = 0
            if offset is not None:
                index, lines.number = rows_read, lines_read
                stream.seek(offset)
            while True:
                number = lines.number + 1
                try:
                    cells: list[str] | BadRecord = next(rows)
                except StopIteration:
                    return
                except csv.Error as error:
                    cells = _bad_row(error)
                if isinstance(cells, list) and not any(map(str.strip, cells)):
                    continue
                if index >= rows_read and self.owns(index):
                    after = [index + 1, lines.number, stream.tell() if has_offsets else None]
                    record = self._record(headings, cells, delimiter) if isinstance(cells, list) else cells
                    yield number, after, record
                index += 1

    def place(self, number: int) -> str:
        return f"{self.path}:{number}"

    def _decoded_lines(self, stream: io.BufferedReader) -> Callable[[], str]:
        text = decoded(self.decompressed(stream))
        return lambda: _checked(text.readline(MAX_RECORD_BYTES + 1))

    def _record(self, headings: list[str], cells: list[str], delimiter: str) -> Record | BadRecord:
        if any(map(str.strip, cells[len(headings) :])):
            return BadRecord(
                f"this row has {len(cells)} cells, and the heading row {len(headings)}",
                "Quote a cell that holds the delimiter. The first row must name the columns.",
            )
        if not all(map(is_unicode, cells)):
            return not_utf8()
        record: Record = dict.fromkeys(filter(None, headings))
        for name, cell in zip(headings, cells, strict=False):
            if name == self.wanted.text_field:
                record[name] = cell
            elif name and cell.strip():
                # Semicolons part the cells where the comma is the decimal mark.
                is_number = delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell)
                record[name] = cell.replace(",", ".") if is_number else cell
        return record


def _plain_lines(stream: io.BufferedReader) -> Callable[[], str]:
    def read_line() -> str:
        line = stream.readline(MAX_RECORD_BYTES + 1).decode("utf-8", "surrogateescape")
        return _checked(line).replace("\r\n", "\n")

    return read_line


def _checked(line: str) -> str:
    if len(line) > MAX_RECORD_BYTES:
        raise ValueError(too_large().problem)
    return line.removeprefix("\ufeff")


def _find_delimiter(lines: _Lines) -> str:
    """From the heading row, which is left to be read."""
    line = next((line for line in lines if line.strip(f"{_DELIMITERS} \n")), "")
    if declared := re.fullmatch(r"sep=(.)\n", line):  # Excel's own way to say it
        return declared[1]
    lines.again, lines.number = line, lines.number - 1
    unquoted = re.sub(r'"[^"]*"', "", line)
    commonest = max(_DELIMITERS, key=unquoted.count)
    return commonest if commonest in unquoted else _NO_DELIMITER


def _bad_row(error: csv.Error) -> BadRecord:
    if "field limit" in str(error):
        return too_large()
    if "end of data" in str(error):
        return BadRecord("a quote that opens here is never closed")
    return BadRecord("this row is not valid CSV", 'Quote the whole cell, and write a quote inside it as "".')
