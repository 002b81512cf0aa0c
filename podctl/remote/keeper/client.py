"""Use the connections that a pod's keeper holds, which needs no handshake and no SSH library.

Each command resolves the workers itself, and a connection is reused only for an equal `Worker`. If there is
no keeper, the command connects directly.
"""

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from podctl.home import socket_folder
from podctl.pods.workers import Worker, fingerprint
from podctl.remote.agents.agent import Agent
from podctl.remote.agents.fleet import Fleet
from podctl.remote.commands.results import CommandExit, ConnectionLost, Listener, unknown_outcome
from podctl.remote.keeper import starting
from podctl.remote.ssh.proxies import retire_gateway, serve_proxies
from podctl.remote.worker.protocol.calls import Report
from trainer.spec.errors import RequestError, UserError

READY = b"k"
OUTPUT, ENDED, DONE = "output", "ended", "done"
_IDLE_SECONDS = 300
_SECONDS_TO_START, _SECONDS_TO_ANSWER = 20, 2
_SECONDS_TO_INTERRUPT = 45  # longer than `run_on` can take to stop its commands
_FAULTS = (OSError, EOFError)


def forget(workers: Sequence[Worker]) -> None:
    """Remove the sockets of the pod's keepers, which then exit when their last caller is done."""
    if folder := socket_folder():
        for path in folder.glob(f"{_pod_key(workers)}-*"):
            path.unlink(missing_ok=True)
    for gateway in {worker.gateway for worker in workers if worker.gateway}:
        retire_gateway(gateway)


def execute(
    workers: Sequence[Worker], line: str, listener: Listener, has_input: bool, timeout: float | None
) -> None:
    """Run the line through the keeper, or else over new connections. `has_input` sends standard input."""
    read_end, write_end = os.pipe() if has_input else (None, None)
    link = _KeeperSocket(workers).call("execute", workers, read_end, line=line, timeout=timeout)
    for descriptor in filter(None, [read_end, None if link else write_end]):
        os.close(descriptor)
    if link:
        _Execution(link, workers, listener).follow(write_end)
    else:
        from podctl.remote.commands.run import SharedInput, run_on

        run_on(workers, line, listener, SharedInput(0) if has_input else None, timeout)


def pooled_fleet(workers: Sequence[Worker]) -> Fleet:
    """Return a fleet that borrows its agents from the keeper, if there is one."""
    endpoint = _KeeperSocket(workers)

    def borrow(worker: Worker) -> Agent | None:
        link = endpoint.call("lend", [worker])
        return _BorrowedAgent(worker, link) if link else None

    return Fleet(workers, borrow)


class _BorrowedAgent(Agent):
    def __init__(self, worker: Worker, link: Connection) -> None:
        self.worker, self._link = worker, link

    def send(
        self, call: str, /, payload: bytes | None = None, report: Report | None = None, **arguments: Any
    ) -> Any:
        try:
            self._link.send((call, {"payload": payload, **arguments}))
            result = self._link.recv()
        except _FAULTS:
            self.close()
            raise ConnectionLost("the kept connection was lost.", hint="Run the command again.") from None
        if isinstance(result, UserError):
            raise result
        return result

    def close(self) -> None:
        self._link.close()

    def release(self) -> None:
        with contextlib.suppress(*_FAULTS):
            self._link.send(None)
        self.close()


