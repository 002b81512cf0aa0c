"""Run an operation as a child process: on this machine, on a pod's first worker, or on all of its workers."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from podctl import shipped
from podctl.deploy.bundle import build_bundle, user_code_files, user_files
from podctl.deploy.deployment import OPERATION_ARGUMENTS, deploy, describe_workers
from podctl.deploy.environment import (
    CPU_ONLY,
    KEEP_FREED_MEMORY,
    TRAINER_PYTHONS,
    Environment,
    choose_environment,
    forwarded_variables,
    locked_package,
    locked_uv,
    pinned_versions,
    pythons_of,
    slice_variables,
    trainer_variables,
)
from podctl.deploy.hardware import Hardware, choose_hardware, usual_platform
from podctl.deploy.launched_files import NO_LAUNCHED_FILES, USER_FILES, LaunchedFiles
from podctl.deploy.progress import OperationProgress, Progress, wait_for_pod
from podctl.deploy.reservation import check_tpus, reserve
from podctl.home import home
from podctl.notices import notify
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.commands.results import STDERR, STDOUT, CommandExit
from podctl.remote.commands.run import SharedInput, run_on
from podctl.remote.ssh.quoting import command_line
from podctl.remote.transfer.bundle import Bundle, refusals_as
from podctl.remote.worker.agent import installing, preflight
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.system import machine
from podctl.remote.worker.system.tpu_lock import SECONDS_TO_RELEASE
from trainer.spec.accelerators import PLATFORMS
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.operations import MODEL_OPERATIONS, Message, Reply, Request, reply_in
from trainer.spec.recipe.parts import NamedFiles

Receive = Callable[[Message], None]

_SECONDS_TO_DRAIN_STDERR = 5
_MAX_LOG_BYTES, _LOG_LINES_SHOWN = 2000, 5


class InstallError(UserError):
    """The operation's environment could not be installed. The message's first line gives the cause."""


def run_operation(
    request: Request[Reply],
    named: NamedFiles | None,
    pod: Pod | None,
    progress: OperationProgress,
    receive: Receive | None = None,
    *,
    platform: str | None = None,
    launched: LaunchedFiles = NO_LAUNCHED_FILES,
    may_install: bool = True,
) -> Reply:
    """Run an operation on the CPU of this machine or of worker 0, with the libraries of `platform`.

    Without `may_install`, any of the trainer's environments that is already installed will do.
    """
    receive = receive or functools.partial(_show_progress, progress)
    if pod is None:
        return _run_here(request, named, launched, platform or "cpu", progress, receive, may_install)
    with open_pod(pod, progress, only_first=True) as session:
        with_weights = request.operation in MODEL_OPERATIONS
        bundle = build_bundle(named, session.fleet, with_weights=with_weights, launched=launched)
        environment = session.choose_environment(platform, named)
        if not may_install:
            environment = _installed_environment(
                pythons_of(session.facts)[0],
                environment.requirements,
                lambda name: session.fleet.call(calls.find_environment, name=name).require_all()[0],
                f"worker 0 of {pod.name}",
            )
        try:
            session.deploy(bundle, environment)
        except WorkError as error:
            raise InstallError(error.message, hint=error.hint) from None
        return session.run(request, None, receive)[0]


def run_sharded(
    request: Request[Reply],
    named: NamedFiles,
    launched: LaunchedFiles,
    pod: Pod,
    platform: str | None,
    cpu_devices: int,
    command: str,
    progress: OperationProgress,
) -> Reply:
    """Run an operation with the model sharded over the pod, and return worker 0's reply."""
    with open_pod(pod, progress) as session:
        fleet = session.fleet
        try:
            bundle = build_bundle(named, fleet, launched=launched)
        except RequestError as error:  # Some worker lacks a file. Fall back to worker 0, if it has them all.
            with Fleet(fleet.workers[:1]) as first:
                build_bundle(named, first, launched=launched)
            progress.say(f"{error.message} So worker 0 does this alone, on its CPU.")
        else:
            try:
                hardware = choose_hardware(pod, session.facts, platform, cpu_devices)
                if hardware.platform != "cpu":  # The CPUs can be shared with a run.
                    session.reserve(hardware, command)
            except WorkError as error:
                if platform:
                    raise
                progress.say(f"{error.message}\nSo the workers' CPUs do this, which is far slower.")
                hardware = choose_hardware(pod, session.facts, "cpu", cpu_devices)
            # CPU work reuses the TPU's or GPU's environment, if a run has installed it.
            environment = session.choose_environment(None, named)
            if hardware.platform != "cpu" or not all(
                fleet.call(calls.find_environment, name=environment.name).require_all().values()
            ):
                environment = session.choose_environment(hardware.platform, named)
            session.deploy(bundle, environment)
            return session.run(request, hardware, functools.partial(_show_progress, progress))[0]
    return run_operation(request, named, pod, progress, launched=launched)


def _show_progress(progress: OperationProgress, message: Message) -> None:
    if isinstance(state := message["progress"], str):
        progress.activity(0, state)
    else:
        progress.advance(state)


