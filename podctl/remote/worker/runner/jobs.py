"""Everything that a runner does differently for the trainer and for the user's own program."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from ..coordination.link import Liveness, Precautions
from ..protocol import verdict
from ..protocol.orders import Orders
from ..system.process_tree import activated_environment, shell, spawn_helper
from .diagnosis import Exit, note_part_of_xla
from .events import EventSummary, TrainerEvents, UserEvents
from .process import ManagedProcess

STACKS_HEADING = "Python stacks of"

# The trainer's processes dump their stacks on this signal, and any other process ignores it.
_STACKS_SIGNAL = signal.SIGURG
_SECONDS_FOR_STACKS = 0.7
_STATUSES_AFTER_SIGTERM = (0, -signal.SIGTERM, 128 + signal.SIGTERM)

# The canary only waits for its input to close, so nobody has a reason to signal it alone. If it dies of
# SIGTERM, every process has received one, as at a shutdown.
_CANARY = ["/bin/sh", "-c", "read -r line"]
_SECONDS_TO_SIGNAL_ALL = 0.5


def event_summary(orders: Orders, folder: Path) -> EventSummary:
    kind = UserEvents if orders["command"]["user"] else TrainerEvents
    return kind(folder / "events.jsonl", orders["earlier"])


def process_type(orders: Orders) -> type[ManagedProcess]:
    return _UserProcess if orders["command"]["user"] else _TrainerProcess


class _TrainerProcess(ManagedProcess):
    def _start(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        command, resume_flags = self._orders["command"]["arguments"], self._orders["command"]["resume_flags"]
        if resume_flags and (self._events.has_started or self._events.saved_step):
            before_save, after_save = resume_flags
            command = [*command, after_save if self._events.saved_step else before_save]
        pipe = self.heartbeat.writer
        variables = {**variables, "PODCTL_HEARTBEAT_FD": str(pipe), "PODCTL_RUNNER": str(self._folder)}
        return self._spawn(command, variables, pass_fds=(pipe,))

    @property
    def is_under_way(self) -> bool:
        return self._events.has_stepped

    def log_stacks(self) -> None:
        """Log the stacks of the trainer and its children. A stopped process is continued so that it can.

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

    def _diagnose(self, worker: int, ended: Exit) -> verdict.Outcome:
        outcome = super()._diagnose(worker, ended)
        if outcome["kind"] in (verdict.FAILED, verdict.SECONDARY):
            note_part_of_xla(outcome, ended, self._orders["command"]["xla_flags"].values())
        return outcome


class _UserProcess(ManagedProcess):
    """The user's own program. Its events are its only heartbeat, and it need never report a step."""

    _was_tree_signalled = False

    def _start(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        command, user = self._orders["command"]["arguments"], self._orders["command"]["user"]
        assert user is not None
        command = [*shell(), *command] if len(command) == 1 else command
        process = self._spawn(command, variables, cwd=os.path.expanduser(user["folder"]))
        self._canary = spawn_helper(_CANARY, stdin=subprocess.PIPE, start_new_session=True)
        return process

    def terminate(self, notice: str | None = None) -> None:
        self._note_shutdown(is_likely=notice == "SIGTERM")
        super().terminate(notice)

    def kill(self) -> None:
        super().kill()
        if self._canary.stdin and not self._canary.stdin.closed:
            self._canary.communicate()

    def _note_shutdown(self, *, is_likely: bool) -> None:
        """Detect a shutdown, in which the program has had its SIGTERM and must not get a second one."""
        if not self._sent:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._canary.wait(_SECONDS_TO_SIGNAL_ALL if is_likely else 0) == -signal.SIGTERM:
                    self._sent.add(signal.SIGTERM)
                    self._was_tree_signalled = True

    def liveness(self) -> Liveness:
        liveness = super().liveness()
        liveness["step"], liveness["silent_seconds"] = self._events.step, 0
        if not self._orders["max_restarts"]:  # Without restarts, assume that it was stopped on purpose.
            liveness["stopped_seconds"] = 0
        return liveness

    def _is_still_ending(self, status: int) -> bool:
        """A shell dies of SIGTERM without forwarding it, so signal its children and let them save."""
        self._note_shutdown(is_likely=status == -signal.SIGTERM)
        if status != -signal.SIGTERM or self._sent != {signal.SIGTERM} or self._guard.returncode is not None:
            return False
        if not self._was_tree_signalled:
            self._was_tree_signalled = True
            self._tree.signal(signal.SIGTERM)
        return bool(self._tree.members())

    def _diagnose(self, worker: int, ended: Exit) -> verdict.Outcome:
        """The program has no event to say that it saved, so exiting on SIGTERM counts as a save."""
        if signal.SIGTERM in ended.signals_sent and ended.status in _STATUSES_AFTER_SIGTERM:
            message = f"ended after its runner got {ended.notice}."
            return verdict.outcome(worker, verdict.SAVED, message, exit_code=ended.status)
        return super()._diagnose(worker, ended)


def variables_for(
    orders: Orders, coordinator: tuple[str, int], address: str, precautions: Precautions
) -> dict[str, str]:
    """`coordinator` is for jax.distributed, and `address` is where the others reach this worker."""
    user, process_id = orders["command"]["user"], orders["worker"]
    if user and user["process_id"] is not None:
        process_id = user["process_id"]
    host, port = user["coordinator"] if user and user["coordinator"] else coordinator
    variables = {
        **orders["command"]["variables"],
        **({} if precautions["is_without_flags"] else orders["command"]["xla_flags"]),
        "PODCTL_COORDINATOR": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "PODCTL_ADDRESS": address,
        "PODCTL_WORKER": str(orders["worker"]),
        "PODCTL_PROCESS_ID": str(process_id),
        "PODCTL_PROCESS_COUNT": str(orders["workers"]),
    }
    proxies = {name: value for name, value in os.environ.items() if name.endswith("_proxy")}
    if proxies:  # JAX hangs at start-up if gRPC connects to the coordinator through a proxy.
        unproxied = proxies.get("no_grpc_proxy") or proxies.get("no_proxy")
        variables["no_grpc_proxy"] = ",".join(filter(None, [host, unproxied]))
    if not user:
        return {**variables, "PODCTL_COMPILE_ANEW": "1" if precautions["compiles_anew"] else ""}
    variables.setdefault("JAX_COORDINATOR_ADDRESS", variables["PODCTL_COORDINATOR"])
    return activated_environment(user["python"], variables)
