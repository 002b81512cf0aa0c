"""Find a table's delimiter, and tell when its quotation marks may be text."""

import contextlib
import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.spec.errors import RequestError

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
class Doubt:
    """For a table that may have been written with no quoting, as TSV often is."""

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
