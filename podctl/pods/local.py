"""`local` and `local:N`: SSH servers on this machine's loopback ports, each with a home of its own."""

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

from podctl.home import DamagedFile, file_lock, home, write_private
from podctl.pods.kind import PodKind
from podctl.pods.pod import Pod
from podctl.pods.reference import PodRef
from podctl.pods.settings import PodSettings, is_local_name, settings_path
from podctl.pods.workers import Worker
from trainer.spec.errors import RequestError, WorkError

_SECONDS_TO_END = 3

# The servers outlive this command, so they inherit only these variables. Each launch sends its own.
_INHERITED = ("PATH", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH")
DEFAULT_WORKERS = 2
MAX_WORKERS = 256


class LocalPod(Pod):
    is_local = True
    _started_here = False

    @property
    def size(self) -> int:
        return int(self.name.partition(":")[2])

    def workers(self) -> list[Worker]:
        with file_lock(self.folder / "start.lock"):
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
                # This path is outside podctl's own environment, which may go away.
                python=os.path.realpath(sys.executable),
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
        """Return the server's pid and ports only if it still holds its lock, so that no pid is stale."""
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
        variables |= {"PODCTL_CACHE": str(home() / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
        log_path = self.folder / "server.log"
        with log_path.open("wb") as log:
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "podctl.pods.local_server", str(self.folder), str(self.size)],
                env=variables,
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
    fix = "End the process that runs podctl.pods.local_server for that folder. No run depends on it."
    raise DamagedFile(path, fix)


class _Local(PodKind):
    def recall(self, pod: PodRef) -> Pod | None:
        if not is_local_name(pod.name):
            return None
        count = pod.name.removeprefix("local:") if ":" in pod.name else str(DEFAULT_WORKERS)
        if not (count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_WORKERS):
            raise RequestError(
                f"'{pod.name}' is not a local pod.", hint=f"Write local:N, for N from 1 to {MAX_WORKERS}."
            )
        name = f"local:{int(count)}"
        return LocalPod(name, PodSettings.load(settings_path(name)) or PodSettings(kind="local"))


KIND = _Local()
