"""Read a session's two streams in one thread, and leave out what login scripts print."""

import contextlib
import threading
from collections.abc import Iterator

import paramiko

from podctl.remote.commands.endings import STDERR, STDOUT

_MAX_LOGIN_BYTES = 1 << 16


def read_both(channel: paramiko.Channel, size: int) -> Iterator[tuple[str, bytes]]:
    """Each stream's name and at most `size` bytes, as they come, until both have ended."""
    arrived = threading.Event()
    streams = (
        (STDOUT, channel.in_buffer, channel.recv),
        (STDERR, channel.in_stderr_buffer, channel.recv_stderr),
    )
    for _, buffer, _ in streams:
        buffer.set_event(arrived)
    while True:
        arrived.clear()
        has_ended = channel.eof_received or channel.closed  # first, since data may come just before the end
        ready = [(name, receive) for name, buffer, receive in streams if buffer.read_ready()]
        for name, receive in ready:
            with contextlib.suppress(OSError, EOFError, paramiko.SSHException):  # from widening the window
                yield name, receive(size)
        if not ready:
            if has_ended:
                return
            arrived.wait()


class LoginFilter:
    """Passes on what follows the line that `quoting.print_marker` prints."""

    def __init__(self, token: str) -> None:
        self._marker = f"podctl-{token}:".encode()
        self.pid: bytes | None = None  # the rest of the marker's line, once that has come
        self.withheld = b""  # With no marker the command never began, and this says why.

    def feed(self, data: bytes) -> bytes:
        if self.pid is not None:
            return data
        self.withheld = self.withheld[-_MAX_LOGIN_BYTES:] + data
        pid, is_whole, rest = self.withheld.partition(self._marker)[2].partition(b"\n")
        if is_whole:
            self.pid, self.withheld = pid, b""
        return rest
