"""The event file: JSON Lines from the trainer to whoever watches it. See `docs/formats.md`."""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from trainer.spec.errors import WorkError

VERSION = 1

Kind = Literal["phase", "notes", "start", "step", "data", "held_out", "checkpoint", "interrupted", "error"]
Event = dict[str, Any]


class EventWriter:
    """Appends events to `path`, or drops them if there is none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def emit(self, kind: Kind, **fields: Any) -> None:
        if self._path is not None:
            event = {"version": VERSION, "event": kind, "time": time.time(), **fields}
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(event, allow_nan=False) + "\n")


def read_events(lines: Iterable[bytes]) -> Iterator[Event]:
    for line in lines:
        if not line.endswith(b"\n"):
            return  # still being written, or cut off by a kill
        event = json.loads(line)
        if event["version"] > VERSION:
            raise WorkError("This run's events come from a newer podctl.", hint="Upgrade podctl.")
        yield event
