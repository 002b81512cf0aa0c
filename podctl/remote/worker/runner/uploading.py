"""Keep `trainer.uploader` running beside the trainer. It is a process, since buckets need libraries."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time

from ..protocol.orders import Command
from ..system.process_tree import spawn_helper
from .log import Log

_SECONDS_BETWEEN_STARTS = 60
_SECONDS_TO_FINISH = 40


class _Uploader:
    """A byte on its input asks for an upload now. The end of its input asks for a last one."""

    def __init__(self, command: list[str], variables: dict[str, str], log: Log) -> None:
        self._command, self._log = command, log
        self._variables = {**os.environ, **variables, "JAX_PLATFORMS": "cpu"}
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = self._finish_by = -float("inf")

    def ensure_running(self) -> None:
        if not self._is_running() and time.monotonic() - self._started_at > _SECONDS_BETWEEN_STARTS:
            self._start()

    def request_upload(self) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), b"\n")

    def ask_to_finish(self) -> None:
        if self._process and not self._is_running():
            self._start()
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._finish_by = time.monotonic() + _SECONDS_TO_FINISH

    def has_finished(self) -> bool:
        if self._process and time.monotonic() > self._finish_by:
            self._process.kill()
            return True
        return not self._is_running()

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _start(self) -> None:
        self._started_at = time.monotonic()
        output = self._log.writer
        try:
            self._process = spawn_helper(
                self._command, env=self._variables, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        except OSError as error:
            self._log.say(f"warning: cannot start the uploader: {error}.")
        else:
            assert self._process.stdin is not None
            os.set_blocking(self._process.stdin.fileno(), False)


class Uploads:
    """Runs the uploader while the run is under way, and once for each rank while it waits in the queue."""

    def __init__(self, command: Command, log: Log) -> None:
        self._command, self._log = command, log
        self._uploader: _Uploader | None = None
        self._record_uploader: _Uploader | None = None
        self._rank: float | None = None  # the rank in the latest upload from the queue
        self.stored_rank: float | None = None

    def start(self) -> None:
        """Call this only once all runners have joined. Until then, the launch may still be undone."""
        if self._command["uploader"] and not self._uploader:
            self._uploader = _Uploader(self._command["uploader"], self._command["variables"], self._log)

    def ensure_running(self) -> None:
        if self._uploader:
            self._uploader.ensure_running()

    def request_upload(self) -> None:
        if self._uploader:
            self._uploader.request_upload()

    def store_rank(self, rank: float | None) -> None:
        """Put a waiting run's record and rank beside its checkpoints."""
        if self._record_uploader and not self._record_uploader.has_finished():
            return
        self.stored_rank = self._rank
        if rank != self._rank:
            self._rank, self._record_uploader = rank, self._upload_record()

    def ask_to_finish(self, *, is_waiting: bool) -> None:
        if self._uploader:
            self._uploader.ask_to_finish()
        elif is_waiting and self._rank is not None:  # A launch that was undone has stored nothing.
            while self._record_uploader and not self._record_uploader.has_finished():
                time.sleep(0.02)
            self._uploader = self._upload_record()

    def have_finished(self) -> bool:
        return self._uploader is None or self._uploader.has_finished()

    def _upload_record(self) -> _Uploader | None:
        if not (command := self._command["uploader"]):
            return None
        uploader = _Uploader([*command, "--record-only"], self._command["variables"], self._log)
        uploader.ensure_running()
        uploader.ask_to_finish()
        return uploader
