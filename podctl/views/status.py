"""Write a run in words: its figures, its one-line form, and how it ended."""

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
    """The user's own program has no planned number, and may report no step."""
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
    return (
        "/".join(f"{each / 2**30:.{int(each < 10 << 30)}f}" for each in (size, limit) if each is not None)
        + "G"
    )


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
    prefix, found = "held_out_" if is_held_out else "", snapshot.task_metrics
    return {name.replace("_", " "): f"{found[prefix + name]:.3g}" for name in shown_metrics(found, prefix)}


def held_out_lines(snapshot: Snapshot) -> list[str]:
    return [
        f"held-out {name}: loss {format_loss(each.loss)}"
        + ("" if each.bits_per_byte is None else f", {each.bits_per_byte:.4f} bits per byte")
        for name, each in snapshot.held_out.items()
    ]


def _listed(figures: dict[str, str]) -> str:
    return "".join(f", {name} {value}" for name, value in figures.items())


def slowness(worker: WorkerStatus) -> str:
    own, step = format_seconds(worker.own_seconds), format_seconds(worker.step_seconds)
    return f"slow: the others wait for it ({own} of each {step} step is its own)"


def shown_state(snapshot: Snapshot) -> str:
    """Once a worker has failed, the run only waits for the others to end, and is not said to have stalled."""
    has_failed = snapshot.state == "stalled" and any(each.state == "failed" for each in snapshot.workers)
    return "failing" if has_failed else snapshot.state


def status_line(snapshot: Snapshot) -> str:
    """For a log or a pipe. Workers that are doing the same are named together."""
    parts = fold_workers({worker.worker: _doing(worker, snapshot.steps) for worker in snapshot.workers})
    if snapshot.loss is not None:
        parts.append(
            f"loss {format_loss(snapshot.loss)}{_listed(task_figures(snapshot, is_held_out=False))}, "
            f"{format_rate(snapshot.tokens_per_second)} tokens/s"
        )
    parts += [
        f"worker {each.worker} is {slowness(each)}"
        for each in snapshot.workers
        if each.worker in snapshot.stragglers
    ]
    if snapshot.state == "stalled":
        parts.append(
            f"stalled. {snapshot.cause}" if shown_state(snapshot) == "stalled" else str(snapshot.cause)
        )
    return "; ".join(parts) or snapshot.state


def ending(snapshot: Snapshot) -> str:
    """For a run that succeeded or was stopped."""
    if not snapshot.has_started:
        return (
            f"{snapshot.run} was withdrawn from the queue. `podctl resume {snapshot.run}` takes it up again."
        )
    held_out = f", held-out loss {format_loss(snapshot.held_out_loss)}" if snapshot.held_out_loss else ""
    held_out += _listed(
        {f"held-out {name}": value for name, value in task_figures(snapshot, is_held_out=True).items()}
    )
    own = _listed(task_figures(snapshot, is_held_out=False))
    loss = f": loss {format_loss(snapshot.loss)}{own}{held_out}" if snapshot.loss or own else ""
    step = f" at step {snapshot.step}" if snapshot.step or snapshot.steps else ""
    lines = [
        f"{snapshot.run} {snapshot.state}{step}{loss}.",
        snapshot.cause,
        *held_out_lines(snapshot),
        *score_lines(snapshot.scores),
    ]
    if snapshot.restarts:
        lines.append(
            f"It was restarted {'once' if snapshot.restarts == 1 else f'{snapshot.restarts} times'}."
        )
    if snapshot.steps:
        lines.append(
            f"Checkpoint: {snapshot.checkpoint}" if snapshot.checkpoint else "No checkpoint was saved."
        )
    if snapshot.export:
        lines.append(f"Exported to {snapshot.export}")
    if snapshot.state == "stopped":
        lines.append(f"Go on with `podctl resume {snapshot.run}`.")
    return "\n".join(filter(None, lines))


def _doing(worker: WorkerStatus, steps: int) -> str:
    return (
        f"{worker.phase or worker.state}{f', step {format_step(worker.step, steps)}' if worker.step else ''}"
    )
