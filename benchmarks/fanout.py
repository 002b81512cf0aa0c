"""Time `exec` and `push` beside pdsh and rsync: `.venv/bin/python -m benchmarks.fanout [WORKERS ...]`.

Run `scripts/test --quick` once first, and install pdsh and rsync. Each worker is an OpenSSH server of its
own, with its own loopback address, host key and home. The clients take turns, and each time is
that of a whole process.

Both sides connect anew. A "tuned" peer uses podctl's key exchange, curve25519. The `memory` part measures
podctl's one process, with no pooled connections.

A first `exec` is `exec --fresh`, so it includes ending the process that holds the pooled connections and
starting another. Both cores are busy throughout. The servers take most of the CPU time, and the rest is
imports and paramiko's handshakes and sessions.

`push` runs beside one `rsync -a` for each worker, all started at once. A first push includes installing
podctl's agent. The workers forward the files to each other, which gains nothing on loopback and costs each
about 25 ms of CPU. An unchanged push costs a worker about 30 ms beyond the login: 9 to start Python, 9 to
import `json`, and the rest to read its record of the last push and `lstat` each entry. Over a pooled
connection only the `lstat` remains.
"""

import argparse
import compileall
import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.table import Section, record, seconds_for
from tests.support.cli import ROOT, TOOLS, Podctl
from tests.support.openssh import Hosts, free_port

FILES, LARGEST_FILE = 2000, 16 << 10
GIGABYTE = 10**9
PARTS = ["exec", "push", "memory"]
OUR_KEY_EXCHANGE = "-o KexAlgorithms=curve25519-sha256"
# A small process between this one and the client, because a child starts with its parent's peak memory.
MEASURE = """
import os, resource, subprocess, sys
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as child:
    size = sum(map(len, iter(lambda: os.read(child.stdout.fileno(), 1 << 20), b"")))
print(child.returncode, size, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Bench:
    def __init__(self, podctl: Podctl, hosts: Hosts, count: int) -> None:
        self.podctl, self.count, port = podctl, count, free_port()
        python = shutil.which("python3", path=os.defpath) or sys.executable
        self.addresses = [f"127.3.{n // 200}.{n % 200 + 1}" for n in range(count)]
        self.servers = [hosts.server(python, addresses=[address], port=port) for address in self.addresses]
        known = podctl.folder / "known_hosts"
        with known.open("w") as file:
            for server in self.servers:
                server.add_system_programs()
                (server.folder / "bin/rsync").symlink_to(shutil.which("rsync"))
                file.write(
                    f"[{server.addresses[0]}]:{port} {server.host_key.with_suffix('.pub').read_text()}"
                )
        hosts.ssh_config.write_text(f"Port {port}\nIdentityFile {hosts.key}\nUserKnownHostsFile {known}\n")
        hosts.add_pod("bench", self.addresses)
        self.ssh = f"-F {hosts.ssh_config}"
        podctl("exec", "--pod", "bench", "--", "true")  # pins the host keys, as the peers' are

    def ours(self, verb: str, *arguments: object) -> None:
        self.podctl(verb, "--pod", "bench", *arguments)

    def pdsh(self, options: str = "") -> None:
        command = ["pdsh", "-S", "-R", "ssh", "-w", ",".join(self.addresses), "true"]
        subprocess.run(
            command, env={**os.environ, "PDSH_SSH_ARGS_APPEND": f"{self.ssh} {options}"}, check=True
        )

    def rsync(self, source: Path, options: str = "", folder: str = "copy") -> None:
        start = ["rsync", "-a", "-e", f"ssh {self.ssh} {options}", f"{source}/"]
        copies = [subprocess.Popen([*start, f"{s.addresses[0]}:{s.home}/{folder}"]) for s in self.servers]
        assert {copy.wait() for copy in copies} == {0}

    def wipe(self) -> None:
        """podctl's agent goes too, so that a first push includes installing it."""
        subprocess.run(
            ["rm", "-rf", *(s.home / name for s in self.servers for name in ("copy", ".podctl"))], check=True
        )
        os.sync()

    def check_copies(self) -> None:
        for server in (self.servers[0], self.servers[-1]):
            subprocess.run(["diff", "-r", self.podctl.folder / "source", server.home / "copy"], check=True)

    def output_and_peak(self, *arguments: object) -> tuple[int, float]:
        """The bytes that podctl prints, and its peak resident memory in MB."""
        command = [sys.executable, "-S", "-c", MEASURE, *self.podctl.command, *map(str, arguments)]
        variables = {**self.podctl.variables, "PODCTL_POD": "bench", "PODCTL_KEEP_SECONDS": "0"}
        answer = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        status, size, kibibytes = map(int, answer.stdout.split())
        assert status == 0, answer.stderr
        return size, kibibytes * 1024 / 1e6


