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
from podctl.remote.commands.results import CommandExit
from podctl.remote.commands.run import Connections, SharedInput, run_on
from podctl.remote.keeper.client import DONE, ENDED, OUTPUT, READY
from podctl.remote.ssh.proxies import CallerProxies, StartProxy
from trainer.spec.errors import UserError

_POLL_SECONDS = 1
_SECONDS_FOR_A_POOLED_AGENT = 3  # A busy agent sends a heartbeat each second.


class _Relay:
    def __init__(self, link: Connection) -> None:
        self._link, self._sending = link, threading.Lock()

    def output(self, worker: int, stream: str, data: bytes) -> None:
        self.send(OUTPUT, worker, stream, data)

    def ended(self, worker: int, ending: CommandExit) -> None:
        self.send(ENDED, worker, ending)

    def send(self, *message: object) -> None:
        with self._sending:
            self._link.send(message)


class _LentAgent:
    def __init__(self, worker: Worker, pooled: DirectAgent | None, start_proxy: StartProxy) -> None:
        self._worker, self.agent, self._start_proxy = worker, pooled, start_proxy
        self._is_first_call = True

    def answer(self, call: str, arguments: dict[str, Any]) -> Any:
        """Forward a call. The first is read-only, so it is retried if the pooled agent has died unnoticed."""
        if self.agent and self._is_first_call:
            self.agent.allow_silence(_SECONDS_FOR_A_POOLED_AGENT)
            with contextlib.suppress(UserError):
                result = self.agent.send(call, **arguments)
                self.agent.allow_silence()
                self._is_first_call = False
                return result
            self.close()
        self._is_first_call = False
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
        """Close all connections and agents, which also ends their proxy commands."""
        for worker in [*self._connections, *self._agents]:
            self._drop(worker)

    def _answer(self, caller: socket.socket) -> None:
        inputs: list[int] = []
        try:
            with contextlib.suppress(OSError, EOFError), caller, Connection(os.dup(caller.fileno())) as link:
                caller.sendall(READY)
                if not (descriptors := socket.recv_fds(caller, 1, 2)[1]):
                    return
                with socket.socket(fileno=descriptors[0]) as proxies:
                    inputs, start_proxy = descriptors[1:], CallerProxies(proxies).start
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
                gc.collect()  # This frees the temporary copy of the input.

    def _drop_moved(self, workers: Sequence[Worker]) -> None:
        current = {worker.index: worker for worker in workers}
        for worker in [*self._connections, *self._agents]:
            if worker.index in current and current[worker.index] != worker:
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
        if source:  # Close the descriptor only when the last thread has stopped reading it.
            weakref.finalize(source, os.close, inputs[0])
        with contextlib.suppress(KeyboardInterrupt):
            # The caller sends nothing more, so a readable link means that it was interrupted or has exited.
            run_on(
                workers,
                line,
                relay,
                source,
                timeout,
                pool=self._connections,
                start_proxy=start_proxy,
                is_cancelled=link.poll,
            )
        relay.send(DONE)

    def _lend(self, link: Connection, worker: Worker, start_proxy: StartProxy) -> None:
        """Lend an agent. Pool it again only if the caller returns it, so no unfinished transfer stays."""
        lent = _LentAgent(worker, self._agents.pop(worker, None), start_proxy)
        try:
            while request := link.recv():
                link.send(lent.answer(*request))
            if lent.agent and self._agents.setdefault(worker, lent.agent) is lent.agent:
                lent.agent = None
        finally:
            lent.close()
