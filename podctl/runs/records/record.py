"""What the control node keeps about each run, with its copies of logs and events. See `docs/formats.md`."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, FiniteFloat, PrivateAttr

from podctl.home import NAME_PATTERN, DamagedFile, home
from podctl.notices import notify
from podctl.pods.reference import PodRef
from podctl.remote.worker.files.rotating import RotatingFile
from podctl.remote.worker.system import disk
from podctl.stored import Stored
from trainer.spec.errors import RequestError, UserError, suggest

COPY = "run.copy.json"
NAME_IN_KEY = 50  # A run's key starts with this many characters of its name.
IMPORTED, RANK = "imported", "rank"  # files in an attempt's folder
LOG, EVENTS = "log", "events.jsonl"
ARCHIVED = "archived"


class UserProgram(BaseModel):
    command: list[str]  # One word is a shell line. The storage's copy is empty if it may hold a secret.
    code: Path | None
    requirements: Path | None
    setup: str | None
    with_trainer: bool = False  # whether it gets the trainer's packages, and can import `trainer.api`
    storage: str | None = None  # the parent folder of this attempt's $PODCTL_STORAGE
    dotenv_files: list[str] = []  # the `.env` files in its code, which are sent but never stored


class Policy(BaseModel):
    """How a run reacts to faults, and what happens to its pod at the end."""

    max_restarts: int = 0
    hang_seconds: float = 90
    heartbeat_seconds: float | None = None  # for the user's own program
    on_finish: Literal["keep", "delete"] = "keep"
    fallback_zones: list[str] = []
    recreate: bool = False


RunName = Annotated[str, Field(pattern=f"^{NAME_PATTERN.pattern}$")]


class QueuePlace(BaseModel):
    rank: FiniteFloat  # The lowest goes first.
    behind: RunName | None = None  # the run that had the pod when this one was queued
    ahead: int = 0  # how many runs had the pod or were waiting then


class Attempt(BaseModel):
    """One launch or resume, by the user or by a watcher. Restarts inside the pod stay within it."""

    number: int
    pod: str
    workers: int
    platform: str | None  # None unless the user chose one
    cpu_devices: int
    settings: dict[str, Any]  # the resolved recipe; empty for a program
    started: float
    program: UserProgram | None = None
    variables: dict[str, str | None] = {}  # from --env; None for one whose value is not stored
    project: str | None = None  # A cloud pod's name may later be reused in another project or zone.
    zone: str | None = None
    pod_kind: str | None = None  # set for a cloud pod, except in version 2, which knew only Cloud TPUs
    machines: list[int] = []  # the ids of its nodes, or of its instances in worker order
    is_pod_ours: bool = False  # whether podctl created the pod
    policy: Policy | None = None  # None in version 2
    recovering_from: str | None = None  # why a watcher started it
    restarts_spent: int = 0  # the part of `max_restarts` that earlier attempts used
    seconds_before: float = 0  # the run's elapsed time before this attempt, including recoveries
    accelerator: str | None = None  # the type of one slice, if the run trains on TPUs
    slices: int = 1
    bundle: str | None = None
    queue: QueuePlace | None = None  # None unless it went through the pod's queue
    # If an earlier run's `--on-finish delete` was pending when the pod was lost, this is that run's storage.
    owed_deletion: str | None = None

    @property
    def storage(self) -> str | None:
        """Return the folder or bucket that holds the run's own folder, as the workers name it."""
        return self.program.storage if self.program else self.settings["checkpoint"]["dir"]

    @property
    def branch_step(self) -> int:
        """Return the parent's step from which a branch starts, or 0 for any other run."""
        step = str(self.settings.get("checkpoint", {}).get("branch_from")).rpartition("/")[2]
        return int(step) if step.isdecimal() else 0

    @property
    def pod_ref(self) -> PodRef:
        kind = self.pod_kind or ("cloud" if self.zone or self.project else None)
        return PodRef(self.pod, self.zone, self.project, kind)

    def is_on(self, pod: PodRef) -> bool:
        """Ignore the zone, since a pod may move. The same name in another project is another pod."""
        return (self.pod, self.project) == (pod.name, pod.project)

    @property
    def rules(self) -> Policy:
        return self.policy or Policy()


