"""A slow uplink: a relay in front of SSH servers, with one budget for all that goes to them."""

import contextlib
import math
import socket
import threading
import time

from tests.support.openssh import free_port

_CHUNK_BYTES = 1 << 16
_SHORT_CALL_BYTES = 4096
_BURST_SECONDS = 0.01  # of unused budget, which makes up for a sleep that was too long


class Uplink:
    """Listens at each server's own address, on `port`. What the servers send back is not held up."""

    def __init__(self, servers, bytes_per_second=math.inf):
        self.port, self.bytes_per_second = free_port(), bytes_per_second
        self.bytes_sent = 0
        self.is_held = False  # Large pieces then wait. Short calls still pass.
        self._lock, self._free_at = threading.Lock(), 0
        self._sockets = [socket.create_server((server.addresses[0], self.port)) for server in servers]
        for listener, server in zip(self._sockets.copy(), servers, strict=True):
            threading.Thread(target=self._accept, args=(listener, server), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()
        for each in self._sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def release(self):
        """To full speed."""
        self.is_held, self.bytes_per_second = False, math.inf

    def _accept(self, listener, server):
        with contextlib.suppress(OSError):
            while True:
                visitor = listener.accept()[0]
                target = socket.create_connection((server.addresses[0], server.port))
                self._sockets += [visitor, target]
                for each in (visitor, target):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for way in ((visitor, target, self._wait_for_turn), (target, visitor, lambda _: None)):
                    threading.Thread(target=_copy, args=way, daemon=True).start()

    def _wait_for_turn(self, size):
        while self.is_held and size > _SHORT_CALL_BYTES:
            time.sleep(0.01)
        with self._lock:
            self.bytes_sent += size
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + size / self.bytes_per_second
            delay = self._free_at - now
        if delay > 0:
            time.sleep(delay)


def _copy(source, target, before_sending):
    with contextlib.suppress(OSError):
        try:
            while data := source.recv(_CHUNK_BYTES):
                before_sending(len(data))
                target.sendall(data)
        finally:
            target.shutdown(socket.SHUT_WR)
