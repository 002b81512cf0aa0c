"""A run's metrics and logs across all its attempts, from the control node's copies."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from podctl.remote.worker.program import progress_in
from podctl.runs.record import Attempt, Run
from podctl.runs.watcher import EVENTS, LOG, copy_path
from trainer.spec.events import Event, read_events

_NOT_METRICS = ("version", "event")


def metrics(run: Run) -> list[dict[str, Any]]:
    """One row for each step. A resumed attempt replaces every step after its checkpoint."""
    rows: dict[int, dict[str, Any]] = {}
    for attempt in run.attempts:
        for event in _events(run, attempt):
            if event["event"] == "start":
                rows = {step: row for step, row in rows.items() if step <= event["step"]}
            elif event["event"] == "step":
                rows[event["step"]] = {"step": event["step"]} | {
                    key: value for key, value in event.items() if key not in _NOT_METRICS
                }
            elif event["event"] == "held_out":
                rows[event["step"]]["held_out_loss"] = event["loss"]
            elif event["event"] == "data":
                rows[event["step"]]["skipped_records"] = event["skipped_records"]
    return list(rows.values())


def _events(run: Run, attempt: Attempt) -> Iterator[Event]:
    copies = [copy_path(run, attempt, worker, EVENTS) for worker in range(attempt.workers)]
    if longest := max(filter(Path.exists, copies), key=_count_lines, default=None):
        with longest.open("rb") as file:
            yield from filter(None, map(progress_in, file)) if attempt.program else read_events(file)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)


class LogReader:
    """Gives each line once, however often it is asked."""

    def __init__(self, run: Run, workers: Collection[int], *, only_latest: bool = False) -> None:
        self._run, self._workers = run, workers
        self._attempts = run.attempts[-1:] if only_latest else run.attempts
        self._offsets: dict[Path, int] = {}

    def new_lines(self, *, is_last_call: bool) -> Iterator[tuple[int, str]]:
        for attempt in self._attempts:
            may_grow = attempt is self._run.latest and not is_last_call
            for worker in self._workers:
                path = copy_path(self._run, attempt, worker, LOG)
                if not path.exists():
                    continue
                with path.open("rb") as file:
                    file.seek(self._offsets.get(path, 0))
                    for line in file:
                        if may_grow and not line.endswith(b"\n"):
                            break
                        self._offsets[path] = file.tell()
                        yield worker, line.decode(errors="replace").rstrip("\r\n")