@contextlib.contextmanager
def open_pod(pod: Pod, progress: Progress, *, only_first: bool = False) -> Iterator["PodSession"]:
    wait_for_pod(pod, progress)
    try:
        with Fleet(pod.workers()[:1] if only_first else pod.workers()) as fleet:
            yield PodSession(pod, fleet, progress)
    finally:
        pod.release()


class PodSession:
    """Connections to a pod's workers, over which the trainer is deployed once and then runs operations."""

    def __init__(self, pod: Pod, fleet: Fleet, progress: Progress) -> None:
        self.pod, self.fleet, self._progress = pod, fleet, progress
        self.facts = describe_workers(fleet)
        fleet.call(calls.set_variables, variables=forwarded_variables(pod)).require_all()

    def reserve(self, hardware: Hardware, command: str) -> None:
        """Reserve the accelerators until the session closes."""
        reserve(self.fleet, self.pod.name, f"podctl {command}")
        if hardware.platform == "tpu":
            check_tpus(self.pod, self.fleet, self._progress, must_be_free=True)

    def choose_environment(self, platform: str | None, named: NamedFiles | None) -> Environment:
        """Choose for `platform`. If that is None, choose as a launch on this pod would."""
        return choose_environment(
            platform or usual_platform(self.pod, self.facts),
            pythons_of(self.facts),
            with_eval=bool(named and named.eval),
            requirements=named.requirements if named else (),
        )

    def deploy(self, bundle: Bundle, environment: Environment) -> None:
        self._deployed = deploy(self.fleet, bundle, environment, self.facts, self._progress)

    def run(
        self,
        request: Request[Reply],
        hardware: Hardware | None,
        receive: Receive,
        variables: Mapping[str, str] = {},
        timeout: float | None = None,
    ) -> dict[int, Reply]:
        """Return each worker's reply. If `hardware` is given, the processes form one JAX program on it."""
        platform, devices = (hardware.platform, hardware.devices) if hardware else (None, 1)
        listener = _Listener(receive, is_alone=not hardware)
        lines = {}
        by_worker = self._cluster_variables(hardware) if hardware else {0: CPU_ONLY}
        for index, deployed in self._deployed.items():
            public = by_worker[index] | {"PYTHONPATH": deployed.bundle_folder}
            settings = (f"{name}={value}" for name, value in public.items())
            lines[index] = command_line(["/usr/bin/env", *settings, *deployed.operation_command])
        # The user's variables may be secrets, so they go in the request and not on the command line.
        text = request.encode({**forwarded_variables(self.pod), **variables}, platform, devices)
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(text.encode())
            file.seek(0)
            try:
                run_on(self.fleet.workers, lines, listener, SharedInput(file.fileno()), timeout)
            finally:
                if platform == "tpu":
                    self.fleet.call(calls.clear_tpu_lock, seconds=SECONDS_TO_RELEASE)
        return listener.replies

    def _cluster_variables(self, hardware: Hardware) -> dict[int, dict[str, str]]:
        endpoints = self.fleet.each(
            lambda agent: agent.call(calls.spare_endpoint, address=agent.worker.internal_address)
        ).require_all()
        host, port = endpoints[0]
        count = len(endpoints)
        return {
            index: {
                **trainer_variables(hardware.platform, hardware.devices // count, deployed.bundle_folder),
                **slice_variables(self.pod, self.fleet.workers, index),
                "PODCTL_COORDINATOR": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
                "PODCTL_ADDRESS": endpoints[index][0],
                "PODCTL_PROCESS_ID": str(index),
                "PODCTL_PROCESS_COUNT": str(count),
                "no_grpc_proxy": host,
                "TPU_LOG_DIR": "disabled",
            }
            for index, deployed in self._deployed.items()
        }


class _Listener:
    """Parse the output of an operation's processes, and pass worker 0's progress messages to `receive`."""

    def __init__(self, receive: Receive, *, is_alone: bool) -> None:
        self.replies: dict[int, Any] = {}
        self._receive, self._is_alone = receive, is_alone
        self._unread = defaultdict[tuple[int, str], bytearray](bytearray)
        self._last = defaultdict[int, Message](Message)

    def output(self, worker: int, stream: str, data: bytes) -> None:
        unread = self._unread[worker, stream]
        unread += data
        if stream == STDERR and not self._is_alone:
            del unread[:-_MAX_LOG_BYTES]  # The libraries log a lot. Keep the end, to show after a failure.
        elif b"\n" in data:
            *lines, self._unread[worker, stream] = unread.split(b"\n")
            for line in lines:
                if stream == STDERR or not line.startswith(b"{"):
                    notify(line.decode(errors="replace"))
                else:
                    self._handle(worker, json.loads(line))

    def _handle(self, worker: int, message: Message) -> None:
        if "note" in message:
            notify(message["note"])
        elif "summary" in message or "error" in message:
            self._last[worker] = message
            if "error" in message and not self._is_alone:
                self.ended(
                    worker, CommandExit(None)
                )  # This raises, and so ends the others, which would hang.
        elif worker == 0:
            self._receive(message)

    def ended(self, worker: int, ending: CommandExit) -> None:
        try:
            if ending.problem:
                raise ending.problem
            self.replies[worker] = reply_in(self._last[worker], ending.exit_code)
        except UserError as error:
            if self._is_alone and not ending.problem:
                raise
            message = f"worker {worker}: {error.message}"
            if isinstance(error, RequestError) and not self._is_alone:
                raise RequestError(message if worker else error.message, hint=error.hint) from None
            log = self._unread[worker, STDERR].decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
            hint = error.hint or ("\n".join(["Its log ends:", *log]) if log else None)
            raise WorkError(message, hint=hint) from None


def _run_here(
    request: Request[Reply],
    named: NamedFiles | None,
    launched: LaunchedFiles,
    platform: str,
    progress: Progress,
    receive: Receive,
    may_install: bool,
) -> Reply:
    listener = _Listener(receive, is_alone=True)
    if named:
        user_code_files(launched.remainder(named))  # This refuses missing files, as a launch does.
    # A run's stored copies are linked into a temporary root, where the operation looks for files first.
    files = user_files(named, None, launched, with_weights=False) if named and launched.copies else {}
    is_eval = request.operation == "evaluate_model"
    with_harness = is_eval and bool(named and named.eval)
    python = _python_here(platform, with_harness, named.requirements if named else (), progress, may_install)
    with tempfile.TemporaryDirectory() as search_path:
        # Link only the trainer, since the packages beside it may be for another Python.
        Path(search_path, "trainer").symlink_to(shipped.TRAINER)
        root = f"{search_path}/{USER_FILES}"
        for path, source in files.items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(source, root + path)
        command = [python, *OPERATION_ARGUMENTS, *([root] if files else [])]
        variables = os.environ | CPU_ONLY | {"PYTHONPATH": search_path}
        variables |= KEEP_FREED_MEMORY if is_eval else {}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables) as child:
            assert child.stdin and child.stdout and child.stderr  # noqa: PT018
            relay = threading.Thread(target=_relay, args=(child.stderr, STDERR, listener), daemon=True)
            relay.start()
            try:
                with contextlib.suppress(BrokenPipeError), child.stdin:
                    child.stdin.write(request.encode({}).encode())
                _relay(child.stdout, STDOUT, listener)
            except BaseException:
                child.kill()
                raise
            relay.join(_SECONDS_TO_DRAIN_STDERR)
    listener.ended(0, CommandExit(child.returncode))
    return listener.replies[0]


