"""Trace a few steps when `podctl profile` asks for that."""

import json
import time

import jax

from trainer.runtime.heartbeat import runner_folder
from trainer.training.report import Reporter

_POLL_SECONDS = 1


class Profiler:
    def __init__(self, report: Reporter) -> None:
        self._report, self._folder = report, runner_folder()
        self._looked_at = 0.0
        self._tracing: tuple[str, int] | None = None  # its name, and its last step

    def after_step(self, step: int, *, is_last: bool) -> bool:
        """Returns whether a trace started or ended, which takes time."""
        before = self._tracing
        try:
            if self._tracing and (is_last or step >= self._tracing[1]):
                self._report.heartbeat.doing("writing a profile")
                jax.profiler.stop_trace()
                self._conclude(None)
            elif not (self._tracing or is_last) and time.monotonic() - self._looked_at > _POLL_SECONDS:
                self._looked_at = time.monotonic()
                self._start_if_asked(step)
        except Exception as error:  # A trace is never worth the run.
            self._conclude(f"{type(error).__name__}: {error}")
        return self._tracing != before

    def _start_if_asked(self, step: int) -> None:
        if self._folder and (path := self._folder / "profile.json").exists():
            content = path.read_bytes()
            path.unlink()
            request = json.loads(content)
            self._tracing = request["name"], step + request["steps"]
            self._report.heartbeat.doing("starting a profile")
            jax.profiler.start_trace(self._folder / "profiles" / request["name"], create_perfetto_trace=True)

    def _conclude(self, problem: str | None) -> None:
        if self._tracing:
            self._report.events.emit("profile", name=self._tracing[0], problem=problem)
        self._tracing = None
