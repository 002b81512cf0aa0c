"""The three ways in which `exec` shows output. None holds more than a line of it in memory."""

import codecs
import hashlib
import json
import os
import select
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence

from podctl.remote.endings import STDERR, STDOUT, Ending
from podctl.remote.ranges import group_workers, name_workers
from podctl.remote.worker.text import printable

_LONGEST_LINE = 1 << 16
_SECONDS_BEFORE_A_NOTE = 3
_CHUNK_BYTES = 1 << 16
_PLAIN_BYTES = b"\t\n" + bytes(range(0x20, 0x7F))
_DESCRIPTORS = {STDOUT: 1, STDERR: 2}
_UNFINISHED = Ending(None)

_writing = threading.Lock()


def _write(stream: str, data: bytes) -> None:
    """Not through `sys.stdout`, whose lock a worker's thread could still hold when Python exits."""
    rest = memoryview(data)
    with _writing:
        while rest:
            try:
                rest = rest[os.write(_DESCRIPTORS[stream], rest) :]
            except BlockingIOError:  # Another program has left the terminal in that mode.
                select.select([], [_DESCRIPTORS[stream]], [])


def _as_text(lines: bytes) -> bytes:
    if not lines.translate(None, _PLAIN_BYTES):
        return lines
    text = printable(lines.decode(errors="replace").replace("\r\n", "\n"))
    return text.encode(sys.stdout.encoding, "backslashreplace")


class _Lines:
    """Writes one stream of one worker in whole lines, so that workers never mix within one."""

    def __init__(self, stream: str, prefix: str) -> None:
        self._stream, self._prefix, self._rest = stream, prefix.encode(), b""

    def feed(self, data: bytes) -> None:
        data = self._rest + data
        end = data.rfind(b"\n") + 1
        lines, self._rest = data[:end], data[end:]
        if len(self._rest) > _LONGEST_LINE:
            cut = len(self._rest) - 1
            while self._rest[cut] & 0xC0 == 0x80 and cut > len(self._rest) - 4:  # within a character
                cut -= 1
            lines, self._rest = lines + self._rest[:cut] + b"\n", self._rest[cut:]
        if lines:
            text = _as_text(lines)
            _write(self._stream, self._prefix + text[:-1].replace(b"\n", b"\n" + self._prefix) + b"\n")

    def close(self) -> None:
        if self._rest:
            self.feed(b"\n")


class Streamed:
    """Each line as it comes, after its worker's number."""

    def __init__(self, workers: Sequence[int]) -> None:
        self.endings = dict.fromkeys(workers, _UNFINISHED)
        self._lines = {
            (index, stream): _Lines(stream, f"[{index}] ") for index in workers for stream in _DESCRIPTORS
        }

    def output(self, worker: int, stream: str, data: bytes) -> None:
        self._lines[worker, stream].feed(data)

    def ended(self, worker: int, ending: Ending) -> None:
        self.endings[worker] = ending
        for stream in _DESCRIPTORS:
            self._lines[worker, stream].close()
        if ending.problem:  # The summary will say it, but the others may go on for hours.
            note = _as_text(f"[{worker}] podctl: {ending.problem.message}\n".encode(errors="replace"))
            reminder = threading.Timer(_SECONDS_BEFORE_A_NOTE, _write, [STDERR, note])
            reminder.daemon = True
            reminder.start()

    def finish(self) -> None:
        """It has all been shown."""


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115 (lives as long as the command)
        self.digest, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.size += self._file.write(data)
        self.digest.update(data)

    def chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_CHUNK_BYTES), b"")


class _Collected:
    def __init__(self, workers: Sequence[int]) -> None:
        self.endings = dict.fromkeys(workers, _UNFINISHED)
        self._spools = {index: {stream: _Spool() for stream in _DESCRIPTORS} for index in workers}

    def output(self, worker: int, stream: str, data: bytes) -> None:
        self._spools[worker][stream].write(data)

    def ended(self, worker: int, ending: Ending) -> None:
        self.endings[worker] = ending


class Grouped(_Collected):
    """Each distinct result once, the rarest last. A worker with no output and no status is left out."""

    def finish(self) -> None:
        results = {
            index: (self.endings[index].exit_code, tuple(spool.digest.digest() for spool in spools.values()))
            for index, spools in self._spools.items()
            if self.endings[index].exit_code is not None or any(spool.size for spool in spools.values())
        }
        for (exit_code, _), workers in sorted(
            group_workers(results).items(), key=lambda group: -len(group[1])
        ):
            spools = self._spools[workers[0]]
            notes = [
                *(
                    []
                    if exit_code == 0
                    else ["unfinished" if exit_code is None else f"exit status {exit_code}"]
                ),
                *([] if any(spool.size for spool in spools.values()) else ["no output"]),
            ]
            _write(STDOUT, f"--- {', '.join([name_workers(workers), *notes])} ---\n".encode())
            for stream, spool in spools.items():
                lines = _Lines(stream, "")
                for chunk in spool.chunks():
                    lines.feed(chunk)
                lines.close()


class Listed(_Collected):
    """As JSON, written piece by piece."""

    def finish(self) -> None:
        opening = "["
        for index, spools in self._spools.items():
            ending = self.endings[index]
            facts = {
                "worker": index,
                "exit_code": ending.exit_code,
                "error": ending.problem and ending.problem.message,
            }
            _write(STDOUT, (opening + json.dumps(facts)[:-1]).encode())
            for stream, spool in spools.items():
                _write(STDOUT, f', "{stream}": "'.encode())
                for text in codecs.iterdecode(spool.chunks(), "utf-8", "replace"):
                    _write(STDOUT, json.dumps(text)[1:-1].encode())
                _write(STDOUT, b'"')
            opening = "}, "
        _write(STDOUT, b"}]\n")
