"""The byte streams around an SSH connection: the TCP socket or proxy command under it, and its channels."""

import contextlib
import socket
import subprocess
import threading
import time
from typing import Any

import paramiko

from podctl.home import exclusively
from podctl.pods.workers import Gateway, Worker

CONNECT_SECONDS = 8
_SECONDS_BETWEEN_GATEWAYS = 3
_CHUNK_BYTES = 32 << 10

_gateway_tried: dict[Gateway, float] = {}


class CountingSocket(socket.socket):
    """Counts what it hears, which is how a frozen link is told from a quiet command."""

    reads = 0
    _collector: threading.Thread | None = None

    def __init__(self, opened: socket.socket) -> None:
        super().__init__(fileno=opened.detach())
        self._complaints: list[str] = []

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        data = super().recv(size, flags)
        self.reads += 1
        return data

    def complaint(self) -> str:
        """What the proxy command said before it hung up."""
        if self._collector:
            self._collector.join(1)
        return " ".join(self._complaints)

    def collect_from(self, process: "subprocess.Popen[bytes]") -> None:
        def collect() -> None:
            with process:
                for line in process.stderr or ():
                    self._complaints.append(line.decode(errors="replace").strip())

        self._collector = threading.Thread(target=collect, daemon=True)
        self._collector.start()


def open_socket(worker: Worker) -> CountingSocket:
    if worker.proxy_command is None:
        sock = CountingSocket(socket.create_connection((worker.address, worker.port), CONNECT_SECONDS))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock
    if worker.gateway:
        open_gateway(worker.gateway)
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            # By a shell, as ssh would. Deaf to Ctrl-C, after which the link is needed to end the commands.
            ["/bin/sh", "-c", f"trap '' INT; exec {worker.proxy_command}"],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.PIPE,
            # Only a command that may ask a question needs the terminal, and with it the terminal's signals.
            start_new_session=worker.gateway is not None,
        )
    sock = CountingSocket(ours)
    sock.collect_from(process)
    return sock


def open_gateway(gateway: Gateway) -> None:
    """If this fails, each proxy command connects by itself, and brings back the reason."""
    with exclusively(gateway.socket.with_suffix(".lock")), socket.socket(socket.AF_UNIX) as probe:
        if time.monotonic() < _gateway_tried.get(gateway, 0) or not probe.connect_ex(str(gateway.socket)):
            return
        gateway.socket.unlink(missing_ok=True)
        quiet = subprocess.DEVNULL
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                gateway.command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=2 * CONNECT_SECONDS
            )
        _gateway_tried[gateway] = time.monotonic() + _SECONDS_BETWEEN_GATEWAYS


def splice(local: socket.socket, channel: paramiko.Channel) -> None:
    """Pass bytes both ways, until both have ended."""
    outward = threading.Thread(target=_copy, args=(local, channel), daemon=True)
    outward.start()
    _copy(channel, local)
    while outward.is_alive() and not channel.closed:
        outward.join(1)


def _copy(source: Any, target: Any) -> None:
    with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
        try:
            while data := source.recv(_CHUNK_BYTES):
                target.sendall(data)
        finally:
            target.shutdown(socket.SHUT_WR)
