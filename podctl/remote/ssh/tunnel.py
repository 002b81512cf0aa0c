"""Forward ports of this machine to ports that a worker has on its own loopback."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

import fabric
import paramiko
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

from podctl.pods.workers import Worker
from podctl.remote.ssh.connection import connect, hold_open
from podctl.remote.ssh.sockets import LINK_FAULTS, splice
from trainer.spec.errors import RequestError, UserError, WorkError


@dataclass(frozen=True)
class Ports:
    local: int | None  # None: the same as the worker's if that is free
    remote: int


def parse_ports(text: str) -> Ports:
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not match or int(match[1] or 0) > 65535 or not 0 < int(match[2]) <= 65535:
        raise RequestError(f"'{text}' is not a port.", hint="Write 6006, or LOCAL:REMOTE such as 8000:6006.")
    return Ports(int(match[1]) if match[1] else None, int(match[2]))


class Tunnel:
    """One SSH connection for all ports. If it is lost, the next client opens another."""

    def __init__(self, worker: Worker, report_error: Callable[[str], None]) -> None:
        self._worker, self._report_error = worker, report_error
        self._connecting = threading.Lock()
        self._connection: fabric.Connection | None = None
        try:
            self._transport()
        except UserError as error:
            raise WorkError(
                f"worker {worker.index} ({worker.endpoint}): {error.message}", hint=error.hint
            ) from None

    def open(self, ports: Ports) -> int:
        """Listen on this machine's loopback interface, and return the local port."""
        listener = self._listen(ports)
        threading.Thread(target=self._accept, args=(listener, ports.remote), daemon=True).start()
        return listener.getsockname()[1]

    def _listen(self, ports: Ports) -> socket.socket:
        # If the worker is this machine, listening on the same port would forward the tunnel to itself.
        default = 0 if self._is_this_machine() else ports.remote
        try:
            return socket.create_server(("127.0.0.1", default if ports.local is None else ports.local))
        except OSError as error:
            if ports.local is None and error.errno in (errno.EADDRINUSE, errno.EACCES):
                return socket.create_server(("127.0.0.1", 0))
            raise WorkError(
                f"Cannot listen on port {ports.local}: {os.strerror(error.errno or 0)}.",
                hint=f"Choose another, or write just {ports.remote} for any free one.",
            ) from None

    def _is_this_machine(self) -> bool:
        address = "::1" if self._worker.address == "localhost" else self._worker.address
        with contextlib.suppress(ValueError):
            return self._worker.proxy_command is None and ipaddress.ip_address(address).is_loopback
        return False

    def _transport(self) -> paramiko.Transport:
        with self._connecting:
            if self._connection is None or not self._connection.is_connected:
                self._connection = connect(self._worker)
                threading.Thread(target=hold_open, args=(self._connection,), daemon=True).start()
            return self._connection.transport

    def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0], port), daemon=True).start()

    def _serve(self, client: socket.socket, port: int) -> None:
        with client:
            try:
                channel = self._transport().open_channel(
                    "direct-tcpip", ("localhost", port), ("127.0.0.1", 0)
                )
            except UserError as error:
                self._report_error(f"worker {self._worker.index}: {error.message}")
                return
            except LINK_FAULTS as error:
                is_forbidden = getattr(error, "code", None) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
                why = "its sshd forbids forwarding" if is_forbidden else f"nothing answers on its port {port}"
                self._report_error(f"worker {self._worker.index}: {why}.")
                return
            with contextlib.suppress(OSError, EOFError), channel:
                splice(client, channel)
