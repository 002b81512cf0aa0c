"""A connection between a runner and the coordinator: JSON Lines, with heartbeats both ways."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Generic, TypeVar, cast

from ..protocol.messages import FromCoordinator, FromRunner
from ..system.clock import Clock

Sent = TypeVar("Sent", FromRunner, FromCoordinator)
Received = TypeVar("Received", FromRunner, FromCoordinator)

_PING_SECONDS = 0.7  # longer than between a runner's beats, which so stand in for its pings
_MAX_BYTES_A_LINE = 1 << 16


class LinkLost(Exception):
    pass


class Link(Generic[Sent, Received]):
    """Silence does not close it: TCP delivers everything once a cut has healed."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._received = self._unsent = b""
        self._clock = Clock()
        self._last_heard = self._last_sent = self._clock.now()

    @property
    def silent_seconds(self) -> float:
        return self._clock.now() - self._last_heard

    def send(self, message: Sent) -> None:
        self._write(message)

    def receive(self) -> list[Received]:
        """The messages that have arrived, without waiting. Must be called twice a second."""
        now = self._clock.now()
        if self._unsent:
            self._flush()
        elif now - self._last_sent > _PING_SECONDS:
            self._write({"kind": "ping"})
        try:
            data = self.socket.recv(_MAX_BYTES_A_LINE)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise LinkLost("was killed, or its machine or network went down")
        self._last_heard = now
        *lines, self._received = (self._received + data).split(b"\n")
        try:
            messages = [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            raise LinkLost("sent a message that is not valid") from None
        if len(self._received) > _MAX_BYTES_A_LINE:
            raise LinkLost("sent a message that is too long")
        return [cast(Received, message) for message in messages if message.get("kind") != "ping"]

    def _write(self, message: object) -> None:
        self._last_sent = self._clock.now()
        self._unsent += json.dumps(message).encode() + b"\n"
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a broken link, at this end or the other.
            self._unsent = self._unsent[self.socket.send(self._unsent) :]
