"""Start a worker's proxy command as ssh would, after opening any shared connection to a jump host.

The keeper never starts a proxy. The command that needs a new connection does, and passes the streams to the
keeper. The proxy therefore has that command's terminal, variables and working folder. The command and the
keeper talk over a socket pair that lasts as long as the call.
"""

import contextlib
import os
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from podctl.home import file_lock
from podctl.pods.workers import Gateway, Worker

StartProxy = Callable[[Worker, int, int], int]

_SECONDS_FOR_A_GATEWAY, _SECONDS_BETWEEN_GATEWAYS = 16, 3

_next_gateway_try: dict[Gateway, float] = {}
# A request is a worker's index, with two descriptors. The reply is a pid, or an errno with a minus sign.
_NUMBER = struct.Struct("i")


def start_proxy(worker: Worker, stream: int, errors: int) -> int:
    """Start the proxy with `stream` as its input and output and `errors` as its stderr. Return its pid."""
    if worker.gateway:
        open_gateway(worker.gateway)
    process = subprocess.Popen(
        # Ignore signals. After Ctrl-C the proxy is needed to stop commands, and a pool may keep it longer.
        ["/bin/sh", "-c", f"trap '' INT HUP TSTP; exec {worker.proxy_command}"],
        stdin=stream,
        stdout=stream,
        stderr=errors,
        # Only a proxy that may prompt needs the terminal, which also sends it the terminal's signals.
        start_new_session=worker.gateway is not None,
    )
    threading.Thread(target=process.wait, daemon=True).start()
    return process.pid


def open_gateway(gateway: Gateway) -> None:
    """Open the gateway unless it is open. If that fails, each proxy connects itself and reports the error."""
    lock = gateway.socket.with_suffix(".lock")  # It holds the settings with which the gateway was opened.
    with file_lock(lock), socket.socket(socket.AF_UNIX) as probe:
        if time.monotonic() < _next_gateway_try.get(gateway, 0):
            return
        if lock.read_text() == gateway.settings and not probe.connect_ex(str(gateway.socket)):
            return
        retire_gateway(gateway)
        _run_quietly(gateway.command)
        _next_gateway_try[gateway] = time.monotonic() + _SECONDS_BETWEEN_GATEWAYS
        with contextlib.suppress(OSError):  # On a full disk, the next command opens its own.
            lock.write_text(gateway.settings)


def retire_gateway(gateway: Gateway) -> None:
    """Make the gateway refuse new connections, and exit when its current ones end."""
    if gateway.socket.exists():
        _run_quietly(["ssh", "-F", "/dev/null", "-S", str(gateway.socket), "-O", "stop", "gateway"])
        gateway.socket.unlink(missing_ok=True)  # A killed gateway leaves its socket behind.


def _run_quietly(command: Sequence[str]) -> None:
    quiet = subprocess.DEVNULL
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_SECONDS_FOR_A_GATEWAY)


def serve_proxies(keeper: socket.socket, workers: Sequence[Worker]) -> None:
    by_index = {worker.index: worker for worker in workers}
    with keeper, contextlib.suppress(OSError):
        while (request := socket.recv_fds(keeper, _NUMBER.size, 2))[0]:
            worker, descriptors = by_index[_NUMBER.unpack(request[0])[0]], request[1]
            try:
                reply = start_proxy(worker, *descriptors)
            except OSError as error:
                reply = -(error.errno or 0)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            keeper.sendall(_NUMBER.pack(reply))


class CallerProxies:
    """The keeper uses this to have its caller start a proxy command."""

    def __init__(self, caller: socket.socket) -> None:
        self._caller, self._lock = caller, threading.Lock()

    def start(self, worker: Worker, stream: int, errors: int) -> int:
        with self._lock:
            socket.send_fds(self._caller, [_NUMBER.pack(worker.index)], [stream, errors])
            reply = self._caller.recv(_NUMBER.size)
        if not reply:
            raise ConnectionAbortedError("its proxy command was not started")
        if (number := _NUMBER.unpack(reply)[0]) <= 0:
            raise OSError(-number, os.strerror(-number))
        return number
