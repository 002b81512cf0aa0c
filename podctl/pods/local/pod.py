"""A pod on this machine: SSH servers on loopback ports, each with a home of its own."""

import contextlib
import fcntl
import getpass
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from podctl.home import DamagedFile, exclusively, home, write_private
from podctl.pods.pod import Pod
from podctl.pods.workers import Worker
from trainer.spec.errors import WorkError

_SECONDS_TO_END = 3

# The servers outlive this command, so they get none of its other variables. Each launch sends its own.
_INHERITED = ("PATH", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH")


class LocalPod(Pod):
    is_local = True
    _started_here = False

    @property
    def size(self) -> int:
        return int(self.name.partition(":")[2])

    def workers(self) -> list[Worker]:
        with exclusively(self.folder / "start.lock"):
            if self._server() is None:
                self._start()
            return self.describe_workers()

    def describe_workers(self) -> list[Worker]:
        server = self._server()
        return [
            Worker(
                index=index,
                address="127.0.0.1",
                port=port,
                user=getpass.getuser(),
                identity_files=(self.folder / "client_key",),
                known_hosts=self.folder / "known_hosts",
                host_key_alias=f"worker-{index}",
                is_local=True,
                internal_address="127.0.0.1",
                python=os.path.realpath(
                    sys.executable
                ),  # outside podctl's own environment, which may go away
            )
            for index, port in enumerate(server["ports"] if server else [])
        ]

    def release(self) -> None:
        if self._started_here:
            self._end(signal.SIGUSR1)

    def remove(self) -> None:
        self._end(signal.SIGTERM)
        # The homes stay, since a recipe may have put its checkpoints in one.
        for name in ("pod.json", "server.json", "client_key", "known_hosts"):
            (self.folder / name).unlink(missing_ok=True)

    def _server(self) -> dict[str, Any] | None:
        """The server holds a lock for as long as it lives, so a stale pid is never trusted."""
        try:
            with (self.folder / "server.lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            with contextlib.suppress(FileNotFoundError):
                return _read_server(self.folder / "server.json")
        except FileNotFoundError:
            pass
        return None

    def _start(self) -> None:
        self.save()
        (self.folder / "server.json").unlink(missing_ok=True)
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        log_path = self.folder / "server.log"
        with log_path.open("wb") as log:
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "podctl.pods.local.server", str(self.folder), str(self.size)],
                env={
                    **variables,
                    "PODCTL_CACHE": str(home() / "cache"),
                    "PYTHONPATH": os.pathsep.join(sys.path),
                },
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        assert server.stdout is not None
        with server.stdout:
            ports = server.stdout.readline()
        if not ports:
            reason = "".join(log_path.read_text(errors="replace").splitlines()[-1:])
            raise WorkError(
                f"The SSH servers of {self.name} did not start: {reason}", hint=f"See {log_path}."
            )
        write_private(
            self.folder / "server.json", json.dumps({"pid": server.pid, "ports": json.loads(ports)}).encode()
        )
        self._started_here = True

    def _end(self, how: signal.Signals) -> None:
        if server := self._server():
            with contextlib.suppress(ProcessLookupError):
                os.kill(server["pid"], how)
            deadline = time.monotonic() + _SECONDS_TO_END
            while self._server() and time.monotonic() < deadline:
                time.sleep(0.02)


def _read_server(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        match server := json.loads(path.read_bytes()):
            case {"pid": int(), "ports": [int(), *_]}:
                return dict(server)
    fix = "End the process that runs podctl.pods.local.server for that folder. No run depends on it."
    raise DamagedFile(path, fix)
