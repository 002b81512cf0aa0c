"""The command that needs a new connection starts its proxy, and the keeper gets only the streams.

So a proxy has that command's terminal to ask on, its variables and its folder, and the keeper has none.
The two ends talk over a socket pair that lasts as long as the call.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Sequence

from podctl.pods.workers import Worker
from podctl.remote.ssh.proxies import start_proxy

# A request is a worker's index, with two descriptors. The reply is a pid, or an errno with a minus sign.
_NUMBER = struct.Struct("i")


def serve_proxies(line: socket.socket, workers: Sequence[Worker]) -> None:
    """The command's end."""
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
    """The keeper's end."""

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
