"""Format a run's figures, its one-line status, and the summary of how it ended."""

from rich.text import Text

from podctl.remote.ranges import fold_workers
from podctl.runs.records.snapshot import Snapshot, WorkerStatus
from podctl.views.console import plain
from podctl.views.scores import score_lines
from trainer.spec.recipe.post_training import example_warnings
from trainer.spec.tasks import shown_metrics

_STYLES = {
    "failing": "red",
    "running": "cyan",
    "succeeded": "green",
    **dict.fromkeys(("failed", "preempted"), "red"),
    **dict.fromkeys(("stalled", "recovering", "queued", "unreachable"), "yellow"),
}


def state_text(state: str) -> Text:
    return plain(state, _STYLES.get(state, ""))


def format_loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


def format_step(step: int, steps: int) -> str:
    """`steps` is 0 for a user's program, which has no planned length and may report no step."""
    return f"{step}/{steps}" if steps else str(step or "-")


def format_rate(tokens_per_second: float | None) -> str:
    return "-" if tokens_per_second is None else f"{tokens_per_second:,.0f}"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f}ms"
    if seconds < 59.5:
        return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def format_gib(size: int | None, limit: int | None = None) -> str:
    if size is None:
        return "-"
    sizes = [size] if limit is None else [size, limit]
    return "/".join(format(count / 2**30, ".1f" if count < 10 << 30 else ".0f") for count in sizes) + "G"


def format_bytes(size: int) -> str:
    for unit, least in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= least:
            return f"{size / least:,.1f} {unit}"
    return f"{size} bytes"


def remarks(snapshot: Snapshot) -> list[str]:
    skipped = [f"Records skipped: {snapshot.skipped_records:,}."] if snapshot.skipped_records else []
    if snapshot.skipped_steps:
        skipped.append(f"Steps skipped as spikes: {snapshot.skipped_steps:,}.")
    warnings = [
        *snapshot.warnings,
        *example_warnings(snapshot.left_out_examples, snapshot.truncated_examples),
    ]
    return [*(f"warning: {warning}" for warning in warnings), *snapshot.notes, *skipped]


def task_figures(snapshot: Snapshot, *, is_held_out: bool) -> dict[str, str]:
    prefix = "held_out_" if is_held_out else ""
    names = shown_metrics(snapshot.task_metrics, prefix)
    return {name.replace("_", " "): f"{snapshot.task_metrics[prefix + name]:.3g}" for name in names}


def held_out_lines(snapshot: Snapshot) -> list[str]:
    return [
        f"held-out {name}: loss {format_loss(result.loss)}"
        + ("" if result.bits_per_byte is None else f", {result.bits_per_byte:.4f} bits per byte")
        for name, result in snapshot.held_out.items()
    ]


def _listed(figures: dict[str, str]) -> str:
    return "".join(f", {name} {value}" for name, value in figures.items())


def slowness(worker: WorkerStatus) -> str:
    own_time, step = format_seconds(worker.own_seconds), format_seconds(worker.step_seconds)
    return f"slow: the others wait for it ({own_time} of each {step} step is its own)"


def shown_state(snapshot: Snapshot) -> str:
    """Show a stalled run as "failing" if a worker has failed, since it only waits for the others to end."""
    has_failed = snapshot.state == "stalled" and any(worker.state == "failed" for worker in snapshot.workers)
    return "failing" if has_failed else snapshot.state


def status_line(snapshot: Snapshot) -> str:
    """Summarize the run in one line, for a log or a pipe. Workers in the same phase are named together."""
    parts = fold_workers({worker.worker: _activity(worker, snapshot.steps) for worker in snapshot.workers})
    if snapshot.loss is not None:
        parts.append(
            f"loss {format_loss(snapshot.loss)}{_listed(task_figures(snapshot, is_held_out=False))}, "
            f"{format_rate(snapshot.tokens_per_second)} tokens/s"
        )
    for worker in snapshot.workers:
        if worker.worker in snapshot.stragglers:
            parts.append(f"worker {worker.worker} is {slowness(worker)}")
    if snapshot.state == "stalled":
        prefix = "stalled. " if shown_state(snapshot) == "stalled" else ""
        parts.append(f"{prefix}{snapshot.cause}")
    return "; ".join(parts) or snapshot.state


def ending(snapshot: Snapshot) -> str:
    """Summarize a run that succeeded or was stopped."""
    name = snapshot.run
    if not snapshot.has_started:
        return f"{name} was withdrawn from the queue. `podctl resume {name}` takes it up again."
    held_out = f", held-out loss {format_loss(snapshot.held_out_loss)}" if snapshot.held_out_loss else ""
    held_out += _listed(
        {f"held-out {key}": value for key, value in task_figures(snapshot, is_held_out=True).items()}
    )
    figures = _listed(task_figures(snapshot, is_held_out=False))
    loss = f": loss {format_loss(snapshot.loss)}{figures}{held_out}" if snapshot.loss or figures else ""
    step = f" at step {snapshot.step}" if snapshot.step or snapshot.steps else ""
    lines = [f"{name} {snapshot.state}{step}{loss}.", snapshot.cause]
    lines += [*held_out_lines(snapshot), *score_lines(snapshot.scores)]
    if snapshot.restarts:
        times = "once" if snapshot.restarts == 1 else f"{snapshot.restarts} times"
        lines.append(f"It was restarted {times}.")
    if snapshot.steps:
        checkpoint = snapshot.checkpoint
        lines.append(f"Checkpoint: {checkpoint}" if checkpoint else "No checkpoint was saved.")
    if snapshot.export:
        lines.append(f"Exported to {snapshot.export}")
    if snapshot.state == "stopped":
        lines.append(f"Go on with `podctl resume {name}`.")
    return "\n".join(filter(None, lines))


def _activity(worker: WorkerStatus, steps: int) -> str:
    step = f", step {format_step(worker.step, steps)}" if worker.step else ""
    return f"{worker.phase or worker.state}{step}"
