"""One run: the live table, its one-line form, and how it ended."""

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from podctl.remote.ranges import fold_workers
from podctl.runs.snapshot import Snapshot, WorkerStatus
from podctl.views.text import plain

_STYLES = {
    "running": "cyan",
    "succeeded": "green",
    "failed": "red",
    "preempted": "red",
    "stalled": "yellow",
    "unreachable": "yellow",
}


def state_text(state: str) -> Text:
    return plain(state, _STYLES.get(state, ""))


def format_loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


def format_step(step: int, steps: int) -> str:
    """The user's own program has no planned number, and may report no step."""
    return f"{step}/{steps}" if steps else str(step or "-")


def _format_rate(tokens_per_second: float | None) -> str:
    return "-" if tokens_per_second is None else f"{tokens_per_second:,.0f}"


def status_view(snapshot: Snapshot) -> RenderableType:
    title = Text.assemble(
        plain(snapshot.run, "bold"), " on ", plain(snapshot.pod), ": ", state_text(snapshot.state)
    )
    facts = (
        f"step {format_step(snapshot.step, snapshot.steps)}   loss {format_loss(snapshot.loss)}   "
        f"held-out {format_loss(snapshot.held_out_loss)}   "
        f"{_format_rate(snapshot.tokens_per_second)} tokens/s   saved {snapshot.checkpoint_step or '-'}"
    )
    numbers = [Column(name, justify="right") for name in ("step", "loss", "tokens/s", "pid")]
    table = Table(Column("worker", justify="right"), "state", "phase", "", *numbers, box=None, pad_edge=False)
    for worker in snapshot.workers:
        is_known = worker.state != "unreachable"
        table.add_row(
            str(worker.worker),
            state_text(worker.state),
            plain(worker.phase or "-"),
            ProgressBar(snapshot.steps, worker.step, width=12) if snapshot.steps else "",
            str(worker.step) if is_known else "-",
            format_loss(worker.loss),
            _format_rate(worker.tokens_per_second),
            str(worker.pid or "-"),
        )
    details = fold_workers({worker.worker: worker.detail for worker in snapshot.workers if worker.detail})
    return Group(
        title, plain(facts), table, *(plain(line, "yellow") for line in [*details, *remarks(snapshot)])
    )


def remarks(snapshot: Snapshot) -> list[str]:
    skipped = [f"Bad records skipped: {snapshot.skipped_records:,}."] if snapshot.skipped_records else []
    return [*snapshot.notes, *skipped]


def status_line(snapshot: Snapshot) -> str:
    """For a log or a pipe. Workers that are doing the same are named together."""
    line = "; ".join(
        fold_workers({worker.worker: _doing(worker, snapshot.steps) for worker in snapshot.workers})
    )
    if snapshot.loss is None:
        return line
    return f"{line}; loss {format_loss(snapshot.loss)}, {_format_rate(snapshot.tokens_per_second)} tokens/s"


def ending(snapshot: Snapshot) -> str:
    """For a run that succeeded or was stopped."""
    held_out = f", held-out loss {format_loss(snapshot.held_out_loss)}" if snapshot.held_out_loss else ""
    loss = f": loss {format_loss(snapshot.loss)}{held_out}" if snapshot.loss else ""
    step = f" at step {snapshot.step}" if snapshot.step or snapshot.steps else ""
    lines = [f"{snapshot.run} {snapshot.state}{step}{loss}.", snapshot.cause]
    if snapshot.steps:
        lines.append(
            f"Checkpoint: {snapshot.checkpoint}" if snapshot.checkpoint else "No checkpoint was saved."
        )
    if snapshot.state == "stopped":
        lines.append(f"Go on with `podctl resume {snapshot.run}`.")
    return "\n".join(filter(None, lines))


def _doing(worker: WorkerStatus, steps: int) -> str:
    return (
        f"{worker.phase or worker.state}{f', step {format_step(worker.step, steps)}' if worker.step else ''}"
    )
