"""A runner's `state.json`. The control node checks each file against these types. See `docs/formats.md`."""

from __future__ import annotations

from typing import Any, Dict, TypedDict

from .verdict import Outcome, Verdict

VERSION = 1

Event = Dict[str, Any]  # a line of the event file


class Restart(TypedDict):
    time: float
    """When the run restarted."""
    step: int
    """The step that it had reached."""
    worker: int | None
    """The worker at fault, or null if no single worker was."""
    cause: str
    """What went wrong."""


class RunnerRestart(Restart, total=False):
    is_free: bool  # It followed a preemption notice or dropped XLA flags, so `--max-restarts` ignores it.


class Vitals(TypedDict, total=False):
    """A worker's disk and memory use, under the names that `status --json` shows."""

    disk_free_bytes: int
    host_memory_bytes: int
    host_memory_limit_bytes: int


class RunnerState(TypedDict, total=False):
    """Every field is optional, because the runner of an earlier release writes fewer of them."""

    version: int
    time: float
    seconds: float  # since the runner started
    runner: tuple[int, int | None]  # its pid and start time
    vitals: Vitals
    pid: int | None  # of the process that it runs
    outcome: Outcome | None
    verdict: Verdict | None
    suspect: Outcome | None
    restarts: list[RunnerRestart]
    is_recovering: bool
    refused_flags: str | None  # the XLA flags that were dropped, once a step has been taken without them
    is_waiting: bool  # It is still in the queue, or ended there.
    rank: float | None  # in the queue, on worker 0
    stored_rank: float | None  # the rank that it last tried to upload to storage
    silent_seconds: float | None
    activity: str | None
    device_memory: tuple[int, int] | None
    step_seconds: float | None
    own_seconds: float | None
    latest: dict[str, Event]  # by kind
    loss_curve: list[tuple[int, float]]
    training_seconds: float
    pace: float | None
    warnings: list[str]
    leaves_deletion: bool  # It succeeded with `--on-finish delete` while other runs were waiting.
    undeleted: str | None  # why the pod could not delete itself, on worker 0


class RunnerReport(TypedDict):
    alive: bool
    state: RunnerState | None
    age: float | None  # seconds since a live runner's heartbeat
    path: str  # of the state file
