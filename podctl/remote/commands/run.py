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
from podctl.remote.commands.endings import STDERR, STDOUT, Ending, Listener, unknown_outcome
from podctl.remote.ssh.connection import SILENCE_SECONDS, SilenceWatch, connect
from podctl.remote.ssh.proxies import StartProxy, start_proxy
from podctl.remote.ssh.quoting import print_marker
from podctl.remote.ssh.sockets import LINK_FAULTS
from podctl.remote.ssh.ssh_agent import forward_agent
from trainer.spec.errors import UserError, WorkError

_CHUNK_BYTES = 32 << 10


class SharedInput:
    """Kept on disk, so that a slow worker costs no memory and holds up no other. Read only on demand."""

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
        # Whoever holds the lock may be waiting for the user, after others have already read on.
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


_SECONDS_TO_END = _SECONDS_FOR_A_KEPT_LINK = 2
# What all workers together may have in flight, and so the most that a stalled reader costs in memory.
_WINDOW_BYTES = 16 << 20
_WINDOW_RANGE = (64 << 10, 2 << 20)


Connections = dict[Worker, fabric.Connection]
_MAX_LOGIN_BYTES = 1 << 16


@dataclass(frozen=True)
class _Shared:
    """What all workers' commands share."""

    listener: Listener
    source: SharedInput | None
    window: int
    timeout: float | None
    kept: Connections | None
    start_proxy: StartProxy
    changed: threading.Event
    failures: list[Exception] = field(default_factory=list)  # on this machine, such as a closed pipe


