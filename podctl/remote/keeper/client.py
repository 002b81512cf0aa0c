"""Use the connections that a pod's keeper holds, with no handshake and no SSH library to import.

The caller has resolved the workers anew, and a connection is reused only for the very same `Worker`.
Without a keeper, a command connects by itself.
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
from podctl.remote.commands.endings import ConnectionLost, Ending, Listener, unknown_outcome
from podctl.remote.keeper import starting
from podctl.remote.ssh.proxies import retire_gateway, serve_proxies
from podctl.remote.worker.protocol.calls import Report
from trainer.spec.errors import RequestError, UserError

READY = b"k"
OUTPUT, ENDED, DONE = "output", "ended", "done"
_IDLE_SECONDS = 300
_SECONDS_TO_START, _SECONDS_TO_ANSWER = 20, 2
_SECONDS_TO_INTERRUPT = 45  # more than `commands` takes at the worst
_FAULTS = (OSError, EOFError)


def forget(workers: Sequence[Worker]) -> None:
    """Their keeper ends once it has no socket and no caller."""
    if folder := socket_folder():
        for path in folder.glob(f"{_pod_key(workers)}-*"):
            path.unlink(missing_ok=True)
    for gateway in {worker.gateway for worker in workers if worker.gateway}:
        retire_gateway(gateway)


def execute(
    workers: Sequence[Worker], line: str, listener: Listener, has_input: bool, timeout: float | None
) -> None:
    """Over the keeper's connections, or failing that over new ones. The input is this process's own."""
    theirs, ours = os.pipe() if has_input else (None, None)
    link = _KeeperSocket(workers).call("execute", workers, theirs, line=line, timeout=timeout)
    for descriptor in filter(None, [theirs, None if link else ours]):
        os.close(descriptor)
    if link:
        _Execution(link, workers, listener).follow(ours)
    else:
        from podctl.remote.commands.run import SharedInput, run_on

        run_on(workers, line, listener, SharedInput(0) if has_input else None, timeout)


def kept_fleet(workers: Sequence[Worker]) -> Fleet:
    """Its agents are the keeper's, if there is one."""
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
        self._failure: Exception | None = None  # on this machine, such as a closed pipe
        self._changed, self._is_over = threading.Event(), threading.Event()

    def follow(self, sink: int | None) -> None:
        """Pass on the output until the command ends. Standard input is copied to the descriptor `sink`."""
        # In a thread, so that Ctrl-C cannot fall within a message.
        threading.Thread(target=self._receive, daemon=True).start()
        if sink is not None:
            threading.Thread(target=self._attempt, args=(_copy_input, sink), daemon=True).start()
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
                self._attempt(getattr(self._listener, kind), worker, *rest)
        except _FAULTS:
            for worker in sorted(self._unfinished):
                self._attempt(self._listener.ended, worker, Ending(None, unknown_outcome()))
        finally:
            self._is_over.set()
            self._changed.set()

    def _attempt(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            if not self._failure:
                action(*arguments)
        except Exception as failure:
            self._failure = failure
            self._changed.set()


def _copy_input(sink: int) -> None:
    """The keeper never gets the terminal itself, where it could go on reading after this command."""
    with contextlib.suppress(BrokenPipeError):
        while rest := memoryview(os.read(0, 1 << 16)):
            while rest:
                rest = rest[os.write(sink, rest) :]
    os.close(sink)


class _KeeperSocket:
    """To a pod's keeper, which is started when it is first needed."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._idle_seconds, self._pod_folder = _idle_seconds(), _pod_folder(workers)
        self._path: Path | None = None
        if self._idle_seconds and all(map(_can_be_kept, workers)) and (folder := socket_folder()):
            self._path = folder / f"{_pod_key(workers)}-{_variant(self._idle_seconds)}"
        self._turn = threading.Lock()  # Callers who all came at once would overflow the socket's queue.

    def call(
        self, verb: str, workers: Sequence[Worker], descriptor: int | None = None, **arguments: Any
    ) -> Connection | None:
        with self._turn, contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
            path, self._path = self._path, None  # A keeper that fails to answer is not waited for again.
            if path and self._connects(caller, path):
                caller.settimeout(None)
                with _proxy_line(workers) as line:
                    socket.send_fds(
                        caller, [READY], [line.fileno(), *([] if descriptor is None else [descriptor])]
                    )
                link = Connection(caller.detach())
                link.send((verb, list(workers), arguments))
                self._path = path
                return link
        return None

    def _connects(self, caller: socket.socket, path: Path) -> bool:
        caller.settimeout(_SECONDS_TO_ANSWER)
        if caller.connect_ex(str(path)):
            starting.start(path, self._idle_seconds, self._pod_folder)
            caller.settimeout(_SECONDS_TO_START)
            caller.connect(str(path))
        return caller.recv(1) == READY


def _proxy_line(workers: Sequence[Worker]) -> socket.socket:
    """On which the keeper asks this process to start their proxy commands."""
    ours, theirs = socket.socketpair()
    if any(worker.proxy_command for worker in workers):
        threading.Thread(target=serve_proxies, args=(ours, workers), daemon=True).start()
    else:
        ours.close()
    return theirs


def _can_be_kept(worker: Worker) -> bool:
    """Do not pool connections that need a PIN, go to a local pod, or go to a VM that is still booting."""
    is_settled = max(worker.booting_until, worker.key_pending_until) < time.time()
    return is_settled and not (worker.login.pkcs11_provider or worker.is_local)


def _idle_seconds() -> float:
    given = os.environ.get("PODCTL_KEEP_SECONDS") or _IDLE_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise RequestError(
        f"PODCTL_KEEP_SECONDS is '{given}'.", hint="Give seconds, or 0 to keep no connections."
    )


def _pod_folder(workers: Sequence[Worker]) -> Path:
    return workers[0].known_hosts.parent


def _pod_key(workers: Sequence[Worker]) -> str:
    return starting.socket_prefix() + fingerprint(_pod_folder(workers))


def _variant(idle_seconds: float) -> str:
    """Another podctl, or another SSH agent, gets a keeper of its own."""
    package = Path(__file__).parents[2]
    changed = max(
        path.stat().st_mtime_ns for part in ("pods", "remote") for path in (package / part).rglob("*.py")
    )
    return fingerprint(sys.executable, package, changed, os.environ.get("SSH_AUTH_SOCK"), idle_seconds)
