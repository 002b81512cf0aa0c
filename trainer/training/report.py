"""Report what happens, as events for podctl and as lines in the log."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, Unpack

from trainer.runtime.heartbeat import Heartbeat
from trainer.spec.events import Event, EventWriter
from trainer.spec.metrics import StepMetrics
from trainer.spec.recipe.evaluation import metrics_in
from trainer.spec.recipe.post_training import (
    CUT_OFF,
    IDENTICAL,
    TRUNCATED,
    example_remedies,
    example_warnings,
)
from trainer.spec.tasks import shown_metrics

_SECONDS_BETWEEN_STEP_LINES = 5


class Reporter:
    def __init__(self, events: EventWriter, heartbeat: Heartbeat) -> None:
        self.events, self.heartbeat = events, heartbeat
        self._last_step_line = float("-inf")
        self._notes: list[str] = []
        self._example_warnings: list[str] = []

    def say(self, line: str) -> None:
        print(line, flush=True)

    def phase(self, name: str) -> None:
        self.events.emit("phase", phase=name)
        self.heartbeat.begin(name)

    def warn(self, message: str) -> None:
        self.events.emit("warning", message=message)
        self.say(f"warning: {message}")

    def step(self, step: int, steps: int, /, *, is_last: bool, **metrics: Unpack[StepMetrics]) -> Event:
        event = self.events.emit("step", **{"step": step, **metrics})
        is_due = is_last or time.monotonic() - self._last_step_line >= _SECONDS_BETWEEN_STEP_LINES
        if is_due and None not in metrics.values():  # A step that was skipped has a line of its own.
            self._last_step_line = time.monotonic()
            loss, rate = metrics["loss"], metrics["tokens_per_second"]
            line = f"step {step}/{steps}: loss {loss:.4f}, {rate:,.0f} tokens/s"
            line += _format_task_metrics(metrics)
            if "expert_load" in metrics:
                line += f", busiest expert {metrics['expert_load_max']:.2f}x"
            if metrics.get("dropped_tokens"):
                line += f", {metrics['dropped_tokens']:,} dropped"
            self.say(line)
        return event

    def notes(self, notes: list[str]) -> None:
        if notes:
            self._notes += notes
            self.events.emit("notes", notes=self._notes)  # `status` has only the latest event.
            self.say("\n".join(notes))

    def note(self, note: str) -> None:
        self.notes([note])

    def data(self, step: int, tallies: list[dict[str, int]], sequence_length: int) -> None:
        total = sum(map(Counter, tallies), Counter[str]())
        skipped, left_out, truncated = total["skipped"], total[CUT_OFF] + total[IDENTICAL], total[TRUNCATED]
        counts = {"skipped_records": skipped, "left_out_examples": left_out, "truncated_examples": truncated}
        self.events.emit("data", step=step, sources=tallies, **counts)
        printed, self._example_warnings = self._example_warnings, example_warnings(left_out, truncated)
        for line in self._example_warnings:
            if line not in printed:
                self.say(f"warning: {line}")
        self.notes([note for note in example_remedies(total, sequence_length) if note not in self._notes])
        if skipped:
            self.say(f"step {step}: records skipped so far: {skipped:,}")

    def held_out(
        self,
        step: int,
        loss: float,
        tokens: int,
        task_metrics: dict[str, float],
        sources: dict[str, dict[str, Any]],
    ) -> Event:
        line = (
            f"step {step}: held-out loss {loss:.4f} on {tokens:,} tokens{_format_task_metrics(task_metrics)}"
        )
        if len(sources) > 1:
            line += "".join(f"; {name} {source['loss']:.4f}" for name, source in sources.items())
        self.say(line)
        return self.events.emit(
            "held_out", step=step, loss=loss, tokens=tokens, sources=sources, **task_metrics
        )

    def scores(self, step: int, scores: dict[str, Any]) -> Event:
        metrics = (metric for metric in metrics_in(scores["results"]) if metric.value is not None)
        self.say(f"step {step}: {', '.join(f'{metric.name} {metric.value:.4g}' for metric in metrics)}")
        return self.events.emit("scores", step=step, **scores)

    def checkpoint(self, step: int, path: str) -> None:
        self.events.emit("checkpoint", step=step, path=path)
        self.say(f"step {step}: saved {path}")


def _format_task_metrics(metrics: Mapping[str, Any]) -> str:
    return "".join(f", {name} {metrics[name]:.3g}" for name in shown_metrics(metrics))
