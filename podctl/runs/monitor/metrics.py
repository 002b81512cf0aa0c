"""A run's metrics across all its attempts, in order. Memory holds only where each event lies."""

import contextlib
import heapq
import itertools
import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import pydantic_core

from podctl.notices import notify
from podctl.remote.worker.runner.events import METRIC_EVENTS, bounded_lines, decode_json, parse_event
from podctl.runs.monitor.observer import RunObserver
from podctl.runs.records.record import EVENTS, Attempt, Run, copy_path
from podctl.runs.records.run_folder import RunFolder
from podctl.runs.records.snapshot import Snapshot
from trainer.spec.events import VERSION, Event, check_event_version, encode
from trainer.spec.metrics import evaluation_metrics

_NOT_METRICS = ("version", "event")
_FIX_FOR_A_PROGRAM = ' Write each like {"event": "step", "step": 7, "loss": 2.5}.'
_OFFSET_BITS = 44
_OFFSET = (1 << _OFFSET_BITS) - 1
_SORTED_AT_ONCE = 1 << 16


class _Source(NamedTuple):
    file: IO[bytes]
    attempt: int | None
    is_trainer: bool

    def parse(self, line: bytes) -> Event | None:
        event = parse_event(line, is_trainer=self.is_trainer, decode=_decode_quickly)
        if event and self.is_trainer and event.get("version") != VERSION:
            try:
                check_event_version(event)
            except ValueError:
                return None
        return event