def run_on(
    workers: Sequence[Worker],
    line: str | Mapping[int, str],
    listener: Listener,
    source: SharedInput | None = None,
    timeout: float | None = None,
    *,
    kept: Connections | None = None,
    start_proxy: StartProxy = start_proxy,
    is_cancelled: Callable[[], bool] = bool,
) -> dict[int, Ending]:
    """Whatever interrupts this, the commands are ended before it is raised.

    Connections are taken from `kept`, and sound ones are left there.
    """
    window = max(_WINDOW_RANGE[0], min(_WINDOW_BYTES // len(workers), _WINDOW_RANGE[1]))
    shared = _Shared(listener, source, window, timeout, kept, start_proxy, changed := threading.Event())
    commands = [
        _Command(each, line if isinstance(line, str) else line[each.index], shared) for each in workers
    ]
    is_over = threading.Event()
    try:
        _spawn(_watch_links, commands, is_over)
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


def _watch_links(commands: Sequence["_Command"], is_over: threading.Event) -> None:
    while not is_over.wait(1):
        for command in commands:
            if watch := command.silence:
                watch.count_second()


def _spawn(action: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    return thread


class _Command:
    """On one worker. It is sent once: after that, a fault is reported and never retried."""

    def __init__(self, worker: Worker, line: str, shared: _Shared) -> None:
        self.worker, self._line, self._shared = worker, line, shared
        self._token = secrets.token_hex(8)
        self._connection: fabric.Connection | None = None
        self._channel: paramiko.Channel | None = None
        self._group: int | None = None
        self._deciding = threading.Lock()
        self._has_group, self._stopped = threading.Event(), threading.Event()
        self._is_drained = False
        self._why_stopped: str | None = None
        self.silence: SilenceWatch | None = None  # while it runs
        self.ending: Ending | None = None

    def start(self) -> None:
        self._thread = _spawn(self._run_and_report)

    def _run_and_report(self) -> None:
        with self._reporting_failure():
            try:
                ending = self._run()
                self._leave_connection()
            except UserError as error:
                ending = Ending(None, error)
            finally:
                if self._connection:
                    self._connection.client.close()
            self._shared.listener.ended(self.worker.index, ending)
            self.ending = ending
        self._shared.changed.set()

    def interrupt(self) -> None:
        self._stop("it was interrupted")
        if self._channel:
            self._thread.join(_SECONDS_TO_END)  # for its last output

    def _open_session(self) -> paramiko.Channel:
        window = self._shared.window
        if old := (self._shared.kept or {}).pop(self.worker, None):
            self._connection = old
            # It may have died unnoticed, and nothing has been sent yet.
            with contextlib.suppress(*LINK_FAULTS):
                return old.transport.open_session(window_size=window, timeout=_SECONDS_FOR_A_KEPT_LINK)
            old.client.close()
        self._connection = connect(self.worker, self._shared.start_proxy)
        try:
            return self._connection.transport.open_session(window_size=window)
        except LINK_FAULTS as error:
            raise WorkError(f"the server opened no session ({error}), so the command did not run.") from None

    def _leave_connection(self) -> None:
        kept, own = self._shared.kept, self._connection
        if kept is not None and kept.setdefault(self.worker, own) is own:
            self._connection = None

    def _run(self) -> Ending:
        channel = self._open_session()
        assert self._connection is not None
        with self._deciding:
            if self._why_stopped:
                raise WorkError("the command was not started.")
            self._channel = channel
        self.silence, timeout, alarm = SilenceWatch(self._connection.transport), self._shared.timeout, None
        if timeout is not None:
            alarm = threading.Timer(timeout, self._stop, [f"it timed out after {timeout:g} s"])
            alarm.daemon = True
            alarm.start()
        self._send(channel)
        self._receive(channel)
        channel.status_event.wait()
        with self._deciding:
            self._is_drained, self.silence = True, None
        if alarm:
            alarm.cancel()
        if self._why_stopped:
            self._stopped.wait()
            raise WorkError(f"{self._why_stopped}.")
        if channel.exit_status >= 0:
            return Ending(channel.exit_status)
        if self._connection.is_connected and channel.eof_received:
            raise WorkError("the command was killed by a signal.")
        raise unknown_outcome()

    def _send(self, channel: paramiko.Channel) -> None:
        script = f"{print_marker(self._token)}; cd\n{self._line}"
        with contextlib.suppress(*LINK_FAULTS):
            forward_agent(channel, self.worker)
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
            # sshd makes the login shell's process group anew for each session.
            if (pid := filters[STDOUT].pid) is not None and not self._has_group.is_set():
                self._group = int(pid) if pid.isdigit() and int(pid) > 1 else None
                self._has_group.set()
            self._show(stream, data)
        self._has_group.set()
        for stream, login in filters.items():
            self._show(stream, login.withheld)

    def _show(self, stream: str, data: bytes) -> None:
        # After a failure reading goes on regardless, or the session could never close.
        if data and not self._shared.failures:
            with self._reporting_failure():
                self._shared.listener.output(self.worker.index, stream, data)

    def _stop(self, why: str) -> None:
        with self._deciding:
            channel, was_stopping = self._channel, self._why_stopped is not None
            if self._is_drained or was_stopping:
                channel = None
            else:
                self._why_stopped = why
        if channel is None:
            if was_stopping:
                self._stopped.wait(SILENCE_SECONDS)
            return
        # A login script may still be running, and the line with it.
        if self._has_group.wait(SILENCE_SECONDS) and self._group:
            self._signal("TERM", channel)
            self._signal("KILL", channel)  # even if the shell has gone, for what it left behind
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
    """Each stream's name and at most `size` bytes, as they come, until both have ended."""
    arrived = threading.Event()
    streams = (
        (STDOUT, channel.in_buffer, channel.recv),
        (STDERR, channel.in_stderr_buffer, channel.recv_stderr),
    )
    for _, buffer, _ in streams:
        buffer.set_event(arrived)
    while True:
        arrived.clear()
        has_ended = channel.eof_received or channel.closed  # first, since data may come just before the end
        ready = [(name, receive) for name, buffer, receive in streams if buffer.read_ready()]
        for name, receive in ready:
            with contextlib.suppress(*LINK_FAULTS):  # from widening the window
                yield name, receive(size)
        if not ready:
            if has_ended:
                return
            arrived.wait()


class LoginFilter:
    """Passes on what follows the line that `quoting.print_marker` prints."""

    def __init__(self, token: str) -> None:
        self._marker = f"podctl-{token}:".encode()
        self.pid: bytes | None = None  # the rest of the marker's line, once that has come
        self.withheld = b""  # With no marker the command never began, and this says why.

    def feed(self, data: bytes) -> bytes:
        if self.pid is not None:
            return data
        self.withheld = self.withheld[-_MAX_LOGIN_BYTES:] + data
        pid, is_whole, rest = self.withheld.partition(self._marker)[2].partition(b"\n")
        if is_whole:
            self.pid, self.withheld = pid, b""
        return rest
