"""A run's workers: a row each, or a character each with the outliers listed."""

import statistics
from collections.abc import Sequence

from rich.text import Text

from podctl.runs.records.snapshot import Snapshot, WorkerStatus
from podctl.views.console import plain
from podctl.views.status import format_gib, format_rate, format_seconds, slowness

_LOW_DISK_BYTES = 1 << 30
_FULL_MEMORY = 0.95
_OLD_HEARTBEAT_SECONDS = 10
_HEADINGS = ("worker", "phase", "step", "tokens/s", "own", "input", "device", "host", "disk", "beat", "pid")
_GROUP = 8
# A worker's character in the grid, by its phase or state.
_MARKS = {
    "training": ".",
    "running": ".",
    "saving": "s",
    "compiling": "c",
    "staging": "u",
    "unreachable": "?",
}
_MARKS |= {"succeeded": "-", "stopped": "-", "exited": "-", "failed": "X"}
_MEANINGS = {"!": "outlier", "o": "starting", "-": "ended"}


def complaints(snapshot: Snapshot) -> dict[int, str]:
    """What is wrong with each worker that stands out, the worst first."""
    found = {}
    if snapshot.culprit is not None and snapshot.state in ("stalled", "failed", "recovering"):
        found[snapshot.culprit] = "at fault"
    for worker in snapshot.workers:
        if complaint := slowness(worker) if worker.worker in snapshot.stragglers else _complaint(worker):
            found.setdefault(worker.worker, complaint)
    return found


def _complaint(worker: WorkerStatus) -> str | None:
    if worker.state == "unreachable":
        return f"unreachable{f': {worker.detail}' if worker.detail else ''}"
    if worker.phase == "training" and (worker.heartbeat_age_seconds or 0) > _OLD_HEARTBEAT_SECONDS:
        return f"no heartbeat for {format_seconds(worker.heartbeat_age_seconds)}"
    if worker.disk_free_bytes is not None and worker.disk_free_bytes < _LOW_DISK_BYTES:
        return f"only {format_gib(worker.disk_free_bytes)} of disk is free"
    if (
        worker.host_memory_limit_bytes
        and (worker.host_memory_bytes or 0) > _FULL_MEMORY * worker.host_memory_limit_bytes
    ):
        return "its host memory is nearly full"
    return None


def table_lines(workers: Sequence[WorkerStatus], outliers: dict[int, str], width: int) -> list[Text]:
    rows = [
        _cells(f"!{each.worker}" if each.worker in outliers else str(each.worker), each) for each in workers
    ]
    styles = ["yellow" if each.worker in outliers else "" for each in workers]
    return _aligned(rows, styles, width)


def summary_lines(workers: Sequence[WorkerStatus], shown: Sequence[int], width: int) -> list[Text]:
    """The table, with one row for the usual worker and one for each of `shown`."""
    chosen = [each for index in shown for each in workers if each.worker == index]
    rows = [_cells("median", _median(workers)), *(_cells(f"!{each.worker}", each) for each in chosen)]
    return _aligned(rows, ["", *["yellow"] * len(chosen)], width)


def grid_lines(workers: Sequence[WorkerStatus], outliers: dict[int, str], width: int) -> list[Text]:
    groups = 1 << max(((width - 6) // (_GROUP + 1)).bit_length() - 1, 0)
    lines, legend = [], {}
    for place, worker in enumerate(workers):
        doing = worker.phase or worker.state
        mark = (
            "!"
            if worker.worker in outliers and doing not in ("unreachable", "failed")
            else _MARKS.get(doing, "o")
        )
        legend[mark] = _MEANINGS.get(mark, doing)
        if place % (groups * _GROUP) == 0:
            lines.append(Text.assemble((f"{worker.worker:>6}", "dim")))
        lines[-1].append(mark if place % _GROUP else f" {mark}", "bold yellow" if mark in "!?X" else "")
    return [*lines, plain(" " * 7 + "   ".join(map(" ".join, legend.items())), "dim")]


def _median(workers: Sequence[WorkerStatus]) -> WorkerStatus:
    known = [each for each in workers if each.state != "unreachable"] or workers
    usual: dict[str, object] = {
        "worker": 0,
        "state": statistics.mode(each.state for each in known),
        "pid": None,
        "detail": None,
    }
    usual["phase"] = statistics.mode(each.phase for each in known)
    for name in WorkerStatus.model_fields.keys() - usual.keys():
        values = [value for each in known if (value := getattr(each, name)) is not None]
        usual[name] = statistics.median_low(values) if values else None
    return WorkerStatus.model_validate(usual)


def _cells(label: str, worker: WorkerStatus) -> list[str]:
    return [
        label,
        _phase(worker),
        "-" if worker.state == "unreachable" else str(worker.step),
        format_rate(worker.tokens_per_second),
        format_seconds(worker.own_seconds),
        format_seconds(worker.input_wait_seconds),
        format_gib(worker.device_memory_bytes, worker.device_memory_limit_bytes),
        format_gib(worker.host_memory_bytes, worker.host_memory_limit_bytes),
        format_gib(worker.disk_free_bytes),
        format_seconds(worker.heartbeat_age_seconds),
        str(worker.pid or "-"),
    ]


def _phase(worker: WorkerStatus) -> str:
    """Steps show that training goes on. In any other phase, only the time does."""
    is_timed = worker.phase_seconds is not None and worker.phase != "training"
    return (
        f"{worker.phase} {format_seconds(worker.phase_seconds)}" if is_timed else worker.phase or worker.state
    )


def _aligned(rows: list[list[str]], styles: list[str], width: int) -> list[Text]:
    """Where it is narrow, the pid goes first, then the wider gaps, and then the columns that are empty."""
    table = [list(_HEADINGS), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    if sum(widths) + 2 * (len(widths) - 1) > width:
        widths.pop()
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= width else " "
    columns = dict(enumerate(widths))
    if sum(widths) + len(widths) - 1 > width:
        columns = {n: size for n, size in columns.items() if any(row[n] != "-" for row in rows)}
    return [
        plain(gap.join(f"{row[n]:{'<' if n == 1 else '>'}{size}}" for n, size in columns.items()), style)
        for row, style in zip(table, ["bold", *styles], strict=True)
    ]
