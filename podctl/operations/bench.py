"""Run `trainer.operations.bench` on every worker, and combine their measurements."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import BaseModel

from podctl.deploy.bundle import build_bundle
from podctl.deploy.environment import Environment
from podctl.deploy.hardware import Hardware, choose_hardware
from podctl.deploy.operations import PodSession, Receive, open_pod
from podctl.deploy.progress import Progress
from podctl.pods.pod import Pod
from trainer.spec import operations
from trainer.spec.operations import BenchResult, Reply, Request, request

_SLOW_SHARE = 0.8  # A worker is slow below this share of the median rate.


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
class ReservedPod:
    """A reserved pod with the trainer deployed, on which any number of operations can run."""

    pod: Pod
    hardware: Hardware
    environment: Environment
    session: PodSession
    timeout: float  # seconds for each operation
    progress: Progress

    def run(
        self, request: Request[Reply], variables: Mapping[str, str] = {}, receive: Receive | None = None
    ) -> dict[int, Reply]:
        receive = receive or (lambda message: self.progress.say(str(message["progress"])))
        return self.session.run(request, self.hardware, receive, variables, self.timeout)


@contextlib.contextmanager
def reserve_pod(
    pod: Pod, platform: str | None, cpu_devices: int, timeout: float, progress: Progress
) -> Iterator[ReservedPod]:
    with open_pod(pod, progress) as session:
        hardware = choose_hardware(pod, session.facts, platform, cpu_devices)
        session.reserve(hardware, "bench")
        environment = session.choose_environment(hardware.platform, None)
        session.deploy(build_bundle(None, session.fleet), environment)
        yield ReservedPod(pod, hardware, environment, session, timeout, progress)


def run_bench(pod: ReservedPod) -> Bench:
    return combine_measurements(pod.pod.name, pod.hardware, pod.run(request(operations.bench)))


def combine_measurements(pod: str, hardware: Hardware, replies: Mapping[int, BenchResult]) -> Bench:
    accelerator = hardware.accelerator
    peak = accelerator.peak_flops / accelerator.devices if accelerator else None
    workers = [
        WorkerBench(
            worker=index,
            kernel_errors={
                key: size if math.isfinite(size) else None for key, size in reply["kernel_errors"].items()
            },
            kernels_agree=reply["kernels_agree"],
            matmul_flops=reply["matmul_flops"],
            step_flops=reply["step_flops"],
            mfu=reply["step_flops"] / peak if peak else None,
        )
        for index, reply in sorted(replies.items())
    ]
    slow: set[int] = set()
    for rate in ("matmul_flops", "step_flops"):
        median = statistics.median_high(reply[rate] for reply in replies.values())
        slow |= {index for index, reply in replies.items() if reply[rate] < _SLOW_SHARE * median}
    pod_step_flops = min(reply["pod_step_flops"] for reply in replies.values())
    rates = [reply["collective_bytes_per_second"] for reply in replies.values()]
    return Bench(
        pod=pod,
        devices=hardware.devices,
        device_kind=replies[0]["device_kind"],
        precision=replies[0]["precision"],
        kernel_sizes=replies[0]["kernel_sizes"],
        peak_flops=peak,
        collective_bytes_per_second={kind: min(rate[kind] for rate in rates) for kind in rates[0]},
        step_flops=pod_step_flops,
        mfu=pod_step_flops / peak if peak else None,
        slow_workers=sorted(slow),
        workers=workers,
    )
