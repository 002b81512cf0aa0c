"""Trace a few steps when `podctl profile` asks for that."""

import json
import os
import time

import jax

from trainer.spec.events import runner_folder
from trainer.training.report import Reporter

_POLL_SECONDS = 1
_REQUEST = "profile.json"


class Profiler:
    def __init__(self, report: Reporter) -> None:
        self._report, self._folder = report, runner_folder()
        self._polled_at, self._is_requested = 0.0, False
        self._tracing: tuple[str, int] | None = None  # the trace's name and last step

    def is_due_after(self, step: int) -> bool:
        """Whether a trace starts or ends after this step. For whole steps, the devices must be idle."""
        if self._tracing:
            return step >= self._tracing[1]
        if self._folder and not self._is_requested and time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._polled_at, self._is_requested = time.monotonic(), os.path.exists(self._folder / _REQUEST)
        return self._is_requested

    def after_step(self, step: int, *, is_last: bool) -> bool:
        """Return whether a trace started or ended, which takes time."""
        before = self._tracing
        try:
            if self._tracing and (is_last or step >= self._tracing[1]):
                self._report.heartbeat.begin("writing a profile")
                jax.profiler.stop_trace()
                self._report_end(None)
            elif self._is_requested and not is_last:
                self._is_requested = False
                self._start(step)
        except Exception as error:  # A failed trace must not end the run.
            self._report_end(f"{type(error).__name__}: {error}")
        return self._tracing != before

    def _start(self, step: int) -> None:
        assert self._folder is not None
        content = (self._folder / _REQUEST).read_bytes()
        (self._folder / _REQUEST).unlink()
        request = json.loads(content)
        self._tracing = request["name"], step + request["steps"]
        self._report.heartbeat.begin("starting a profile")
        jax.profiler.start_trace(self._folder / "profiles" / request["name"], create_perfetto_trace=True)

    def _report_end(self, problem: str | None) -> None:
        if self._tracing:
            self._report.events.emit("profile", name=self._tracing[0], problem=problem)
        self._tracing = None
