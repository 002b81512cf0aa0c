"""A run's metrics across all its attempts, in order.

Each step's event is parsed once, and its row goes to a temporary file. Memory holds only an index of steps
and offsets, since a run may have millions of steps.
"""

import heapq
import io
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

_FIX_FOR_A_PROGRAM = ' Write each like {"event": "step", "step": 7, "loss": 2.5}.'
_ADDITION = b"+"  # marks a spooled line as an event that adds fields to its step's row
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
    """Reads this machine's copies of the event files. Each row is a line of JSON."""

    def __init__(self, observer: RunObserver, snapshot: Snapshot) -> None:
        try:
            self._load(observer, snapshot, tempfile.TemporaryFile())  # noqa: SIM115 (`close` closes it)
        except OSError:  # Metrics must be readable even when the disk is full.
            self._load(observer, snapshot, io.BytesIO())

    def close(self) -> None:
        self._spool.close()

    def rows(self) -> Iterator[bytes]:
        latest, row = None, None
        for step, offset in self._in_order():
            if step != latest:
                if row:
                    yield row
                latest, row = step, None
            row = self._row_after(row, offset)[0]
        if row:
            yield row

    def replaced_rows(self) -> Iterator[bytes]:
        """Yield the earlier rows of steps that were repeated, each with its `attempt`."""
        undone = itertools.groupby(
            zip(self._replaced_steps, self._replaced_offsets, strict=True), lambda event: event[0]
        )
        repeated = itertools.groupby(self._in_order(), lambda event: event[0])
        for attempt, row in itertools.chain(
            (row for _, events in undone for row in self._rows_of_step(events)),
            (row for _, events in repeated for row in self._rows_of_step(events)[:-1]),
        ):
            yield _encode_row(json.loads(row) | {"attempt": attempt})

    def _load(self, observer: RunObserver, snapshot: Snapshot, spool: IO[bytes]) -> None:
        run = observer.run
        self._spool = spool
        self._attempts: list[tuple[int, int | None]] = []  # each source's first offset, and its attempt
        self._steps, self._offsets = array("q"), array("q")
        self._replaced_steps, self._replaced_offsets = array("q"), array("q")
        self._is_in_order = True
        for attempt in run.attempts:
            if path := _longest_copy(run, attempt):
                with path.open("rb") as file:
                    self._index(_Source(file, attempt.number, is_trainer=not attempt.program))
        if run.place and (gaps := self._gaps(snapshot.checkpoint_step or 0)):
            observer.from_folder(lambda folder: self._fill_from_checkpoints(gaps, folder))
        spool.flush()

    def _index(self, source: _Source) -> None:
        steps, offset, unread = self._steps, self._spool.tell(), 0
        self._attempts.append((offset, source.attempt))
        # The trainer ends each whole line with a newline. The user's own program need not end its last one.
        for line in bounded_lines(source.file, b"" if source.is_trainer else b"\n"):
            if (event := source.parse(line)) is None:
                # The user's own program may write events of other kinds, as heartbeats.
                if not line.isspace() and (source.is_trainer or b"step" in line.lower()):
                    unread += 1
            elif (kind := event.pop("event")) == "start":
                self._go_back_to(event["step"])
            elif kind in METRIC_EVENTS:
                step = event["step"]
                event.pop("version", None)
                spooled = _encode_row({"step": step, **event}) if kind == "step" else _ADDITION + line
                self._spool.write(spooled)
                if steps and steps[-1] > step:
                    self._is_in_order = False
                steps.append(step)
                self._offsets.append(offset)
                offset += len(spooled)
        if unread:
            name, fix = source.file.name, "" if source.is_trainer else _FIX_FOR_A_PROGRAM
            notify(f"{unread:,} of the lines in {name} are not well-formed events, and are left out.{fix}")

    def _go_back_to(self, step: int) -> None:
        """Set aside the rows after `step`, because a restart from that checkpoint repeats them."""
        if not self._is_in_order:
            events = array("q", itertools.chain.from_iterable(self._in_order()))
            self._steps[:], self._offsets[:] = events[::2], events[1::2]
            self._is_in_order = True
        kept = len(self._steps)
        while kept and self._steps[kept - 1] > step:
            kept -= 1
        self._replaced_steps += self._steps[kept:]
        self._replaced_offsets += self._offsets[kept:]
        del self._steps[kept:], self._offsets[kept:]

    def _in_order(self) -> Iterator[tuple[int, int]]:
        """Return each event's step and offset, sorted by step and then by the order of writing."""
        steps, offsets = self._steps, self._offsets
        if self._is_in_order:
            return zip(steps, offsets, strict=True)
        parts = [
            array("q", sorted(range(len(steps))[start : start + _SORTED_AT_ONCE], key=steps.__getitem__))
            for start in range(0, len(steps), _SORTED_AT_ONCE)
        ]
        return ((steps[index], offsets[index]) for index in heapq.merge(*parts, key=steps.__getitem__))

    def _gaps(self, last: int) -> list[range]:
        steps = itertools.chain([0], (step for step, _ in self._in_order()), [last + 1])
        return [range(before + 1, after) for before, after in itertools.pairwise(steps) if after > before + 1]

    def _fill_from_checkpoints(self, gaps: list[range], folder: RunFolder) -> None:
        """Add the steps whose events were lost with a pod."""
        with tempfile.TemporaryFile() as file:
            file.writelines(map(encode, folder.saved_steps(gaps)))
            file.seek(0)
            self._index(_Source(file, None, is_trainer=True))

    def _rows_of_step(self, events: Iterable[tuple[int, int]]) -> list[tuple[int | None, bytes]]:
        """Return an attempt and a row for each time that one step was reported."""
        rows: list[tuple[int | None, bytes]] = []
        for _, offset in events:
            row, is_new = self._row_after(rows[-1][1] if rows else None, offset)
            if row and is_new:
                attempt = next(number for start, number in reversed(self._attempts) if start <= offset)
                rows.append((attempt, row))
            elif row:
                rows[-1] = rows[-1][0], row
        return rows

    def _row_after(self, row: bytes | None, offset: int) -> tuple[bytes | None, bool]:
        """Apply one more event to a step's row. Return the row, and whether the event began a new one."""
        self._spool.seek(offset)
        line = self._spool.readline()
        if not line.startswith(_ADDITION):
            return line, True
        if row:
            row = _encode_row(json.loads(row) | _additions(_decode_quickly(line.removeprefix(_ADDITION))))
        return row, False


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
    try:
        line = pydantic_core.to_json(row, inf_nan_mode="null")
        if line.isascii() and 0x7F not in line:
            return line + b"\n"
        row = json.loads(line)  # This copy has null in place of each infinity.
    except pydantic_core.PydanticSerializationError:  # It refuses half a surrogate pair.
        pass
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def _longest_copy(run: Run, attempt: Attempt) -> Path | None:
    copies = list(filter(Path.exists, (copy_path(run, attempt, n, EVENTS) for n in range(attempt.workers))))
    return max(copies, key=_count_lines) if len(copies) > 1 else next(iter(copies), None)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
