"""The agent's calls that start, inspect and stop runners, and that manage the queue."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import IO, cast

from ..files.rotating import RotatingFile
from ..protocol import calls
from ..protocol.calls import implements
from ..protocol.errors import Refusal
from ..protocol.facts import QueueFacts
from ..protocol.orders import Endpoint, Orders, RunnerInput
from ..protocol.state import VERSION, RunnerReport, RunnerState
from ..runner import stop_requests
from ..system import disk, machine, pod_queue, processes

MAX_BYTES_A_READ = 1 << 20
_DISCARD_SECONDS = 10
_HEARTBEAT_WAIT_SECONDS = 2


def _folder(attempt: str) -> Path:
    return disk.root() / "runs" / attempt


reserved_by = implements(calls.reserved_by)(machine.reserved_by)


class _Reservation:
    """Gives the worker to one run at a time. The agent holds the lock until it hands it to the runner."""

    def __init__(self) -> None:
        self._held: IO[str] | None = None

    def reserve(self, run: str) -> str | None:
        if first := next(pod_queue.waiting(), None):
            return reserved_by() or first["run"]
        self._held = machine.reserve(run)
        if self._held is None:
            return reserved_by() or "?"
        pod_queue.order_deletion(None)
        return None

    def start_runner(self, attempt: str, files: dict[str, str], orders: Orders) -> Endpoint:
        import subprocess  # This is slow to import, and `status` and `queue` do without it.

        folder = _folder(attempt)
        folder.mkdir(parents=True)
        for name, text in files.items():
            disk.write_atomically(folder / name, text.encode())
        orders["host"] = orders["host"] or machine.ssh_endpoint()[0]
        alive = disk.lock(folder / "runner.lock", wait=True)
        assert alive is not None
        held, self._held = self._held, None
        assert held or orders["turn"]
        busy = held.fileno() if held else None
        with alive, held or contextlib.nullcontext(), (folder / "runner.log").open("ab") as log:
            runner = subprocess.Popen(
                processes.command_for("runner.main"),
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=(alive.fileno(), *filter(None, [busy]), *disk.in_use_descriptors()),
                start_new_session=True,
            )
            assert runner.stdin is not None
            assert runner.stdout is not None
            runner_input = RunnerInput(orders=orders, busy_lock=busy, alive_lock=alive.fileno())
            with runner.stdin:  # The orders hold the token, which arguments would expose.
                runner.stdin.write(json.dumps(runner_input).encode())
        threading.Thread(target=runner.wait, daemon=True).start()
        with runner.stdout:
            answer = json.loads(runner.stdout.readline() or b"null")
        if answer is None:
            raise Refusal(
                "its runner did not start:\n" + (folder / "runner.log").read_text(errors="replace")[-1000:]
            )
        if "error" in answer:
            raise Refusal(answer["error"], answer["hint"])
        return answer


_reservation = _Reservation()
reserve = implements(calls.reserve)(_reservation.reserve)
start_runner = implements(calls.start_runner)(_reservation.start_runner)


@implements(calls.log_command)
def log_command(attempt: str) -> list[str]:
    return processes.command_for("files.rotating", str(_folder(attempt) / "log"))


@implements(calls.inspect)
def inspect(attempt: str) -> RunnerReport:
    folder = _folder(attempt)
    # Check the lock first: if the runner is already gone, the state that is read next is final.
    alive = disk.is_locked(folder / "runner.lock")
    path = folder / "state.json"
    try:
        state = cast(RunnerState, dict(json.loads(path.read_bytes()).items()))
    except FileNotFoundError:
        return {"alive": alive, "state": None, "age": None, "path": str(path)}
    except (ValueError, AttributeError, RecursionError):
        state = {}  # The control node checks the state's version and fields.
    # The runner of an earlier release has no heartbeat.
    age = max(time.time() - _heartbeat(folder), 0) if alive and "runner" in state else None
    return {"alive": alive, "state": state, "age": age, "path": str(path)}


def _heartbeat(folder: Path) -> float:
    return (folder / "runner.lock").stat().st_mtime


@implements(calls.evict)
def evict(attempt: str) -> None:
    folder = _folder(attempt)
    state = disk.read_versioned(folder / "state.json", VERSION)
    if "runner" in state and disk.is_locked(folder / "runner.lock"):
        pid, start_time = state["runner"]
        before = _heartbeat(folder)
        time.sleep(_HEARTBEAT_WAIT_SECONDS)
        if _heartbeat(folder) == before and start_time and processes.start_time(pid) == start_time:
            os.kill(pid, signal.SIGKILL)


@implements(calls.request_stop)
def request_stop(attempt: str, seconds: float) -> None:
    stop_requests.request_stop(_folder(attempt), seconds)


@implements(calls.request_profile)
def request_profile(attempt: str, name: str, steps: int) -> str:
    request = {"name": name, "steps": steps}
    disk.write_atomically(_folder(attempt) / "profile.json", json.dumps(request).encode())
    return str(_folder(attempt) / "profiles" / name)


@implements(calls.forget_profile)
def forget_profile(attempt: str, name: str) -> None:
    (_folder(attempt) / "profile.json").unlink(missing_ok=True)
    _remove(_folder(attempt) / "profiles" / name)


@implements(calls.discard_runner)
def discard_runner(attempt: str) -> None:
    folder = _folder(attempt)
    request_stop(attempt=attempt, seconds=0)
    deadline = time.monotonic() + _DISCARD_SECONDS
    while disk.is_locked(folder / "runner.lock"):
        if time.monotonic() > deadline:
            raise Refusal("its runner did not end.")
        time.sleep(0.05)
    _remove(folder)


def _remove(folder: Path) -> None:
    import shutil  # This is slow to import too.

    shutil.rmtree(folder, ignore_errors=True)


@implements(calls.read)
def read(attempt: str, name: str, offset: int) -> bytes:
    offset, data = RotatingFile.named(_folder(attempt) / name).read(offset, MAX_BYTES_A_READ)
    return offset.to_bytes(8, "big") + data


@implements(calls.list_queue)
def list_queue() -> QueueFacts:
    # Read the queue first, so that a run that starts meanwhile is not missed.
    waiting, holder = list(pod_queue.waiting()), machine.reserved_by()
    return {"holder": holder, "waiting": waiting}


move_in_queue = implements(calls.move_in_queue)(pod_queue.move)
