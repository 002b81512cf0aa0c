"""How each job's event file is read as metrics."""

import abc
import re
from collections.abc import Callable

import pydantic_core

from podctl.remote.worker.runner.user_events import progress_in
from trainer.spec.events import VERSION, Event, newer_events_error

ROW_EVENTS = ("step", "held_out", "scores", "data")

# As the trainer writes a step, and as the docs have a program write one. The row is then cut from the same
# text, since parsing and printing it would take several times as long.
_TRAINERS_STEP = re.compile(rb'\{"version": 1, "event": "step", ("time": [-+.\de]+), ("step": \d+)')

_USER_OPENING = b'{"event": "step", '

_WHOLE = rb"(?:0|[1-9]\d{0,17})"

_FIGURE = rb"-?%s(?:\.\d+)?(?:e[-+]?\d\d?)?|null" % _WHOLE

_LABEL = rb'true|false|"[\w ./:-]*"'

_USER_STEP = re.compile(
    rb'\{"event": "step", "step": (%s)(?:, "(?!event"|step"|version")'
    rb'(?:[\w/]+": (?:%s)|(?!loss"|tokens_per_second")[\w/]+": (?:%s)))*+\}\n' % (_WHOLE, _FIGURE, _LABEL)
)


class EventFormat(abc.ABC):
    # Finds the step of a line that needs no parsing.
    match_plain_step: Callable[[bytes], re.Match[bytes] | None] | None = None
    last_ending = b""  # added to a last line that has no newline, if that counts
    fix = ""  # for lines that are malformed

    @abc.abstractmethod
    def parse(self, line: bytes) -> Event | None: ...

    @abc.abstractmethod
    def is_malformed(self, line: bytes) -> bool:
        """Of one that `parse` refused."""

    @abc.abstractmethod
    def cut_row(self, line: bytes, is_plain: bool) -> bytes | None:
        """A step's row of metrics, if that can be had without parsing."""


class TrainerEventFormat(EventFormat):
    def parse(self, line: bytes) -> Event | None:
        try:
            event = pydantic_core.from_json(line, allow_inf_nan=False)
            if event["version"] > VERSION:
                raise newer_events_error()
            has_step = event["event"] in ROW_EVENTS or event["event"] == "start"
            return (
                None
                if has_step and not (type(event["step"]) is int and 0 <= event["step"] < 2**62)
                else event
            )
        except (ValueError, KeyError, TypeError):
            return None

    def is_malformed(self, line: bytes) -> bool:
        return not line.isspace()

    def cut_row(self, line: bytes, is_plain: bool) -> bytes | None:
        start = _TRAINERS_STEP.match(line)
        return b"{%s, %s%s" % (start[2], start[1], line[start.end() :]) if start and line.isascii() else None


class UserEventFormat(EventFormat):
    match_plain_step = _USER_STEP.fullmatch
    last_ending = b" \n"  # With the space, such a line is parsed, and not cut.
    fix = ' Write each like {"event": "step", "step": 7, "loss": 2.5}.'

    def parse(self, line: bytes) -> Event | None:
        return progress_in(line)

    def is_malformed(self, line: bytes) -> bool:
        return b"step" in line.lower()  # It may have events of other kinds, as heartbeats.

    def cut_row(self, line: bytes, is_plain: bool) -> bytes | None:
        if not is_plain:
            return None
        loss = b"" if b', "loss": ' in line else b', "loss": null'
        rate = b"" if b', "tokens_per_second": ' in line else b', "tokens_per_second": null'
        return b"{%s%s%s}\n" % (line[len(_USER_OPENING) : -2], loss, rate)
