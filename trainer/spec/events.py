"""The event file, in which the trainer reports its progress as JSON Lines. See `docs/formats.md`."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from trainer.spec.errors import WorkError
from trainer.spec.stored import check_version

VERSION = 1

Kind = Literal[
    "phase",
    "notes",
    "warning",
    "start",
    "step",
    "data",
    "retry",
    "held_out",
    "scores",
    "checkpoint",
    "profile",
    "export",
    "interrupted",
    "finished",
    "error",
]
Event = dict[str, Any]


def runner_folder() -> Path | None:
    """Return the folder in which this process and podctl's runner exchange files, if there is a runner."""
    return Path(folder) if (folder := os.environ.get("PODCTL_RUNNER")) else None


class EventWriter:
    def __init__(self, path: Path | None) -> None:
        self._path = path

    def emit(self, kind: Kind, **fields: Any) -> Event:
        event = {"version": VERSION, "event": kind, "time": time.time(), **fields}
        if self._path is not None:
            with self._path.open("ab") as file:
                file.write(encode(event))
        return event


def encode(event: Event) -> bytes:
    return json.dumps(event, allow_nan=False).encode() + b"\n"


def read_events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        try:
            event = json.loads(line[: line.index(b"\n")])
            check_event_version(event)
        except (ValueError, KeyError, TypeError, RecursionError):
            continue  # The line is still being written, or was cut off by a kill or a full disk.
        yield event


def check_event_version(event: Event) -> None:
    check_version(event.get("version"), VERSION, "This run's event file", error=WorkError)