def _relay(pipe: IO[bytes], stream: str, listener: _Listener) -> None:
    with contextlib.suppress(OSError) if stream == STDERR else contextlib.nullcontext():
        for data in iter(functools.partial(os.read, pipe.fileno(), 1 << 16), b""):
            listener.output(0, stream, data)


def _has_locked_libraries(platform: str, with_eval: bool) -> bool:
    """Return whether this Python has the trainer's libraries, in the exact versions that a run would use."""
    names = [package["name"] for package in locked_package("podctl")[0]["optional-dependencies"]["train"]]
    names += ["libtpu"] if platform == "tpu" else []
    names += ["lm-eval"] if with_eval else []
    try:
        return all(importlib.metadata.version(name) in pinned_versions(name) for name in names)
    except importlib.metadata.PackageNotFoundError:
        return False


def _installed_environment(
    pythons: Mapping[str, str], requirements: Sequence[str], find: Callable[[str], str | None], place: str
) -> Environment:
    for platform, with_wandb, with_eval in itertools.product(PLATFORMS, (False, True), (False, True)):
        environment = choose_environment(
            platform, [pythons], with_wandb=with_wandb, with_eval=with_eval, requirements=requirements
        )
        if find(environment.name):
            return environment
    libraries = ", ".join(["JAX", *requirements])
    raise InstallError(
        f"{libraries} and the trainer's other libraries are not on {place}, in the locked versions.",
        hint="A first run installs them, and so does a plan without --no-compiler.",
    )


def _python_here(
    platform: str, with_eval: bool, requirements: Sequence[str], progress: Progress, may_install: bool
) -> str:
    """Return this Python if it has the libraries, or else that of an environment which local pods use too."""
    if not requirements and _has_locked_libraries(platform, with_eval):
        return sys.executable
    os.environ["PODCTL_CACHE"] = str(home() / "cache")
    pythons = machine.find_pythons(TRAINER_PYTHONS)
    environment = choose_environment(platform, [pythons], with_eval=with_eval, requirements=requirements)
    if not may_install:
        environment = _installed_environment(
            pythons, requirements, lambda name: preflight.find_environment(name=name), "this machine"
        )
    if python := preflight.find_environment(name=environment.name):
        return python
    what = "the TPU compiler" if platform == "tpu" else "the trainer's environment"
    harness = " with lm-evaluation-harness" if with_eval else ""
    progress.say(f"Installing {what}{harness} on this machine. This happens once.")
    with refusals_as(InstallError):
        python = installing.build_environment(
            name=environment.name,
            bundle=str(shipped.PROJECT),
            extra=environment.extra,
            python=environment.base_python(pythons),
            uv=locked_uv(),
            report=functools.partial(progress.activity, 0),
            requirements=list(environment.requirements),
        )
    progress.say("Installed.")
    return python
