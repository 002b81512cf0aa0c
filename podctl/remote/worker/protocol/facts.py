"""The results of the agent's calls."""

from __future__ import annotations

from typing import TypedDict


class WorkerFacts(TypedDict):
    tpu_family: str | None
    tpu_chips: int
    tpu_worker: int | None  # index in the TPU slice
    gpus: int
    pythons: dict[str, str]  # by version
    free_bytes: int


class TpuHolder(TypedDict):
    """A process that has the TPU or libtpu's lock file open."""

    pid: int
    started: int | None
    user: str
    is_endable: bool  # whether this user may kill it
    command: str
    path: str
    run: str | None  # the live run that it belongs to


class TpuLock(TypedDict):
    path: str
    is_ours: bool
    can_open: bool


class TpuFacts(TypedDict):
    """The facts that decide whether libtpu can start."""

    tpu_chips: int
    has_device_files: bool
    holders: list[TpuHolder]
    lock: TpuLock | None
    max_locked_bytes: int | None


class ListenResult(TypedDict):
    host: str
    port: int | None
    error: str | None  # why there is no port


class HealthFacts(TpuFacts):
    free_bytes: int
    unusable: list[tuple[str, str]]  # (problem, fix) for each of podctl's folders that cannot be used
    fullest: str
    tpu_family: str | None
    versions: dict[str, str]
    blocked_logs: str | None
    hugepages: str
    endpoint: ListenResult


class FreeResult(TypedDict):
    ended: list[int]
    cleared: bool  # whether the lock file was removed


class QueuedRun(TypedDict):
    run: str
    folder: str  # NAME-ID, under `~/.podctl/runs`
    rank: float
    after: list[str]
    since: float


class QueueFacts(TypedDict):
    holder: str | None  # the run or operation that holds the pod
    waiting: list[QueuedRun]  # in queue order


class Removal(TypedDict):
    """A folder from which podctl's own files were removed, or would be."""

    path: str
    size: int
    others: int  # how many files stay, since podctl did not write them


class RunOutputs(TypedDict):
    """One run's files on a worker. This is the input of `trainer.uploader.rescue`."""

    name: str
    id: str
    places: list[str]  # its folders in storage that outlives the pod, the latest first
    attempts: list[str]  # the folders with its logs and verdicts, the latest last
    files: dict[str, str]  # each file that exists nowhere else, by its name in the run's folder