class Metrics:
    """Each row is a line of JSON."""

    def __init__(self, observer: RunObserver, snapshot: Snapshot) -> None:
        """From the copies that this machine has."""
        self._open, run = contextlib.ExitStack(), observer.run
        self._sources: list[_Source] = []
        self._steps, self._places = array("q"), array("q")  # A place is a source's number, and an offset.
        self._replaced_steps, self._replaced_places = array("q"), array("q")
        self._is_in_order = True
        for attempt in run.attempts:
            if path := _longest_copy(run, attempt):
                file = self._open.enter_context(path.open("rb"))
                self._index(_Source(file, attempt.number, is_trainer=not attempt.program))
        if run.place and (gaps := self._gaps(snapshot.checkpoint_step or 0)):
            observer.from_folder(lambda folder: self._fill(gaps, folder))

    def close(self) -> None:
        self._open.close()

    def rows(self) -> Iterator[bytes]:
        latest, row = None, None
        for step, place in self._in_order():
            if step != latest:
                if row:
                    yield row
                latest, row = step, None
            row = self._row_after(row, place)[0]
        if row:
            yield row

    def replaced_rows(self) -> Iterator[bytes]:
        """Those of steps that were done again, each with its `attempt`."""
        undone = itertools.groupby(
            zip(self._replaced_steps, self._replaced_places, strict=True), lambda event: event[0]
        )
        repeated = itertools.groupby(self._in_order(), lambda event: event[0])
        for attempt, row in itertools.chain(
            (row for _, events in undone for row in self._rows_of(events)),
            (row for _, events in repeated for row in self._rows_of(events)[:-1]),
        ):
            yield _encode_row(json.loads(row) | {"attempt": attempt})

    def _index(self, source: _Source) -> None:
        steps, unread, following = self._steps, 0, len(self._sources) << _OFFSET_BITS
        self._sources.append(source)
        # The trainer ends each whole line. The user's own program need not end its last one.
        for line in bounded_lines(source.file, b"" if source.is_trainer else b"\n"):
            place, following = following, following + len(line)
            if (event := source.parse(line)) is None:
                # The user's own program may write events of other kinds, as heartbeats.
                unread += not line.isspace() if source.is_trainer else b"step" in line.lower()
            elif event["event"] == "start":
                self._go_back_to(event["step"])
            elif event["event"] in METRIC_EVENTS:
                if steps and steps[-1] > event["step"]:
                    self._is_in_order = False
                steps.append(event["step"])
                self._places.append(place)
        if unread:
            name, fix = source.file.name, "" if source.is_trainer else _FIX_FOR_A_PROGRAM
            notify(f"{unread:,} of the lines in {name} are not well-formed events, and are left out.{fix}")

    def _go_back_to(self, step: int) -> None:
        """Every step after the checkpoint is done again."""
        if not self._is_in_order:
            events = array("q", itertools.chain.from_iterable(self._in_order()))
            self._steps[:], self._places[:] = events[::2], events[1::2]
            self._is_in_order = True
        kept = len(self._steps)
        while kept and self._steps[kept - 1] > step:
            kept -= 1
        self._replaced_steps += self._steps[kept:]
        self._replaced_places += self._places[kept:]
        del self._steps[kept:], self._places[kept:]

    def _in_order(self) -> Iterator[tuple[int, int]]:
        """By step, and then as they were written."""
        steps, places = self._steps, self._places
        if self._is_in_order:
            return zip(steps, places, strict=True)
        parts = [
            array("q", sorted(range(len(steps))[start : start + _SORTED_AT_ONCE], key=steps.__getitem__))
            for start in range(0, len(steps), _SORTED_AT_ONCE)
        ]
        return ((steps[index], places[index]) for index in heapq.merge(*parts, key=steps.__getitem__))

    def _gaps(self, last: int) -> list[range]:
        steps = itertools.chain([0], (step for step, _ in self._in_order()), [last + 1])
        return [range(before + 1, after) for before, after in itertools.pairwise(steps) if after > before + 1]

    def _fill(self, gaps: list[range], folder: RunFolder) -> None:
        """What a lost pod took along comes from the checkpoints."""
        file = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (closed with the others)
        file.writelines(map(encode, folder.saved_steps(gaps)))
        file.seek(0)
        self._index(_Source(file, None, is_trainer=True))

    def _rows_of(self, events: Iterable[tuple[int, int]]) -> list[tuple[int | None, bytes]]:
        """Of one step: a row for each time that it was reported, with the attempt."""
        rows: list[tuple[int | None, bytes]] = []
        for _, place in events:
            row, is_new = self._row_after(rows[-1][1] if rows else None, place)
            if row and is_new:
                rows.append((self._sources[place >> _OFFSET_BITS].attempt, row))
            elif row:
                rows[-1] = rows[-1][0], row
        return rows

    def _row_after(self, row: bytes | None, place: int) -> tuple[bytes | None, bool]:
        """A step's row after one more of its events, and whether that has begun a new one."""
        source = self._sources[place >> _OFFSET_BITS]
        source.file.seek(place & _OFFSET)
        event = source.parse(source.file.readline() + b"\n")
        if event and event["event"] == "step":
            for name in _NOT_METRICS:
                event.pop(name, None)
            return _encode_row({"step": event["step"]} | event), True
        return (_encode_row(json.loads(row) | _additions(event)) if row and event else row), False


def _additions(event: dict[str, Any]) -> dict[str, Any]:
    is_of_data = event["event"] == "data"
    return {"skipped_records": event.get("skipped_records")} if is_of_data else evaluation_metrics(event)


def _decode_quickly(line: bytes) -> Any:
    try:
        return pydantic_core.from_json(line, allow_inf_nan=False)
    except ValueError:  # It refuses a byte order mark, NaN and half a surrogate pair.
        return decode_json(line)


def _encode_row(row: dict[str, Any]) -> bytes:
    """Write plain ASCII, so that no character in a row can move a terminal's cursor or hide text."""
    with contextlib.suppress(pydantic_core.PydanticSerializationError):  # for half a surrogate pair
        line = pydantic_core.to_json(row, inf_nan_mode="null")
        if line.isascii() and b"\x7f" not in line:
            return line + b"\n"
        row = json.loads(line)  # which has no infinities
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def _longest_copy(run: Run, attempt: Attempt) -> Path | None:
    copies = list(filter(Path.exists, (copy_path(run, attempt, n, EVENTS) for n in range(attempt.workers))))
    return max(copies, key=_count_lines) if copies[1:] else next(iter(copies), None)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
