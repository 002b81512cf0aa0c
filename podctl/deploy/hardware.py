"""Work out which devices a pod trains on, from what its workers report and what the user asks for."""

from collections.abc import Mapping
from dataclasses import dataclass

from podctl.deploy.environment import Facts
from podctl.pods.pod import Pod
from podctl.remote.ranges import group_workers, name_workers
from trainer.spec.accelerators import (
    FAMILIES,
    PLATFORMS,
    Accelerator,
    canonical_hardware_name,
    parse_accelerator,
)
from trainer.spec.errors import RequestError, WorkError, counted

_CPU_HINT = "To train on the workers' CPUs on purpose, pass --platform cpu."


@dataclass(frozen=True)
class Hardware:
    platform: str
    devices: int
    accelerator: Accelerator | None = None  # the TPU type of one slice
    slices: int = 1

    @property
    def section_names(self) -> list[str]:
        """The names of the recipe's `hardware` sections that apply, with the most specific last."""
        return sections_for(self.accelerator.name if self.accelerator else self.platform)

    def __str__(self) -> str:
        kind = self.accelerator.name if self.accelerator else self.platform.upper()
        slices = f" in {self.slices} slices" if self.slices > 1 else ""
        return counted(self.devices, f"{kind} device") + slices


def sections_for(hardware: str) -> list[str]:
    name = canonical_hardware_name(hardware)
    return [name] if name in PLATFORMS else list(dict.fromkeys(["tpu", name.partition("-")[0], name]))


def usual_platform(pod: Pod, facts: Facts) -> str:
    if pod.is_local:  # Local workers cannot share one machine's accelerator.
        return "cpu"
    if pod.settings.accelerator or any(worker["tpu_chips"] for worker in facts.values()):
        return "tpu"
    return "gpu" if any(worker["gpus"] for worker in facts.values()) else "cpu"


def choose_hardware(pod: Pod, facts: Facts, platform: str | None, cpu_devices: int) -> Hardware:
    declared = parse_accelerator(pod.settings.accelerator) if pod.settings.accelerator else None
    platform = platform or usual_platform(pod, facts)
    if platform == "cpu":
        return Hardware("cpu", len(facts) * cpu_devices)
    if cpu_devices != 1:
        raise RequestError(f"--cpu-devices does not apply to {platform.upper()}s.", hint=_CPU_HINT)
    if pod.is_local and pod.size > 1:
        raise RequestError(f"Local workers cannot share a {platform.upper()}.", hint="Use --pod local:1.")
    if platform == "gpu":
        chips = {index: ("GPU", worker["gpus"]) for index, worker in facts.items()}
        _, count = _same_everywhere(pod, "GPU", chips)
        return Hardware("gpu", len(facts) * count)
    chips = {index: (worker["tpu_family"] or "", worker["tpu_chips"]) for index, worker in facts.items()}
    family, count = _same_everywhere(pod, "TPU", chips)
    actual = Accelerator(FAMILIES[family], len(facts) // pod.slices * count)
    if declared and actual != declared:
        raise WorkError(
            f"{pod.name} should be a {declared.name}, but its workers make a {actual.name}.",
            hint="Add the pod again with all of its hosts and the right --accelerator.",
        )
    return Hardware("tpu", actual.devices * pod.slices, actual, pod.slices)


def _same_everywhere(pod: Pod, noun: str, chips: Mapping[int, tuple[str, int]]) -> tuple[str, int]:
    if lacking := [index for index, (_, count) in chips.items() if not count]:
        raise WorkError(
            f"{pod.name} should have {noun}s, but there is none on {name_workers(lacking)}.", hint=_CPU_HINT
        )
    kinds = group_workers(chips)
    if len(kinds) > 1:
        listed = "; ".join(
            f"{count} x {name} on {name_workers(indices)}" for (name, count), indices in kinds.items()
        )
        raise WorkError(f"The workers of {pod.name} differ: {listed}.", hint="A pod's workers must be alike.")
    return next(iter(kinds))
