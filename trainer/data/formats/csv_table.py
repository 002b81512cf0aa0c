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
    not_utf8,
    read_shape,
    too_large,
)
from trainer.spec.errors import RequestError, counted
from trainer.spec.sources.fields import TypedText
from trainer.spec.text import BYTE_ORDER_MARK

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # A table of one column may leave its commas unquoted.
_ALWAYS_QUOTED_WITH = ",;"  # Writers of these formats always escape a cell's leading quotation mark.


def is_named_tsv(path: str) -> bool:
    return ".tsv" in path.rpartition("/")[2].lower()


def find_delimiter(path: str, heading: str, text_fields: Sequence[str]) -> str:
    """Prefer a tab in a `.tsv`, then a delimiter that yields the text column, then the commonest one."""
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
    """Detects rows that read differently if the table was written without quoting, as TSV often is."""

    path: str
    delimiter: str
    columns: int

    def is_settled_by(self, head: str) -> bool:
        """Return whether the file's start proves that it uses quoting, in a heading or in a row."""
        lines = io.StringIO(head.lstrip(" \r\n")).readlines()
        if lines and any(cell.startswith('"') for cell in self._split(lines[0])):
            return True
        rows, start = csv.reader(lines, delimiter=self.delimiter, strict=True), 0
        with contextlib.suppress(csv.Error):
            for cells in rows:
                row_lines, start = lines[start : rows.line_num], rows.line_num
                if len(cells) == self.columns and cells != self._split(row_lines[0]):
                    doubled = (cell.replace('"', '""') for cell in cells if '"' in cell)
                    has_escapes = any(f'"{cell}"' in row_lines[0] for cell in doubled)
                    if has_escapes or not self._has_whole_rows(row_lines):
                        return True
        return False

    def check(self, number: int, lines: list[str], cells: list[str] | None) -> None:
        """Refuse a row whose quotation marks are ambiguous. `cells` is None if its quoting is invalid."""
        if self._is_ambiguous(lines, cells):
            merging = f", and as quoting would merge {len(lines):,} lines into one row"
            raise RequestError(
                f"{self.path}:{number}: a cell starts with a quotation mark, which may be text or quoting"
                f"{merging if len(lines) > 1 else ''}.",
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
        # A writer quotes only a cell that needs it. Excel, which ends rows with CRLF, also quotes commas.
        needs_quoting = '"\t\r,' if lines[0].endswith("\r\n") else '"\t\r'
        return any(
            cell and cell != raw_cell and not {*cell} & {*needs_quoting}
            for cell, raw_cell in zip(cells, raw, strict=True)
        )

    def _has_whole_rows(self, lines: list[str]) -> bool:
        return len(self._split(lines[0])) == len(self._split(lines[-1])) == self.columns

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self.delimiter)


_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*")
_QUOTING_HINT = "If quotation marks in this file are text, set the source's `quoting` to none."

csv.field_size_limit(MAX_RECORD_BYTES)


class _Lines:
    """Counts and keeps the lines that `csv` reads, since a row may span several."""

    def __init__(self, stream: IO[Any], *, keeps_crlf: bool) -> None:
        self._stream, self._keeps_crlf, self.number = stream, keeps_crlf, 0
        self.pushed_back: str | None = None
        self.taken: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self.pushed_back or self._stream.readline(MAX_RECORD_BYTES + 1)
        self.pushed_back = None
        if not line:
            raise StopIteration
        if len(line) > MAX_RECORD_BYTES:
            raise ValueError(too_large().problem)
        self.number += 1
        text = line.decode("utf-8", "surrogateescape") if isinstance(line, bytes) else line
        text = text.removeprefix(BYTE_ORDER_MARK)  # `cat` keeps the mark of each file that it joins.
        self.taken.append(text)
        return text if self._keeps_crlf else text.replace("\r\n", "\n")


class CsvReader(Reader):
    """A cursor is the [rows, lines, bytes] read so far. Bytes are known only in a plain UTF-8 file."""

    def entries(self, cursor: Cursor | None) -> Iterator[Entry]:
        rows_read, lines_read, offset = cursor or (0, 0, None)
        with self.open(range(offset or 0, self.piece.file.size)) as stream:
            shape = read_shape(self, stream, reads_whole_head=True)
            has_offsets = self.piece.file.seekable and shape.has_plain_lines
            head = shape.head if shape.newline else re.sub(r"\r\n?", "\n", shape.head)
            # If every line ends with CRLF, a CRLF within a cell is an ordinary line break too.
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
                # If the heading has a space after each delimiter, so has every row.
                skipinitialspace=_is_spaced(lines.pushed_back or "", delimiter),
            )
            headings = [heading.strip() for heading in next(rows, [])]
            if twice := [name for name, count in Counter(headings).items() if name and count > 1]:
                raise ValueError(f"two columns are named '{twice[0]}'")
            detector = QuotingDetector(self.path, delimiter, len(headings))
            checks_quoting = not (quoting or detector.is_settled_by(head))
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
                if checks_quoting and '"' in lines.taken[0]:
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
        """Find the delimiter, without consuming the heading row."""
        configured = self.options.source.delimiter
        line = next((line for line in lines if line.strip(f"{DELIMITERS} \r\n")), "")
        if declared := re.fullmatch(r"sep=(.)\r?\n", line):  # Excel declares it like this.
            return configured or declared[1]
        lines.pushed_back = line
        lines.number -= 1
        return configured or find_delimiter(self.path, line, self.options.text_fields)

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
            # Locales with a decimal comma separate cells with semicolons.
            is_number = delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell)
            if name in options.text_fields or (name and cell.strip() and not is_number):
                record[name] = cell
            elif name:
                value = cell.replace(",", ".") if is_number else None
                record[name] = TypedText.of(cell, value) if keeps_spelling else value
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
