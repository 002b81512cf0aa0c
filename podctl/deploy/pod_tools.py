"""Run `trainer.operations` on every worker of a pod at once, as one JAX program."""

from collections.abc import Callable, Mapping

from podctl.deploy.bundle import build_bundle
from podctl.deploy.environment import (
    Environment,
    Facts,
    choose_environment,
    forwarded_variables,
    pythons_of,
    slice_variables,
    trainer_variables,
)
from podctl.deploy.hardware import Hardware, choose_hardware, usual_platform
from podctl.deploy.launched_files import LaunchedFiles
from podctl.deploy.progress import Progress, wait_for_pod
from podctl.deploy.reservation import reserve
from podctl.deploy.stage import Staged, describe_workers, stage
from podctl.deploy.tools import Message, ToolListener, request_input, run_tool, tool_line
from podctl.deploy.tpu_check import check_tpus
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.commands.endings import STDERR, Ending
from podctl.remote.commands.run import run_on
from podctl.remote.worker.protocol import calls
from podctl.remote.worker.system.tpu_lock import SECONDS_TO_LET_GO
from trainer.spec.errors import RequestError, UserError, WorkError
from trainer.spec.recipe.parts import NamedFiles

_MAX_LOG_BYTES, _LOG_LINES_SHOWN = 2000, 5

Receive = Callable[[Message], None]


def run_sharded(
    request: Message,
    named: NamedFiles,
    launched: LaunchedFiles,
    pod: Pod,
    platform: str | None,
    cpu_devices: int,
    progress: Progress,
    receive: Receive,
) -> Message:
    """`eval` or `generate`, with the model spread over the pod. Returns the first worker's summary."""
    wait_for_pod(pod, progress)
    try:
        with Fleet(pod.workers()) as fleet:
            facts = describe_workers(fleet)
            fleet.call(calls.set_variables, variables=forwarded_variables(pod)).require_all()
            try:
                bundle = build_bundle(named, fleet, launched=launched)
            except RequestError as lack:
                with Fleet(fleet.workers[:1]) as first:
                    build_bundle(named, first, launched=launched)
                progress.say(f"{lack.message} So worker 0 does this alone, on its CPU.")
            else:
                hardware = _free_hardware(fleet, pod, facts, platform, cpu_devices, request, progress)
                environment = _environment(fleet, pod, hardware, facts, named)
                staged = stage(fleet, bundle, environment, facts, progress)
                return run_together(request, fleet, pod, hardware, staged, receive)[0]
    finally:
        pod.release()
    return run_tool(request, named, pod, progress, receive, launched=launched)


def _free_hardware(
    fleet: Fleet,
    pod: Pod,
    facts: Facts,
    platform: str | None,
    cpu_devices: int,
    request: Message,
    progress: Progress,
) -> Hardware:
    """The CPUs can be shared with a run, and an accelerator cannot."""
    try:
        hardware = choose_hardware(pod, facts, platform, cpu_devices)
        if hardware.platform != "cpu":
            take_devices(fleet, pod, hardware, f"podctl {request['tool']}", progress)
    except WorkError as error:
        if platform:
            raise
        progress.say(f"{error.message}\nSo the workers' CPUs do this, which is far slower.")
        return choose_hardware(pod, facts, "cpu", cpu_devices)
    return hardware


def _environment(fleet: Fleet, pod: Pod, hardware: Hardware, facts: Facts, named: NamedFiles) -> Environment:
    """An accelerator's, if a run has installed it, does for the CPUs too."""
    usual, own = (
        choose_environment(
            platform, pythons_of(facts), with_eval=bool(named.eval), requirements=named.requirements
        )
        for platform in (usual_platform(pod, facts), hardware.platform)
    )
    is_there = all(fleet.call(calls.find_environment, name=usual.name).require_all().values())
    return usual if is_there and hardware.platform == "cpu" else own


def take_devices(fleet: Fleet, pod: Pod, hardware: Hardware, command: str, progress: Progress) -> None:
    """Until the fleet closes."""
    reserve(fleet, pod.name, command)
    if hardware.platform == "tpu":
        check_tpus(pod, fleet, progress, must_be_free=True)


def run_together(
    request: Message,
    fleet: Fleet,
    pod: Pod,
    hardware: Hardware,
    staged: Mapping[int, Staged],
    receive: Receive,
    timeout: float | None = None,
) -> dict[int, Message]:
    """Returns each worker's summary. `receive` gets the first one's other messages."""
    lines, answers = _command_lines(fleet, pod, hardware, staged), _Answers(len(staged), receive)
    request = request | {"platform": hardware.platform, "devices": hardware.devices}
    try:
        with request_input(request, forwarded_variables(pod)) as source:
            run_on(fleet.workers, lines, answers, source, timeout)
    finally:
        if hardware.platform == "tpu":
            fleet.call(calls.clear_tpu_lock, seconds=SECONDS_TO_LET_GO)
    return answers.found


def _command_lines(
    fleet: Fleet, pod: Pod, hardware: Hardware, staged: Mapping[int, Staged]
) -> dict[int, str]:
    endpoints = fleet.each(
        lambda agent: agent.call(calls.spare_endpoint, address=agent.worker.internal_address)
    ).require_all()
    (host, port), lines = endpoints[0], {}
    for index, on in staged.items():
        variables = {
            **trainer_variables(hardware.platform, hardware.devices // len(staged), on.bundle_folder),
            **slice_variables(pod, fleet.workers, index),
            "PODCTL_COORDINATOR": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            "PODCTL_ADDRESS": endpoints[index][0],
            "PODCTL_PROCESS_ID": index,
            "PODCTL_PROCESS_COUNT": len(staged),
            "no_grpc_proxy": host,
            "TPU_LOG_DIR": "disabled",
        }
        lines[index] = tool_line(on, variables)
    return lines


class _Answers:
    """The first failure ends all workers, which would otherwise wait for the one that failed."""

    def __init__(self, count: int, receive: Receive) -> None:
        self.found: dict[int, Message] = {}
        self._logs = [b""] * count  # The libraries say much, so that is shown only after a failure.
        self._listeners = [ToolListener(None if index else receive) for index in range(count)]

    def output(self, worker: int, stream: str, data: bytes) -> None:
        if stream == STDERR:
            self._logs[worker] = (self._logs[worker] + data)[-_MAX_LOG_BYTES:]
            return
        self._listeners[worker].output(worker, stream, data)
        if "error" in self._listeners[worker].last:
            self.ended(worker, Ending(None))

    def ended(self, worker: int, ending: Ending) -> None:
        try:
            if ending.problem:
                raise ending.problem
            self.found[worker] = self._listeners[worker].summary(ending.exit_code)
        except UserError as error:
            log = self._logs[worker].decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
            hint = error.hint or ("\n".join(["Its log ends:", *log]) if log else None)
            if isinstance(error, RequestError):
                raise RequestError(
                    f"worker {worker}: " * (worker > 0) + error.message, hint=error.hint
                ) from None
            raise WorkError(f"worker {worker}: {error.message}", hint=hint) from None
