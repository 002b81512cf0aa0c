"""Use and forward an SSH agent at any socket. paramiko knows only that of `$SSH_AUTH_SOCK`."""

import contextlib
import functools
import os
import secrets
import socket
import subprocess
import threading
from pathlib import Path

import paramiko

from podctl.home import socket_folder
from podctl.pods.workers import Worker
from podctl.remote.ssh.sockets import splice

SECONDS_TO_APPROVE = 60  # An SSH agent may ask its owner, and a security key waits for a touch.

_LIST, _KEYS, _SIGN, _SIGNATURE = 11, 12, 13, 14
_RSA_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}

_starting = threading.Lock()
_own_agents: list["subprocess.Popen[bytes]"] = []  # Each exits when this process closes its input.


class SshAgentFailed(Exception):
    pass


def list_keys(agent_socket: Path) -> list[bytes]:
    reply = _ask(agent_socket, bytes([_LIST]), _KEYS)
    keys_and_comments = [reply.get_binary() for _ in range(2 * reply.get_int())]
    return keys_and_comments[::2]


def sign(agent_socket: Path, key: bytes, data: bytes, algorithm: str) -> bytes:
    request = paramiko.Message().add_string(key).add_string(data).add_int(_RSA_FLAGS.get(algorithm, 0))
    return _ask(agent_socket, bytes([_SIGN]) + request.asbytes(), _SIGNATURE).get_binary()


def _ask(agent_socket: Path, request: bytes, expected: int) -> paramiko.Message:
    try:
        with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:
            # Connect before setting the timeout, so that this waits when the SSH agent's backlog is full.
            link.connect(str(agent_socket))
            link.settimeout(SECONDS_TO_APPROVE)
            link.sendall(len(request).to_bytes(4) + request)
            reply = replies.read(int.from_bytes(replies.read(4)))
    except OSError as error:
        raise SshAgentFailed(error.strerror or "no answer") from None
    if reply[:1] != bytes([expected]):
        raise SshAgentFailed("refused")
    return paramiko.Message(reply[1:])


def forward_ssh_agent(session: paramiko.Channel, worker: Worker) -> None:
    """Forward the SSH agent to the session, if the user's configuration asks for that."""

    def relay(channel: paramiko.Channel) -> None:
        with contextlib.suppress(OSError, EOFError), channel, socket.socket(socket.AF_UNIX) as link:
            link.connect(str(worker.login.forwarded_ssh_agent))
            splice(link, channel)

    if worker.login.forwarded_ssh_agent:
        session.request_forward_agent(
            lambda channel: threading.Thread(target=relay, args=(channel,), daemon=True).start()
        )


def start_with_key(*ssh_add_arguments: str, may_ask: bool) -> Path:
    """Start a private SSH agent, add a smart card or security key to it, and return its socket.

    Only OpenSSH can use such hardware. This is tried once for all workers, as a few wrong PINs lock a card.
    """
    with _starting:
        outcome = _start_agent(ssh_add_arguments, may_ask)
    if isinstance(outcome, str):
        raise SshAgentFailed(outcome)
    return outcome


@functools.cache
def _start_agent(ssh_add_arguments: tuple[str, ...], may_ask: bool) -> Path | str:
    if not (folder := socket_folder()):
        return "there is no private folder for an SSH agent's socket"
    path = folder / f"agent-{secrets.token_hex(6)}"
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    variables = {"SSH_AUTH_SOCK": str(path)} | ({} if may_ask else {"SSH_ASKPASS_REQUIRE": "never"})
    # ssh loads a provider from any folder, but without -P an SSH agent loads only from the system's.
    start = ["ssh-agent", "-a", str(path), "-P", "/*", "/bin/sh", "-c", "echo; read x; kill $SSH_AGENT_PID"]
    try:
        process = subprocess.Popen(start, stdin=pipe, stdout=pipe, stderr=quiet, start_new_session=True)
        _own_agents.append(process)
        assert process.stdout
        process.stdout.readline()
        added = subprocess.run(
            ["ssh-add", *ssh_add_arguments],
            env=os.environ | variables,
            stdin=quiet,
            capture_output=True,
            errors="replace",
            start_new_session=not may_ask,
        )
    except FileNotFoundError as error:
        return f"there is no `{error.filename}` command"
    return f"ssh-add said: {' '.join(added.stderr.split())}" if added.returncode else path
