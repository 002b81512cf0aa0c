"""Run `trainer.operations` as a child process: here, or on a pod's first worker."""

import contextlib
import functools
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from podctl import shipped
from podctl.deploy.bundle import build_bundle, user_code_files, user_files
from podctl.deploy.environment import (
    KEEP_FREED_MEMORY,
    TRAINER_PYTHONS,
    choose_environment,
    forwarded_variables,
    locked_package,
    locked_uv,
    pinned_versions,
    pythons_of,
)
from podctl.deploy.hardware import usual_platform
from podctl.deploy.launched_files import NONE_LAUNCHED, STAGED_ROOT, LaunchedFiles
from podctl.deploy.progress import Progress, wait_for_pod
from podctl.deploy.stage import Staged, describe_workers, stage
from podctl.home import home
from podctl.notices import notify
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.commands.endings import STDERR, STDOUT, Ending
from podctl.remote.commands.run import run_on
from podctl.remote.commands.shared_input import SharedInput
from podctl.remote.ssh.quoting import command_line
from podctl.remote.transfer.bundle import refusals_as
from podctl.remote.worker.agent import environment, installing
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.system import probe
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.recipe.origins import MODEL_TOOLS
from trainer.spec.recipe.parts import NamedFiles

Message = dict[str, Any]

# -P keeps the current folder, which may hold a trainer.py of the user's, off the module path.
_ARGUMENTS = ["-P", "-m", "trainer.operations"]
# Opening a TPU would take it from a run, or hang.
_VARIABLES = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PYTHONUTF8": "1", "TQDM_DISABLE": "1"}
_SECONDS_TO_END = 5


class InstallError(UserError):
    """The tool's environment could not be installed. The message's first line gives the cause."""


class ToolDied(WorkError):
    """It gave neither an answer nor an error."""

    def __init__(self, status: int | None) -> None:
        # A worker's shell reports a signal as 128 plus its number.
        number = -status if status and status < 0 else (status or 0) - 128
        self.signal = {member.value: member.name for member in signal.Signals}.get(number)
        ending = f"was killed by {self.signal}" if self.signal else f"ended with status {status}"
        super().__init__(f"The trainer's process {ending}.")


def run_tool(
    request: Message,
    named: NamedFiles | None,
    pod: Pod | None,
    progress: Progress,
    receive: Callable[[Message], None] | None = None,
    *,
    platform: str | None = None,
    launched: LaunchedFiles = NONE_LAUNCHED,
) -> Message:
    """Returns the tool's summary. It needs the `named` files, and the libraries of `platform`."""
    listener = ToolListener(receive)
    if pod:
        status = _run_on_pod(request, named, launched, pod, platform, progress, listener)
    else:
        if named:
            user_code_files(launched.remainder(named))  # refuses what launch would
        staged = user_files(named, None, launched, with_weights=False) if named and launched.copies else {}
        with_eval = request["tool"] == "eval" and bool(named and named.eval)
        python = _python_here(platform or "cpu", with_eval, named.requirements if named else (), progress)
        status = _run_here(request, python, staged, listener)
    return listener.summary(status)


class ToolListener:
    def __init__(self, receive: Callable[[Message], None] | None) -> None:
        self._receive = receive
        self._rests = {STDOUT: bytearray(), STDERR: bytearray()}
        self.last: Message = {}

    def output(self, worker: int, stream: str, data: bytes) -> None:
        rest = self._rests[stream]
        rest += data
        if b"\n" not in data:
            return
        *lines, self._rests[stream] = rest.split(b"\n")
        for line in lines:
            if stream == STDERR or not line.startswith(b"{"):
                notify(line.decode(errors="replace"))
            elif "note" in (message := json.loads(line)):
                notify(message["note"])
            elif "summary" in message or "error" in message:
                self.last = message
            elif self._receive:
                self._receive(message)

    def ended(self, worker: int, ending: Ending) -> None:
        pass

    def summary(self, status: int | None) -> Message:
        if error := self.last.get("error"):
            kind = RequestError if error["exit_status"] == RequestError.exit_status else WorkError
            raise kind(error["message"], hint=error["hint"])
        if "summary" not in self.last:
            raise ToolDied(status)
        return self.last["summary"]


