"""Open a Fabric connection to a worker, with deadlines and retries, and say plainly why that failed."""

import contextlib
import logging
import random
import socket
import threading
import time
from typing import Any, cast

import fabric
import paramiko

from podctl.notices import notify
from podctl.pods.workers import LoginStep, Worker
from podctl.remote.ssh.host_keys import PinnedKeyPolicy
from podctl.remote.ssh.login import Identity, Login
from podctl.remote.ssh.proxies import StartProxy, start_proxy
from podctl.remote.ssh.sockets import CONNECT_SECONDS, LINK_FAULTS, CountingSocket, open_socket
from trainer.spec.errors import WorkError

SILENCE_SECONDS = 10
_QUIET_SECONDS = 3
_SECONDS_BETWEEN_POLLS = 2  # With paramiko's 0.1 s, an idle keeper would keep using the CPU.
_TRIES = 3
_THROTTLED_SECONDS = 20
# sshd penalizes an address for five seconds after each failed login, and blocks it if the penalties add up.
_SECONDS_BETWEEN_LOGINS = 5
_THROTTLE_WORDS = (b"Exceeded MaxStartups", b"Not allowed at this time")
_JUMP_HOST_HUNG_UP = "kex_exchange_identification"  # A proxy's ssh prints only this when it is throttled.
_REACH_HINT = "Check that the machine is up, and that your own `ssh` reaches it."

# paramiko logs a traceback for each failed handshake, which Python prints if the logger has no handler.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

# Hundreds of simultaneous handshakes would all time out. A worker takes a slot once its banner arrives.
_handshakes = threading.BoundedSemaphore(64)
_last_success = 0.0

_CONFIG = fabric.Config(lazy=True)  # `Worker` is already resolved; read no configuration files.


