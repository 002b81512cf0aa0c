"""Try kernel sizes and then XLA flags for `bench --tune`, and keep the fastest that give correct results.

libtpu ends its process over a flag that it does not know, so each set of flags gets a process of its own.
"""

import importlib.metadata
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from podctl.deploy.environment import forwarded_variables
from podctl.deploy.hardware import Hardware
from podctl.deploy.progress import Progress
from podctl.deploy.tuning import Candidate, Tuning, compiler_digest, kind_of
from podctl.deploy.xla_flags import combine, default_flags, flag_sets, flags_variable
from podctl.operations.bench import Bench, ReservedPod, combine_measurements
from trainer.spec import operations
from trainer.spec.errors import WorkError
from trainer.spec.kernel_sizes import (
    RELEASED,
    SIZES_VARIABLE,
    SMALLEST_VMEM,
    TOLERANCE,
    KernelSizes,
    parse_sizes,
    usable_vmem_mib,
)
from trainer.spec.operations import KernelMeasurement, Message, StepMeasurement, TimedStep, request


def kernel_candidates(hardware: Hardware) -> list[tuple[str, KernelSizes]]:
    """List the sizes to try, each with the name of the kernel that it is for."""
    family = hardware.accelerator.family if hardware.accelerator else SMALLEST_VMEM
    vmem = usable_vmem_mib(family)
    has_room = family.vmem_mib > SMALLEST_VMEM.vmem_mib
    blocks = [None, 512, 1024] if has_room else [None, 512]  # For the bench's rows, `auto` means 256.
    budgets = [0, vmem, vmem // 2, vmem // 4] if has_room else [0, vmem]
    return [
        *(("attention", KernelSizes(block, fuses, 0)) for block in blocks for fuses in (False, True)),
        *(("grouped_matmul", replace(RELEASED, matmul_mib=budget)) for budget in budgets),
    ]


_NOISE = 0.02  # Other flags must save this share of the time, and the defaults must not lose more.
_CAUSES = {
    "unknown flag": ("unknown flag", "unknown command line flag", "retired flag"),
    "timed out": ("timed out",),
    "connection lost": ("connection was lost",),
    "VMEM": ("vmem",),
    "HBM": ("hbm",),
    "Mosaic": ("mosaic",),
    "killed": ("killed by",),
}


class TuningResult(NamedTuple):
    tuning: Tuning
    bench: Bench | None
    failure: WorkError | None  # why nothing was kept


def tune(pod: ReservedPod, progress: Progress) -> TuningResult:
    """Tune the pod. Save the file even after a failure, since that is when a bug report needs it."""
    tuner = _Tuner(pod, progress)
    bench, sizes, flags, failure = None, None, [], None
    try:
        fastest = tuner.try_kernels()
        replies = pod.run(request(operations.bench), tuner.variables(fastest))
        bench = combine_measurements(pod.pod.name, pod.hardware, replies)
        if not all(worker.kernels_agree for worker in bench.workers):
            raise WorkError("The fastest sizes of the two kernels fail the self-check together.")
        # The bench falls back to the released sizes if the train step fails with the fastest ones.
        sizes = parse_sizes(bench.kernel_sizes, None)
        flags = tuner.try_flags(sizes, list(replies.values()))
    except WorkError as error:
        failure = error
    tuning = Tuning(
        kind=kind_of(pod.hardware),
        made=time.time(),
        compiler=compiler_digest(pod.environment.python_version),
        versions={"podctl": importlib.metadata.version("podctl"), **tuner.versions},
        kernel_sizes=str(sizes) if sizes else None,
        flags=flags,
        trials=tuner.candidates,
        bench=bench.model_dump(exclude={"pod"}) if bench else None,
    )
    for candidate in tuning.trials:
        if sizes is None or (candidate.subject != "flags" and sizes != fastest):
            candidate.is_kept = False
    tuning.save(tuning.path)
    return TuningResult(tuning, bench, failure)


class _Tuner:
    def __init__(self, pod: ReservedPod, progress: Progress) -> None:
        self._pod, self._say = pod, progress.say
        self._flags_variable = flags_variable(pod.hardware.platform)
        self.candidates: list[Candidate] = []
        self.versions: dict[str, str] = {}
        for name in sorted({self._flags_variable, SIZES_VARIABLE} & forwarded_variables(pod.pod).keys()):
            self._say(f"The trials run without your {name}. A launch that has it keeps to yours.")

    def variables(self, sizes: KernelSizes, flags: Sequence[str] = ()) -> dict[str, str]:
        return {SIZES_VARIABLE: str(sizes), self._flags_variable: " ".join(flags)}

    def try_kernels(self) -> KernelSizes:
        """Measure all sizes in one process. If a size kills it, start another process for the rest."""
        waiting = kernel_candidates(self._pod.hardware)
        has_started = False
        self._say(f"Trying {len(waiting)} sizes of the kernels.")

        def record(result: dict[str, Any]) -> None:
            kernel, sizes = waiting.pop(0)
            self._record(subject=kernel, name=_describe(kernel, sizes), setting=str(sizes), **result)

        def receive(message: Message) -> None:
            nonlocal has_started
            has_started = True
            self.versions |= message.get("versions", {})
            if "measurement" in message:
                record(_judge_kernel(message["measurement"]))

        while waiting:
            has_started = False
            names = [(kernel, str(sizes)) for kernel, sizes in waiting]
            operation = request(operations.try_kernels, candidates=names)
            try:
                self._pod.run(operation, self.variables(RELEASED), receive)
            except WorkError as error:
                if not has_started:  # The process died before it tried any size, so the pod is at fault.
                    raise
                if waiting:
                    record(_failed("died", error.with_hint))
        attention, matmul = map(self._keep_fastest, ("attention", "grouped_matmul"))
        return replace(attention, matmul_mib=matmul.matmul_mib)

    def try_flags(self, sizes: KernelSizes, baseline: Sequence[StepMeasurement]) -> list[str]:
        """Try the defaults, and then each set on top of those kept, so that the final flags ran together."""
        kept: list[str] = []
        expected = baseline[0]["pod_step"]
        best = self._record(subject="flags", name="none", setting="", **_judge_step(baseline, expected))
        defaults = default_flags(self._pod.hardware)
        for name, added in {"defaults": defaults, **flag_sets(self._pod.hardware)}.items():
            if (flags := combine(kept + added)) == kept:
                continue
            try:
                replies = self._pod.run(request(operations.try_step), self.variables(sizes, flags))
                result = _judge_step(replies.values(), expected)
            except WorkError as error:
                result = _failed("died", error.with_hint)
            candidate = self._record(subject="flags", name=name, setting=" ".join(flags), **result)
            limit = _seconds(best) * (1 + _NOISE if added is defaults else 1 - _NOISE)
            if candidate.outcome == "passed" and _seconds(candidate) <= limit:
                candidate.is_kept = True
                best, kept = candidate, flags
        best.is_kept = True
        return kept

    def _keep_fastest(self, kernel: str) -> KernelSizes:
        passed = [item for item in self.candidates if item.subject == kernel and item.outcome == "passed"]
        if not passed:
            raise WorkError(
                f"No size of the Pallas {kernel.replace('_', ' ')} kernel passed.",
                hint=f"Train with --set model.{kernel}=reference.",
            )
        fastest = min(passed, key=_seconds)
        fastest.is_kept = True
        return parse_sizes(fastest.setting, None)

    def _record(self, printed: str = "", **fields: Any) -> Candidate:
        """Record and show a candidate's result. `printed` may hold an address, so it is only shown."""
        candidate = Candidate(**fields)
        self.candidates.append(candidate)
        outcome: str = candidate.outcome
        if outcome == "passed":
            outcome = f"{1000 * _seconds(candidate):.2f} ms"
        self._say(f"{candidate.subject.replace('_', ' ')}, {candidate.name}: {outcome}. {printed}".rstrip())
        return candidate


def _seconds(candidate: Candidate) -> float:
    return candidate.seconds or math.inf


def _describe(kernel: str, sizes: KernelSizes) -> str:
    if kernel == "attention":
        blocks = f"blocks of {sizes.attention_block}" if sizes.attention_block else "automatic blocks"
        return f"{blocks}, {'fused' if sizes.fuses_backward else 'split'}"
    return f"blocks within {sizes.matmul_mib} MiB" if sizes.matmul_mib else "released blocks"


def _failed(outcome: str, printed: str) -> dict[str, Any]:
    causes = (cause for cause, words in _CAUSES.items() if any(word in printed.lower() for word in words))
    return {"outcome": outcome, "cause": next(causes, None), "printed": printed}


def _judge_kernel(workers: list[KernelMeasurement]) -> dict[str, Any]:
    if refusals := [worker["refusal"] for worker in workers if "refusal" in worker]:
        return _failed("refused", refusals[0])
    errors = [error for worker in workers for error in worker["kernel_errors"].values()]
    return _checked(errors, max(worker["seconds"] for worker in workers))


def _judge_step(workers: Iterable[StepMeasurement], expected: TimedStep) -> dict[str, Any]:
    """Compare the step's results too, since flags change the collectives, which the kernel check skips."""
    errors, seconds = list[float](), []
    for worker in workers:
        errors += worker["kernel_errors"].values()
        for key in ("first_gradient_norm", "last_loss"):
            errors.append(abs(worker["pod_step"][key] / expected[key] - 1))
        seconds.append(worker["pod_step"]["seconds"])
    return _checked(errors, max(seconds))


def _checked(errors: list[float], seconds: float) -> dict[str, Any]:
    error = max(errors) if all(map(math.isfinite, errors)) else None
    is_right = error is not None and error <= TOLERANCE
    return {"outcome": "passed" if is_right else "wrong", "error": error, "seconds": seconds}
