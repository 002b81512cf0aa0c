"""Send a large transfer up the link once, and have the workers pass it on: a pipelined chain.

Workers join in the order in which they are ready, and each fetches what it lacks from the previous one, which
has or is receiving every file of the tree. If that fails, the worker gets the rest directly from this
machine, and still serves the next. So a fault costs one extra copy, and not one for each later worker.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator

from podctl.notices import notify
from podctl.remote.agents.agent import Agent
from podctl.remote.ranges import name_workers
from podctl.remote.worker.protocol import calls
from trainer.spec.errors import UserError

Meter = Callable[[int, int], None]  # takes the bytes done and the total

# Below these sizes, setting up TLS takes longer than sending the copies.
_SMALLEST_FOR_ONE_WORKER = 256 << 10
_DIRECT_BYTES_FOR_ALL = 4 << 20

_SECONDS_TO_GATHER_FAULTS = 0.3  # A firewall fails all workers at once, and one warning is enough.
_GONE: calls.ServeResult = {"endpoint": None, "fault": None}


class Chain:
    """The workers that are receiving one tree. Each worker's thread joins the chain."""

    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards the members' state too
        self._members: list[Member] = []
        self._bytes_asked = 0
        self._unreported_faults: dict[str, list[tuple[int, int]]] = {}
        self._key = functools.cache(_new_key)

    @contextlib.contextmanager
    def join(self, agent: Agent, size: int) -> Iterator["Member"]:
        """Add a worker that lacks `size` bytes. On exit, wait for the workers that fetch from it."""
        earlier = []
        with self.changed:
            if is_large := size >= _SMALLEST_FOR_ONE_WORKER:
                self._bytes_asked += size
                earlier = self._members.copy() if self._bytes_asked > _DIRECT_BYTES_FOR_ALL else []
            member = Member(self, agent, size, earlier)
            if is_large:
                self._members.append(member)
        try:
            yield member
            member.wait_for_followers()
        finally:
            member.leave()

    def key(self) -> calls.TransferKey:
        with self.changed:
            return self._key()

    def warn(self, fault: str, receiver: int, sender: int) -> None:
        with self.changed:
            self._unreported_faults.setdefault(fault, []).append((receiver, sender))
        time.sleep(_SECONDS_TO_GATHER_FAULTS)
        with self.changed:
            if pairs := self._unreported_faults.pop(fault, None):
                receivers, senders = (name_workers(set(side)) for side in zip(*pairs, strict=True))
                notify(
                    f"warning: sending directly to {receivers}, which is slower, "
                    f"because passing the files on from {senders} failed ({fault})."
                )


class Member:
    """One worker's place in the chain. Only its own thread calls its agent."""

    def __init__(self, chain: Chain, agent: Agent, size: int, earlier: list["Member"]) -> None:
        self._chain, self._agent, self._size, self._earlier = chain, agent, size, earlier
        self._index = agent.worker.index
        self._serving: calls.ServeResult | None = None
        self._followers = 0
        self._has_left = False

    def fetch(self, meter: Meter) -> int:
        """Fetch as much as possible from an earlier worker, and return the number of bytes received."""
        refusal = None
        for source in reversed(self._earlier):
            if source._has_left:
                continue
            self._serve()  # Serve first, so that the next worker need not wait for a call to end.
            with source._followed() as serving:
                if serving and serving["endpoint"]:
                    return self._fetch_from(source, serving["endpoint"], meter)
            if serving and serving["fault"]:
                refusal = refusal or (serving["fault"], self._index, source._index)
        if refusal:
            self._chain.warn(*refusal)
        return 0

    def serve_if_followed(self) -> None:
        """Call this between messages. A worker opens a port only once another needs to fetch from it."""
        if self._followers:
            self._serve()

    def wait_for_followers(self) -> None:
        with self._chain.changed:
            self._has_left = True
        self.serve_if_followed()
        with self._chain.changed:
            self._chain.changed.wait_for(lambda: not self._followers)

    def leave(self) -> None:
        with self._chain.changed:
            had_links, self._has_left = self._serving is not None, True
            self._serving = _GONE
            self._chain.changed.notify_all()
        if had_links:
            with contextlib.suppress(UserError):  # A lost agent has closed its port anyway.
                self._agent.call(calls.leave_chain)

    def _serve(self) -> None:
        if self._serving is None:
            address = self._agent.worker.internal_address
            serving = self._agent.call(calls.serve_peers, address=address, key=self._chain.key())
            with self._chain.changed:
                self._serving = serving
                self._chain.changed.notify_all()

    @contextlib.contextmanager
    def _followed(self) -> Iterator[calls.ServeResult | None]:
        """A follower's thread calls this to keep this worker serving, unless it has left or fails."""
        with self._chain.changed:
            self._followers += 1
            is_there = not self._has_left
            serving = self._chain.changed.wait_for(lambda: self._serving) if is_there else None
        try:
            yield serving
        finally:
            with self._chain.changed:
                self._followers -= 1
                self._chain.changed.notify_all()

    def _fetch_from(self, source: "Member", endpoint: tuple[str, int], meter: Meter) -> int:
        received, fault = 0, None
        while received < self._size and not fault:
            meter(received, self._size)
            fetched = self._agent.call(calls.fetch_from_peer, endpoint=endpoint, key=self._chain.key())
            received, fault = fetched["received"], fetched["fault"]
            # An agent that is cut off from this machine does not notice, and keeps sending heartbeats.
            if source._serving is _GONE and received < self._size:
                fault = fault or "the sender's own transfer failed"
        if fault:
            self._chain.warn(fault, self._index, source._index)
        return received


def _new_key() -> calls.TransferKey:
    """Make a self-signed certificate for one command. Any date is valid, as a worker's clock may be wrong.

    The workers share a certificate because Python 3.8's `ssl` has no pre-shared keys.
    """
    from datetime import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "podctl")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {"certificate": certificate.public_bytes(pem).decode(), "private_key": private_key.decode()}
