"""The process that a runner owns, with all its descendants. `jobs.py` has the two kinds."""

from __future__ import annotations

import abc
import collections
import contextlib
import json
import os
import resource
import signal
import subprocess
from pathlib import Path
from typing import Any, TypedDict

from ..coordination.link import Liveness
from ..protocol import verdict
from ..protocol.orders import Orders
from ..protocol.state import RunnerState
from ..system import process_tree, processes, tpu_lock
from ..system.clock import Clock
from ..system.machine import find_local_tpus
from .diagnosis import Exit, diagnose
from .events import EventSummary
from .log import Log

# Step times are averaged over a window at least this long, because single steps are noisy.
_WINDOW_SECONDS, _WINDOW_STEPS = 15, 5
# The guard leads the process group and kills it when its input closes, even if the runner is killed.
_GUARD = ["/bin/sh", "-c", "trap '' TERM HUP; read -r line; kill -s KILL 0"]
# The sweeper runs its arguments if its input closes with no line written, which means that the runner died.
# It holds the runner's locks, so the worker stays busy until it is done.
_SWEEPER = ["/bin/sh", "-c", "trap '' TERM HUP; read -r line || exec \"$@\"", "sh"]

NO_PROCESS_STATE: RunnerState = {
    "pid": None,
    "silent_seconds": None,
    "activity": None,
    "device_memory": None,
    "step_seconds": None,
    "own_seconds": None,
}


class Totals(TypedDict):
    steps: int
    seconds: float
    own_seconds: float


class TrainerBeat(TypedDict, total=False):
    count: int  # how many times its activity has changed
    activity: str
    is_waiting: bool
    step: int
    device_memory: tuple[int, int] | None
    totals: Totals


class Heartbeat:
    """The runner's end of `trainer.runtime.heartbeat`.

    Beats come through a pipe, so that a full or slow disk does not look like a frozen trainer.
    """

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._clock = Clock()
        self._heard_at, self._rest = self._clock.now(), b""
        self._totals: collections.deque[Totals] = collections.deque()
        self.latest: TrainerBeat = {}

    @property
    def silent_seconds(self) -> float:
        return self._clock.now() - self._heard_at

    def read(self) -> None:
        now = self._clock.now()
        with contextlib.suppress(BlockingIOError, ValueError):
            *lines, self._rest = (self._rest + os.read(self._reader, 1 << 16)).split(b"\n")
            if lines:
                self.latest, self._heard_at = json.loads(lines[-1]), now
                self._slide_window(self.latest["totals"])

    def step_times(self) -> tuple[float | None, float | None]:
        """Return the mean step time, and this worker's own part of it once the window is full."""
        if len(self._totals) < 2:
            return None, None
        first, last = self._totals[0], self._totals[-1]
        steps, seconds = last["steps"] - first["steps"], last["seconds"] - first["seconds"]
        own_seconds = last["own_seconds"] - first["own_seconds"]
        return seconds / steps, min(own_seconds, seconds) / steps if self._fills_window(first) else None

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)

    def _slide_window(self, totals: Totals) -> None:
        if not self._totals or totals["steps"] > self._totals[-1]["steps"]:
            self._totals.append(totals)
        while len(self._totals) > 2 and self._fills_window(self._totals[1]):
            self._totals.popleft()

    def _fills_window(self, first: Totals) -> bool:
        last = self._totals[-1]
        return (
            last["steps"] - first["steps"] >= _WINDOW_STEPS
            and last["seconds"] - first["seconds"] >= _WINDOW_SECONDS
        )


