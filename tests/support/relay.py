"""A TCP relay in front of a server, whose connections a test can freeze or cut."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port, turn_away=0):
        """The first `turn_away` visitors get what a throttling sshd says."""
        self._target, self._turn_away = port, turn_away
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        self._links, self._frozen = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._links.append(self._listener)
        self.cut()

    def freeze(self):
        """The connections of now stay open and pass nothing. New ones work."""
        self._frozen.update(self._links)

    def cut(self):
        while self._links:
            with contextlib.suppress(OSError), self._links.pop() as link:
                link.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                visitor = self._listener.accept()[0]
                if self._turn_away:
                    self._turn_away -= 1
                    with visitor:
                        visitor.sendall(b"Exceeded MaxStartups\r\n")
                    continue
                server = socket.create_connection(("127.0.0.1", self._target))
                self._links += [visitor, server]
                for pair in ((visitor, server), (server, visitor)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._frozen:
                    target.sendall(data)
            target.shutdown(socket.SHUT_WR)
