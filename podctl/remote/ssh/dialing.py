"""Open TCP connections, if need be before the SSH library has been imported."""

import queue
import socket
import threading
import time
from collections.abc import Iterable

CONNECT_SECONDS = 8

Address = tuple[str, int]

_ahead: dict[Address, tuple[float, "queue.SimpleQueue[socket.socket | Exception]"]] = {}


def dial_ahead(addresses: Iterable[Address]) -> None:
    """Returns at once. The next `dial` of each address gets the outcome, unless that is stale by then."""

    def attempt(address: Address, outcome: "queue.SimpleQueue[socket.socket | Exception]") -> None:
        try:
            outcome.put(_connect(address))
        except Exception as error:
            outcome.put(error)

    for address in dict.fromkeys(addresses):
        _ahead[address] = time.time(), (outcome := queue.SimpleQueue())
        threading.Thread(target=attempt, args=(address, outcome), daemon=True).start()


def dial(address: Address) -> socket.socket:
    began, outcome = _ahead.pop(address, (0, None))
    if outcome is None or time.time() - began > CONNECT_SECONDS:
        return _connect(address)
    if isinstance(result := outcome.get(), Exception):
        raise result
    return result


def _connect(address: Address) -> socket.socket:
    sock = socket.create_connection(address, CONNECT_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
