"""The dashboard of `podctl status`, which shows one run on one screen and is readable without colour."""

import bisect
import time
from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions
from rich.text import Text

from podctl.remote.ranges import fold_workers
from podctl.remote.worker.protocol.state import Restart
from podctl.runs.records.snapshot import Snapshot
from podctl.views.console import left_out_line, plain
from podctl.views.scores import score_lines
from podctl.views.status import (
    format_loss,
    format_rate,
    format_seconds,
    format_share,
    format_step,
    held_out_lines,
    remarks,
    shown_state,
    state_text,
    task_figures,
)
from podctl.views.workers import grid_lines, outlier_reasons, summary_lines, table_lines

_MAX_COLUMNS = 120
_ROWS_IN_A_PIPE = 60
_CURVE_ROWS = range(2, 7)
_MAX_RESTARTS = _MAX_OUTLIERS = 3
_MAX_CAUSE_ROWS = 3
_MAX_SCORE_ROWS = 5
_BLOCKS, _ASCII = " ▁▂▃▄▅▆▇█", " _.-#"
_LABEL_WIDTH = 8


class Dashboard:
    def __init__(self, snapshot: Snapshot, *, with_cause: bool = True) -> None:
        self._snapshot, self._with_cause = snapshot, with_cause

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        snapshot = self._snapshot
        width = min(options.max_width, _MAX_COLUMNS)
        height = console.size.height - 1 if console.is_terminal else _ROWS_IN_A_PIPE
        outliers = outlier_reasons(snapshot)
        head = [_title(snapshot), *self._cause(console, width), *_figures(snapshot), *_restarts(snapshot)]
        notes = [plain(line, "yellow") for line in _notes(snapshot, outliers)]
        notes += map(plain, held_out_lines(snapshot))
        scores = list(map(plain, score_lines(snapshot.scores)))
        if console.is_terminal:
            scores = _truncated(scores, _MAX_SCORE_ROWS, "score", "`podctl report`")
        notes += scores
        workers = table_lines(snapshot.workers, outliers, width) if snapshot.workers else []
        needed = len(head) + len(workers) + len(notes[:_MAX_OUTLIERS]) + _CURVE_ROWS[0]
        if needed > height and len(workers) > 9:
            workers = grid_lines(snapshot.workers, outliers, width)
            workers += summary_lines(snapshot.workers, list(outliers)[:_MAX_OUTLIERS], width)
        room = max(height - len(head) - len(workers), 1)
        if console.is_terminal:
            notes = _truncated(notes, room, "line", "--json")
        rows = min(room - len(notes), _CURVE_ROWS[-1])
        curve = []
        if rows in _CURVE_ROWS and len(snapshot.loss_curve) > 1:
            curve = _curve_lines(snapshot.loss_curve, width, rows, is_ascii=options.ascii_only)
        for line in [*head, *curve, *workers, *notes]:
            if console.is_terminal:
                line.truncate(options.max_width, overflow="crop" if options.ascii_only else "ellipsis")
            yield line

    def _cause(self, console: Console, width: int) -> list[Text]:
        words = [self._snapshot.cause, self._snapshot.hint] if self._with_cause else []
        text = plain(" ".join(" ".join(filter(None, words)).split()), "bold yellow")
        lines = list(text.wrap(console, width)) if text else []
        return lines[:_MAX_CAUSE_ROWS] + left_out_line(len(lines) - _MAX_CAUSE_ROWS, "line", ": see --json")


def _title(snapshot: Snapshot) -> Text:
    title = Text.assemble(
        plain(snapshot.run, "bold"), " on ", plain(snapshot.pod), ": ", state_text(shown_state(snapshot))
    )
    if snapshot.elapsed_seconds >= 1:
        title.append(f"   {format_seconds(snapshot.elapsed_seconds)} in all", "dim")
    return title


def _figures(snapshot: Snapshot) -> list[Text]:
    progress = {
        "step": format_step(snapshot.step, snapshot.steps),
        "ETA": format_seconds(snapshot.eta_seconds),
        "loss": format_loss(snapshot.loss),
        "held-out": format_loss(snapshot.held_out_loss),
    }
    held_out = task_figures(snapshot, is_held_out=True)
    task = {
        name: f"{value} (held-out {held_out[name]})" if name in held_out and " " not in name else value
        for name, value in task_figures(snapshot, is_held_out=False).items()
    }
    speed = {
        "tokens/s": format_rate(snapshot.tokens_per_second),
        **({} if snapshot.mfu is None else {"MFU": f"{snapshot.mfu:.1%}"}),
        "goodput": format_share(snapshot.goodput),
        "saved": str(snapshot.checkpoint_step or "-"),
        "restarts": f"{snapshot.restarts} ({snapshot.restarts_left} left)",
    }
    return [
        Text("   ").join(Text.assemble((f"{name} ", "dim"), value) for name, value in figures.items())
        for figures in (progress, task, speed)
        if figures
    ]


def _truncated(lines: list[Text], most: int, noun: str, reference: str) -> list[Text]:
    if len(lines) <= most:
        return lines
    return lines[: most - 1] + left_out_line(len(lines) - most + 1, noun, f": see {reference}")


def _restarts(snapshot: Snapshot) -> list[Text]:
    causes = snapshot.restart_causes
    lines = [plain(f"  {restart_line(restart)}") for restart in causes[-_MAX_RESTARTS:]]
    return lines + left_out_line(len(causes) - _MAX_RESTARTS, "restart", " before these: see `podctl report`")


def restart_line(restart: Restart) -> str:
    when = time.strftime("%b %d %H:%M", time.localtime(restart["time"]))
    return f"{when}  step {restart['step']}  {restart['cause'].splitlines()[0]}"


def _notes(snapshot: Snapshot, outliers: dict[int, str]) -> list[str]:
    details = {worker.worker: worker.detail for worker in snapshot.workers if worker.detail}
    reasons = {index: text for index, text in outliers.items() if index != snapshot.culprit}
    return [" ".join(line.split()) for line in [*fold_workers(details | reasons), *remarks(snapshot)]]


def _curve_lines(
    points: Sequence[tuple[int, float]], width: int, height: int, *, is_ascii: bool
) -> list[Text]:
    """Draw the loss as bars. Each point is a step, with the mean loss since the previous point."""
    steps = [step for step, _ in points]
    columns = max(width - _LABEL_WIDTH, 1)
    # A branch does not start at step 0, so extrapolate back by one interval.
    start = max(2 * steps[0] - steps[1], 0) if len(steps) > 2 else 0
    places = (start + (steps[-1] - start) * (n + 0.5) / columns for n in range(columns))
    losses = [points[bisect.bisect_left(steps, place)][1] for place in places]
    low, high = min(losses), max(losses)
    marks = _ASCII if is_ascii else _BLOCKS
    shades = len(marks) - 1
    levels = [1 + round((loss - low) / (high - low or 1) * (height * shades - 1)) for loss in losses]
    labels = {height - 1: high, 0: low}
    lines, room = [], _LABEL_WIDTH - 1
    for row in reversed(range(height)):
        label = f"{labels[row]:.4g}" if row in labels else ""
        bars = "".join(marks[min(max(level - row * shades, 0), shades)] for level in levels)
        lines.append(Text.assemble((f"{label:>{room}.{room}} ", "dim"), (bars, "cyan")))
    return lines