class Run(Stored):
    VERSION = 8
    RELEASED: ClassVar[tuple[int, ...]] = (2, 7)
    FIX = "Restore it. Or move it away, and open the run by its checkpoint folder."

    name: str
    id: str  # tells apart runs of the same name that different control nodes started
    attempts: list[Attempt]
    found_at: str | None = None  # its checkpoint folder, as the user last named it on this machine
    sweep: RunName | None = None  # the sweep that this run is a trial of
    staged_as: RunName | None = None  # the name that stands for all the stages of its recipe
    follows: RunName | None = None  # the run of the previous stage
    _key: str | None = PrivateAttr(None)

    @classmethod
    def new(cls, name: str) -> "Run":
        return cls(name=name, id=secrets.token_hex(4), attempts=[])

    @property
    def key(self) -> str:
        """Return the run's name on this machine. An imported run gets a suffix if its name was taken."""
        return self._key or self.name

    def filed_under(self, key: str) -> "Run":
        self._key = key
        return self

    @property
    def folder(self) -> Path:
        return _folder(self.key)

    @property
    def place(self) -> str | None:
        """Return the run's folder in the storage, as workers name it. Only a user's program may lack one."""
        return self.latest.storage and f"{self.latest.storage}/{self.name}"

    @property
    def may_write_to_pod(self) -> bool:
        """Return whether results may be on a worker's disk. Several workers save only to shared storage."""
        attempt = self.latest
        if attempt.program or isinstance(attempt.settings.get("export"), str):
            return True
        return attempt.workers == 1 and "://" not in str(attempt.storage)

    def stored(self) -> "Run | None":
        """Read the record from the disk again."""
        return _load(self.key)

    def is_valid(self) -> bool:
        def has_settings(attempt: Attempt) -> bool:
            match attempt.settings:
                case {"train": {"steps": int()}, "checkpoint": {"dir": str()}}:
                    return True
            return attempt.program is not None and not attempt.settings

        return bool(self.attempts) and all(
            attempt.number == number and 0 < attempt.workers <= 1 << 16 and has_settings(attempt)
            for number, attempt in enumerate(self.attempts, 1)
        )

    @property
    def latest(self) -> Attempt:
        return self.attempts[-1]

    def local_folder(self, attempt: Attempt) -> Path:
        return self.folder / f"attempt-{attempt.number}"

    @property
    def folder_on_workers(self) -> str:
        """Return the name of the run's folder under `~/.podctl/runs`."""
        return f"{self.name}-{self.id}"

    @property
    def rank(self) -> float:
        """Return the run's rank in its pod's queue. A run that was not queued ranks by its start time."""
        with contextlib.suppress(OSError, ValueError):
            return float((self.local_folder(self.latest) / RANK).read_bytes())
        return self.latest.queue.rank if self.latest.queue else self.latest.started

    def remote_folder(self, attempt: Attempt, worker: int) -> str:
        # Include the worker's number, because workers may share a home.
        return f"{self.folder_on_workers}/attempt-{attempt.number}/worker-{worker}"

    def code_folder(self, worker: int) -> str:
        """Every attempt uses the same folder, so that a resumed program finds what it wrote."""
        return f"{self.folder_on_workers}/code/worker-{worker}"

    def is_imported(self, attempt: Attempt) -> bool:
        """Return whether another control node started the attempt."""
        return (self.local_folder(attempt) / IMPORTED).exists()

    def is_being_started(self) -> bool:
        return disk.is_locked(self.folder / "start.lock")


def _folder(name: str) -> Path:
    return home() / "runs" / name


