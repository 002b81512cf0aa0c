"""Start a keeper. It imports paramiko first, and only then learns which pod it serves.

Imports take a quarter of a first `exec`, so that command starts its keeper before it parses its arguments.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from podctl.home import home, socket_folder
from trainer.spec.errors import WorkError

_INHERITED = ("HOME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH", "PATH")

_spares: list[tuple[subprocess.Popen[bytes], socket.socket]] = []


def start_early_if_likely(arguments: Sequence[str]) -> None:
    """Start a keeper before the command is parsed, so that both import at once. A wrong guess costs CPU."""
    folder = socket_folder()
    if not folder or os.environ.get("PODCTL_KEEP_SECONDS") == "0":
        return
    with contextlib.suppress(OSError, WorkError):  # The command will hit the same error and report it.
        if "--fresh" in arguments or not any(folder.glob(f"{socket_prefix()}*")):
            _spares.append(_spawn())
            atexit.register(_end_spares)


def socket_prefix() -> str:
    """Return the prefix of the socket names of all keepers that use this state folder."""
    return f"{zlib.crc32(os.fsencode(home())):08x}-"


def start(path: Path, idle_seconds: float, pod_folder: Path) -> None:
    """Start a keeper. It receives a socket that already listens, so the caller need not poll for it."""
    path.unlink(missing_ok=True)
    _, keeper = _spares.pop() if _spares else _spawn()
    with keeper, socket.socket(socket.AF_UNIX) as endpoint:
        endpoint.bind(str(path))
        endpoint.listen()
        settings = [socket_id(str(path)), idle_seconds, str(pod_folder)]
        socket.send_fds(keeper, [json.dumps(settings).encode()], [endpoint.fileno()])


def socket_id(path: str) -> list[int] | None:
    """Return values that distinguish a keeper's socket from a later one at the same path."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return [status.st_ino, status.st_mtime_ns]
    return None


def _spawn() -> tuple[subprocess.Popen[bytes], socket.socket]:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "podctl.remote.keeper.server", str(home())],  # The path is for `ps`.
            # Use one malloc arena. Under the GIL, glibc's arenas for each thread only cost page faults.
            env=variables | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_ARENA_MAX": "1"},
            cwd="/",
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return process, ours


def _end_spares() -> None:
    for process, _ in _spares:
        process.kill()
        process.wait()
