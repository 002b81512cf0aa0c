"""The messages between a runner and the coordinator, and their connection: JSON Lines, with heartbeats."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Generic, Literal, TypedDict, TypeVar, Union, cast

from ..protocol.state import RunnerRestart
from ..protocol.verdict import Outcome, Verdict
from ..system.clock import Clock

_PING_SECONDS = 0.7  # longer than a runner's beat interval, so that beats replace its pings
_MAX_BYTES_A_LINE = 1 << 16


class Progress(TypedDict):
    done_step: int
    saved_step: int
    has_stepped: bool  # since the last restart


class Liveness(TypedDict):
    """What a runner observes of its process. The coordinator detects hangs from this."""

    activity: str | None
    is_waiting: bool  # for the other workers
    step: int
    step_seconds: float | None
    mark: list[float | None]  # changes with any progress
    has_reported: bool  # whether it has written any event since it started
    quiet_seconds: float  # since its last event
    silent_seconds: float  # since its last heartbeat
    stopped_seconds: float  # how long a signal has kept it stopped
    retry_seconds: float  # the backoff that its input has announced


# Messages from a runner. `round` counts the restarts, so that a message from before one can be dropped.


class Hello(TypedDict):
    kind: Literal["hello"]
    worker: int
    token: str
    attempt: int


class Ready(TypedDict):
    """The runner's earlier process is gone or, for a queued run, the runner has reserved its worker."""

    kind: Literal["ready"]
    round: int


class Beat(Progress, Liveness):
    kind: Literal["beat"]
    round: int


class ProcessEnded(Progress):
    kind: Literal["ended"]
    round: int
    outcome: Outcome
    had_notice: bool  # of a preemption, maintenance or shutdown


class OutputsCopied(TypedDict):
    """The runner has copied its worker's outputs to storage after the verdict, or says why it could not."""

    kind: Literal["copied"]
    problem: str | None


class Stop(TypedDict):
    kind: Literal["stop"]
    seconds: float  # how long the program has to save


class ConnectionLost(TypedDict):
    """This is never sent. The coordinator's end creates it when a link breaks."""

    kind: Literal["lost"]
    reason: str


FromRunner = Union[Hello, Ready, Beat, ProcessEnded, OutputsCopied, Stop, ConnectionLost]

# Messages from the coordinator


class Start(TypedDict):
    kind: Literal["start"]
    program_port: int  # free on worker 0, for jax.distributed


class QueueProgress(TypedDict):
    """A queued run is told first that all runners have joined, and then that worker 0 has its turn."""

    kind: Literal["joined", "turn"]


class Signal(TypedDict):
    kind: Literal["terminate", "kill"]


class Suspect(TypedDict):
    kind: Literal["suspect"]
    culprit: Outcome | None


class Hang(TypedDict):
    kind: Literal["hang"]
    cause: str


class Precautions(TypedDict):
    is_without_flags: bool  # The XLA flags that podctl chose are left out.
    compiles_anew: bool  # The trainer replaces its programs in the compile cache.


class PrepareRestart(TypedDict):
    kind: Literal["restart"]
    round: int
    restart: RunnerRestart
    precautions: Precautions


class Finish(TypedDict):
    kind: Literal["verdict"]
    verdict: Verdict
    is_last: bool  # The pod is deleted once every worker has copied its outputs.


FromCoordinator = Union[QueueProgress, Start, Signal, Suspect, Hang, PrepareRestart, Finish]


Sent = TypeVar("Sent", FromRunner, FromCoordinator)
Received = TypeVar("Received", FromRunner, FromCoordinator)


class LinkLost(Exception):
    pass


class Link(Generic[Sent, Received]):
    """A connection with no timeout, since TCP delivers everything once an outage is over."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._received = self._unsent = b""
        self._clock = Clock()
        self._last_heard = self._last_sent = self._clock.now()

    @property
    def silent_seconds(self) -> float:
        return self._clock.now() - self._last_heard

    def send(self, message: Sent) -> None:
        self._write(message)

    def receive(self) -> list[Received]:
        """Return the messages that have arrived, without waiting. Call this at least twice a second."""
        now = self._clock.now()
        if self._unsent:
            self._flush()
        elif now - self._last_sent > _PING_SECONDS:
            self._write({"kind": "ping"})
        try:
            data = self.socket.recv(_MAX_BYTES_A_LINE)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise LinkLost("was killed, or its machine or network went down")
        self._last_heard = now
        *lines, self._received = (self._received + data).split(b"\n")
        try:
            messages = [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError, RecursionError):
            raise LinkLost("sent a message that is not valid") from None
        if len(self._received) > _MAX_BYTES_A_LINE:
            raise LinkLost("sent a message that is too long")
        return [cast(Received, message) for message in messages if message.get("kind") != "ping"]

    def _write(self, message: object) -> None:
        self._last_sent = self._clock.now()
        self._unsent += json.dumps(message).encode() + b"\n"
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a broken link, at this end or the other.
            self._unsent = self._unsent[self.socket.send(self._unsent) :]