def _load(key: str) -> Run | None:
    path, copy = _folder(key) / "run.json", _folder(key) / COPY
    try:
        run = Run.load(path)
    except DamagedFile as damage:
        if not (run := Run.load_or_warn(copy)):
            raise
        notify(f"{damage.message} {copy} is used instead: copy that over it.")
    return run and run.filed_under(key)


def run_names() -> list[str]:
    """Return the names in the order of their latest starts, oldest first."""
    paths = sorted(home().glob("runs/*/run.json"), key=lambda path: path.stat().st_mtime)
    return [path.parent.name for path in paths]


def find_run(name: str) -> Run:
    run = _load(name) if NAME_PATTERN.fullmatch(name) else None
    if run is None and (members := runs_in_group(name)):
        raise RequestError(
            f"{name} stands for {len(members)} runs, and this takes one.",
            hint=f"Name one, such as {members[-1].key}. `podctl status {name}` lists them.",
        )
    if run is None:
        raise RequestError(
            f"There is no run named '{name}'.", hint=suggest(name, reversed(run_names()), "runs", most=10)
        )
    return run


def readable_runs(named: str = "") -> list[Run]:
    """Return the runs in the order of their launches. `podctl runs` reports those that are damaged.

    With `named`, read only the records that could belong to a run of that name.
    """
    runs = []
    for name in (key for key in run_names() if key.startswith(named[:NAME_IN_KEY])):
        with contextlib.suppress(UserError):
            if run := Run.load(_folder(name) / "run.json"):
                runs.append(run.filed_under(name))
    return sorted(runs, key=lambda run: run.attempts[0].started)


def runs_on_machines_of(run: Run) -> list[Run]:
    """Return the runs that have used the same cloud machines, and have not moved to another pod since."""
    last = run.latest
    on_pod = [other for other in readable_runs() if last.machines and other.latest.is_on(last.pod_ref)]
    return [other for other in on_pod if any(attempt.machines == last.machines for attempt in other.attempts)]


def runs_in_group(name: str) -> list[Run]:
    return [run for run in readable_runs() if name in (run.sweep, run.staged_as)]


def latest_run() -> Run:
    if names := run_names():
        return find_run(names[-1])
    raise RequestError("There are no runs yet.", hint="Start one with `podctl launch --pod local llama`.")


def latest_run_on(pod: PodRef) -> Run:
    for name in reversed(run_names()):
        try:
            if (run := find_run(name)).latest.is_on(pod):
                return run
        except DamagedFile as damage:
            damage.warn()
    raise RequestError(
        f"No run has been launched on {pod.name}.", hint=f"Start one with `podctl launch --pod {pod.name}`."
    )


def default_run_name(recipe: Path, is_being_launched: Callable[[str], bool]) -> str:
    stem = "-".join(NAME_PATTERN.findall(recipe.stem))[:40] or "run"
    name = f"{stem}-{time.strftime('%y%m%d-%H%M%S')}"
    return f"{name}-{secrets.token_hex(2)}" if _folder(name).exists() or is_being_launched(name) else name


def copy_path(run: Run, attempt: Attempt, worker: int, name: str) -> Path:
    return run.local_folder(attempt) / f"worker-{worker}.{name}"


def copy_of(run: Run, attempt: Attempt, worker: int, name: str) -> RotatingFile:
    return RotatingFile.named(copy_path(run, attempt, worker, name))


def is_archived(folder: Path) -> bool:
    """Return whether an attempt's logs and events are all copied. Warn if a copy's size has changed."""
    try:
        content = (folder / ARCHIVED).read_bytes()
    except FileNotFoundError:
        return False
    with contextlib.suppress(ValueError, AttributeError):  # An earlier release left it empty.
        for name, size in json.loads(content).items():
            path = folder / name
            if name.startswith("worker-") and not (path.is_file() and path.stat().st_size == size):
                notify(
                    f"{path} is damaged: it had {size} bytes. Remove it and {folder / ARCHIVED}, "
                    "and it is copied again if the pod or the run's folder still has it."
                )
    return True
