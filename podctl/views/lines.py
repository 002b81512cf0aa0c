"""Print workers' output in whole lines, so that it never mixes, and redraw their progress bars."""

import contextlib
import os
import re
import select
import shutil
import sys
import threading
import time

from podctl.remote.commands.results import STDERR, STDOUT
from podctl.remote.worker.system.text import printable

DESCRIPTORS = {STDOUT: 1, STDERR: 2}

_PLAIN_BYTES = b"\t\n" + bytes(range(0x20, 0x7F))
_ERASE_LINE = re.compile(rb"\x1b\[[012]?K")
_SECONDS_BETWEEN_FRAMES = 0.1
_NO_WRAPPING, _WRAPPING = b"\x1b[?7l", b"\x1b[?7h"


def write_all(stream: str, data: bytes) -> None:
    """Bypass `sys.stdout`, whose lock a worker's thread could still hold when Python exits."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(DESCRIPTORS[stream], rest) :]
        except BlockingIOError:  # Another program has left the terminal in non-blocking mode.
            select.select([], [DESCRIPTORS[stream]], [])


def as_text(lines: bytes) -> bytes:
    if not lines.translate(None, _PLAIN_BYTES):
        return lines
    return printable(lines.decode(errors="replace")).encode(sys.stdout.encoding, "backslashreplace")


class Screen:
    """Draw each progress bar in a row below the lines. Off a terminal, print each redraw as a line."""

    def __init__(self) -> None:
        # If one stream goes to a pipe, another program may be writing to the terminal too.
        self.is_live = all(map(os.isatty, DESCRIPTORS.values())) and os.environ.get("TERM") != "dumb"
        self.lock = threading.RLock()
        self._sources: list[LinePrinter] = []
        self._rows: list[bytes] = []

    def write(self, stream: str, data: bytes) -> None:
        with self.lock:
            self.erase_bars()
            write_all(stream, data)

    def erase_bars(self) -> None:
        with self.lock:
            if self._rows:
                write_all(STDOUT, b"\x1b[%dA\r\x1b[J" % len(self._rows))
                self._rows = []

    def track_bar(self, source: "LinePrinter") -> None:
        if not self._sources:
            threading.Thread(target=self._refresh, daemon=True).start()
        if source not in self._sources:
            self._sources = sorted([*self._sources, source], key=lambda item: (len(item.prefix), item.prefix))

    def _refresh(self) -> None:
        with contextlib.suppress(OSError):  # The next ordinary write reports the closed pipe.
            while True:
                time.sleep(_SECONDS_BETWEEN_FRAMES)
                with self.lock:
                    if self.is_live:
                        self._draw_bars()
                    else:
                        for source in self._sources:
                            source.print_bar_if_idle()

    def _draw_bars(self) -> None:
        rows = [source.prefix + as_text(bar) for source in self._sources if (bar := source.bar)]
        room = max(shutil.get_terminal_size().lines - 2, 2)
        if len(rows) > room:
            rows[room - 1 :] = [b"and %d more" % (len(rows) - room + 1)]
        if rows != self._rows:
            self.write(STDOUT, _NO_WRAPPING + b"".join(row + b"\n" for row in rows) + _WRAPPING)
            self._rows = rows


class LinePrinter:
    """Split one stream of one worker into lines, and track a progress bar that is redrawn with \\r."""

    def __init__(self, screen: Screen, stream: str, prefix: str, longest: int) -> None:
        self._screen, self._stream, self.prefix, self._longest = screen, stream, prefix.encode(), longest
        self._rest = b""  # the bytes since the last \r or \n
        self._is_redrawn = False  # whether the open line has had a \r
        self._drawn = b""  # the bar's last complete text
        self._printed = b""  # the value of `_rest` that was last printed
        self._previous = b""  # the value of `_rest` one frame ago

    @property
    def bar(self) -> bytes:
        return (_ERASE_LINE.sub(b"", self._rest) or self._drawn) if self._is_redrawn else b""

    def feed(self, data: bytes) -> None:
        with self._screen.lock:
            data = self._rest + data
            if self._is_redrawn or b"\r" in data:
                lines = self._take_redraws(data)
            else:
                end = data.rfind(b"\n") + 1
                lines, self._rest = data[:end], data[end:]
            if len(self._rest) > self._longest:
                cut = len(self._rest) - 1
                while self._rest[cut] & 0xC0 == 0x80 and cut > len(self._rest) - 4:  # UTF-8 continuation
                    cut -= 1
                lines, self._rest = lines + self._rest[:cut] + b"\n", self._rest[cut:]
            self._print(lines)

    def close(self) -> None:
        if self._rest or self._is_redrawn:
            self.feed(b"\n")

    def print_bar_if_idle(self) -> None:
        """Print a bar that was unchanged for a frame. Most bars start with \\r, and have no end marker."""
        if self._is_redrawn and self._rest == self._previous != self._printed:
            self._print(b"".join(self._finish_redraw(self._rest)))
            self._printed = self._rest
        self._previous = self._rest

    def _take_redraws(self, data: bytes) -> bytes:
        *pieces, self._rest = re.split(rb"([\r\n])", data)
        lines: list[bytes] = []
        for text, ending in zip(pieces[::2], pieces[1::2], strict=True):
            if ending == b"\n" and not self._is_redrawn:
                lines.append(text + b"\n")
                continue
            lines += self._finish_redraw(text)
            self._is_redrawn, self._printed, self._previous = ending == b"\r", b"", b""
            if ending == b"\n":
                if self._screen.is_live or not self._drawn:
                    lines.append(self._drawn + b"\n")
                self._drawn = b""
        if self._is_redrawn:
            self._screen.track_bar(self)
        return b"".join(lines)

    def _finish_redraw(self, text: bytes) -> list[bytes]:
        state = _ERASE_LINE.sub(b"", text)
        self._drawn = state or self._drawn
        return [state + b"\n"] if state and text != self._printed and not self._screen.is_live else []

    def _print(self, lines: bytes) -> None:
        if lines:
            text = as_text(lines)[:-1].replace(b"\n", b"\n" + self.prefix)
            self._screen.write(self._stream, self.prefix + text + b"\n")
