"""The SSH servers of a local pod, all in one process: `python -m podctl.pods.local_server FOLDER COUNT`.

It prints the ports once they are open. It exits after a while without connections or, after SIGUSR1, as soon
as it has none. Runs do not depend on it, and the next command starts it again.
"""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import signal
import sys
import termios
from pathlib import Path
from typing import Any

import asyncssh

from podctl.home import file_lock, write_private

_IDLE_SECONDS = 600
_CHUNK_BYTES = 1 << 18
_SHELL = shutil.which("bash", path=os.defpath) or "/bin/sh"


class _Usage:
    def __init__(self) -> None:
        self._connections = 0
        self._idle_seconds = _IDLE_SECONDS
        self._has_changed = asyncio.Event()

    def count(self, connections: int) -> None:
        self._connections += connections
        self._has_changed.set()

    def dismiss(self) -> None:
        self._idle_seconds = 0
        self._has_changed.set()

    async def wait_until_idle(self) -> None:
        with contextlib.suppress(TimeoutError):
            while self._connections or self._idle_seconds:
                self._has_changed.clear()
                async with asyncio.timeout(None if self._connections else self._idle_seconds):
                    await self._has_changed.wait()


class _Server(asyncssh.SSHServer):
    def __init__(self, usage: _Usage) -> None:
        self._usage = usage

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._usage.count(+1)

    def connection_lost(self, exc: Exception | None) -> None:
        self._usage.count(-1)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> bool:
        return dest_host == "localhost"  # for `podctl forward`


async def _copy(source: Any, target: Any) -> None:
    with contextlib.suppress(OSError, asyncssh.Error):
        while data := await source.read(_CHUNK_BYTES):
            target.write(data)
            await target.drain()


async def _run_command(home: Path, session: asyncssh.SSHServerProcess[bytes]) -> None:
    addresses = (*session.get_extra_info("peername")[:2], *session.get_extra_info("sockname")[:2])
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The port and a laptop's host name can change while a job runs, so neither can identify this worker.
    variables["PODCTL_MACHINE"] = home.name
    variables |= {"HOME": str(home), "SHELL": _SHELL, "SSH_CONNECTION": " ".join(map(str, addresses))}
    if session.term_type:
        variables["TERM"] = session.term_type
    arguments = ["-c", session.command] if session.command else []
    spawn = functools.partial(
        asyncio.create_subprocess_exec, _SHELL, *arguments, cwd=home, env=variables, start_new_session=True
    )
    status = await (_on_terminal if session.term_type else _on_pipes)(spawn, session)
    session.exit(status if status >= 0 else 128 - status)


async def _on_terminal(spawn: Any, session: asyncssh.SSHServerProcess[bytes]) -> int:
    master, slave = os.openpty()
    width, height, *_ = session.term_size
    termios.tcsetwinsize(master, (height, width))
    child = await spawn(preexec_fn=lambda: os.login_tty(slave), pass_fds=[slave], start_new_session=False)
    os.close(slave)
    loop, output = asyncio.get_running_loop(), asyncio.StreamReader()
    reader, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(output), os.fdopen(master, "rb")
    )
    writer, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(os.dup(master), "wb"))

    async def feed() -> None:
        while True:
            try:
                if not (data := await session.stdin.read(_CHUNK_BYTES)):
                    return
                writer.write(data)
            except asyncssh.TerminalSizeChanged as size:
                termios.tcsetwinsize(writer.get_extra_info("pipe"), (size.height, size.width))
            except (OSError, asyncssh.Error):
                return

    feeding = asyncio.create_task(feed())
    tasks = [asyncio.create_task(_copy(output, session.stdout)), asyncio.create_task(session.wait_closed())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in (feeding, *tasks):
        task.cancel()
    reader.close()  # Closing both sends the shell SIGHUP.
    writer.close()
    return await child.wait()


async def _on_pipes(spawn: Any, session: asyncssh.SSHServerProcess[bytes]) -> int:
    child = await spawn(
        stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )

    async def feed() -> None:
        await _copy(session.stdin, child.stdin)
        child.stdin.close()

    async def drain(source: Any, target: Any, descriptor: int) -> None:
        await _copy(source, target)
        # Like sshd, give a broken pipe to a command that keeps writing to a closed session.
        child._transport.get_pipe_transport(descriptor).close()

    feeding = asyncio.create_task(feed())
    await asyncio.gather(drain(child.stdout, session.stdout, 1), drain(child.stderr, session.stderr, 2))
    status = await child.wait()
    feeding.cancel()
    return status


async def _serve(folder: Path, count: int) -> None:
    usage = _Usage()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, usage.dismiss)
    client_key = asyncssh.generate_private_key("ssh-ed25519")
    authorized = asyncssh.import_authorized_keys(client_key.export_public_key().decode())
    ports, known_hosts = [], b""
    for index in range(count):
        home = folder / f"worker-{index}"
        home.mkdir(exist_ok=True)
        host_key = asyncssh.generate_private_key("ssh-ed25519")
        known_hosts += f"worker-{index} ".encode() + host_key.export_public_key()
        server = await asyncssh.listen(
            "127.0.0.1",
            0,
            config=None,
            server_factory=functools.partial(_Server, usage),
            server_host_keys=[host_key],
            authorized_client_keys=authorized,
            password_auth=False,
            kbdint_auth=False,
            gss_host=None,
            agent_forwarding=False,
            line_editor=False,
            process_factory=functools.partial(_run_command, home),
            encoding=None,
        )
        ports.append(server.get_port())
    write_private(folder / "client_key", client_key.export_private_key())
    write_private(folder / "known_hosts", known_hosts)
    print(json.dumps(ports), flush=True)
    await usage.wait_until_idle()


if __name__ == "__main__":
    with file_lock(Path(sys.argv[1], "server.lock")):
        asyncio.run(_serve(Path(sys.argv[1]), int(sys.argv[2])))
