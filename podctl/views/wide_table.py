"""Fit a table of any number of columns to the terminal, without breaking its words."""

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.table import Column, Table

from podctl.views.text import plain, printable

_GAP = 2
_WRAPPED_HEADING_WIDTH = 14
# A line may end after a space or a separator, but not within a number such as 0.5 or 1e-05.
_BREAK = re.compile(r"(?<=[ /_])|(?<=\.)(?!\d)|(?<=\w-)(?<!\de-)")


def fitted_tables(cells: Sequence[Sequence[str]], width: int) -> Iterator[Table]:
    """The first row has the headings. Columns that do not fit go to more tables, which repeat the first."""
    columns = [list(map(printable, column)) for column in zip(*cells, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    if sum(widths) + _GAP * (len(widths) - 1) > width:
        first = min(widths[0], width // 2)
        widths = [first, *(min(_narrowest(column), width - first - _GAP) for column in columns[1:])]
    parts = [[0]]
    for index in range(1, len(columns)):
        if parts[-1][1:] and sum(widths[other] + _GAP for other in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)
    for part in parts:
        wrapped = [[plain(_wrap(text, max(widths[index], 1))) for text in columns[index]] for index in part]
        table = Table(*(Column(column[0], overflow="fold") for column in wrapped), box=None, pad_edge=False)
        for row in zip(*(column[1:] for column in wrapped), strict=True):
            table.add_row(*row)
        yield table


def _narrowest(column: Sequence[str]) -> int:
    """The width at which only the heading wraps."""
    heading, *values = column
    words = (word.rstrip() for word in _BREAK.split(heading))
    return max(min(cell_len(heading), _WRAPPED_HEADING_WIDTH), *map(cell_len, [*words, *values]))


def _wrap(text: str, width: int) -> str:
    lines = [""]
    for word in _BREAK.split(text):
        if cell_len(lines[-1] + word.rstrip()) <= width:
            lines[-1] += word
        else:
            lines += chop_cells(word, width)
    return "\n".join(line.rstrip() for line in lines if line.strip())
