"""Tell both audiences what happens: events for podctl, and lines for whoever reads the log."""

import time
from typing import Any

from trainer.spec.events import EventWriter

_SECONDS_BETWEEN_STEP_LINES = 5


class Reporter:
    def __init__(self, events: EventWriter) -> None:
        self.events = events
        self._last_step_line = float("-inf")

    def say(self, line: str) -> None:
        print(line, flush=True)

    def phase(self, name: str) -> None:
        self.events.emit("phase", phase=name)

    def step(self, step: int, steps: int, *, is_last: bool, **metrics: Any) -> None:
        self.events.emit("step", step=step, **metrics)
        if is_last or time.monotonic() - self._last_step_line >= _SECONDS_BETWEEN_STEP_LINES:
            self._last_step_line = time.monotonic()
            loss, rate = metrics["loss"], metrics["tokens_per_second"]
            line = f"step {step}/{steps}: loss {loss:.4f}, {rate:,.0f} tokens/s"
            if "expert_load" in metrics:
                line += f", busiest expert {metrics['expert_load_max']:.2f}x"
            if metrics.get("dropped_tokens"):
                line += f", {metrics['dropped_tokens']:,} dropped"
            self.say(line)

    def notes(self, notes: list[str]) -> None:
        if notes:
            self.events.emit("notes", notes=notes)
            self.say("\n".join(notes))

    def data(self, step: int, tallies: list[dict[str, int]]) -> None:
        skipped = sum(tally.get("skipped", 0) for tally in tallies)
        self.events.emit("data", step=step, sources=tallies, skipped_records=skipped)
        if skipped:
            self.say(f"step {step}: bad records skipped so far: {skipped:,}")

    def held_out(self, step: int, loss: float, tokens: int) -> None:
        self.events.emit("held_out", step=step, loss=loss, tokens=tokens)
        self.say(f"step {step}: held-out loss {loss:.4f} on {tokens:,} tokens")

    def checkpoint(self, step: int, path: str) -> None:
        self.events.emit("checkpoint", step=step, path=path)
        self.say(f"step {step}: saved {path}")
