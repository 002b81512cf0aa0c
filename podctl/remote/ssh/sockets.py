"""The byte streams around an SSH connection: the TCP socket or proxy command under it, and its channels."""

import collections
import contextlib
import os
import select
import signal
import socket
import threading
from typing import Any, TextIO

import paramiko

from podctl.pods.workers import Worker
from podctl.remote.ssh.proxies import StartProxy

CONNECT_SECONDS = 8
LINK_FAULTS = (OSError, EOFError, paramiko.SSHException)
_CHUNK_BYTES = 32 << 10
_MAX_STDERR_LINES = 50  # A proxy may run for days.


class CountingSocket(socket.socket):
    """A socket that counts its reads, so that a frozen connection can be told from a quiet command."""

    reads = 0

    def __init__(self, opened: socket.socket) -> None:
        super().__init__(fileno=opened.detach())
        self._unread = memoryview(b"")

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """Read through a buffer. paramiko reads twice per packet, and each system call releases the GIL."""
        if flags:
            return super().recv(size, flags)
        if not self._unread:
            self._unread = memoryview(super().recv(2 * _CHUNK_BYTES))
        self.reads += 1
        data, self._unread = self._unread[:size], self._unread[size:]
        return bytes(data)

    def proxy_stderr(self) -> str:
        return ""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)  # This wakes the thread that is reading.
        super().close()


class _ProxySocket(CountingSocket):
    """A socket to a proxy command. Closing it ends the command, as ssh does, since some ignore EOF."""

    def __init__(self, worker: Worker, start_proxy: StartProxy) -> None:
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        errors = open(reading, encoding="utf-8", errors="replace")  # noqa: SIM115 (the collector closes it)
        with theirs, open(writing, "wb") as their_errors:
            self._pid = start_proxy(worker, theirs.fileno(), their_errors.fileno())
        super().__init__(ours)
        self._closing = threading.Lock()
        self._stderr_lines = collections.deque[str](maxlen=_MAX_STDERR_LINES)
        self._collector = threading.Thread(target=self._collect, args=(errors,), daemon=True)
        self._collector.start()

    def _collect(self, errors: TextIO) -> None:
        with errors:
            for line in errors:
                self._stderr_lines.append(line.strip())

    def proxy_stderr(self) -> str:
        self._collector.join(1)
        return " ".join(self._stderr_lines.copy())

    def close(self) -> None:
        with self._closing:
            # Once the proxy has hung up, its pid may belong to another process.
            if self.fileno() >= 0 and not self._has_hung_up():
                with contextlib.suppress(OSError):
                    os.kill(self._pid, signal.SIGTERM)
            super().close()

    def _has_hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return any(events & select.POLLHUP for _, events in poller.poll(0))


def open_socket(worker: Worker, start_proxy: StartProxy) -> CountingSocket:
    if worker.proxy_command:
        return _ProxySocket(worker, start_proxy)
    sock = CountingSocket(socket.create_connection((worker.address, worker.port), CONNECT_SECONDS))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def splice(local: socket.socket, channel: paramiko.Channel) -> None:
    """Pass bytes both ways, until both have ended."""
    outward = threading.Thread(target=_copy, args=(local, channel), daemon=True)
    outward.start()
    _copy(channel, local)
    while outward.is_alive() and not channel.closed:
        outward.join(1)


def _copy(source: Any, target: Any) -> None:
    with contextlib.suppress(*LINK_FAULTS):
        try:
            while data := source.recv(_CHUNK_BYTES):
                target.sendall(data)
        finally:
            target.shutdown(socket.SHUT_WR)
