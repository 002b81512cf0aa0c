"""Run podctl as a user does: as a command, with a state folder of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from podctl.runs.records.record import find_run
from podctl.runs.supervisor.supervisor import Supervisor
from tests.support.unit_option import refuse_in_a_unit_test

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
# For a model that trains for a second, XLA's optimizations are half of a test's time.
QUICK_COMPILE_ON_ANY_JAX = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
QUICK_COMPILE = dict(QUICK_COMPILE_ON_ANY_JAX)
# Its older emitters take a fifth of the time. Only Python 3.11's JAX knows the flag, and others die of it.
if sys.version_info < (3, 12):
    QUICK_COMPILE["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )


def provisioned(name, command="scripts/test"):
    refuse_in_a_unit_test(f".tools/{name}")
    path = TOOLS / name
    assert path.exists(), f"{path} is missing. Run the tests with {command}, which sets it up."
    return path


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def wait_for(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_under(folder):
    """Live processes with a home in `folder`: one test's servers, agents, runners and trainers."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if process.info["status"] != psutil.STATUS_ZOMBIE
        and any(
            Path((process.info["environ"] or {}).get(name, "/")).is_relative_to(folder)
            for name in ("HOME", "PODCTL_CACHE")
        )
    ]


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    def __str__(self):
        return f"exit {self.code}\n{self.stdout}\n{self.stderr}"


class Podctl:
    def __init__(self, folder, variables=(), command=(sys.executable, "-m", "podctl")):
        self.folder, self.command = folder, list(command)
        self.home = folder / "state"
        self.variables = {**os.environ, "PODCTL_HOME": str(self.home), **dict(variables)}

    def spawn(self, *arguments, stdin=subprocess.DEVNULL, output=subprocess.PIPE, **variables):
        return subprocess.Popen(
            [*self.command, *map(str, arguments)],
            cwd=self.folder,
            env={**self.variables, **variables},
            stdin=stdin,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,  # no terminal, and a group that a test can send Ctrl-C to
        )

    def attempt(self, *arguments, **variables):
        process = self.spawn(*arguments, **variables)
        try:
            stdout, stderr = process.communicate(timeout=500)
        except BaseException:  # Either this timeout or the test's own has passed.
            process.kill()
            print(f"podctl {arguments} had printed:", *process.communicate(timeout=10), sep="\n")
            raise
        result = Result(process.returncode, stdout, stderr)
        assert "Traceback" not in stderr, str(result)
        return result

    def __call__(self, *arguments, **variables):
        result = self.attempt(*arguments, **variables)
        assert result.code == 0, str(result)
        return result.stdout

    def fails(self, code, *arguments, **variables):
        result = self.attempt(*arguments, **variables)
        assert result.code == code, str(result)
        return result.stderr

    def json(self, *arguments, **variables):
        return json.loads(self(*arguments, **variables))

    def status(self, run):
        return json.loads(self("status", run, "--json"))

    def metrics(self, run):
        return [json.loads(line) for line in self("metrics", run).splitlines()]

    def losses(self, run):
        return [row["loss"] for row in self.metrics(run)]

    def wait_for_status(self, run, condition):
        """Over kept connections, since a command for each poll would take a core from the run."""

        def check():
            status = supervisor.update().model_dump()
            assert condition(status) or status["exit_status"] is None, status
            return condition(status) and status

        with self.supervisor(run) as supervisor:
            return wait_for(check, seconds=240)

    @contextlib.contextmanager
    def supervisor(self, run):
        with mock.patch.dict(os.environ, self.variables, clear=True), Supervisor(find_run(run)) as supervisor:
            yield supervisor

    def wait_until_ended(self, run):
        return self.wait_for_status(run, lambda status: status["exit_status"] is not None)

    def command_lines(self):
        """Of its live processes, of which any may end meanwhile."""
        lines = []
        for process in processes_under(self.folder):
            with contextlib.suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    def keepers(self):
        """The processes that hold its pods' connections."""
        lines = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
        return [
            process
            for process, line in lines
            if "podctl.remote.keeper.server" in line and Path(line[-1]).is_relative_to(self.folder)
        ]

    def end_keepers(self):
        for process in self.keepers():
            with contextlib.suppress(psutil.NoSuchProcess):
                for path in {link.laddr for link in process.net_connections("unix")} - {""}:
                    Path(path).unlink(missing_ok=True)
                process.kill()

    def assert_nothing_runs(self):
        self.end_keepers()  # and with them the agents that they keep
        try:
            wait_for(lambda: not processes_under(self.folder), seconds=10)
        except AssertionError:
            raise AssertionError(self.command_lines()) from None


class PodctlHere(Podctl):
    """This has the methods of the given `Podctl` and shares its state, but runs commands in this process."""

    def __init__(self, podctl, in_process):
        vars(self).update(vars(podctl))
        self._in_process = in_process

    def attempt(self, *arguments):
        with mock.patch.dict(os.environ, self.variables | {"PODCTL_KEEP_SECONDS": "0"}, clear=True):
            result = Result(*self._in_process(*arguments))
        assert "Traceback" not in result.stderr, str(result)
        return result


@contextlib.contextmanager
def on_a_small_disk(folder):
    """podctl, with its state and its local pods' homes on 8 MiB, in a mount namespace of their own."""
    (folder / "state").mkdir(parents=True)
    line = f"mount -t tmpfs -o size=8m small {folder}/state && echo mounted && read x"
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", line]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "This test needs user namespaces."
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Podctl(folder, {}, [*enter, f"--wd={folder}", sys.executable, "-m", "podctl"]), enter
