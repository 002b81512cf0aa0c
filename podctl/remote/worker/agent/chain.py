"""The agent's end of a chain of workers that pass a transfer on. The other is `transfer/chain.py`.

What goes wrong between workers is returned as a fault and not raised, since the transfer can still go on.
"""

from __future__ import annotations

import socket
import time
from typing import TYPE_CHECKING

from ..files.mirror import WrongContent
from ..protocol import calls
from ..protocol.calls import Fetched, Serving, TransferKey, implements
from ..system.machine import ssh_endpoint
from .transfers import inbound

if TYPE_CHECKING:
    from ..files.peers import Receiver, Sender

# A Python may lack `ssl`, and an old OpenSSL refuses TLS 1.3 with a ValueError.
_FAULTS = (ImportError, OSError, ValueError)
_SECONDS_FOR_A_CALL = 0.5  # Progress and Ctrl-C wait for its end.


class _Links:
    def __init__(self) -> None:
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None

    def serve(self, address: str | None, key: TransferKey) -> Serving:
        try:
            from ..files.peers import Sender

            self._sender = Sender(inbound.mirror, address or ssh_endpoint()[0], key)
        except _FAULTS as error:
            return {"endpoint": None, "fault": f"the sender cannot listen: {_reason(error)}"}
        return {"endpoint": self._sender.endpoint, "fault": None}

    def fetch(self, endpoint: tuple[str, int], key: TransferKey) -> Fetched:
        fault = self._connect(endpoint, key) or self._receive()
        if fault:
            self._hang_up()
        return {"received": inbound.mirror.received, "fault": fault}

    def leave(self) -> None:
        self._hang_up()
        if self._sender:
            self._sender.close()
        self._sender = None

    def _connect(self, endpoint: tuple[str, int], key: TransferKey) -> str | None:
        try:
            from ..files.peers import Receiver

            self._receiver = self._receiver or Receiver(endpoint, key, inbound.mirror.expected)
        except _FAULTS as error:
            return f"the receiver cannot connect: {_reason(error)}"
        return None

    def _receive(self) -> str | None:
        assert self._receiver
        mirror, deadline = inbound.mirror, time.monotonic() + _SECONDS_FOR_A_CALL
        while mirror.received < mirror.bytes_needed and time.monotonic() < deadline:
            try:
                content = self._receiver.read()
            except OSError as error:
                return f"the connection was lost: {_reason(error)}"
            try:
                mirror.receive(content)
            except WrongContent:
                return "a file came with other content than was listed"
        return None

    def _hang_up(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = None


def _reason(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "its python3 has no ssl module"
    if isinstance(error, socket.timeout):
        return "no answer"
    return getattr(error, "strerror", None) or str(error)


_links = _Links()

serve_peers = implements(calls.serve_peers)(_links.serve)
fetch_from_peer = implements(calls.fetch_from_peer)(_links.fetch)
leave_chain = implements(calls.leave_chain)(_links.leave)
