"""The events of the user's own program, which may be any bytes at all."""

from __future__ import annotations

import json
import math
from typing import IO, Any, Iterator

MAX_LINE_BYTES = 1 << 20
_MAX_DIGITS = 200
_MAX_DEPTH = 100


def _whole_number(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError
    return int(text)


def _finite_number(text: str) -> float | None:
    """NaN and infinity are not JSON."""
    return number if math.isfinite(number := float(text)) else None


_decode = json.JSONDecoder(
    parse_int=_whole_number, parse_float=_finite_number, parse_constant=_finite_number
).decode


def progress_in(line: bytes) -> dict[str, Any] | None:
    """The one event that is taken from such a program, if the line is a well-formed one."""
    try:
        event = _decode(line.decode().lstrip("\ufeff"))
        step, loss, rate = event["step"], event.setdefault("loss"), event.setdefault("tokens_per_second")
        is_step = event["event"] == "step" and type(step) is int and abs(step) < 2**63
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not (is_step and _is_figure(loss) and _is_figure(rate)):
        return None
    return None if line.count(b"[") + line.count(b"{") > _MAX_DEPTH and _is_too_deep(event) else event


def _is_figure(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and abs(value) < 1e200)


def _is_too_deep(event: dict[str, Any]) -> bool:
    level: list[Any] = [event]
    for _ in range(_MAX_DEPTH):
        nested = (each for each in level if isinstance(each, (dict, list)))
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    return bool(level)


def bounded_lines(file: IO[bytes], last_ending: bytes = b"") -> Iterator[bytes]:
    """The whole lines. One that is too long comes in pieces, of which none ends in a newline.

    A last line without one may still be growing, and is given only if there is a `last_ending` for it.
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
