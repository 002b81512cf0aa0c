"""The keeper's connections and agents, and its answers to the calls of `client.py`.

The keeper never resolves a pod's workers. Each command does that itself, so a stale keeper cannot send it to
the wrong machine.
"""

import contextlib
import gc
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from podctl.pods.workers import Worker
from podctl.remote.agents.client import DirectAgent
from podctl.remote.commands.endings import Ending
from podctl.remote.commands.run import Connections, SharedInput, run_on
from podctl.remote.keeper.client import DONE, ENDED, OUTPUT, READY
from podctl.remote.ssh.proxies import CallerProxies, StartProxy
from trainer.spec.errors import UserError

_POLL_SECONDS = 1
_SECONDS_FOR_A_KEPT_AGENT = 3  # A busy one sends a heartbeat each second.


class _Relay:
    def __init__(self, link: Connection) -> None:
        self._link, self._sending = link, threading.Lock()

    def output(self, worker: int, stream: str, data: bytes) -> None:
        self.send(OUTPUT, worker, stream, data)

    def ended(self, worker: int, ending: Ending) -> None:
        self.send(ENDED, worker, ending)

    def send(self, *message: object) -> None:
        with self._sending:
            self._link.send(message)


class _Loan:
    def __init__(self, worker: Worker, kept: DirectAgent | None, start_proxy: StartProxy) -> None:
        self._start_proxy = start_proxy
        self._worker, self.agent, self._is_proven = worker, kept, False

    def answer(self, call: str, arguments: dict[str, Any]) -> Any:
        """A first call only looks, so it can be made again if the kept agent has died unnoticed."""
        if self.agent and not self._is_proven:
            self.agent.allow_silence(_SECONDS_FOR_A_KEPT_AGENT)
            with contextlib.suppress(UserError):
                result = self.agent.send(call, **arguments)
                self.agent.allow_silence()
                self._is_proven = True
                return result
            self.close()
        self._is_proven = True
        try:
            self.agent = self.agent or DirectAgent(self._worker, self._start_proxy)
            return self.agent.send(call, **arguments)
        except UserError as error:
            return error

    def close(self) -> None:
        if self.agent:
            self.agent.close()
        self.agent = None


class Pool:
    def __init__(self) -> None:
        self._connections: Connections = {}
        self._agents: dict[Worker, DirectAgent] = {}
        self._callers: set[socket.socket] = set()
        self._used_at = time.time()  # not the monotonic clock, which stops while a laptop sleeps

    def serve(self, endpoint: socket.socket, is_wanted: Callable[[], bool], idle_seconds: float) -> None:
        endpoint.settimeout(_POLL_SECONDS)
        while True:
            try:
                caller = endpoint.accept()[0]
            except TimeoutError:
                if not self._callers and (time.time() - self._used_at > idle_seconds or not is_wanted()):
                    return
            else:
                self._callers.add(caller)
                threading.Thread(target=self._answer, args=(caller,), daemon=True).start()

    def close(self) -> None:
        """Their proxy commands end with them."""
        for worker in [*self._connections, *self._agents]:
            self._drop(worker)

    def _answer(self, caller: socket.socket) -> None:
        inputs: list[int] = []
        try:
            with contextlib.suppress(OSError, EOFError), caller, Connection(os.dup(caller.fileno())) as link:
                caller.sendall(READY)
                if not (descriptors := socket.recv_fds(caller, 1, 2)[1]):
                    return
                with socket.socket(fileno=descriptors[0]) as proxy_line:
                    inputs, start_proxy = descriptors[1:], CallerProxies(proxy_line).start
                    verb, workers, arguments = link.recv()
                    self._drop_moved(workers)
                    if verb == "lend":
                        self._lend(link, workers[0], start_proxy)
                    else:
                        self._execute(link, workers, start_proxy, inputs, **arguments)
        finally:
            self._used_at = time.time()
            self._callers.discard(caller)
            if inputs:
                gc.collect()  # frees the copy of the input

    def _drop_moved(self, workers: Sequence[Worker]) -> None:
        now = {worker.index: worker for worker in workers}
        for worker in [*self._connections, *self._agents]:
            if worker.index in now and now[worker.index] != worker:
                self._drop(worker)

    def _drop(self, worker: Worker) -> None:
        if connection := self._connections.pop(worker, None):
            connection.client.close()
        if agent := self._agents.pop(worker, None):
            agent.close()

    def _execute(
        self,
        link: Connection,
        workers: Sequence[Worker],
        start_proxy: StartProxy,
        inputs: list[int],
        line: str,
        timeout: float | None,
    ) -> None:
        relay, source = _Relay(link), SharedInput(inputs[0]) if inputs else None
        if source:  # Not before the last thread has stopped reading it.
            weakref.finalize(source, os.close, inputs[0])
        with contextlib.suppress(KeyboardInterrupt):
            # The caller says no more, unless it is interrupted or gone.
            run_on(
                workers,
                line,
                relay,
                source,
                timeout,
                kept=self._connections,
                start_proxy=start_proxy,
                is_cancelled=link.poll,
            )
        relay.send(DONE)

    def _lend(self, link: Connection, worker: Worker, start_proxy: StartProxy) -> None:
        """The agent is kept only if the caller gives it back, and so no half-done transfer outlives one."""
        loan = _Loan(worker, self._agents.pop(worker, None), start_proxy)
        try:
            while request := link.recv():
                link.send(loan.answer(*request))
            if loan.agent and self._agents.setdefault(worker, loan.agent) is loan.agent:
                loan.agent = None
        finally:
            loan.close()
