"""Run one shell line on many workers. No agent is started: a Python on each would double the time.

Before the user's line, the login shell prints a random marker and its pid. The marker separates the command's
output from that of login scripts, and the pid names the process group to signal.

Sessions are opened and closed through paramiko, because Fabric's `create_session` cannot set a window size,
and its `close` skips a connection that is half open.
"""

import contextlib
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import fabric
import paramiko

from podctl.pods.workers import Worker
from podctl.remote.commands.results import STDERR, STDOUT, CommandExit, Listener, unknown_outcome
from podctl.remote.ssh.connection import SILENCE_SECONDS, SilenceDetector, connect
from podctl.remote.ssh.proxies import StartProxy, start_proxy
from podctl.remote.ssh.quoting import print_marker
from podctl.remote.ssh.sockets import LINK_FAULTS
from podctl.remote.ssh.ssh_agent import forward_ssh_agent
from trainer.spec.errors import UserError, WorkError

_CHUNK_BYTES = 32 << 10
_MAX_LOGIN_BYTES = 1 << 16
_SECONDS_TO_END = _SECONDS_TO_REUSE = 2
# This limits the data in flight from all workers together, and so the memory that a stalled reader costs.
_WINDOW_BYTES = 16 << 20
_MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES = 64 << 10, 2 << 20


