"""All that a runner does differently for the trainer and for the user's own program."""

from __future__ import annotations

import abc
import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from ..coordination.link import Liveness
from ..protocol import verdict
from ..protocol.orders import Orders, UserCommand
from ..system.process_tree import spawn_helper
from ..system.shell import activated, shell
from .diagnosis import Exit, diagnose_user_program
from .events import EventSummary, TrainerEvents, UserEvents
from .log import Log
from .process import ManagedProcess

STACKS_HEADING = "Python stacks of"

# The trainer's processes answer it with their stacks, and any other process ignores it.
_STACKS_SIGNAL = signal.SIGURG

_SECONDS_FOR_STACKS = 0.7

# It waits for its input to close, and nobody has a reason to signal it alone. So if it dies of SIGTERM,
# every process has had one, as at a shutdown.
_WITNESS = ["/bin/sh", "-c", "read -r line"]
_SECONDS_TO_SIGNAL_ALL = 0.5


class Job(abc.ABC):
    events: EventSummary

    @abc.abstractmethod
    def start(
        self, coordinator: tuple[str, int], address: str, log: Log, locks: tuple[int, ...]
    ) -> ManagedProcess:
        """`coordinator` is for jax.distributed, and `address` is where the others reach this worker."""

    @property
    @abc.abstractmethod
    def is_under_way(self) -> bool:
        """Whether a process that has been started again counts as recovered."""


def job_for(orders: Orders, folder: Path) -> Job:
    user = orders["command"]["user"]
    return _UserJob(orders, folder, user) if user else _TrainerJob(orders, folder)


class _TrainerJob(Job):
    def __init__(self, orders: Orders, folder: Path) -> None:
        self._orders, self._folder = orders, folder
        self.events = TrainerEvents(folder / "events.jsonl", orders["earlier"])

    def start(
        self, coordinator: tuple[str, int], address: str, log: Log, locks: tuple[int, ...]
    ) -> ManagedProcess:
        orders, events = self._orders, self.events
        command, resume_flags = orders["command"]["arguments"], orders["command"]["resume_flags"]
        if resume_flags and (events.has_started or events.saved_step):
            command = [*command, resume_flags[bool(events.saved_step)]]
        variables = _variables(orders, coordinator, address, orders["worker"])
        return _TrainerProcess(command, variables, self._folder, log, events, locks)

    @property
    def is_under_way(self) -> bool:
        return self.events.has_stepped


class _TrainerProcess(ManagedProcess):
    def _start(self, command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        pipe = self.heartbeat.writer
        variables = {**variables, "PODCTL_HEARTBEAT_FD": str(pipe), "PODCTL_RUNNER": str(self._folder)}
        return self._spawn(command, variables, pass_fds=(pipe,))

    def log_stacks(self) -> None:
        """Those of the trainer and of its children. A stopped process is woken to give them.

        The stacks come from `faulthandler`, which answers a signal even while Python is blocked.
        """
        if self._process.poll() is not None:
            return
        self._signal_group(_STACKS_SIGNAL)
        self._signal_group(signal.SIGCONT)
        time.sleep(_SECONDS_FOR_STACKS)
        for path in sorted(self._folder.glob("stacks/*"), key=lambda path: path.name != str(self.pid)):
            who = "the trainer" if path.name == str(self.pid) else "a process that reads the data"
            if stacks := path.read_text(errors="replace").strip():
                self._log.say(f"{STACKS_HEADING} {who}:\n{stacks}")
            path.unlink()


class _UserJob(Job):
    def __init__(self, orders: Orders, folder: Path, user: UserCommand) -> None:
        self._orders, self._folder, self._user = orders, folder, user
        self.events = UserEvents(folder / "events.jsonl", orders["earlier"])

    def start(
        self, coordinator: tuple[str, int], address: str, log: Log, locks: tuple[int, ...]
    ) -> ManagedProcess:
        orders, user = self._orders, self._user
        command = orders["command"]["arguments"]
        command = [*shell(), *command] if len(command) == 1 else command
        process_id = orders["worker"] if user["process_id"] is None else user["process_id"]
        variables = _variables(orders, user["coordinator"] or coordinator, address, process_id)
        variables.setdefault("JAX_COORDINATOR_ADDRESS", variables["PODCTL_COORDINATOR"])
        variables = activated(user["python"], variables)
        return _UserProcess(orders, user["folder"], command, variables, self._folder, log, self.events, locks)

    @property
    def is_under_way(self) -> bool:
        return True  # It need never report a step.


class _UserProcess(ManagedProcess):
    """It has no heartbeat but its events."""

    def __init__(self, orders: Orders, working_folder: str, *arguments: Any) -> None:
        self._working_folder, self._may_restart = working_folder, bool(orders["max_restarts"])
        self._tree_was_told = False
        super().__init__(*arguments)

    def _start(self, command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        process = self._spawn(command, variables, cwd=os.path.expanduser(self._working_folder))
        self._witness = spawn_helper(_WITNESS, stdin=subprocess.PIPE, start_new_session=True)
        return process

    def terminate(self, notice: str | None = None) -> None:
        self._note_shutdown(is_likely=notice == "SIGTERM")
        super().terminate(notice)

    def kill(self) -> None:
        super().kill()
        if self._witness.stdin and not self._witness.stdin.closed:
            self._witness.communicate()

    def _note_shutdown(self, *, is_likely: bool) -> None:
        """The program has then had its SIGTERM, and must not get a second one from the runner."""
        if not self._sent:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._witness.wait(_SECONDS_TO_SIGNAL_ALL if is_likely else 0) == -signal.SIGTERM:
                    self._sent.add(signal.SIGTERM)
                    self._tree_was_told = True

    def liveness(self) -> Liveness:
        seen = super().liveness()
        seen["step"], seen["silent_seconds"] = self._events.step, 0
        if not self._may_restart:  # Unless asked to recover it, leave a stopped one to its owner.
            seen["stopped_seconds"] = 0
        return seen

    def _is_still_ending(self, status: int) -> bool:
        """A shell dies of SIGTERM without passing it on. What it started gets it now, and time to save."""
        self._note_shutdown(is_likely=status == -signal.SIGTERM)
        if status != -signal.SIGTERM or self._sent != {signal.SIGTERM} or self._guard.returncode is not None:
            return False
        if not self._tree_was_told:
            self._tree_was_told = True
            self._tree.signal(signal.SIGTERM)
        return bool(self._tree.members())

    def _diagnose(self, worker: int, ended: Exit) -> verdict.Outcome:
        return diagnose_user_program(worker, ended)


def _variables(orders: Orders, coordinator: tuple[str, int], address: str, process_id: int) -> dict[str, str]:
    host, port = coordinator
    variables = {
        **orders["command"]["variables"],
        "PODCTL_COORDINATOR": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "PODCTL_ADDRESS": address,
        "PODCTL_WORKER": str(orders["worker"]),
        "PODCTL_PROCESS_ID": str(process_id),
        "PODCTL_PROCESS_COUNT": str(orders["workers"]),
    }
    proxies = {name: value for name, value in os.environ.items() if name.endswith("_proxy")}
    if proxies:  # JAX's start-up hangs if gRPC sends it through one.
        unproxied = proxies.get("no_grpc_proxy") or proxies.get("no_proxy")
        variables["no_grpc_proxy"] = ",".join(filter(None, [host, unproxied]))
    return variables