def _prepare_for_libtpu(folder: Path) -> dict[str, str]:
    """Raise the memlock limit, and give libtpu its own log folder, since another user may own the default."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    (folder / "tpu_logs").mkdir(exist_ok=True)
    return {"TPU_LOG_DIR": str(folder / "tpu_logs")}


class ManagedProcess(abc.ABC):
    def __init__(
        self,
        orders: Orders,
        variables: dict[str, str],
        folder: Path,
        log: Log,
        events: EventSummary,
        locks: tuple[int, ...],
    ) -> None:
        self._orders, self._folder, self._log, self._events = orders, folder, log, events
        self._sent: set[int] = set()
        self._notice = "SIGTERM"
        self._seen_stopped: float | None = None  # its heartbeat's age when it was first seen stopped
        self.heartbeat = Heartbeat()
        log.forget_tail()
        self._tree = process_tree.ProcessTree(runner=os.getpid())
        self._has_tpu = bool(find_local_tpus()[1])
        self._survivors: set[int] = set()  # the pids that this user may not kill
        self._clock = Clock()
        self._last_change: tuple[int, float] = (events.changes, self._clock.now())
        self._changes_before = events.changes
        variables = {
            **os.environ,
            **(_prepare_for_libtpu(folder) if self._has_tpu else {}),
            **variables,
            process_tree.MARK: self._tree.mark,
            "PODCTL_EVENTS": str(folder / "events.jsonl"),
        }
        sweep = processes.command_for(
            "system.process_tree", self._tree.mark, str(os.getpid()), str(self._has_tpu)
        )
        self._guard = process_tree.spawn_helper(_GUARD, stdin=subprocess.PIPE, preexec_fn=os.setpgrp)
        self._sweeper = process_tree.spawn_helper(
            [*_SWEEPER, *sweep], stdin=subprocess.PIPE, pass_fds=locks, start_new_session=True
        )
        try:
            self._process = self._start(variables)
        except OSError:
            self._guard.communicate()
            self._sweeper.communicate(b"\n")
            raise
        self.pid = self._process.pid

    @abc.abstractmethod
    def _start(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        """Start the command in the orders, using `_spawn`."""

    def _spawn(
        self, command: list[str], variables: dict[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log.writer,
            stderr=self._log.writer,
            preexec_fn=lambda: os.setpgid(0, self._guard.pid),
            **options,
        )

    def terminate(self, notice: str | None = None) -> None:
        """Send SIGTERM. `notice` names what the runner received, and is None if the coordinator asked."""
        # Send it only once, though every runner forwards a stop: a second one often means "do not save".
        if self._process.poll() in (None, -signal.SIGTERM) and signal.SIGTERM not in self._sent:
            self._sent.add(signal.SIGTERM)
            self._notice = notice or "SIGTERM"
            self._process.terminate()

    def kill(self) -> None:
        if self._process.poll() is None:
            self._sent.add(signal.SIGKILL)
        if self._guard.returncode is None:
            self._signal_group(signal.SIGKILL)
            self._guard.communicate()
        self.sweep()

    def sweep(self) -> bool:
        """Kill any remaining descendants. Call this after `kill`, until it returns True: none is left."""
        if self._sweeper.returncode is None:
            dying, self._survivors = self._tree.signal(signal.SIGKILL)
            if not dying:
                if self._has_tpu:
                    tpu_lock.clear()
                self._sweeper.communicate(b"\n")
        return self._sweeper.returncode is not None

    @property
    def is_being_swept(self) -> bool:
        return self._guard.returncode is not None and self._sweeper.returncode is None

    @property
    def quiet_seconds(self) -> float:
        """The time since the program's latest event, or since its start."""
        if self._last_change[0] != self._events.changes:
            self._last_change = self._events.changes, self._clock.now()
        return self._clock.now() - self._last_change[1]

    @property
    def is_under_way(self) -> bool:
        """Whether a process that has been started again counts as recovered."""
        return True

    def log_stacks(self) -> None:  # noqa: B027 (only the trainer offers them)
        """Log the program's stacks before it is killed as hung."""

    def poll(self) -> verdict.Outcome | None:
        """Read new events and beats. Once the program has ended, kill what is left and return its outcome."""
        status = self._process.poll()
        self._events.read()
        self.heartbeat.read()
        self._note_whether_stopped()
        if self.is_being_swept:
            self.sweep()
        if status is None or self._is_still_ending(status):
            return None
        self.kill()
        if self.is_being_swept:
            return None
        self._events.read()
        worker = self._orders["worker"]
        latest, lines = self._events.latest, self._log.last_lines()
        ended = self._diagnose(worker, Exit(status, self._sent, latest, lines, self._folder, self._notice))
        if self._survivors:
            pids = " ".join(map(str, sorted(self._survivors)))
            message, hint = f"left processes of another user running: {pids}.", f"End them: sudo kill {pids}"
            self._log.say(f"warning: the program {message} {hint}")
            if ended["kind"] != verdict.DONE:
                return verdict.outcome(worker, verdict.FAILED, message, hint, is_final=True)
        return ended

    def liveness(self) -> Liveness:
        beat, silent = self.heartbeat.latest, self.heartbeat.silent_seconds
        retry = self._events.latest.get("retry", {})
        return {
            "activity": beat.get("activity"),
            "is_waiting": beat.get("is_waiting", False),
            "step": beat.get("step", 0),
            # A process that has been told to save need not report meanwhile.
            "quiet_seconds": 0 if self._sent else self.quiet_seconds,
            "has_reported": self._events.changes != self._changes_before,
            "step_seconds": self.heartbeat.step_times()[0],
            "mark": [beat.get("count"), retry.get("time")],
            "retry_seconds": retry.get("seconds", 0),
            "silent_seconds": silent,
            "stopped_seconds": 0 if self._seen_stopped is None else max(silent - self._seen_stopped, 0),
        }

    def state(self) -> RunnerState:
        beat, (step_seconds, own_seconds) = self.heartbeat.latest, self.heartbeat.step_times()
        silent_seconds = self.heartbeat.silent_seconds if beat else None
        return {
            "pid": self.pid,
            "silent_seconds": self.quiet_seconds if self._orders["heartbeat_seconds"] else silent_seconds,
            "activity": beat.get("activity"),
            "device_memory": beat.get("device_memory"),
            "step_seconds": step_seconds,
            "own_seconds": own_seconds,
        }

    def _note_whether_stopped(self) -> None:
        silent = self.heartbeat.silent_seconds
        if not processes.is_stopped(self.pid):
            self._seen_stopped = None
        elif self._seen_stopped is None or silent < self._seen_stopped:
            self._seen_stopped = silent

    def _is_still_ending(self, status: int) -> bool:
        """Return whether the program's descendants get more time, although the program has ended."""
        return False

    def _diagnose(self, worker: int, ended: Exit) -> verdict.Outcome:
        return diagnose(worker, ended)

    def _signal_group(self, number: int) -> None:
        if self._guard.returncode is None:  # The group's ID cannot be reused until the guard is reaped.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, number)
