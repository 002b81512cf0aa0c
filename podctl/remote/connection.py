"""Open a Fabric connection to a worker, with deadlines, and say plainly why that failed."""

import logging
import random
import socket
import subprocess
import threading
import time

import fabric
import paramiko

from podctl.pods.pod import Worker
from podctl.remote.host_keys import PinnedKeyPolicy
from trainer.spec.errors import WorkError

CONNECT_SECONDS = 8
_TRIES = 3
_REACH_HINT = "Check that the machine is up, and that your own `ssh` reaches it."

# paramiko logs a traceback for each failed handshake, and Python prints what no handler takes.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _Dropped(WorkError):
    """The server hung up before the handshake, as a busy sshd does at random (`MaxStartups`)."""


def connect(worker: Worker) -> fabric.Connection:
    for tries in range(1, _TRIES):
        try:
            return _connect_once(worker)
        except _Dropped:
            time.sleep(random.uniform(0.2, 0.6) * tries)
    return _connect_once(worker)


def _connect_once(worker: Worker) -> fabric.Connection:
    link, proxy_errors = _proxy(worker.proxy_command) if worker.proxy_command else (_dial(worker), [])
    connection = fabric.Connection(
        worker.address,
        user=worker.user,
        port=worker.port,
        config=fabric.Config(lazy=True),  # `Worker` is already resolved; read no configuration files.
        connect_timeout=CONNECT_SECONDS,
        connect_kwargs={
            "sock": link,
            "key_filename": [str(path) for path in worker.identity_files],
            "allow_agent": worker.use_agent,
            "look_for_keys": False,
            "banner_timeout": CONNECT_SECONDS,
            "auth_timeout": CONNECT_SECONDS,
            "channel_timeout": CONNECT_SECONDS,
        },
    )
    policy = PinnedKeyPolicy(worker)
    connection.client.set_missing_host_key_policy(policy)
    started = time.monotonic()
    try:
        connection.open()
    except (paramiko.SSHException, OSError, EOFError, ValueError, WorkError) as error:
        connection.client.close()
        link.close()
        if isinstance(error, WorkError):
            raise
        if policy.has_accepted:
            keys = ", ".join(map(str, worker.identity_files)) or "no key file"
            raise WorkError(
                f"the login failed (tried {keys}{', and any SSH agent' if worker.use_agent else ''}).",
                hint="Check the user and the key. A key with a passphrase must be in your agent (ssh-add).",
            ) from None
        if time.monotonic() - started >= CONNECT_SECONDS:
            raise WorkError(f"no SSH greeting came within {CONNECT_SECONDS} s.", hint=_REACH_HINT) from None
        reason = " ".join(proxy_errors) or str(error) or "the server hung up"
        raise _Dropped(f"the SSH handshake failed: {reason.rstrip('.')}.", hint=_REACH_HINT) from None
    return connection


def _dial(worker: Worker) -> socket.socket:
    try:
        link = socket.create_connection((worker.address, worker.port), CONNECT_SECONDS)
    except (OSError, UnicodeError) as error:
        raise WorkError(
            f"cannot connect: {getattr(error, 'strerror', None) or error}.", hint=_REACH_HINT
        ) from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _proxy(command: str) -> tuple[socket.socket, list[str]]:
    """A socket to the command, run by a shell as ssh would, and a list that fills with its complaints."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            ["/bin/sh", "-c", f"exec {command}"],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.PIPE,
        )
    complaints: list[str] = []

    def collect() -> None:
        with process:
            for line in process.stderr or ():
                complaints.append(line.decode(errors="replace").strip())

    threading.Thread(target=collect, daemon=True).start()
    return ours, complaints