def report(title: str, bench: Bench, times: Mapping[str, Sequence[float]]) -> None:
    for peer in (name for name in times if name != "podctl"):
        record(Section.COMMANDS, f"{title}, {bench.count} workers", peer, times["podctl"], times[peer], "s")


def time_exec(bench: Bench, rounds: int) -> None:
    clients = {
        "podctl": lambda: bench.ours("exec", "--fresh", "--", "true"),
        "pdsh": bench.pdsh,
        "pdsh, tuned": lambda: bench.pdsh(OUR_KEY_EXCHANGE),
    }
    times = {name: [] for name in clients}
    for _ in range(rounds):
        for name, client in clients.items():
            times[name].append(seconds_for(client))
    report("First `exec`", bench, times)


def time_push(bench: Bench, rounds: int) -> None:
    source, peaks = write_source(bench.podctl.folder / "source"), []
    clients = {
        "podctl": lambda: peaks.append(bench.output_and_peak("push", source, "copy")[1]),
        "rsync": lambda: bench.rsync(source),
        "rsync, tuned": lambda: bench.rsync(source, OUR_KEY_EXCHANGE),
    }
    first, unchanged = ({name: [] for name in clients} for _ in range(2))
    for _ in range(rounds):
        for name, client in clients.items():
            bench.wipe()
            first[name].append(seconds_for(client))
            bench.check_copies()
            os.sync()
            unchanged[name].append(seconds_for(client))
    report("First `push`", bench, first)
    report("Unchanged `push`", bench, unchanged)
    print(f"  {'first push':15} peak {max(peaks):.0f} MB")
    bench.wipe()


def measure_memory(bench: Bench, *, every_form: bool) -> None:
    print(f"  {'exec -- true':15} peak {bench.output_and_peak('exec', '--', 'true')[1]:.0f} MB")
    line = f"yes {'x' * 99} | head -c {GIGABYTE // bench.count}"
    for options in ([], ["--group"], ["--json"]) if every_form else ([],):
        started = time.perf_counter()
        size, peak = bench.output_and_peak("exec", *options, "--", line)
        seconds, title = time.perf_counter() - started, " ".join(["1 GB", *options])
        print(f"  {title:15} peak {peak:.0f} MB, {seconds:.1f} s, {size / 1e6:,.0f} MB printed", flush=True)


def write_source(folder: Path) -> Path:
    """Real source code: the first small Python files of the installed packages, in their folders."""
    packages = Path(sysconfig.get_path("purelib"))
    chosen = [path for path in sorted(packages.rglob("*.py")) if path.stat().st_size <= LARGEST_FILE][:FILES]
    assert len(chosen) == FILES
    for path in chosen:
        (folder / path.relative_to(packages)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.relative_to(packages))
    print(f"  ({FILES} files, {sum(path.stat().st_size for path in chosen) / 1e6:.1f} MB)")
    return folder


def set_up() -> None:
    os.environ.pop("SSH_AUTH_SOCK", None)
    os.environ["PATH"] = os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"])
    if missing := [name for name in ("pdsh", "rsync", "sshd") if not shutil.which(name)]:
        sys.exit(f"error: install {' and '.join(missing)} first.")
    for package in ("podctl", "trainer"):  # as an installer would
        compileall.compile_dir(ROOT / package, quiet=1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextlib.contextmanager
def pod_of(count: int) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder:
        podctl = Podctl(Path(folder))
        with contextlib.closing(Hosts(podctl)) as hosts:
            yield Bench(podctl, hosts, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int, nargs="*", default=[64, 256])
    parser.add_argument("--exec-rounds", type=int, default=5)
    parser.add_argument("--push-rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    set_up()
    for count in arguments.workers:
        with pod_of(count) as bench:
            if "exec" in arguments.only:
                time_exec(bench, arguments.exec_rounds)
            if "push" in arguments.only:
                time_push(bench, arguments.push_rounds)
            if "memory" in arguments.only:
                measure_memory(bench, every_form=count == max(arguments.workers))


if __name__ == "__main__":
    main()
