"""Start the agent on a worker and call it. The other end is `worker/agent/server.py`."""

import contextlib
import functools
import hashlib
import io
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paramiko

from podctl.pods.workers import Worker
from podctl.remote.agents.agent import Agent
from podctl.remote.commands.results import ConnectionLost
from podctl.remote.ssh.connection import SILENCE_SECONDS, connect
from podctl.remote.ssh.proxies import StartProxy, start_proxy
from podctl.remote.ssh.quoting import command_line
from podctl.remote.ssh.ssh_agent import forward_ssh_agent
from podctl.remote.worker.protocol.calls import Report
from trainer.spec.errors import WorkError

_MARKER = b"podctl-agent:"

# The login shell sees only this fixed command. The bootstrap itself comes on standard input.
# At the default threshold, collecting garbage would slow down the imports and the reading of records.
_LOADER = "import gc;gc.set_threshold(50000);import json,sys;exec(json.loads(sys.stdin.buffer.readline()))"

# This must parse on any Python, to report one that is too old. It asks for the package only if needed.
_BOOTSTRAP = """
import os
def announce(word):
    sys.stdout.write("\\npodctl-agent:" + word + "\\n")
    sys.stdout.flush()
if sys.version_info < (3, 8):
    sys.exit("its python3 is version %d.%d" % sys.version_info[:2])
root = os.path.expanduser("~/.podctl")
folder = os.path.join(root, "agents", "{name}")
if not os.path.exists(folder):
    announce("send")
    installer, sources = json.loads(sys.stdin.buffer.readline())
    exec(installer)
sys.path.insert(0, folder)
from podctl_worker.agent.server import serve
announce("ready")
serve()
"""

# This is separate from the bootstrap, which is compiled at every start.
_INSTALLER = """
draft = folder + "-" + os.urandom(8).hex()
try:
    os.makedirs(root, 0o700, True)
    for name, text in sources.items():
        os.makedirs(os.path.dirname(os.path.join(draft, name)), exist_ok=True)
        with open(os.path.join(draft, name), "w") as file:
            file.write(text)
    os.rename(draft, folder)
except OSError as error:  # A worker with the same home was faster, or the disk is full or read-only.
    __import__("shutil").rmtree(draft, True)
    if __import__("errno").errorcode.get(error.errno) in ("ENOSPC", "EDQUOT", "EROFS", "EACCES"):
        import importlib.util
        class FromMemory:  # It can still look at a run, stop it, and say what is wrong.
            def find_spec(self, name, *_):
                if name.partition(".")[0] == "podctl_worker":
                    return importlib.util.spec_from_loader(name, self, is_package=self.is_package(name))
            def is_package(self, name):
                return name.replace(".", "/") + "/__init__.py" in sources
            def create_module(self, spec):
                return None
            def exec_module(self, module):
                ending = "/__init__.py" if self.is_package(module.__name__) else ".py"
                path = module.__name__.replace(".", "/") + ending
                module.__file__ = os.path.join(folder, path)
                exec(compile(sources[path], path, "exec"), vars(module))
        sys.meta_path.insert(0, FromMemory())
    elif not os.path.exists(folder):
        raise
"""


_MAIN = "import importlib, sys\nimportlib.import_module('podctl_worker.' + sys.argv[1]).main()\n"
_PACKET_BYTES = 32_000
_packaging = threading.Lock()  # Without it, every worker's thread would miss the cache at once.


@functools.cache
def _package() -> tuple[bytes, bytes]:
    """Return the bootstrap and the worker package. Workers unpack it, so that Python caches its bytecode."""
    package = Path(__file__).parents[1] / "worker"
    files = {
        f"podctl_worker/{path.relative_to(package)}": path.read_text(encoding="utf-8")
        for path in sorted(package.rglob("*.py"))
    }
    sources = json.dumps([_INSTALLER, {**files, "__main__.py": _MAIN}]).encode()
    bootstrap = _BOOTSTRAP.format(name=hashlib.sha256(sources).hexdigest()[:16])
    return json.dumps(bootstrap).encode() + b"\n", sources + b"\n"


class DirectAgent(Agent):
    """An agent that this process reaches through its own SSH session."""

    def __init__(self, worker: Worker, start_proxy: StartProxy = start_proxy) -> None:
        self.worker = worker
        self.connection = connect(worker, start_proxy)
        with self._reporting_lost_connection():
            self._channel = self.connection.create_session()
            self.allow_silence()
            forward_ssh_agent(self._channel, worker)
            self._channel.exec_command(command_line([worker.python, "-I", "-S", "-X", "utf8", "-c", _LOADER]))
            self._replies = io.BufferedReader(_ChannelReader(self._channel))
            self._bootstrap()

    def send(
        self, call: str, /, payload: bytes | None = None, report: Report | None = None, **arguments: Any
    ) -> Any:
        request = {
            "call": call,
            "arguments": arguments,
            "reports": report is not None,
            **({} if payload is None else {"size": len(payload)}),
        }
        with self._reporting_lost_connection():
            self._channel.sendall(json.dumps(request).encode() + b"\n")
            # Send it in pieces, because paramiko copies all that is left after each packet.
            for start in range(0, len(payload or b""), _PACKET_BYTES):
                self._channel.sendall((payload or b"")[start : start + _PACKET_BYTES])
            while line := self._replies.readline():
                reply = json.loads(line)
                if "error" in reply:
                    raise WorkError(reply["error"], hint=reply["hint"])
                if "result" in reply:
                    return reply["result"]
                if "size" in reply and len(content := self._replies.read(reply["size"])) == reply["size"]:
                    return content
                if "progress" in reply and report:
                    report(reply["progress"])
            raise EOFError(self._last_error_line())

    def allow_silence(self, seconds: float = SILENCE_SECONDS) -> None:
        self._channel.settimeout(seconds)

    def close(self) -> None:
        self.connection.client.close()

    def _bootstrap(self) -> None:
        with _packaging:
            bootstrap, sources = _package()
        with contextlib.suppress(OSError):  # With no Python there, the session may already be over.
            self._channel.sendall(bootstrap)
        for line in self._replies:  # A login script may print anything first.
            if line == _MARKER + b"send\n":
                self._channel.sendall(sources)
            elif line == _MARKER + b"ready\n":
                return
        reason = self._last_error_line()
        self.close()
        raise WorkError(
            f"cannot start podctl's agent: {reason or 'the session ended'}.",
            hint="A worker needs Python 3.8 or newer as `python3`, and a home that it can write to. "
            "If a file under ~/.podctl/agents there is damaged, delete that folder.",
        )

    def _last_error_line(self) -> str:
        self._channel.status_event.wait(1)  # Standard error may trail the end of standard output.
        text = self._channel.recv_stderr(1 << 16) if self._channel.recv_stderr_ready() else b""
        return "".join(text.decode(errors="replace").strip().splitlines()[-1:])

    @contextlib.contextmanager
    def _reporting_lost_connection(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, paramiko.SSHException) as error:
            self.close()
            reason = f"no answer for {SILENCE_SECONDS} s" if isinstance(error, TimeoutError) else str(error)
            raise ConnectionLost(
                f"the connection was lost{f' ({reason})' if reason else ''}.",
                hint="Check that the machine and its SSH server are up.",
            ) from None


class _ChannelReader(io.RawIOBase):
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._channel.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)
