"""Forward a tree's content from one worker to another over TLS, while it is still arriving.

Both ends hold the transfer's key, and trust only its certificate. The receiver sends a line of JSON with the
digests and sizes that it needs. The contents come back concatenated, in length-prefixed frames. An empty
frame is a heartbeat. The sender reads from its own disk, so a slow receiver does not slow it down.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
import ssl
import struct
import threading
from typing import Iterator

from ..protocol.calls import TransferKey
from . import tree
from .mirror import Mirror

_LENGTH = struct.Struct("!I")
_CONNECT_SECONDS = 3
_HEARTBEAT_SECONDS = 0.5
_SILENCE_SECONDS = 5
_LISTEN_SECONDS = 60  # The idle timeout. An agent may outlive a broken SSH connection by hours.


class Sender:
    def __init__(self, mirror: Mirror, host: str, key: TransferKey) -> None:
        self._mirror, self._tls = mirror, _tls_context(ssl.PROTOCOL_TLS_SERVER, key)
        family, address = internal_address(host)
        self._listener = socket.create_server((address, 0), family=family)
        self.endpoint: tuple[str, int] = self._listener.getsockname()[:2]
        self._links: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for connection in (self._listener, *self._links.copy()):
            with contextlib.suppress(OSError):
                # This wakes the thread that is blocked on it. `SSLSocket.shutdown` would turn TLS off first.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.settimeout(_LISTEN_SECONDS)
            while True:
                threading.Thread(target=self._answer, args=(self._listener.accept()[0],), daemon=True).start()

    def _answer(self, client: socket.socket) -> None:
        """Close the connection on any error. The receiver then falls back to the control node."""
        client.settimeout(_SILENCE_SECONDS)
        with contextlib.suppress(OSError, ValueError), client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(client, server_side=True) as link, link.makefile("rb") as request:
                self._links.add(link)
                needed = json.loads(request.readline())
                link.settimeout(None)  # The receiver reads only during its agent's calls.
                for frame in self._frames(needed):
                    link.sendall(_LENGTH.pack(len(frame)) + frame)

    def _frames(self, needed: list[tuple[str, int]]) -> Iterator[bytearray]:
        """Batch small files, since each frame wakes every later worker. Flush before waiting for content."""
        frame = bytearray()
        for digest, size in needed:
            offset = 0
            while offset < size:
                content = self._mirror.read(digest, offset, 0 if frame else _HEARTBEAT_SECONDS)
                frame += content
                offset += len(content)
                if not content or len(frame) >= tree.MESSAGE_BYTES:
                    yield frame
                    frame = bytearray()
        if frame:
            yield frame


class Receiver:
    def __init__(self, endpoint: tuple[str, int], key: TransferKey, needed: list[tuple[str, int]]) -> None:
        tls = _tls_context(ssl.PROTOCOL_TLS_CLIENT, key)
        with socket.create_connection((endpoint[0], endpoint[1]), _CONNECT_SECONDS) as plain:
            plain.settimeout(_SILENCE_SECONDS)
            with tls.wrap_socket(plain) as link:
                link.sendall(json.dumps(needed).encode() + b"\n")
                self._frames = link.makefile("rb")  # keeps the connection open

    def read(self) -> bytes:
        """Return the next frame, which is empty if the sender is itself waiting for content."""
        return self._exactly(_LENGTH.unpack(self._exactly(_LENGTH.size))[0])

    def close(self) -> None:
        self._frames.close()

    def _exactly(self, size: int) -> bytes:
        content = self._frames.read(size)
        if len(content) < size:
            raise ConnectionError("it hung up")
        return content


def internal_address(host: str) -> tuple[socket.AddressFamily, str]:
    """Resolve `host`, and refuse a public or a wildcard address."""
    family, *_, endpoint = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    address = ipaddress.ip_address(str(endpoint[0]).partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_global or address.is_unspecified:
        raise OSError("its address is not an internal one")
    return family, str(endpoint[0])


def _tls_context(side: int, key: TransferKey) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=key["certificate"])
    with _as_pipe(key["certificate"]) as certificate, _as_pipe(key["private_key"]) as private_key:
        context.load_cert_chain(certificate, private_key)
    return context


@contextlib.contextmanager
def _as_pipe(text: str) -> Iterator[str]:
    """Yield a path from which `text` can be read. `ssl` needs a path, and the key must stay off the disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
