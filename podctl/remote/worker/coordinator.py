"""Lives in worker 0's runner, and decides for all runners when to start and when to end."""

from __future__ import annotations

import contextlib
import hmac
import math
import selectors
import socket
import time
from typing import Any

from .link import Link, LinkLost, Message
from .verdict import ECHO, FAILED, KILLED, Outcome, decide, outcome

_JOIN_SECONDS = 60
_TICK_SECONDS = 0.1
# How long an echo waits for the failure that caused it. A killed process can take a while to be reaped.
_ECHO_SECONDS = 3
_SECONDS_TO_DIE = 30


def listen(host: str) -> socket.socket:
    family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


class Coordinator:
    def __init__(self, host: str, workers: int, token: str, attempt: int) -> None:
        self._listener = listen(host)
        self._listener.setblocking(False)
        self.host, self.port = self._listener.getsockname()[:2]
        self._workers, self._token, self._attempt = workers, token, attempt
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._links: dict[Link, int | None] = {}  # None until it has said who it is
        self._joined: set[int] = set()
        self._outcomes: dict[int, Outcome] = {}
        self._started = self._stop_requested = self._killed = False
        self._kill_at = math.inf

    def run(self) -> None:
        join_by = time.monotonic() + _JOIN_SECONDS
        while not self._is_over():
            self._selector.select(_TICK_SECONDS)
            self._accept()
            for link in list(self._links):
                self._hear(link)
            if not self._started and self._kill_at == math.inf:
                self._start_when_ready(join_by)
            if not self._killed and time.monotonic() >= self._kill_at:
                self._killed = True
                self._tell_all("kill")
        self._tell_all("verdict", **decide(list(self._outcomes.values()), self._stop_requested))
        self._listener.close()
        self._wait_for_goodbyes()

    def _is_over(self) -> bool:
        all_ended = self._joined <= set(self._outcomes) and (self._started or self._killed)
        return all_ended or time.monotonic() > self._kill_at + _SECONDS_TO_DIE

    def _start_when_ready(self, join_by: float) -> None:
        absent = set(range(self._workers)) - self._joined
        if not absent:
            self._started = True
            with listen(self.host) as spare:
                port = spare.getsockname()[1]
            self._tell_all("start", program_port=port)
        elif time.monotonic() > join_by:
            self._note(outcome(min(absent), FAILED, f"its runner did not join within {_JOIN_SECONDS} s."))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = Link(self._listener.accept()[0])
                self._links[link] = None
                self._selector.register(link.socket, selectors.EVENT_READ)

    def _hear(self, link: Link) -> None:
        try:
            for message in link.receive():
                self._handle(link, message)
        except LinkLost as loss:
            worker = self._drop(link)
            if worker is not None:
                self._note(outcome(worker, FAILED, f"its runner {loss}."))

    def _handle(self, link: Link, message: Message) -> None:
        if self._links[link] is None:
            self._admit(link, message)
        elif message["kind"] == "ended":
            self._note(message["outcome"])
        elif message["kind"] == "stop":
            self._stop_requested = True
            self._kill_within(message["seconds"] if self._started else 0)
            self._tell_all("terminate")

    def _admit(self, link: Link, hello: Message) -> None:
        worker = hello.get("worker")
        if not (
            hmac.compare_digest(ascii(hello.get("token")), ascii(self._token))
            and hello.get("attempt") == self._attempt
            and worker in range(self._workers)
            and worker not in self._joined
        ):
            raise LinkLost("is a stranger")
        self._links[link] = worker
        self._joined.add(hello["worker"])
        if self._killed:
            link.send("kill")

    def _note(self, ended: Outcome) -> None:
        if ended["worker"] not in self._outcomes:
            self._outcomes[ended["worker"]] = ended
            if ended["kind"] in (FAILED, KILLED, ECHO):
                self._kill_within(_ECHO_SECONDS if ended["kind"] == ECHO else 0)

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _tell_all(self, kind: str, **fields: Any) -> None:
        for link, worker in self._links.items():
            if worker is not None:
                link.send(kind, **fields)

    def _drop(self, link: Link) -> int | None:
        self._selector.unregister(link.socket)
        link.socket.close()
        return self._links.pop(link)

    def _wait_for_goodbyes(self) -> None:
        """Closing first could reset a connection whose verdict is still on its way."""
        deadline = time.monotonic() + _ECHO_SECONDS
        while any(worker is not None for worker in self._links.values()) and time.monotonic() < deadline:
            self._selector.select(_TICK_SECONDS)
            for link in list(self._links):
                try:
                    link.receive()
                except LinkLost:
                    self._drop(link)