class _Connection(fabric.Connection):
    """A connection that keeps its attributes out of Fabric's configuration, so threads can share that."""

    __setattr__ = object.__setattr__

    def resolve_connect_kwargs(self, connect_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Skip Fabric's slow search of its configuration, which has no arguments to add."""
        return connect_kwargs


class _Transient(WorkError):
    """A failure that is normal for a while on a newly created machine."""


class _LoginFailed(_Transient):
    """The login failed, which is also normal for a while after our key was added."""


class _Dropped(_Transient):
    """The server hung up during the handshake, as a busy sshd does at random (`MaxStartups`)."""


class _Throttled(_Dropped):
    """The server hung up, and said that it has too many connections."""


def connect(worker: Worker, start_proxy: StartProxy = start_proxy) -> fabric.Connection:
    global _last_success
    started, drops = time.monotonic(), 0
    while True:
        try:
            connection = _connect_once(worker, start_proxy)
        except _Transient as error:
            drops += 1
            # While other workers keep connecting, they are what overloads a shared jump host, so retry.
            is_progressing = time.monotonic() - max(started, _last_success) < _THROTTLED_SECONDS
            if (isinstance(error, _Throttled) and is_progressing) or (
                isinstance(error, _Dropped) and drops < _TRIES
            ):
                time.sleep(random.uniform(0.2, 0.6) * min(drops, _TRIES))
            elif isinstance(error, _LoginFailed) and time.time() < worker.key_pending_until:
                notify("Waiting for the workers to accept your SSH key. A new one can take a minute or two.")
                time.sleep(_SECONDS_BETWEEN_LOGINS)
            elif time.time() < worker.booting_until:
                notify("Waiting for the workers to finish booting.")
                time.sleep(_SECONDS_BETWEEN_LOGINS)
            elif isinstance(error, _LoginFailed):
                raise
            else:
                message = error.message + worker.login.caveat(LoginStep.CONNECTING)
                raise WorkError(message, hint=error.hint) from None
        else:
            _last_success = time.monotonic()
            return connection


def accepted_identities(connection: fabric.Connection) -> list[Identity]:
    return connection.connect_kwargs["auth_strategy"].accepted


class SilenceDetector:
    """A detector of dead connections. It counts ticks, not clock time, so Ctrl-Z or sleep is no timeout."""

    def __init__(self, transport: paramiko.Transport) -> None:
        self._transport, self._socket = transport, cast(CountingSocket, transport.sock)
        self._last_reads, self._silent_seconds = self._socket.reads, 0

    def count_second(self) -> bool:
        """Count one tick, close the connection after too much silence, and return whether it is alive."""
        reads = self._socket.reads
        self._silent_seconds = self._silent_seconds + 1 if reads == self._last_reads else 0
        self._last_reads = reads
        if self._silent_seconds == _QUIET_SECONDS:
            threading.Thread(target=_ping, args=(self._transport,), daemon=True).start()
        if self._silent_seconds >= SILENCE_SECONDS:
            self._transport.close()
        return self._transport.is_active()


def hold_open(connection: fabric.Connection) -> None:
    """Keep the connection alive, and return when it is closed or lost."""
    detector = SilenceDetector(connection.transport)
    while detector.count_second():
        time.sleep(1)


def _ping(transport: paramiko.Transport) -> None:
    with contextlib.suppress(*LINK_FAULTS):
        transport.global_request("keepalive@openssh.com", wait=True)


def _connect_once(worker: Worker, start_proxy: StartProxy) -> fabric.Connection:
    sock, login = _socket_with_banner(worker, start_proxy), Login(worker)
    connection = _Connection(
        worker.address,
        user=worker.user,
        port=worker.port,
        config=_CONFIG,
        connect_timeout=CONNECT_SECONDS,
        connect_kwargs={
            "sock": sock,
            "auth_strategy": login,
            "transport_factory": _transport,
            "banner_timeout": CONNECT_SECONDS,
            "auth_timeout": CONNECT_SECONDS,
            "channel_timeout": CONNECT_SECONDS,
        },
    )
    policy = PinnedKeyPolicy(worker)
    connection.client.set_missing_host_key_policy(policy)
    with _handshakes:
        started = time.monotonic()
        try:
            connection.open()
        except (paramiko.SSHException, OSError, EOFError, ValueError, WorkError) as error:
            connection.client.close()
            sock.close()
            if isinstance(error, WorkError):
                raise
            if time.monotonic() - started >= CONNECT_SECONDS and not login.has_waited_for_user:
                raise _Transient(
                    f"the SSH handshake took more than {CONNECT_SECONDS} s.", hint=_REACH_HINT
                ) from None
            if not policy.has_accepted:
                reason = sock.proxy_stderr() or str(error)
                raise _Dropped(_handshake_failed(reason), hint=_REACH_HINT) from None
            raise _LoginFailed(
                login.explain_failure(),
                hint="Check the user and the key. Put a key with a passphrase in your SSH agent (ssh-add).",
            ) from None
    sock.settimeout(_SECONDS_BETWEEN_POLLS)
    return connection


def _socket_with_banner(worker: Worker, start_proxy: StartProxy) -> CountingSocket:
    try:
        sock = open_socket(worker, start_proxy)
    except (OSError, UnicodeError) as error:
        raise _Transient(
            f"cannot connect: {getattr(error, 'strerror', None) or error}.", hint=_REACH_HINT
        ) from None
    seconds = CONNECT_SECONDS + worker.proxy_seconds
    sock.settimeout(seconds)
    try:
        banner = sock.recv(256, socket.MSG_PEEK)
    except TimeoutError:
        sock.close()
        detail = f" Its proxy command said: {stderr}" if (stderr := sock.proxy_stderr()) else ""
        raise _Transient(f"no SSH banner came within {seconds:.0f} s.{detail}", hint=_REACH_HINT) from None
    except OSError:
        banner = b""
    if banner and not banner.startswith(_THROTTLE_WORDS):
        return sock
    sock.close()
    if banner:
        raise _Throttled(
            f"its SSH server is turning connections away ({banner.decode(errors='replace').strip()}).",
            hint="Try again in a while, or raise MaxStartups in its sshd_config.",
        )
    stderr = sock.proxy_stderr()
    failure = _Throttled if _JUMP_HOST_HUNG_UP in stderr else _Dropped
    raise failure(_handshake_failed(stderr), hint=_REACH_HINT)


def _handshake_failed(reason: str) -> str:
    return f"the SSH handshake failed: {reason.rstrip('.') or 'the server hung up'}."


def _transport(sock: CountingSocket, **options: Any) -> paramiko.Transport:
    transport = paramiko.Transport(sock, **options)
    # Prefer GCM, which needs no separate MAC. Computing that took most of the time for a large output.
    security = transport.get_security_options()
    security.ciphers = sorted(security.ciphers, key=lambda name: "gcm" not in name)
    return transport
