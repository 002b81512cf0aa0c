"""What a supervisor needs in order to start a job: its checks, and a command for each worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from podctl.deploy.deployment import Deployed
from podctl.deploy.environment import Facts
from podctl.deploy.progress import Progress
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.transfer.bundle import Bundle
from podctl.remote.worker.protocol.orders import Command
from podctl.runs.records.record import Attempt, Run


@dataclass(frozen=True)
class AutomaticResume:
    """The details of a resume that a watcher starts, and not the user."""

    cause: str | None  # None for a run that had not started
    restarts_spent: int
    check: Callable[[], None]  # raises if the run has been stopped or the lease is lost


@dataclass(frozen=True)
class Options:
    overrides: Sequence[str] = ()
    storage: str | None = None
    platform: str | None = None
    cpu_devices: int = 0  # 0: not given
    ask_storage: Callable[[], str | None] = lambda: None
    hardware: str | None = None
    variables: Sequence[str] = ()
    policy: Mapping[str, Any] = field(default_factory=dict)  # the fields of a `Policy` that the user gave
    hooks: Mapping[str, str] = field(default_factory=dict)  # the fields of `Hooks` that the user gave
    recovery: AutomaticResume | None = None
    is_queued: bool = False
    # The same command will queue another run, so the pod must not delete itself yet.
    is_followed: bool = False

    def on_platform_of(self, attempt: Attempt) -> "Options":
        """Use the attempt's platform, unless the user has chosen one."""
        if self.platform:
            return self
        return replace(self, platform=attempt.platform, cpu_devices=self.cpu_devices or attempt.cpu_devices)


@dataclass(frozen=True)
class LaunchContext:
    run: Run
    pod: Pod
    options: Options
    progress: Progress
    # This maps each run that is deployed with this one to its folder, where the next stage finds its weights.
    places: Mapping[str, str] = field(default_factory=dict)
    exports: dict[str, str] = field(default_factory=dict)  # which of those runs exports to each folder
    # These runs must have succeeded before this one starts. `Launch.check` may add to them.
    awaited: list[Run] = field(default_factory=list)


def uploader_flags(context: LaunchContext, worker: int) -> list[str]:
    run = context.run
    flags = {"name": run.name, "id": run.id, "attempt": len(run.attempts) + 1, "worker": worker}
    flags |= {"pod": context.pod.name} if context.options.is_queued else {}
    return [f"--{flag}={value}" for flag, value in flags.items()]


class WorkerCommand(NamedTuple):
    command: Command
    files: dict[str, str]  # written to the attempt's folder


@dataclass(frozen=True)
class DeployedJob:
    commands: Mapping[int, WorkerCommand]
    recorded: Mapping[str, Any]  # the fields of the `Attempt` that say what it runs
    undo: Callable[[], None] = lambda: None  # called if the job is not started after all
    bundle: Bundle | None = None  # The user's files in it are kept with the run's record.
    storage_to_remember: str | None = None  # It becomes the pod's storage once the run has started.
    uploaders: Mapping[int, Deployed] | None = None  # where each worker has `trainer.uploader`, if it has


class Launch(Protocol):
    def check(self, fleet: Fleet, facts: Facts) -> None:
        """Refuse a job that cannot run. This is called before the pod is reserved, and changes nothing."""

    def deploy(
        self, fleet: Fleet, facts: Facts, variables: Mapping[str, str], *, is_pod_busy: bool
    ) -> DeployedJob: ...
