"""Start a worker's proxy command, as ssh would, and before it the connection to a jump host.

The keeper starts no proxy. The command that needs a new connection does, and the keeper gets only the
streams, so a proxy has that command's terminal to ask on, its variables and its folder. The two talk over a
socket pair that lasts as long as the call.
"""

import contextlib
import os
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from podctl.home import exclusively
from podctl.pods.workers import Gateway, Worker

StartProxy = Callable[[Worker, int, int], int]

_SECONDS_FOR_A_GATEWAY, _SECONDS_BETWEEN_GATEWAYS = 16, 3

_gateway_tried: dict[Gateway, float] = {}
# A request is a worker's index, with two descriptors. The reply is a pid, or an errno with a minus sign.
_NUMBER = struct.Struct("i")


def start_proxy(worker: Worker, stream: int, errors: int) -> int:
    """Takes descriptors for its standard input and output, and for its standard error. Returns its pid."""
    if worker.gateway:
        open_gateway(worker.gateway)
    process = subprocess.Popen(
        # After Ctrl-C the link is needed to end the commands, and a kept one outlives this terminal.
        ["/bin/sh", "-c", f"trap '' INT HUP TSTP; exec {worker.proxy_command}"],
        stdin=stream,
        stdout=stream,
        stderr=errors,
        # Only a command that may ask a question needs the terminal, and with it the terminal's signals.
        start_new_session=worker.gateway is not None,
    )
    threading.Thread(target=process.wait, daemon=True).start()
    return process.pid


def open_gateway(gateway: Gateway) -> None:
    """If this fails, each proxy command connects by itself, and brings back the reason."""
    lock = gateway.socket.with_suffix(".lock")  # It holds the settings with which the gateway was opened.
    with exclusively(lock), socket.socket(socket.AF_UNIX) as probe:
        if time.monotonic() < _gateway_tried.get(gateway, 0):
            return
        if lock.read_text() == gateway.settings and not probe.connect_ex(str(gateway.socket)):
            return
        retire_gateway(gateway)
        _run_quietly(gateway.command)
        _gateway_tried[gateway] = time.monotonic() + _SECONDS_BETWEEN_GATEWAYS
        with contextlib.suppress(OSError):  # On a full disk, the next command opens its own.
            lock.write_text(gateway.settings)


def retire_gateway(gateway: Gateway) -> None:
    """It takes no new users, and ends after those that it has."""
    if gateway.socket.exists():
        _run_quietly(["ssh", "-F", "/dev/null", "-S", str(gateway.socket), "-O", "stop", "gateway"])
        gateway.socket.unlink(missing_ok=True)  # of one that was killed


def _run_quietly(command: Sequence[str]) -> None:
    quiet = subprocess.DEVNULL
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_SECONDS_FOR_A_GATEWAY)


def serve_proxies(line: socket.socket, workers: Sequence[Worker]) -> None:
    """Start the proxy commands that the keeper asks for on `line`."""
    by_index = {worker.index: worker for worker in workers}
    with line, contextlib.suppress(OSError):
        while (request := socket.recv_fds(line, _NUMBER.size, 2))[0]:
            worker, descriptors = by_index[_NUMBER.unpack(request[0])[0]], request[1]
            try:
                reply = start_proxy(worker, *descriptors)
            except OSError as error:
                reply = -(error.errno or 0)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            line.sendall(_NUMBER.pack(reply))


class CallerProxies:
    """The keeper uses this to have its caller start a proxy command."""

    def __init__(self, line: socket.socket) -> None:
        self._line, self._turn = line, threading.Lock()

    def start(self, worker: Worker, stream: int, errors: int) -> int:
        with self._turn:
            socket.send_fds(self._line, [_NUMBER.pack(worker.index)], [stream, errors])
            reply = self._line.recv(_NUMBER.size)
        if not reply:
            raise ConnectionAbortedError("its proxy command was not started")
        if (number := _NUMBER.unpack(reply)[0]) <= 0:
            raise OSError(-number, os.strerror(-number))
        return number
