"""Start a user's commands, and track every process that they start, in any group or session."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from . import processes, tpu_lock

MARK = "PODCTL_FAMILY"  # a variable that descendants inherit
_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_SWEEP = 30

_spawning = threading.Lock()
_helpers: set[int] = set()
_is_adopting = False


def adopt_orphans() -> None:
    """Make orphans stay this process's descendants, even if they clear their environment and daemonize."""
    global _is_adopting
    with contextlib.suppress(ImportError, AttributeError, OSError):  # Linux only
        import ctypes

        _is_adopting = ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def spawn_helper(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a child that belongs to no `ProcessTree`. Only the returned `Popen` reaps it."""
    with _spawning:
        process = subprocess.Popen(command, **options)
        _helpers.add(process.pid)
    return process


def reap_orphans(program: int | None) -> None:
    with _spawning, contextlib.suppress(ChildProcessError):
        while _is_adopting and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if ended.si_pid == program or ended.si_pid in _helpers:
                return
            os.waitpid(ended.si_pid, 0)


class ProcessTree:
    def __init__(self, mark: str | None = None, runner: int | None = None) -> None:
        """`runner` is a session leader's pid. The tree includes its session, except for its own group."""
        self.mark, self._runner = mark or os.urandom(8).hex(), runner

    def members(self) -> set[int]:
        with _spawning:
            table, helpers = processes.table(), _helpers | {os.getpid()}

        def is_root(pid: int, place: processes.ProcessIds) -> bool:
            if pid in helpers or place.session in helpers - {self._runner, os.getpid()}:
                return False
            if self._runner in (place.parent, place.session) and place.group != self._runner:
                return True
            return f"{MARK}={self.mark}\0" in processes.read(pid, "environ")

        members = {pid for pid, place in table.items() if is_root(pid, place)}
        while children := {pid for pid, place in table.items() if place.parent in members} - members:
            members |= children
        return members

    def signal(self, number: int) -> tuple[set[int], set[int]]:
        """Return the pids that got the signal, and the pids that this user may not signal."""
        reached, forbidden = set(), set()
        for pid in self.members():
            try:
                os.kill(pid, number)
                reached.add(pid)
            except PermissionError:
                forbidden.add(pid)
            except ProcessLookupError:
                pass
        return reached, forbidden

    def end(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_SWEEP
        while self.signal(signal.SIGKILL)[0] and time.monotonic() < deadline:
            time.sleep(0.02)


def main() -> None:
    """Kill a dead runner's process tree. The runner's sweeper process runs this."""
    mark, runner, has_tpu = sys.argv[-3:]
    ProcessTree(mark, int(runner)).end()
    if has_tpu == "True":
        tpu_lock.clear()


def shell() -> list[str]:
    return [shutil.which("bash", path=os.defpath) or "/bin/sh", "-c"]


def activated_environment(python: str | None, variables: dict[str, str]) -> dict[str, str]:
    """Return this process's environment plus `variables`, with the virtualenv of `python` activated."""
    merged = {**os.environ, **variables}
    if python is None:
        return merged
    programs = Path(python).parent
    return {
        **merged,
        "VIRTUAL_ENV": str(programs.parent),
        "PATH": f"{programs}:{merged.get('PATH', os.defpath)}",
    }
