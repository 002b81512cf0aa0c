"""The user's own tmux server, through libtmux, and the arithmetic of its layouts.

Commands go to tmux in batches, and not through libtmux's objects, which start a process for each call.
Setting up 16 panes took 1.9 s with those objects, and 0.07 s as one batch.
"""

import itertools
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import libtmux
from libtmux.common import get_version, has_lt_version

from trainer.spec.errors import WorkError

Command = Sequence[str]

_OLDEST = "3.2"
_BYTES_A_CALL = 8000  # tmux refuses a command line of more than 16 KiB
# These include borders and titles. They are the smallest useful pane, and the smallest readable one.
_SMALLEST_CELL, _READABLE_CELL = (20, 4), (40, 6)


class Tmux:
    def __init__(self) -> None:
        program = shutil.which("tmux")
        if program is None:
            raise WorkError(
                "attach needs tmux on this machine, and there is none.",
                hint="Install it: `brew install tmux`, or `sudo apt install tmux`. `podctl exec` needs none.",
            )
        self.program, self._server = program, libtmux.Server()
        if has_lt_version(_OLDEST):
            raise WorkError(
                f"attach needs tmux 3.2 or newer, and this is {get_version()}.", hint="Upgrade it."
            )

    def run(self, *commands: Command) -> list[str]:
        """Run the commands in as few tmux calls as fit, since each starts a process. Return the output."""
        lines: list[str] = []
        for batch in _batches(commands):
            result = self._server.cmd(*batch)
            if result.returncode:
                raise WorkError(f"tmux failed: {' '.join(result.stderr)}")
            lines += result.stdout
        return lines

    def client_size(self) -> tuple[int, int] | None:
        """Return the size of the whole terminal, and not of this pane. Return None outside tmux."""
        if not os.environ.get("TMUX"):
            return None
        rows = self.table(["display-message", "-p"], "client_width", "client_height")
        return (int(rows[0][0]), int(rows[0][1])) if rows and all(map(str.isdigit, rows[0])) else None

    def table(self, command: Command, *fields: str) -> list[list[str]]:
        """Return a row of `fields` for each line, or none without a server. Only the last may hold spaces."""
        result = self._server.cmd(*command, "-F", " ".join(f"#{{{field}}}" for field in fields))
        return [line.split(" ", len(fields) - 1) for line in result.stdout]


def _batches(commands: Iterable[Command]) -> Iterable[list[str]]:
    batch: list[str] = []
    for command in commands:
        # To tmux, a semicolon at the end of any word ends the command.
        words = [f"{word[:-1]}\\;" if word.endswith(";") else word for word in command]
        if batch and sum(len(word.encode(errors="replace")) + 1 for word in (*batch, *words)) > _BYTES_A_CALL:
            yield batch
            batch = []
        batch += [";", *words] if batch else words
    if batch:
        yield batch


@dataclass(frozen=True)
class Grid:
    """A grid of panes. If they do not fit, the window is taller than the terminal and tmux scrolls it."""

    panes: int
    columns: int
    width: int
    height: int
    is_on_screen: bool

    @classmethod
    def fit(cls, panes: int, width: int, height: int) -> "Grid":
        def roominess(columns: int) -> float:
            cell = ((width + 1) // columns, height // math.ceil(panes / columns))
            is_usable = cell[0] >= _SMALLEST_CELL[0] and cell[1] >= _SMALLEST_CELL[1]
            return min(cell[0] / _READABLE_CELL[0], cell[1] / _READABLE_CELL[1]) if is_usable else 0

        best = max(range(1, panes + 1), key=roominess)
        if roominess(best):
            return cls(panes, best, width, height, is_on_screen=True)
        columns = max(1, min(panes, (width + 1) // _READABLE_CELL[0]))
        tall = math.ceil(panes / columns) * _READABLE_CELL[1]
        return cls(panes, columns, max(width, _SMALLEST_CELL[0]), tall, is_on_screen=False)

    @property
    def layout(self) -> str:
        """Return the argument for `select-layout`. tmux's `tiled` is square, and would scroll both ways."""
        counts = [min(self.columns, self.panes - first) for first in range(0, self.panes, self.columns)]
        rows = []
        # The top row is one line taller, because it has no border above it to hold its titles.
        for count, (top, height) in zip(counts, _divide(self.height - 1, len(counts)), strict=True):
            top, height = (top + 1, height) if top else (0, height + 1)
            cells = [f"{width}x{height},{left},{top},0" for left, width in _divide(self.width, count)]
            rows.append(f"{self.width}x{height},0,{top}{{{','.join(cells)}}}" if count > 1 else cells[0])
        text = f"{self.width}x{self.height},0,0[{','.join(rows)}]" if len(rows) > 1 else rows[0]
        checksum = 0
        for character in text:
            checksum = ((checksum >> 1 | (checksum & 1) << 15) + ord(character)) & 0xFFFF
        return f"{checksum:04x},{text}"


def _divide(length: int, parts: int) -> list[tuple[int, int]]:
    """Split `length` into parts with one-cell borders between them, and return each start and size."""
    starts = [part * (length + 1) // parts for part in range(parts + 1)]
    return [(start, following - start - 1) for start, following in itertools.pairwise(starts)]
