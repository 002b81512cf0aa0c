"""Show a run's workers as a table or, if there are many, as a grid with one character for each."""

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
# The grid shows a worker as the character of its phase or state.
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


def outlier_reasons(snapshot: Snapshot) -> dict[int, str]:
    """Say what is wrong with each worker that stands out, with the one at fault first."""
    reasons = {}
    if snapshot.culprit is not None and snapshot.state in ("stalled", "failed", "recovering"):
        reasons[snapshot.culprit] = "at fault"
    for worker in snapshot.workers:
        reason = slowness(worker) if worker.worker in snapshot.stragglers else _health_problem(worker)
        if reason:
            reasons.setdefault(worker.worker, reason)
    return reasons


def _health_problem(worker: WorkerStatus) -> str | None:
    if worker.state == "unreachable":
        return f"unreachable: {worker.detail}" if worker.detail else "unreachable"
    if worker.phase == "training" and (worker.heartbeat_age_seconds or 0) > _OLD_HEARTBEAT_SECONDS:
        return f"no heartbeat for {format_seconds(worker.heartbeat_age_seconds)}"
    if worker.disk_free_bytes is not None and worker.disk_free_bytes < _LOW_DISK_BYTES:
        return f"only {format_gib(worker.disk_free_bytes)} of disk is free"
    limit = worker.host_memory_limit_bytes
    if limit and (worker.host_memory_bytes or 0) > _FULL_MEMORY * limit:
        return "its host memory is nearly full"
    return None


def table_lines(workers: Sequence[WorkerStatus], outliers: dict[int, str], width: int) -> list[Text]:
    rows, styles = [], []
    for worker in workers:
        is_outlier = worker.worker in outliers
        rows.append(_cells(f"!{worker.worker}" if is_outlier else str(worker.worker), worker))
        styles.append("yellow" if is_outlier else "")
    return _aligned(rows, styles, width)


def summary_lines(workers: Sequence[WorkerStatus], shown: Sequence[int], width: int) -> list[Text]:
    """Return a short table, with one row of medians and one row for each worker in `shown`."""
    chosen = [worker for index in shown for worker in workers if worker.worker == index]
    rows = [_cells("median", _median(workers)), *(_cells(f"!{worker.worker}", worker) for worker in chosen)]
    return _aligned(rows, ["", *["yellow"] * len(chosen)], width)


def grid_lines(workers: Sequence[WorkerStatus], outliers: dict[int, str], width: int) -> list[Text]:
    groups = 1 << max(((width - 6) // (_GROUP + 1)).bit_length() - 1, 0)
    lines, legend = [], {}
    for place, worker in enumerate(workers):
        activity = worker.phase or worker.state
        is_outlier = worker.worker in outliers and activity not in ("unreachable", "failed")
        mark = "!" if is_outlier else _MARKS.get(activity, "o")
        legend[mark] = _MEANINGS.get(mark, activity)
        if place % (groups * _GROUP) == 0:
            lines.append(Text.assemble((f"{worker.worker:>6}", "dim")))
        lines[-1].append(mark if place % _GROUP else f" {mark}", "bold yellow" if mark in "!?X" else "")
    return [*lines, plain(" " * 7 + "   ".join(map(" ".join, legend.items())), "dim")]


def _median(workers: Sequence[WorkerStatus]) -> WorkerStatus:
    reachable = [worker for worker in workers if worker.state != "unreachable"] or workers
    fields: dict[str, object] = {"worker": 0, "pid": None, "detail": None}
    fields["state"] = statistics.mode(worker.state for worker in reachable)
    fields["phase"] = statistics.mode(worker.phase for worker in reachable)
    for name in WorkerStatus.model_fields.keys() - fields.keys():
        values = [value for worker in reachable if (value := getattr(worker, name)) is not None]
        fields[name] = statistics.median_low(values) if values else None
    return WorkerStatus.model_validate(fields)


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
    """Name the phase, with its duration unless it is training, where the step count shows the progress."""
    if worker.phase_seconds is None or worker.phase == "training":
        return worker.phase or worker.state
    return f"{worker.phase} {format_seconds(worker.phase_seconds)}"


def _aligned(rows: list[list[str]], styles: list[str], width: int) -> list[Text]:
    """Align the columns. To fit `width`, drop the pid, then narrow the gaps, and then drop empty columns."""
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
