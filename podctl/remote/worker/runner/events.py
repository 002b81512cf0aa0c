"""Parse and summarize a program's event file. The control node reads metrics with the same parser.

A summary has a fixed size, so that a refresh never slows down as a run grows.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import json
import math
import time
from pathlib import Path
from typing import IO, Any, Callable, Iterator

from ..protocol.orders import EarlierTotals
from ..protocol.state import Event, RunnerState

MAX_LINE_BYTES = 1 << 20
METRIC_EVENTS = ("step", "held_out", "scores", "data")
_MAX_DIGITS = 200
_MAX_DEPTH = 100
_SECONDS_FOR_A_READ, _SECONDS_FOR_A_LAST_READ = 0.2, 20
_MALFORMED = (ValueError, KeyError, TypeError, ArithmeticError, RecursionError)
_USER_STEP_FIELDS = ("event", "step", "loss", "tokens_per_second")
_MAX_POINTS = 64
_MAX_WARNINGS = 5
_PACE_STEPS = 200  # The pace is a moving average over about this many steps.
_RESET_BY_A_RESTART = ("phase", "start", "error", "interrupted", "finished", "retry")


def _whole_number(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError
    return int(text)


def _finite_number(text: str) -> float | None:
    """Return None for NaN and infinity, which are not valid JSON."""
    return number if math.isfinite(number := float(text)) else None


_decode = json.JSONDecoder(
    parse_int=_whole_number, parse_float=_finite_number, parse_constant=_finite_number
).decode


def decode_json(line: bytes) -> Any:
    return _decode(line.decode("utf-8-sig"))


def parse_event(
    line: bytes, *, is_trainer: bool, decode: Callable[[bytes], Any] = decode_json
) -> Event | None:
    """Return the event on a whole, well-formed line.

    The user's own program may write any bytes at all, and only its `step` events are taken.
    """
    if not line.endswith(b"\n"):
        return None
    try:
        event = decode(line)
        kind, step = event["event"], event.get("step")
    except _MALFORMED:
        return None
    has_step = type(step) is int and abs(step) < 2**63
    if is_trainer:
        needs_step = kind == "start" or kind in METRIC_EVENTS
        return event if not needs_step or (has_step and step >= 0) else None
    metrics = event.setdefault("loss"), event.setdefault("tokens_per_second")
    if not (kind == "step" and has_step and all(map(_is_metric, metrics))):
        return None
    return None if line.count(b"[") + line.count(b"{") > _MAX_DEPTH and _is_too_deep(event) else event


def _is_metric(value: Any) -> bool:
    """Accept None or a plausible number. Infinity passes, as other decoders give it in place of None."""
    return value is None or (type(value) in (int, float) and not 1e200 <= abs(value) < math.inf)


def _is_too_deep(event: dict[str, Any]) -> bool:
    level: list[Any] = [event]
    for _ in range(_MAX_DEPTH):
        nested = (value for value in level if isinstance(value, (dict, list)))
        level = [
            inner for outer in nested for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return bool(level)


def bounded_lines(file: IO[bytes], last_ending: bytes = b"") -> Iterator[bytes]:
    """Yield whole lines. A line that is too long comes in pieces, none of which ends in a newline.

    A last line without a newline may still be growing. It is yielded only if there is a `last_ending` to add.
    """
    is_within_long_line = False
    while line := file.readline(MAX_LINE_BYTES):
        if line.endswith(b"\n"):
            yield line[:-1] + b" " if is_within_long_line else line
            is_within_long_line = False
        elif len(line) == MAX_LINE_BYTES:
            is_within_long_line = True
            yield line
        else:
            if last_ending and not is_within_long_line:
                yield line + last_ending
            return


class EventSummary(abc.ABC):
    def __init__(self, path: Path, earlier: EarlierTotals) -> None:
        self._path, self._offset = path, 0
        self._seen = (0, 0)  # the file's size and time
        self.changes = 0  # how many times the size or time has changed
        self.latest: dict[str, Event] = {}  # the last event of each kind
        self.has_started = False
        self.has_stepped = False  # since the last restart
        self._curve = earlier["loss_curve"]  # (step, mean loss since the previous point)
        self._training_seconds = earlier["training_seconds"]
        self._warnings: list[str] = []
        self._pace = 0.0

    @property
    def step(self) -> int:
        return int(self.latest.get("step", self.latest.get("checkpoint", {})).get("step", 0))

    @property
    def saved_step(self) -> int:
        return int(self.latest.get("checkpoint", {}).get("step", 0))

    def state(self) -> RunnerState:
        return {
            "latest": self.latest,
            "loss_curve": [(step, round(loss, 4)) for step, loss in self._curve],
            "training_seconds": self._training_seconds,
            "pace": self._pace or None,
            "warnings": self._warnings,
        }

    def warn(self, message: str) -> None:
        self._warnings = [*dict.fromkeys([*self._warnings, message])][-_MAX_WARNINGS:]

    def reset_for_restart(self) -> None:
        self.read()
        self.has_stepped = False
        for kind in _RESET_BY_A_RESTART:
            self.latest.pop(kind, None)
        # A full disk may have cut the last line short.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            if file.tell() > self._offset:
                file.write(b"\n")
        self.read()

    def read(self, *, to_the_end: bool = False) -> None:
        with contextlib.suppress(OSError):
            info = self._path.stat()
            if (info.st_size, info.st_mtime_ns) != self._seen:
                self._seen = info.st_size, info.st_mtime_ns
                self._note_change(info.st_size)
            if info.st_size > self._offset:
                with self._path.open("rb") as file:
                    file.seek(self._offset)
                    for line in self._lines(file, to_the_end):
                        self._offset += len(line)
                        with contextlib.suppress(*_MALFORMED):
                            if event := self._parse(line):
                                self._take(event)

    def _note_change(self, size: int) -> None:
        self.changes += 1

    @abc.abstractmethod
    def _lines(self, file: IO[bytes], to_the_end: bool) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def _parse(self, line: bytes) -> Event | None: ...

    def _take(self, event: Event) -> None:
        kind = event["event"]
        self.latest[kind] = event
        if kind == "start":
            self.has_started = True
            self._go_back_to(event["step"])
        elif kind == "warning":
            self.warn(event["message"])
        elif kind == "step":
            self._take_step(event)

    def _take_step(self, event: Event) -> None:
        self.has_stepped = True
        if event["loss"] is not None and event["step"] > 0:
            self._plot(event["step"], float(event["loss"]))

    def _go_back_to(self, step: int) -> None:
        """Drop what was recorded after the checkpoint at `step`, since those steps will be repeated."""
        reached = self._curve[-1][0] if self._curve else 0
        if reached:
            self._training_seconds *= step / reached
        kept = [point for point in self._curve if point[0] < step]
        self._curve = kept + [(step, loss) for _, loss in self._curve[len(kept) :][:1] if step]
        for kind in ("step", "held_out", "scores", "checkpoint", "data"):
            if self.latest.get(kind, {}).get("step", 0) > step:
                del self.latest[kind]

    def _plot(self, step: int, loss: float) -> None:
        """Add a point to the loss curve. Points merge as the run grows, and each covers 2^n steps."""
        points = [*(point for point in self._curve if point[0] < step), (step, loss)]
        stride = 1 << ((step - 1) // _MAX_POINTS).bit_length()
        self._curve, before = [], 0
        for _, group in itertools.groupby(points, lambda point: (point[0] - 1) // stride):
            first, total = before, 0.0
            for end, mean in group:
                total, before = total + mean * (end - before), end
            self._curve.append((before, total / (before - first)))


class TrainerEvents(EventSummary):
    _paced = 0  # how many steps the pace is averaged over

    def _lines(self, file: IO[bytes], to_the_end: bool) -> Iterator[bytes]:
        return itertools.takewhile(lambda line: line.endswith(b"\n"), file)

    def _parse(self, line: bytes) -> Event | None:
        return parse_event(line, is_trainer=True)

    def _take_step(self, event: Event) -> None:
        is_first = not self.has_stepped
        super()._take_step(event)
        self._training_seconds += event["step_seconds"]
        if not is_first:  # The first step includes the warm-up.
            self._paced = min(self._paced + 1, _PACE_STEPS)
            self._pace += (event["tokens"] / event["tokens_per_second"] - self._pace) / self._paced


class UserEvents(EventSummary):
    """The user's own program may write anything, at any rate, and may start its file again."""

    def _note_change(self, size: int) -> None:
        super()._note_change(size)
        if size <= self._offset:
            self._offset = 0

    def _lines(self, file: IO[bytes], to_the_end: bool) -> Iterator[bytes]:
        """Read for a limited time, so that a flood of events cannot block the runner."""
        deadline = time.monotonic() + (_SECONDS_FOR_A_LAST_READ if to_the_end else _SECONDS_FOR_A_READ)
        return itertools.takewhile(lambda _: time.monotonic() <= deadline, bounded_lines(file))

    def _parse(self, line: bytes) -> Event | None:
        event = parse_event(line, is_trainer=False)
        return {name: event[name] for name in _USER_STEP_FIELDS} if event else None
