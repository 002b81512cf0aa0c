"""Read CSV with a heading row, as spreadsheets save it: find its delimiter, and check its quoting."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from trainer.data.formats.reader import (
    MAX_RECORD_BYTES,
    BadRecord,
    Cursor,
    Entry,
    Reader,
    Record,
    decoded,
    is_unicode,
    line_text,
    not_utf8,
    read_shape,
    too_large,
)
from trainer.spec.errors import RequestError, counted
from trainer.spec.sources.fields import Spelled

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # A table of one column may leave its commas unquoted.
_ALWAYS_QUOTED_WITH = ",;"  # No writer of these leaves a leading quotation mark as it is.


def is_named_tsv(path: str) -> bool:
    return ".tsv" in path.rpartition("/")[2].lower()


def find_delimiter(path: str, heading: str, text_fields: Sequence[str]) -> str:
    """A tab in a `.tsv`, or else the one that gives a column of the text's name, or else the commonest."""
    unquoted = re.sub(r'"[^"]*"', "", heading)
    counts = {delimiter: unquoted.count(delimiter) for delimiter in DELIMITERS if delimiter in unquoted}

    def rank(delimiter: str) -> tuple[bool, bool, int]:
        names = {name.strip().strip('"') for name in heading.split(delimiter)}
        return delimiter == "\t" and is_named_tsv(path), bool(names & {*text_fields}), counts[delimiter]

    best = sorted(counts, key=rank, reverse=True)
    if len(best) > 1 and rank(best[0]) == rank(best[1]):
        raise RequestError(
            f"{path}: the heading row may be divided by {best[0]!r} or by {best[1]!r}.",
            hint="Name the right one in the source, as `delimiter`.",
        )
    return best[0] if best else NO_DELIMITER


@dataclass(frozen=True)
class QuotingDetector:
    """Tells whether a table may have been written with no quoting, as TSV often is."""

    path: str
    delimiter: str
    columns: int

    def is_settled_by(self, head: str) -> bool:
        """Whether the file's start shows quoting beyond doubt: in a heading, or in a row that needs it."""
        lines = io.StringIO(head.lstrip(" \r\n")).readlines()
        if lines and any(cell.startswith('"') for cell in self._split(lines[0])):
            return True
        rows, start = csv.reader(lines, delimiter=self.delimiter, strict=True), 0
        with contextlib.suppress(csv.Error):
            for cells in rows:
                own, start = lines[start : rows.line_num], rows.line_num
                if len(cells) == self.columns and cells != self._split(own[0]):
                    doubled = (cell.replace('"', '""') for cell in cells if '"' in cell)
                    if not self._has_whole_rows(own) or any(f'"{cell}"' in own[0] for cell in doubled):
                        return True
        return False

    def check(self, number: int, lines: list[str], cells: list[str] | None) -> None:
        """Of a row with a quotation mark. It has no `cells` if it is not valid with quoting."""
        if self._is_ambiguous(lines, cells):
            raise RequestError(
                f"{self.path}:{number}: a cell starts with a quotation mark, which may be text or quoting"
                + (f", and as quoting would merge {len(lines):,} lines into one row." if lines[1:] else "."),
                hint="Set the source's `quoting` to none if each line is a row and such marks are text, "
                "or to minimal if they enclose cells.",
            )

    def _is_ambiguous(self, lines: list[str], cells: list[str] | None) -> bool:
        raw = self._split(lines[0])
        is_one_column = self.delimiter == NO_DELIMITER
        if self.delimiter in _ALWAYS_QUOTED_WITH or (is_one_column and not is_named_tsv(self.path)):
            # Prose has commas, so only numbered lines show that each was meant as a row.
            is_numbered = not is_one_column and all(self._split(line)[0].isdigit() for line in lines)
            return cells is not None and len(lines) > 1 and is_numbered and self._has_whole_rows(lines)
        if cells is None:
            return len(raw) == self.columns
        if not self._has_whole_rows(lines):
            return False
        if len(lines) > 1 or len(cells) != len(raw):
            return True
        # A writer quotes only a cell that needs it. Excel, which ends rows with CRLF, counts a comma.
        needing = '"\t\r,' if lines[0].endswith("\r\n") else '"\t\r'
        return any(
            cell and cell != given and not {*cell} & {*needing}
            for cell, given in zip(cells, raw, strict=True)
        )

    def _has_whole_rows(self, lines: list[str]) -> bool:
        return len(self._split(lines[0])) == len(self._split(lines[-1])) == self.columns

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self.delimiter)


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
            delimiter, quoting = self._delimiter(lines), self.options.source.quoting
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
            detector = QuotingDetector(self.path, delimiter, len(headings))
            is_in_doubt = not (quoting or detector.is_settled_by(head))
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
                    detector.check(number, lines.taken, cells if isinstance(cells, list) else None)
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
        given = self.options.source.delimiter
        line = next((line for line in lines if line.strip(f"{DELIMITERS} \r\n")), "")
        if declared := re.fullmatch(r"sep=(.)\r?\n", line):  # Excel's own way to say it
            return given or declared[1]
        lines.again, lines.number = line, lines.number - 1
        return given or find_delimiter(self.path, line, self.options.text_fields)

    def _record(self, headings: list[str], cells: list[str], delimiter: str) -> Record | BadRecord:
        if any(map(str.strip, cells[len(headings) :])):
            return BadRecord(
                f"this row has {counted(len(cells), 'cell')}, and the heading row {len(headings)}",
                "Quote a cell that holds the delimiter, or check the source's `delimiter` and `quoting`. "
                "The first row must name the columns.",
            )
        if not all(map(is_unicode, cells)):
            return not_utf8()
        options = self.options
        keeps_spelling = not options.source.transform  # A transform gets plain values.
        record: Record = dict.fromkeys(filter(None, headings))
        for name, cell in zip(headings, cells, strict=False):
            # Semicolons part the cells where the comma is the decimal mark.
            is_number = delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell)
            if name in options.text_fields or (name and cell.strip() and not is_number):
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
