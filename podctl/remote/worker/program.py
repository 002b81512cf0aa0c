"""The program that a runner owns: its process group, its events, and how it ended."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from . import processes, verdict

_INTERRUPTED = 75  # the trainer's exit status after it saved on SIGTERM
_OBEYED = (0, -signal.SIGTERM, 128 + signal.SIGTERM)
_LOG_TAIL_BYTES = 8192
_MOST_MESSAGE_CHARACTERS = 2000

# Leads the group, and kills it when its input closes. So the program cannot outlive even a killed runner.
_GUARD = ["/bin/sh", "-c", "trap '' TERM; read -r line; kill -s KILL 0"]

# How JAX and its collectives say that some other process is gone.
_ECHO = re.compile(
    r"gloo|coordination.?service|distributed service|barrier|nccl|slice.?failure|socket closed", re.IGNORECASE
)


def shell() -> list[str]:
    return [shutil.which("bash", path=os.defpath) or "/bin/sh", "-c"]


def activated(python: str | None, variables: dict[str, str]) -> dict[str, str]:
    """This process's environment and `variables`, with the environment of `python` as the active one."""
    merged = {**os.environ, **variables}
    if python is None:
        return merged
    programs = Path(python).parent
    return {
        **merged,
        "VIRTUAL_ENV": str(programs.parent),
        "PATH": f"{programs}:{merged.get('PATH', os.defpath)}",
    }


class Program:
    def __init__(
        self, command: list[str], variables: dict[str, str], folder: Path, own: dict[str, Any] | None = None
    ) -> None:
        """`own` is given for the user's own program: its `folder` to run in, and its `python`, if any."""
        self._folder, self._is_own = folder, own is not None
        self._group_was_told = False
        if own:
            variables = activated(own["python"], variables)
            command = [*shell(), *command] if len(command) == 1 else command
        self._events_read = 0
        self._sent: set[int] = set()
        self.latest: dict[str, Any] = {}  # the last event of each kind
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, preexec_fn=os.setpgrp)
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command,
                cwd=os.path.expanduser(own["folder"]) if own else None,
                env={**os.environ, **variables, "PODCTL_EVENTS": str(folder / "events.jsonl")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: os.setpgid(0, self._guard.pid),
            )
        self.pid = self._process.pid

    def terminate(self) -> None:
        # Once, though every runner passes a stop on: many programs take a second SIGTERM as "do not save".
        if self._process.poll() is None and signal.SIGTERM not in self._sent:
            self._sent.add(signal.SIGTERM)
            self._process.terminate()

    def kill(self) -> None:
        if self._process.poll() is None:
            self._sent.add(signal.SIGKILL)
        if self._guard.returncode is None:  # While it is not reaped, the group's id is still ours.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.wait()

    def poll(self, worker: int) -> verdict.Outcome | None:
        """Read new events. Once the program has ended, clear its group and say how it ended."""
        status = self._process.poll()
        self._read_events()
        if status is None or (status == -signal.SIGTERM and self._is_own and self._others_are_ending()):
            return None
        self.kill()
        return verdict.outcome(worker, *self._diagnose(status), exit_code=status)

    def _others_are_ending(self) -> bool:
        """A shell dies of SIGTERM without passing it on. What it started gets it now, and time to save."""
        if self._sent != {signal.SIGTERM} or self._guard.returncode is not None:
            return False
        if not self._group_was_told:
            self._group_was_told = True
            os.killpg(self._guard.pid, signal.SIGTERM)
        return bool(set(processes.in_group(self._guard.pid)) - {self._guard.pid})

    def _read_events(self) -> None:
        with contextlib.suppress(FileNotFoundError), (self._folder / "events.jsonl").open("rb") as file:
            file.seek(self._events_read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._events_read += len(line)
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    event = progress_in(line) if self._is_own else json.loads(line)
                    if event:
                        self.latest[event["event"]] = event

    def _diagnose(self, status: int) -> tuple[str, str, str | None]:
        error, interrupted = self.latest.get("error"), self.latest.get("interrupted")
        if self._is_own and signal.SIGTERM in self._sent and status in _OBEYED:
            return verdict.SAVED, "ended after its runner got SIGTERM.", None
        if status == 0:
            return verdict.DONE, "", None
        if status == _INTERRUPTED and interrupted:
            kind = verdict.SIGNALLED if interrupted["signalled"] else verdict.SAVED
            return kind, f"got SIGTERM, so all workers saved step {interrupted['step']} and ended.", None
        if error:
            is_echo = not error["is_explained"] and _ECHO.search(error["message"])
            kind = verdict.ECHO if is_echo else verdict.FAILED
            return kind, error["message"][:_MOST_MESSAGE_CHARACTERS], error["hint"]
        if -status in self._sent:
            return verdict.KILLED, "was ended by its runner.", None
        if status == -signal.SIGKILL:
            return verdict.FAILED, "was killed by SIGKILL.", "If nobody killed it, it ran out of host memory."
        if status < 0 and -status != signal.SIGABRT:
            return verdict.FAILED, f"was killed by {_signal_name(-status)}.", None
        how = "aborted" if status < 0 else f"exited with status {status}"
        lines = self._last_log_lines()
        kind = verdict.ECHO if status < 0 and any(map(_ECHO.search, lines)) else verdict.FAILED
        ending = ". Its log ends:\n" + "\n".join(lines[-5:])[-_MOST_MESSAGE_CHARACTERS:] if lines else "."
        return kind, how + ending, None

    def _last_log_lines(self) -> list[str]:
        with (self._folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        return [line for line in lines if line.strip() and not line.startswith("[Gloo] Rank")][-20:]


def progress_in(line: bytes) -> dict[str, Any] | None:
    """The one event that is taken from the user's own program, if the line is a well-formed one."""
    try:
        event = json.loads(line, parse_constant=lambda _: None)  # NaN is not JSON.
        numbers = [event.setdefault(name, None) for name in ("loss", "tokens_per_second")]
        are_numbers = all(number is None or isinstance(number, (int, float)) for number in numbers)
        return event if event["event"] == "step" and isinstance(event["step"], int) and are_numbers else None
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
