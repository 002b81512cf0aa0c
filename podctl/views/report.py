"""`podctl report`, of one run."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import Snapshot
from podctl.views.dashboard import restart_line
from podctl.views.figures import format_loss, format_seconds, format_share, format_step
from podctl.views.page import escaped, figure, listed, page, points_of, table
from podctl.views.scores import HEADINGS, conditions, score_cells
from podctl.views.status import remarks
from trainer.spec.recipe.tasks import OWN_METRIC, TASK_METRICS

# A title, and the metrics that are drawn under it.
PLOTS = {
    "Loss": ("loss", "held_out_loss"),
    **{name.replace("_", " ").capitalize(): (name, f"held_out_{name}") for name in TASK_METRICS},
    "Tokens per second": ("tokens_per_second",),
    "Seconds a step": ("step_seconds", "input_wait_seconds"),
    "Learning rate": ("learning_rate",),
    "Gradient norm": ("gradient_norm",),
    "Z-loss": ("z_loss",),
    "Steps skipped as spikes": ("skipped_steps",),
    "Load of the busiest expert": ("expert_load_max",),
}


def evaluation_names(run: Run, rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Of the metrics that are named after a held-out source, a benchmark task or the user's own loss."""
    names = (name for row in rows for name in row if name.startswith(("held_out/", "eval/", OWN_METRIC)))
    return [] if run.latest.program else list(dict.fromkeys(names))


def report_page(run: Run, snapshot: Snapshot, rows: Sequence[Mapping[str, Any]]) -> str:
    facts = "".join(f"<tr><th>{name}<td>{escaped(value)}" for name, value in _facts(snapshot, rows).items())
    marks = [restart.step for restart in snapshot.restart_causes]
    figures = "".join(
        figure(heading, {name: points_of(rows, name) for name in names}, marks, with_legend=len(names) > 1)
        for heading, names in (PLOTS | {name: (name,) for name in evaluation_names(run, rows)}).items()
    )
    scores = ((str(score.step), *score_cells(score), conditions(score)) for score in snapshot.scores)
    settings = run.latest.settings or {"command": run.latest.program and run.latest.program.command}
    parts = [
        f"<table>{facts}</table>",
        listed("Remarks", filter(None, [snapshot.cause, snapshot.hint, *remarks(snapshot)])),
        table("Scores", ("step", *HEADINGS, "how"), scores),
        f"<h2>By step</h2><main>{figures}</main>" if figures else "<p>No step has been reported.",
        listed("Restarts (dashed in the plots)", map(restart_line, snapshot.restart_causes)),
        f"<h2>Settings</h2><pre>{escaped(json.dumps(settings, indent=2, ensure_ascii=False))}</pre>",
    ]
    return page(f"{snapshot.run} on {snapshot.pod}: {snapshot.state}", parts)


def _facts(snapshot: Snapshot, rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    tokens = sum(row["tokens"] for row in rows if isinstance(row.get("tokens"), int))
    facts = {
        "Step": format_step(snapshot.step, snapshot.steps),
        "Loss": format_loss(snapshot.loss),
        "Held-out loss": format_loss(snapshot.held_out_loss),
        "Tokens": f"{tokens:,}" if tokens else "-",
        "Time": format_seconds(snapshot.elapsed_seconds or None),
        "Goodput": format_share(snapshot.goodput),
        "MFU": format_share(snapshot.mfu),
        "Restarts": str(snapshot.restarts),
        "Checkpoint": snapshot.checkpoint or "-",
    }
    return {name: value for name, value in facts.items() if value != "-"}
