"""The coordinator's end of the runners' links. It authenticates runners and receives their messages."""

from __future__ import annotations

import contextlib
import hmac
import selectors
import socket
import time
from typing import Iterator, Mapping

from .link import FromCoordinator, FromRunner, Link, LinkLost

_SECONDS_BETWEEN_SWEEPS = 0.25
_SECONDS_TO_SAY_HELLO = 30

_Link = Link[FromCoordinator, FromRunner]


def listen(host: str) -> socket.socket:
    family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


class Members:
    def __init__(self, host: str, workers: int, token: str, attempt: int) -> None:
        self._listener = listen(host)
        self._listener.setblocking(False)
        self.host, self.port = self._listener.getsockname()[:2]
        self._workers, self._token, self._attempt = workers, token, attempt
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._links: dict[_Link, int | None] = {}  # each link's worker, or None before its hello
        self._sweep_at = 0.0
        self.joined: set[int] = set()

    def receive(self) -> Iterator[tuple[int, FromRunner]]:
        """Wait briefly, and yield (worker, message). A link that breaks yields a `lost` message."""
        for link in self._wait():
            try:
                for message in link.receive():
                    worker = self._links[link]
                    yield self._admit(link, message) if worker is None else worker, message
                if self._links[link] is None and link.silent_seconds > _SECONDS_TO_SAY_HELLO:
                    self._drop(link)
            except LinkLost as loss:
                if (worker := self._drop(link)) is not None:
                    yield worker, {"kind": "lost", "reason": str(loss)}

    def silences(self) -> dict[int, float]:
        return {worker: link.silent_seconds for link, worker in self._links.items() if worker is not None}

    def broadcast(self, message: FromCoordinator) -> None:
        for link, worker in self._links.items():
            if worker is not None:
                link.send(message)

    def _wait(self) -> list[_Link]:
        """Return the readable links, or periodically all links, so that each sends its pings.

        Reading every link at each message would take time quadratic in the number of workers.
        """
        ready = [key.data for key, _ in self._selector.select(self._sweep_at - time.monotonic())]
        if None in ready:
            self._accept()
        if time.monotonic() < self._sweep_at:
            return list(filter(None, ready))
        self._sweep_at = time.monotonic() + _SECONDS_BETWEEN_SWEEPS
        return list(self._links)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = _Link(self._listener.accept()[0])
                self._links[link] = None
                self._selector.register(link.socket, selectors.EVENT_READ, link)

    def _admit(self, link: _Link, hello: Mapping[str, object]) -> int:
        """Authenticate a new link and return its worker. Anybody may have connected, so trust no field."""
        worker = hello.get("worker")
        if not (
            hmac.compare_digest(ascii(hello.get("token")), ascii(self._token))
            and hello.get("attempt") == self._attempt
            and isinstance(worker, int)
            and worker in range(self._workers)
            and worker not in self.joined
        ):
            raise LinkLost("is a stranger")
        self._links[link] = worker
        self.joined.add(worker)
        return worker

    def _drop(self, link: _Link) -> int | None:
        self._selector.unregister(link.socket)
        link.socket.close()
        return self._links.pop(link)
