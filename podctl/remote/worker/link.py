"""A connection between a runner and the coordinator: JSON Lines, with heartbeats both ways."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from typing import Any, Dict

Message = Dict[str, Any]

SILENCE_SECONDS = 30
_PING_SECONDS = 2
_MOST_BYTES_A_LINE = 1 << 16


class LinkLost(Exception):
    pass


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._buffer = b""
        self._last_heard = self._last_sent = time.monotonic()

    def send(self, kind: str, **fields: Any) -> None:
        self._last_sent = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` reports a broken link, at this end or the other.
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def receive(self) -> list[Message]:
        """The messages that have arrived, without waiting. Must be called several times a second."""
        now = time.monotonic()
        if now - self._last_sent > _PING_SECONDS:
            self.send("ping")
        try:
            data = self.socket.recv(_MOST_BYTES_A_LINE)
        except BlockingIOError:
            if now - self._last_heard > SILENCE_SECONDS:
                raise LinkLost(f"was silent for {SILENCE_SECONDS} s") from None
            return []
        except OSError:
            data = b""
        if not data:
            raise LinkLost("was killed, or its machine or network went down")
        self._last_heard = now
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        try:
            messages = [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            raise LinkLost("sent a message that is not valid") from None
        if len(self._buffer) > _MOST_BYTES_A_LINE:
            raise LinkLost("sent a message that is too long")
        return [message for message in messages if message.get("kind") != "ping"]
