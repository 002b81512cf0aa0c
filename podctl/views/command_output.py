"""The three ways in which `exec` shows output. None holds more than a line of it in memory."""

import codecs
import hashlib
import json
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

from podctl.remote.commands.results import STDERR, STDOUT, CommandExit
from podctl.remote.ranges import group_workers, name_workers
from podctl.views.lines import DESCRIPTORS, LinePrinter, Screen, as_text, write_all

_LONGEST_LINE = 1 << 16
_SECONDS_BEFORE_A_NOTE = 3
_CHUNK_BYTES = 1 << 16
_UNFINISHED = CommandExit(None)


class StreamedOutput:
    """Print each line as it arrives, prefixed with its worker's number."""

    def __init__(self, workers: Sequence[int]) -> None:
        self.endings = dict.fromkeys(workers, _UNFINISHED)
        self._screen = Screen()
        self._reminders: list[threading.Timer] = []
        self._lines = {
            (index, stream): LinePrinter(self._screen, stream, f"[{index}] ", _LONGEST_LINE)
            for index in workers
            for stream in DESCRIPTORS
        }

    def output(self, worker: int, stream: str, data: bytes) -> None:
        self._lines[worker, stream].feed(data)

    def ended(self, worker: int, ending: CommandExit) -> None:
        self.endings[worker] = ending
        for stream in DESCRIPTORS:
            self._lines[worker, stream].close()
        if ending.problem:  # Report it soon, because the final summary waits for all the other workers.
            note = as_text(f"[{worker}] podctl: {ending.problem.message}\n".encode(errors="replace"))
            reminder = threading.Timer(_SECONDS_BEFORE_A_NOTE, self._screen.write, [STDERR, note])
            reminder.daemon = True
            reminder.start()
            self._reminders.append(reminder)

    def finish(self) -> None:
        for reminder in self._reminders:
            reminder.cancel()
        for lines in self._lines.values():
            lines.close()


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


class _SpooledOutput:
    def __init__(self, workers: Sequence[int]) -> None:
        self.endings = dict.fromkeys(workers, _UNFINISHED)
        self._spools = {index: {stream: _Spool() for stream in DESCRIPTORS} for index in workers}

    def output(self, worker: int, stream: str, data: bytes) -> None:
        self._spools[worker][stream].write(data)

    def ended(self, worker: int, ending: CommandExit) -> None:
        self.endings[worker] = ending


class GroupedOutput(_SpooledOutput):
    """Print each distinct result once, with the rarest last. Skip a worker with no output and no status."""

    def finish(self) -> None:
        screen = Screen()
        results = {
            index: (self.endings[index].exit_code, tuple(spool.digest.digest() for spool in spools.values()))
            for index, spools in self._spools.items()
            if self.endings[index].exit_code is not None or any(spool.size for spool in spools.values())
        }
        groups = sorted(group_workers(results).items(), key=lambda group: -len(group[1]))
        for (exit_code, _), workers in groups:
            spools = self._spools[workers[0]]
            heading = name_workers(workers)
            if exit_code != 0:
                heading += ", unfinished" if exit_code is None else f", exit status {exit_code}"
            if not any(spool.size for spool in spools.values()):
                heading += ", no output"
            write_all(STDOUT, f"--- {heading} ---\n".encode())
            for stream, spool in spools.items():
                lines = LinePrinter(screen, stream, "", _LONGEST_LINE)
                for chunk in spool.chunks():
                    lines.feed(chunk)
                lines.close()


class CommandResult(TypedDict):
    """`podctl exec --json -- CMD` prints a list with one object for each worker."""

    worker: int
    """The worker's number."""
    exit_code: int | None
    """The command's exit status. Null if there is none, and `error` then says why."""
    error: str | None
    """What went wrong outside the command, such as a lost connection or a timeout."""
    stdout: NotRequired[str]
    """All of its standard output. Bytes that are not UTF-8 become U+FFFD."""
    stderr: NotRequired[str]
    """All of its standard error, decoded in the same way."""


class JsonOutput(_SpooledOutput):
    """Print each `CommandResult` piece by piece, since its output may not fit in memory."""

    def finish(self) -> None:
        opening = "["
        for index, spools in self._spools.items():
            ending = self.endings[index]
            facts: CommandResult = {
                "worker": index,
                "exit_code": ending.exit_code,
                "error": ending.problem.message if ending.problem else None,
            }
            write_all(STDOUT, (opening + json.dumps(facts)[:-1]).encode())
            for stream, spool in spools.items():
                write_all(STDOUT, f', "{stream}": "'.encode())
                for text in codecs.iterdecode(spool.chunks(), "utf-8", "replace"):
                    write_all(STDOUT, json.dumps(text)[1:-1].encode())
                write_all(STDOUT, b'"')
            opening = "}, "
        write_all(STDOUT, b"}]\n")