def _run_here(request: Message, python: str, staged: Mapping[str, Path], listener: ToolListener) -> int:
    """The tool finds the `staged` files in place of those that this machine has at their paths."""
    with tempfile.TemporaryDirectory() as search_path:
        # The trainer alone: beside it lie the packages of this Python, which may be another.
        Path(search_path, "trainer").symlink_to(shipped.TRAINER)
        root = f"{search_path}/{STAGED_ROOT}"
        for path, source in staged.items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(source, root + path)
        command = [python, *_ARGUMENTS, *([root] if staged else [])]
        pipe, variables = subprocess.PIPE, os.environ | _VARIABLES | {"PYTHONPATH": search_path}
        variables |= KEEP_FREED_MEMORY if request["tool"] == "eval" else {}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables) as child:
            assert child.stdin and child.stdout and child.stderr  # noqa: PT018
            relay = threading.Thread(target=_relay, args=(child.stderr, STDERR, listener), daemon=True)
            relay.start()
            try:
                with contextlib.suppress(BrokenPipeError), child.stdin:
                    child.stdin.write(_encoded(request, {}))
                _relay(child.stdout, STDOUT, listener)
            except BaseException:
                child.kill()
                raise
            relay.join(_SECONDS_TO_END)
        return child.returncode


def _relay(pipe: IO[bytes], stream: str, listener: ToolListener) -> None:
    with contextlib.suppress(OSError) if stream == STDERR else contextlib.nullcontext():
        for data in iter(functools.partial(os.read, pipe.fileno(), 1 << 16), b""):
            listener.output(0, stream, data)


def _has_locked_libraries(platform: str, with_eval: bool) -> bool:
    """Whether podctl was installed with the right extra, in the very versions that a run would use."""
    names = [wanted["name"] for wanted in locked_package("podctl")[0]["optional-dependencies"]["train"]]
    for name in names + ["libtpu"] * (platform == "tpu") + ["lm-eval"] * with_eval:
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return False
        if version not in pinned_versions(name):
            return False
    return True


def _python_here(platform: str, with_eval: bool, requirements: Sequence[str], progress: Progress) -> str:
    """This one if it will do. Otherwise, for the CPU, that of the environment which local pods use too."""
    if not requirements and _has_locked_libraries(platform, with_eval):
        return sys.executable
    os.environ["PODCTL_CACHE"] = str(home() / "cache")
    pythons = probe.find_pythons(TRAINER_PYTHONS)
    wanted = choose_environment(platform, [pythons], with_eval=with_eval, requirements=requirements)
    if python := environment.find_environment(name=wanted.name):
        return python
    what = "the TPU compiler" if platform == "tpu" else "the trainer's environment"
    progress.say(
        f"Installing {what}{' with lm-evaluation-harness' * with_eval} on this machine. This happens once."
    )
    base = pythons.get(wanted.python_version, wanted.python_version)
    report = functools.partial(progress.activity, 0)
    with refusals_as(InstallError):
        python = installing.build_environment(
            name=wanted.name,
            bundle=str(shipped.PROJECT),
            extra=wanted.extra,
            python=base,
            uv=locked_uv(),
            report=report,
            requirements=list(wanted.requirements),
        )
    progress.say("Installed.")
    return python


def _run_on_pod(
    request: Message,
    named: NamedFiles | None,
    launched: LaunchedFiles,
    pod: Pod,
    platform: str | None,
    progress: Progress,
    listener: ToolListener,
) -> int | None:
    wait_for_pod(pod, progress)
    workers, variables = pod.workers()[:1], forwarded_variables(pod)
    try:
        with Fleet(workers) as fleet:
            facts = describe_workers(fleet)
            fleet.call(calls.set_variables, variables=variables).require_all()
            # By default the one that a launch will reuse.
            with_eval = bool(named and named.eval)
            wanted = choose_environment(
                platform or usual_platform(pod, facts),
                pythons_of(facts),
                with_eval=with_eval,
                requirements=named.requirements if named else (),
            )
            bundle = build_bundle(
                named, fleet, with_weights=request["tool"] in MODEL_TOOLS, launched=launched
            )
            try:
                staged = stage(fleet, bundle, wanted, facts, progress)[0]
            except WorkError as error:
                raise InstallError(error.message, hint=error.hint) from None
        line = tool_line(staged, _VARIABLES | {"PYTHONPATH": staged.bundle_folder})
        with request_input(request, variables) as source:
            ending = run_on(workers, line, listener, source)[0]
    finally:
        pod.release()
    if ending.problem:
        raise WorkError(f"worker 0: {ending.problem.message}", hint=ending.problem.hint)
    return ending.exit_code


def tool_line(staged: Staged, variables: Mapping[str, object]) -> str:
    """For a worker's shell, and so with no secret."""
    settings = (f"{name}={value}" for name, value in variables.items())
    return command_line(
        ["/usr/bin/env", *settings, staged.python, *_ARGUMENTS, f"{staged.bundle_folder}/{STAGED_ROOT}"]
    )


@contextlib.contextmanager
def request_input(request: Message, variables: dict[str, str]) -> Iterator[SharedInput]:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(_encoded(request, variables))
        file.seek(0)
        yield SharedInput(file.fileno())


def _encoded(request: Message, variables: dict[str, str]) -> bytes:
    """The variables may hold secrets, so they go on standard input."""
    return json.dumps(request | {"variables": variables}).encode() + b"\n"
