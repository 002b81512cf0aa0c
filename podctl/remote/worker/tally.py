"""What a program's events add up to. Its size is fixed, so that a refresh never slows down as a run grows."""

from __future__ import annotations

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

_MOST_POINTS = 64
_MOST_WARNINGS = 5
_PACE_STEPS = 200  # about how many the pace is a mean of
_OF_ONE_LIFE = ("phase", "start", "error", "interrupted", "finished", "retry")


class Tally:
    def __init__(self, path: Path, is_own: bool, earlier: dict[str, Any]) -> None:
        """`earlier` holds the `loss_curve` and `training_seconds` of the attempts before."""
        self._path, self._is_own, self._offset = path, is_own, 0
        self.latest: dict[str, Any] = {}  # the last event of each kind
        self.has_started = self.has_stepped = False  # ever; since the last restart
        self._curve: list[list[Any]] = earlier.get(
            "loss_curve", []
        )  # [step, mean loss since the point before]
        self._training_seconds: float = earlier.get("training_seconds", 0.0)
        self._warnings: list[str] = []
        self._pace, self._paced = 0.0, 0

    @property
    def step(self) -> int:
        return int(self.latest.get("step", self.latest.get("checkpoint", {})).get("step", 0))

    @property
    def saved_step(self) -> int:
        return int(self.latest.get("checkpoint", {}).get("step", 0))

    def summary(self) -> dict[str, Any]:
        return {
            "latest": self.latest,
            "loss_curve": [[step, round(loss, 4)] for step, loss in self._curve],
            "training_seconds": self._training_seconds,
            "pace": self._pace or None,
            "warnings": self._warnings,
        }

    def begin_again(self) -> None:
        self.read()
        self.has_stepped = False
        for kind in _OF_ONE_LIFE:
            self.latest.pop(kind, None)
        # A full disk may have cut the last line short.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            if file.tell() > self._offset:
                file.write(b"\n")

    def read(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
                    event = progress_in(line) if self._is_own else json.loads(line)
                    if event:
                        self._take(event)

    def _take(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        self.latest[kind] = event
        if kind == "start":
            self.has_started = True
            self._go_back_to(event["step"])
        elif kind == "warning":
            self._warnings = [*dict.fromkeys([*self._warnings, event["message"]])][-_MOST_WARNINGS:]
        elif kind == "step":
            self._take_step(event)

    def _take_step(self, event: dict[str, Any]) -> None:
        is_first, self.has_stepped = not self.has_stepped, True
        if event["loss"] is not None and event["step"] > 0:
            self._plot(event["step"], float(event["loss"]))
        if not self._is_own:
            self._training_seconds += event["step_seconds"]
            if not is_first:  # which includes the warm-up
                self._paced = min(self._paced + 1, _PACE_STEPS)
                self._pace += (event["tokens"] / event["tokens_per_second"] - self._pace) / self._paced

    def _go_back_to(self, step: int) -> None:
        """The steps after the checkpoint will be done again, and so no longer count."""
        reached = self._curve[-1][0] if self._curve else 0
        if reached:
            self._training_seconds *= step / reached
        kept = [point for point in self._curve if point[0] < step]
        self._curve = kept + [[step, loss] for _, loss in self._curve[len(kept) :][:1] if step]
        for kind in ("step", "held_out", "checkpoint", "data"):
            if self.latest.get(kind, {}).get("step", 0) > step:
                del self.latest[kind]

    def _plot(self, step: int, loss: float) -> None:
        """Points merge as the run grows: each stands for a power of two of steps."""
        points = [*(point for point in self._curve if point[0] < step), [step, loss]]
        stride = 1 << ((step - 1) // _MOST_POINTS).bit_length()
        self._curve, before = [], 0
        for _, group in itertools.groupby(points, lambda point: (point[0] - 1) // stride):
            first, total = before, 0.0
            for end, mean in group:
                total, before = total + mean * (end - before), end
            self._curve.append([before, total / (before - first)])


def progress_in(line: bytes) -> dict[str, Any] | None:
    """The one event that is taken from the user's own program, if the line is a well-formed one."""
    try:
        event = json.loads(line, parse_constant=lambda _: None)  # NaN is not JSON.
        numbers = [event.setdefault(name, None) for name in ("loss", "tokens_per_second")]
        are_numbers = all(
            number is None or (isinstance(number, (int, float)) and abs(number) < 1e200) for number in numbers
        )
        return event if event["event"] == "step" and isinstance(event["step"], int) and are_numbers else None
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None