class SharedInput:
    """Standard input for all workers, read on demand into a file, so that a slow one delays no other."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the command)
        self._reading = threading.Lock()
        self._size, self._has_ended = 0, False

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        while offset < self._size or self._grow_past(offset):
            chunk = os.pread(self._copy.fileno(), min(_CHUNK_BYTES, self._size - offset), offset)
            offset += len(chunk)
            yield chunk

    def _grow_past(self, offset: int) -> bool:
        # The lock's holder may block on input after the data that we need has arrived, so poll the lock.
        while offset == self._size and not self._has_ended:
            if self._reading.acquire(timeout=0.05):
                try:
                    if offset == self._size and not self._has_ended:
                        self._read()
                finally:
                    self._reading.release()
        return offset < self._size

    def _read(self) -> None:
        data = memoryview(os.read(self._descriptor, 8 * _CHUNK_BYTES))
        self._has_ended = not data
        while data:
            written = self._copy.write(data)
            self._size += written
            data = data[written:]


Connections = dict[Worker, fabric.Connection]


@dataclass(frozen=True)
class _SharedState:
    listener: Listener
    source: SharedInput | None
    window: int
    timeout: float | None
    pool: Connections | None
    start_proxy: StartProxy
    changed: threading.Event
    failures: list[Exception] = field(default_factory=list)  # local errors, such as a closed pipe


def run_on(
    workers: Sequence[Worker],
    line: str | Mapping[int, str],
    listener: Listener,
    source: SharedInput | None = None,
    timeout: float | None = None,
    *,
    pool: Connections | None = None,
    start_proxy: StartProxy = start_proxy,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> dict[int, CommandExit]:
    """Run the line on each worker, and return the results. On any exception, stop the commands first.

    Connections are taken from `pool` if it has them, and healthy ones are put there afterwards.
    """
    window = max(_MIN_WINDOW_BYTES, min(_WINDOW_BYTES // len(workers), _MAX_WINDOW_BYTES))
    changed = threading.Event()
    shared = _SharedState(listener, source, window, timeout, pool, start_proxy, changed)
    commands = [
        _Command(worker, line if isinstance(line, str) else line[worker.index], shared) for worker in workers
    ]
    is_over = threading.Event()
    try:
        _spawn(_detect_silence, commands, is_over)
        for command in commands:
            command.start()
        waiting = commands
        while waiting := [command for command in waiting if command.ending is None]:
            changed.wait(0.1)
            changed.clear()
            if shared.failures:
                raise shared.failures[0]
            if is_cancelled():
                raise KeyboardInterrupt
    except BaseException:
        for thread in [_spawn(command.interrupt) for command in commands]:
            thread.join()
        raise
    finally:
        is_over.set()
    return {command.worker.index: command.ending for command in commands if command.ending}


def _detect_silence(commands: Sequence["_Command"], is_over: threading.Event) -> None:
    while not is_over.wait(1):
        for command in commands:
            if detector := command.silence:
                detector.count_second()


def _spawn(action: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    return thread


class _Command:
    """The command on one worker. Once it has been sent, a fault is reported and never retried."""

    def __init__(self, worker: Worker, line: str, shared: _SharedState) -> None:
        self.worker, self._line, self._shared = worker, line, shared
        self._token = secrets.token_hex(8)
        self._connection: fabric.Connection | None = None
        self._channel: paramiko.Channel | None = None
        self._group: int | None = None
        self._state_lock = threading.Lock()
        self._has_group, self._stopped = threading.Event(), threading.Event()
        self._is_drained = False
        self._why_stopped: str | None = None
        self.silence: SilenceDetector | None = None  # set only while the command runs
        self.ending: CommandExit | None = None

    def start(self) -> None:
        self._thread = _spawn(self._run_and_report)

    def _run_and_report(self) -> None:
        with self._reporting_failure():
            try:
                ending = self._run()
                self._return_connection()
            except UserError as error:
                ending = CommandExit(None, error)
            finally:
                if self._connection:
                    self._connection.client.close()
            self._shared.listener.ended(self.worker.index, ending)
            self.ending = ending
        self._shared.changed.set()

    def interrupt(self) -> None:
        self._stop("it was interrupted")
        if self._channel:
            self._thread.join(_SECONDS_TO_END)  # Wait for its last output.

    def _open_session(self) -> paramiko.Channel:
        window = self._shared.window
        if pooled := (self._shared.pool or {}).pop(self.worker, None):
            self._connection = pooled
            # The connection may have died unnoticed. Nothing has been sent yet, so a new one is safe.
            with contextlib.suppress(*LINK_FAULTS):
                return pooled.transport.open_session(window_size=window, timeout=_SECONDS_TO_REUSE)
            pooled.client.close()
        self._connection = connect(self.worker, self._shared.start_proxy)
        try:
            return self._connection.transport.open_session(window_size=window)
        except LINK_FAULTS as error:
            raise WorkError(f"the server opened no session ({error}), so the command did not run.") from None

    def _return_connection(self) -> None:
        pool = self._shared.pool
        if pool is not None and pool.setdefault(self.worker, self._connection) is self._connection:
            self._connection = None

    def _run(self) -> CommandExit:
        channel = self._open_session()
        assert self._connection is not None
        with self._state_lock:
            if self._why_stopped:
                raise WorkError("the command was not started.")
            self._channel = channel
        self.silence = SilenceDetector(self._connection.transport)
        timeout, alarm = self._shared.timeout, None
        if timeout is not None:
            alarm = threading.Timer(timeout, self._stop, [f"it timed out after {timeout:g} s"])
            alarm.daemon = True
            alarm.start()
        self._send(channel)
        self._receive(channel)
        channel.status_event.wait()
        with self._state_lock:
            self._is_drained, self.silence = True, None
        if alarm:
            alarm.cancel()
        if self._why_stopped:
            self._stopped.wait()
            raise WorkError(f"{self._why_stopped}.")
        if channel.exit_status >= 0:
            return CommandExit(channel.exit_status)
        if self._connection.is_connected and channel.eof_received:
            raise WorkError("the command was killed by a signal.")
        raise unknown_outcome()

    def _send(self, channel: paramiko.Channel) -> None:
        script = f"{print_marker(self._token)}; cd\n{self._line}"
        with contextlib.suppress(*LINK_FAULTS):
            forward_ssh_agent(channel, self.worker)
            channel.exec_command(os.fsencode(script))
            if self._shared.source:
                _spawn(self._feed, channel, self._shared.source)
            else:
                channel.shutdown_write()

    def _feed(self, channel: paramiko.Channel, source: SharedInput) -> None:
        with self._reporting_failure():
            for chunk in source.chunks():
                try:
                    channel.sendall(chunk)
                except LINK_FAULTS:
                    return
            with contextlib.suppress(*LINK_FAULTS):
                channel.shutdown_write()

    def _receive(self, channel: paramiko.Channel) -> None:
        filters = {STDOUT: LoginFilter(self._token), STDERR: LoginFilter(self._token)}
        for stream, data in _read_both(channel, self._shared.window // 4):
            data = filters[stream].feed(data)
            # sshd gives each session's login shell a new process group, so its pid names the group.
            if (pid := filters[STDOUT].pid) is not None and not self._has_group.is_set():
                self._group = int(pid) if pid.isdigit() and int(pid) > 1 else None
                self._has_group.set()
            self._show(stream, data)
        self._has_group.set()
        for stream, login in filters.items():
            self._show(stream, login.withheld)

    def _show(self, stream: str, data: bytes) -> None:
        # After a failure, drop the output but keep reading, or the session could never close.
        if data and not self._shared.failures:
            with self._reporting_failure():
                self._shared.listener.output(self.worker.index, stream, data)

    def _stop(self, why: str) -> None:
        with self._state_lock:
            channel, was_stopping = self._channel, self._why_stopped is not None
            if self._is_drained or was_stopping:
                channel = None
            else:
                self._why_stopped = why
        if channel is None:
            if was_stopping:
                self._stopped.wait(SILENCE_SECONDS)
            return
        # Wait for the pid. A login script may still be running, and the user's line would follow it.
        if self._has_group.wait(SILENCE_SECONDS) and self._group:
            self._signal("TERM", channel)
            self._signal("KILL", channel)  # Send it even if the shell has exited, to end its children.
        if not _closes_soon(channel):
            self._why_stopped = f"{why}, and may still be running"
        self._stopped.set()
        channel.get_transport().close()

    def _signal(self, name: str, channel: paramiko.Channel) -> None:
        with contextlib.suppress(*LINK_FAULTS):
            killer = channel.get_transport().open_session(timeout=_SECONDS_TO_END)
            killer.exec_command(f"/bin/sh -c 'kill -s {name} -- -{self._group}'")
            killer.status_event.wait(SILENCE_SECONDS)
            _closes_soon(channel)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self._shared.failures.append(failure)
            self._shared.changed.set()


def _closes_soon(channel: paramiko.Channel) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_END
    while not channel.closed and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(channel.closed and channel.get_transport().is_active())


def _read_both(channel: paramiko.Channel, size: int) -> Iterator[tuple[str, bytes]]:
    """Yield a stream's name and up to `size` bytes of it as data arrives, until both streams have ended."""
    arrived = threading.Event()
    streams = (
        (STDOUT, channel.in_buffer, channel.recv),
        (STDERR, channel.in_stderr_buffer, channel.recv_stderr),
    )
    for _, buffer, _ in streams:
        buffer.set_event(arrived)
    while True:
        arrived.clear()
        has_ended = channel.eof_received or channel.closed  # Read this first: data may precede the end.
        ready = [(name, receive) for name, buffer, receive in streams if buffer.read_ready()]
        for name, receive in ready:
            with contextlib.suppress(*LINK_FAULTS):  # `receive` also sends a window update, which can fail.
                yield name, receive(size)
        if not ready:
            if has_ended:
                return
            arrived.wait()


class LoginFilter:
    """A filter that drops the output of login scripts, up to the end of the line from `print_marker`."""

    def __init__(self, token: str) -> None:
        self._marker = f"podctl-{token}:".encode()
        self.pid: bytes | None = None  # the rest of the marker's line, once it has arrived
        self.withheld = b""  # If no marker arrives, the command never started, and this text says why.

    def feed(self, data: bytes) -> bytes:
        if self.pid is not None:
            return data
        self.withheld = self.withheld[-_MAX_LOGIN_BYTES:] + data
        pid, is_whole, rest = self.withheld.partition(self._marker)[2].partition(b"\n")
        if is_whole:
            self.pid, self.withheld = pid, b""
        return rest
