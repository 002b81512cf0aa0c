"""Real OpenSSH servers on loopback, each with an empty home."""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import threading
from unittest import mock

import psutil

from podctl.cli.app import build_app
from tests.support.cli import processes_under, provisioned, wait_for

# Files under PODCTL_SYSTEM_ROOT that make a server pass for a TPU VM.
ONE_V5E_CHIP = {
    "sys/bus/pci/devices/0000:00:04.0/vendor": "0x1ae0",
    "sys/bus/pci/devices/0000:00:04.0/device": "0x0063",
}


_PORTS_PER_BLOCK = 32
# They lie below the range from which Linux and macOS give ports to connections and to `bind(0)`.
_BLOCKS = range(12_000, 32_000, _PORTS_PER_BLOCK)


def _reserved_ports():
    """A process owns a block of TCP ports for as long as it holds the UDP port of the block's first."""
    with contextlib.ExitStack() as held:
        for first in _BLOCKS:
            lock = held.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            try:
                lock.bind(("127.0.0.1", first))
            except OSError:
                lock.close()
                continue
            yield from range(first, first + _PORTS_PER_BLOCK)


_ports, _taking_a_port = _reserved_ports(), threading.Lock()


def free_port():
    """Nothing else takes this port, on any loopback address, even while the test's server is stopped."""
    with _taking_a_port:
        for port in _ports:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
    raise AssertionError("Every port that the tests may use is taken.")


def make_key(path):
    for old in (path, path.with_suffix(".pub")):
        old.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


class Server:
    def __init__(self, folder, home, client_key, python, variables, addresses=(), port=None, options=()):
        self._stopping = threading.Lock()
        self.folder, self.home, self.port = folder, home, port or free_port()
        self.addresses = addresses or ["127.0.0.1"]
        # The only program on this worker's path is its Python.
        (folder / "bin").mkdir(parents=True)
        home.mkdir(exist_ok=True)
        if python:
            (folder / "bin" / "python3").symlink_to(python)
        self.host_key = make_key(folder / "host_key")
        variables = {"HOME": home, "PATH": folder / "bin", **variables}
        settings = [
            *options,  # sshd takes the first value of each
            *(f"ListenAddress {address}:{self.port}" for address in self.addresses),
            f'HostKey "{self.host_key}"',
            f'AuthorizedKeysFile "{client_key}.pub"',
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
            *("StrictModes no", "UsePAM no", "PidFile none", "PermitUserRC no"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no"),
        ]
        (folder / "config").write_text("\n".join(settings) + "\n")
        self.process = None

    def add_system_programs(self):
        for name in ("cat", "chmod", "head", "ls", "mkdir", "sh", "sleep", "touch", "wc", "yes"):
            (self.folder / "bin" / name).symlink_to(shutil.which(name))

    @property
    def host(self):
        return f"{getpass.getuser()}@{self.addresses[0]}:{self.port}"

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")

    def start(self):
        sshd = shutil.which("sshd")
        assert sshd, "sshd is missing. Run the tests with scripts/test, which sets it up."
        log = self.folder / "log"
        log.write_text("")
        self.process = subprocess.Popen([sshd, "-D", "-f", self.folder / "config", "-E", log])
        wait_for(
            lambda: (
                log.read_text().count("Server listening") == len(self.addresses)
                or self.process.poll() is not None
            ),
            pause=0.005,
        )
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        """End the listener and its sessions, but nothing that they started."""
        with self._stopping:  # The cloud's thread may be deleting this VM while the test ends.
            if self.process.poll() is not None:
                return
            listener, frozen = psutil.Process(self.process.pid), set()
            # Held still first, or a login that is under way would outlive the server.
            while fresh := {listener, *filter(_is_sshd, listener.children(recursive=True))} - frozen:
                _signal_each(fresh, signal.SIGSTOP)
                frozen |= fresh
            _signal_each(frozen, signal.SIGKILL)
            self.process.wait()


def other_than_servers(folder):
    """The processes with a home in `folder`, but for sshd. Any of them may end while they are listed."""
    return [process for process in processes_under(folder) if _is_sshd(process) is False]


def _is_sshd(process):
    """None if it has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name().startswith("sshd")


def _signal_each(processes, how):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(how)


def power_off(servers):
    """All at once, so that no worker sees another go."""
    for server in servers:
        server.stop()
    while running := [process for server in servers for process in processes_under(server.home)]:
        for how in (signal.SIGSTOP, signal.SIGKILL):
            _signal_each(running, how)


class Hosts:
    """Makes servers, and pods of them."""

    def __init__(self, podctl):
        self._podctl, self._folder = podctl, podctl.folder / "hosts"
        self._folder.mkdir()
        self.key = make_key(self._folder / "client_key")
        self.ssh_config = self._folder / "ssh_config"
        self.ssh_config.write_text("UserKnownHostsFile /dev/null\n")
        self.servers = []

    def server(self, python, home=None, addresses=(), port=None, options=(), **variables):
        folder = self._folder / f"server-{len(self.servers)}"
        home = self._folder / (home or f"home-{len(self.servers)}")
        server = Server(folder, home, self.key, python, variables, addresses, port, options)
        self.servers.append(server)
        server.start()
        return server

    def pod(self, name, count, options=(), **variables):
        """Of servers with Python 3.8 and the system's own programs."""
        servers = [
            self.server(provisioned("pythons/3.8"), options=options, **variables) for _ in range(count)
        ]
        for server in servers:
            server.add_system_programs()
        self.add_pod(name, servers)
        return servers

    def add_pod(self, name, hosts, *options):
        """Run `pod add` in this process, since hundreds of tests begin with it."""
        listed = ",".join(getattr(host, "host", host) for host in hosts)
        login = ["--identity", self.key, "--ssh-config", self.ssh_config]
        arguments = ["pod", "add", name, "--hosts", listed, *login, *options]
        with mock.patch.dict(os.environ, self._podctl.variables, clear=True):
            assert not build_app("pod")(list(map(str, arguments)), standalone_mode=False)

    def close(self):
        self._podctl.end_keepers()
        for server in self.servers:
            server.stop()
