"""The agent's end of `push`, `pull` and deploying. It handles one transfer at a time."""

from __future__ import annotations

import atexit
import json
import os
import time
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import tree
from ..files.mirror import Mirror, WrongContent, worker_mirror
from ..protocol import calls
from ..protocol.calls import FetchResult, ServeResult, TransferKey, implements
from ..protocol.errors import Refusal
from ..system import disk

if TYPE_CHECKING:
    from ..files.peers import Receiver, Sender

# A Python may lack `ssl`, and an old OpenSSL refuses TLS 1.3 with a ValueError.
_FAULTS = (ImportError, OSError, ValueError)
_SECONDS_FOR_A_CALL = 0.5  # Progress and Ctrl-C are handled only between calls.


def _is_bytecode(path: str, is_folder: bool) -> bool:
    return is_folder and os.path.basename(path) == "__pycache__"


class _Inbound:
    mirror: Mirror

    def plan(self, folder: str, name: str, keeps_changes: bool, payload: bytes) -> list[int]:
        self.close()
        self.mirror = worker_mirror(folder)
        return self.mirror.plan(name, json.loads(zlib.decompress(payload)), keeps_changes=keeps_changes)

    def receive(self, payload: bytes) -> None:
        self.mirror.receive(tree.unpack(payload))

    def finish(self) -> int:
        return self.mirror.finish()

    def kept(self) -> list[str]:
        return self.mirror.kept

    def close(self) -> None:
        if hasattr(self, "mirror"):
            self.mirror.close()


class _Outbound:
    def __init__(self) -> None:
        self._folder = ""
        self._entries: list[tree.Entry] = []
        self._stream = tree.Stream([])

    def offer(self, pattern: str) -> list[tree.Entry]:
        path = os.path.abspath(os.path.expanduser(pattern))
        folder, name = os.path.split(path)
        if not name:
            raise Refusal("/ is too much to pull.", "Name a folder in it.")
        if os.path.isdir(path):  # A link that the user names directly is followed.
            top = tree.Entry(name, tree.FOLDER, os.stat(path).st_mode & 0o777)
            below = list(tree.walk(path, os.listdir(path), None))
            entries = [top, *(entry._replace(path=f"{top.path}/{entry.path}") for entry in below)]
        elif os.path.isfile(path):
            entries = [tree.file_entry(name, os.stat(path))]
        else:
            import glob

            matches = glob.glob(os.path.join(glob.escape(folder), name))
            entries = list(tree.walk(folder, map(os.path.basename, matches), None))
        if not self._set_offer(folder, entries):
            raise Refusal(f"there is no {pattern}.", "A relative path starts at the worker's home.")
        return self._entries

    def offer_written(self, folder: str) -> list[tree.Entry]:
        mirror = worker_mirror(folder)
        if not os.path.isdir(mirror.folder):
            raise Refusal("it no longer has that run's folder.")
        entries = list(tree.walk(mirror.folder, os.listdir(mirror.folder), _is_bytecode))
        written = {entry.path for entry in entries if entry.kind != tree.FOLDER} - mirror.untouched()
        written |= {str(parent) for path in written for parent in Path(path).parents}
        return self._set_offer(mirror.folder, [entry for entry in entries if entry.path in written])

    def _set_offer(self, folder: str, entries: list[tree.Entry]) -> list[tree.Entry]:
        self._folder = folder
        self._entries = tree.with_digests(entries, self._locate, str(disk.root() / "digests.json"))
        return self._entries

    def select(self, indices: list[int]) -> None:
        chosen = (self._entries[index] for index in indices)
        self._stream = tree.Stream([(self._locate(entry.path), entry.size) for entry in chosen])

    def message(self, start: int) -> bytes:
        return self._stream.message(start)

    def _locate(self, path: str) -> str:
        return f"{self._folder}/{path}"


class _PeerConnections:
    """This worker's connections in a chain that forwards a transfer. `transfer/chain.py` sets the chain up.

    An error between workers is returned and not raised, since the control node can send the rest. Most
    transfers have no chain, so the network modules are imported lazily.
    """

    def __init__(self) -> None:
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None

    def serve(self, address: str | None, key: TransferKey) -> ServeResult:
        try:
            from ..files.peers import Sender
            from ..system.machine import ssh_endpoint

            self._sender = Sender(_inbound.mirror, address or ssh_endpoint()[0], key)
        except _FAULTS as error:
            return {"endpoint": None, "fault": f"the sender cannot listen: {_reason(error)}"}
        return {"endpoint": self._sender.endpoint, "fault": None}

    def fetch(self, endpoint: tuple[str, int], key: TransferKey) -> FetchResult:
        fault = self._connect(endpoint, key) or self._receive()
        if fault:
            self._close_receiver()
        return {"received": _inbound.mirror.received, "fault": fault}

    def leave(self) -> None:
        self._close_receiver()
        if self._sender:
            self._sender.close()
        self._sender = None

    def _connect(self, endpoint: tuple[str, int], key: TransferKey) -> str | None:
        try:
            from ..files.peers import Receiver

            self._receiver = self._receiver or Receiver(endpoint, key, _inbound.mirror.expected)
        except _FAULTS as error:
            return f"the receiver cannot connect: {_reason(error)}"
        return None

    def _receive(self) -> str | None:
        assert self._receiver
        mirror, deadline = _inbound.mirror, time.monotonic() + _SECONDS_FOR_A_CALL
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

    def _close_receiver(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = None


def _reason(error: Exception) -> str:
    import socket

    if isinstance(error, ImportError):
        return "its python3 has no ssl module"
    if isinstance(error, socket.timeout):
        return "no answer"
    return getattr(error, "strerror", None) or str(error)


_inbound, _outbound, _peers = _Inbound(), _Outbound(), _PeerConnections()
atexit.register(_inbound.close)

plan_mirror = implements(calls.plan_mirror)(_inbound.plan)
receive_chunk = implements(calls.receive_chunk)(_inbound.receive)
finish_mirror = implements(calls.finish_mirror)(_inbound.finish)
kept_by_mirror = implements(calls.kept_by_mirror)(_inbound.kept)
offer_files = implements(calls.offer_files)(_outbound.offer)
offer_written = implements(calls.offer_written)(_outbound.offer_written)
select_files = implements(calls.select_files)(_outbound.select)
send_chunk = implements(calls.send_chunk)(_outbound.message)
serve_peers = implements(calls.serve_peers)(_peers.serve)
fetch_from_peer = implements(calls.fetch_from_peer)(_peers.fetch)
leave_chain = implements(calls.leave_chain)(_peers.leave)