class _Execution:
    def __init__(self, link: Connection, workers: Sequence[Worker], listener: Listener) -> None:
        self._link, self._listener = link, listener
        self._unfinished = {worker.index for worker in workers}
        self._failure: Exception | None = None  # a local error, such as a closed pipe
        self._changed, self._is_over = threading.Event(), threading.Event()

    def follow(self, sink: int | None) -> None:
        """Pass on the output until the command ends. Standard input is copied to the descriptor `sink`."""
        # Receive in a thread, so that Ctrl-C cannot interrupt the middle of a message.
        threading.Thread(target=self._receive, daemon=True).start()
        if sink is not None:
            threading.Thread(target=self._call_unless_failed, args=(_copy_input, sink), daemon=True).start()
        try:
            self._changed.wait()
            if self._failure:
                raise self._failure
        except BaseException:
            with contextlib.suppress(*_FAULTS):
                self._link.send(None)
            self._is_over.wait(_SECONDS_TO_INTERRUPT)
            raise

    def _receive(self) -> None:
        try:
            while (message := self._link.recv())[0] != DONE:
                kind, worker, *rest = message
                if kind == ENDED:
                    self._unfinished.discard(worker)
                self._call_unless_failed(getattr(self._listener, kind), worker, *rest)
        except _FAULTS:
            for worker in sorted(self._unfinished):
                self._call_unless_failed(self._listener.ended, worker, CommandExit(None, unknown_outcome()))
        finally:
            self._is_over.set()
            self._changed.set()

    def _call_unless_failed(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            if not self._failure:
                action(*arguments)
        except Exception as failure:
            self._failure = failure
            self._changed.set()


def _copy_input(sink: int) -> None:
    """Copy standard input to a pipe. Given the terminal itself, the keeper could read it after we exit."""
    with contextlib.suppress(BrokenPipeError):
        while rest := memoryview(os.read(0, 1 << 16)):
            while rest:
                rest = rest[os.write(sink, rest) :]
    os.close(sink)


class _KeeperSocket:
    """The client's end of the socket to a pod's keeper. The first call starts the keeper if necessary."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._idle_seconds, self._pod_folder = _idle_seconds(), _pod_folder(workers)
        self._path: Path | None = None
        if self._idle_seconds and all(map(_can_be_pooled, workers)) and (folder := socket_folder()):
            self._path = folder / f"{_pod_key(workers)}-{_environment_key(self._idle_seconds)}"
        self._lock = threading.Lock()  # Simultaneous connections would overflow the socket's backlog.

    def call(
        self, verb: str, workers: Sequence[Worker], descriptor: int | None = None, **arguments: Any
    ) -> Connection | None:
        with self._lock, contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
            path, self._path = self._path, None  # A keeper that fails to answer is not waited for again.
            if path and self._connect(caller, path):
                caller.settimeout(None)
                with _proxy_socket(workers) as proxies:
                    inputs = [] if descriptor is None else [descriptor]
                    socket.send_fds(caller, [READY], [proxies.fileno(), *inputs])
                link = Connection(caller.detach())
                link.send((verb, list(workers), arguments))
                self._path = path
                return link
        return None

    def _connect(self, caller: socket.socket, path: Path) -> bool:
        caller.settimeout(_SECONDS_TO_ANSWER)
        if caller.connect_ex(str(path)):
            starting.start(path, self._idle_seconds, self._pod_folder)
            caller.settimeout(_SECONDS_TO_START)
            caller.connect(str(path))
        return caller.recv(1) == READY


def _proxy_socket(workers: Sequence[Worker]) -> socket.socket:
    """Return a socket on which the keeper can ask this process to start the workers' proxy commands."""
    ours, theirs = socket.socketpair()
    if any(worker.proxy_command for worker in workers):
        threading.Thread(target=serve_proxies, args=(ours, workers), daemon=True).start()
    else:
        ours.close()
    return theirs


def _can_be_pooled(worker: Worker) -> bool:
    """Do not pool connections that need a PIN, go to a local pod, or go to a VM that is still booting."""
    is_settled = max(worker.booting_until, worker.key_pending_until) < time.time()
    return is_settled and not (worker.login.pkcs11_provider or worker.is_local)


def _idle_seconds() -> float:
    seconds = os.environ.get("PODCTL_KEEP_SECONDS") or _IDLE_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(seconds) < math.inf:
            return float(seconds)
    raise RequestError(
        f"PODCTL_KEEP_SECONDS is '{seconds}'.", hint="Give seconds, or 0 to keep no connections."
    )


def _pod_folder(workers: Sequence[Worker]) -> Path:
    return workers[0].known_hosts.parent


def _pod_key(workers: Sequence[Worker]) -> str:
    return starting.socket_prefix() + fingerprint(_pod_folder(workers))


def _environment_key(idle_seconds: float) -> str:
    """Return a hash that gives each podctl installation, SSH agent and idle time a keeper of its own."""
    package = Path(__file__).parents[2]
    changed = max(
        path.stat().st_mtime_ns for part in ("pods", "remote") for path in (package / part).rglob("*.py")
    )
    return fingerprint(sys.executable, package, changed, os.environ.get("SSH_AUTH_SOCK"), idle_seconds)
