"""Run `trainer.operations.bench` on every worker, and judge what they found."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import BaseModel

from podctl.deploy.bundle import build_bundle
from podctl.deploy.environment import Environment, choose_environment, forwarded_variables, pythons_of
from podctl.deploy.hardware import Hardware, choose_hardware
from podctl.deploy.pod_tools import Receive, run_together, take_devices
from podctl.deploy.progress import Progress, wait_for_pod
from podctl.deploy.stage import Staged, describe_workers, stage
from podctl.deploy.tools import Message
from podctl.pods.pod import Pod
from podctl.remote.agents.fleet import Fleet
from podctl.remote.worker.protocol import calls

_SLOW_SHARE = 0.8  # of the median worker's rate


class WorkerBench(BaseModel):
    worker: int
    """The worker's number."""
    kernel_errors: dict[str, float | None]
    """Each Pallas kernel's relative error against the reference implementation. Null if not finite."""
    kernels_agree: bool
    """Whether every error is at most 0.02. If not, `bench` exits with 1."""
    matmul_flops: float
    """FLOPs per second of a large matrix product, on the worker's slowest device."""
    step_flops: float
    """Model FLOPs per second of a train step on its first device alone, unaffected by other workers."""
    mfu: float | None
    """`step_flops` / `peak_flops`. Null except on a TPU."""


class Bench(BaseModel):
    """`podctl bench --json` prints one object.

    Every rate is for one device, and is the best of five timings. The train step is that of a Llama with
    240 million parameters, or of a tiny one on CPUs.
    """

    pod: str
    """The pod's name."""
    devices: int
    """JAX devices in the whole pod."""
    device_kind: str
    """JAX's name for the device."""
    precision: str
    """The type computed in: `bfloat16`, or `float32` on CPUs."""
    kernel_sizes: str
    """The block sizes of the Pallas kernels, written as for `$PODCTL_KERNEL_SIZES`."""
    peak_flops: float | None
    """One device's stated bfloat16 peak, in FLOPs per second. Null except on a TPU."""
    collective_bytes_per_second: dict[str, float]
    """The rate at which a device sends in an `all-gather`, `all-reduce` and `all-to-all` among all
    devices, assuming that each is a ring. It is empty on a single device."""
    step_flops: float
    """Model FLOPs per second of the train step, with its weights sharded over the whole pod."""
    mfu: float | None
    """`step_flops` / `peak_flops`. Null except on a TPU."""
    slow_workers: list[int]
    """Workers whose `matmul_flops` or `step_flops` is under 80% of the median."""
    workers: list[WorkerBench]
    """Each worker's own measurements."""


@dataclass(frozen=True)
class BenchedPod:
    """Reserved and staged, for as many processes as it takes."""

    pod: Pod
    hardware: Hardware
    environment: Environment
    fleet: Fleet
    staged: Mapping[int, Staged]
    timeout: float  # of each process
    progress: Progress

    def run(self, request: Message, receive: Receive | None = None) -> dict[int, Message]:
        receive = receive or (lambda said: self.progress.say(said["progress"]))
        return run_together(request, self.fleet, self.pod, self.hardware, self.staged, receive, self.timeout)


@contextlib.contextmanager
def take_pod(
    pod: Pod, platform: str | None, cpu_devices: int, timeout: float, progress: Progress
) -> Iterator[BenchedPod]:
    wait_for_pod(pod, progress)
    try:
        with Fleet(pod.workers()) as fleet:
            facts = describe_workers(fleet)
            hardware = choose_hardware(pod, facts, platform, cpu_devices)
            take_devices(fleet, pod, hardware, "podctl bench", progress)
            fleet.call(calls.set_variables, variables=forwarded_variables(pod)).require_all()
            environment = choose_environment(hardware.platform, pythons_of(facts))
            staged = stage(fleet, build_bundle(None, fleet), environment, facts, progress)
            yield BenchedPod(pod, hardware, environment, fleet, staged, timeout, progress)
    finally:
        pod.release()


def run_bench(pod: BenchedPod) -> Bench:
    return judge(pod.pod.name, pod.hardware, pod.run({"tool": "bench"}))


def judge(pod: str, hardware: Hardware, found: Mapping[int, Message]) -> Bench:
    accelerator = hardware.accelerator
    peak = accelerator.peak_flops / accelerator.devices if accelerator else None
    workers = [
        WorkerBench(
            worker=index,
            kernel_errors={
                key: size if math.isfinite(size) else None for key, size in own["kernel_errors"].items()
            },
            mfu=peak and own["step_flops"] / peak,
            **{name: own[name] for name in ("kernels_agree", "matmul_flops", "step_flops")},
        )
        for index, own in sorted(found.items())
    ]
    slow: set[int] = set()
    for rate in ("matmul_flops", "step_flops"):
        usual = statistics.median_high(own[rate] for own in found.values())
        slow |= {index for index, own in found.items() if own[rate] < _SLOW_SHARE * usual}
    together, key = min(own["pod_step_flops"] for own in found.values()), "collective_bytes_per_second"
    return Bench(
        pod=pod,
        devices=hardware.devices,
        device_kind=found[0]["device_kind"],
        precision=found[0]["precision"],
        kernel_sizes=found[0]["kernel_sizes"],
        peak_flops=peak,
        collective_bytes_per_second={
            kind: min(own[key][kind] for own in found.values()) for kind in found[0][key]
        },
        step_flops=together,
        mfu=peak and together / peak,
        slow_workers=sorted(slow),
        workers=workers,
    )
