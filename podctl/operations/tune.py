"""`bench --tune`: try the kernels' sizes, and then XLA's flags, and keep the fastest that are right.

libtpu ends its process over a flag that it does not know, so each set of flags gets a process of its own.
"""

import importlib.metadata
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from podctl.deploy.environment import forwarded_variables
from podctl.deploy.progress import Progress
from podctl.deploy.tuning import Trial, Tuning, compiler_digest, flags_variable, kind_of
from podctl.operations.bench import Bench, BenchedPod, judge
from podctl.operations.candidates import flag_sets, kernel_candidates
from trainer.spec import operations
from trainer.spec.errors import WorkError
from trainer.spec.kernel_sizes import RELEASED, SIZES_VARIABLE, TOLERANCE, KernelSizes, parse_sizes
from trainer.spec.operations import KernelTrial, Message, StepTrial, TimedStep, request

_WORTH_A_FLAG = 0.98  # of the time without it. Less gain than that may be chance.
_CAUSES = {
    "unknown flag": ("unknown flag", "unknown command line flag", "retired flag"),
    "timed out": ("timed out",),
    "connection lost": ("connection was lost",),
    "VMEM": ("vmem",),
    "HBM": ("hbm",),
    "Mosaic": ("mosaic",),
    "killed": ("killed by",),
}


class Tuned(NamedTuple):
    tuning: Tuning
    bench: Bench | None
    failure: WorkError | None  # why nothing was kept


def tune(pod: BenchedPod, progress: Progress) -> Tuned:
    """The file is written whatever the trials show, since a failure is what a report is for."""
    tuner = _Tuner(pod, progress)
    bench, sizes, flags, failure = None, None, [], None
    try:
        fastest = tuner.try_kernels()
        replies = pod.run(request(operations.bench), tuner.variables(fastest))
        bench = judge(pod.pod.name, pod.hardware, replies)
        if not all(worker.kernels_agree for worker in bench.workers):
            raise WorkError("The fastest sizes of the two kernels fail the self-check together.")
        sizes = parse_sizes(bench.kernel_sizes, None)  # the released ones, if a train step refused the others
        flags = tuner.try_flags(sizes, list(replies.values()))
    except WorkError as error:
        failure = error
    tuning = Tuning(
        kind=kind_of(pod.hardware),
        made=time.time(),
        compiler=compiler_digest(pod.environment),
        versions={"podctl": importlib.metadata.version("podctl"), **tuner.versions},
        kernel_sizes=str(sizes) if sizes else None,
        flags=flags,
        trials=tuner.trials,
        bench=bench.model_dump(exclude={"pod"}) if bench else None,
    )
    for trial in tuning.trials:
        trial.is_kept &= sizes is not None and (trial.subject == "flags" or sizes == fastest)
    tuning.save(tuning.path)
    return Tuned(tuning, bench, failure)


class _Tuner:
    def __init__(self, pod: BenchedPod, progress: Progress) -> None:
        self._pod, self._say = pod, progress.say
        self._flags_variable = flags_variable(pod.hardware.platform)
        self.trials: list[Trial] = []
        self.versions: dict[str, str] = {}
        for name in sorted({self._flags_variable, SIZES_VARIABLE} & forwarded_variables(pod.pod).keys()):
            self._say(f"The trials run without your {name}. A launch that has it keeps to yours.")

    def variables(self, sizes: KernelSizes, flags: Sequence[str] = ()) -> dict[str, str]:
        return {SIZES_VARIABLE: str(sizes), self._flags_variable: " ".join(flags)}

    def try_kernels(self) -> KernelSizes:
        """One process tries them in turn. If one of them kills it, another goes on with the rest."""
        waiting, has_started = kernel_candidates(self._pod.hardware), False
        self._say(f"Trying {len(waiting)} sizes of the kernels.")

        def record(result: dict[str, Any]) -> None:
            kernel, sizes = waiting.pop(0)
            self._record(subject=kernel, name=_describe(kernel, sizes), setting=str(sizes), **result)

        def receive(message: Message) -> None:
            nonlocal has_started
            has_started = True
            self.versions |= message.get("versions", {})
            if "trial" in message:
                record(_judge_kernel(message["trial"]))

        while waiting:
            has_started, names = False, [(kernel, str(sizes)) for kernel, sizes in waiting]
            try:
                self._pod.run(
                    request(operations.try_kernels, candidates=names), self.variables(RELEASED), receive
                )
            except WorkError as death:
                if not has_started:  # The pod is at fault, and no size.
                    raise
                if waiting:
                    record(_failed("died", death.with_hint))
        attention, matmul = map(self._keep_fastest, ("attention", "grouped_matmul"))
        return replace(attention, matmul_mib=matmul.matmul_mib)

    def try_flags(self, sizes: KernelSizes, without: Sequence[StepTrial]) -> list[str]:
        """Each set joins those kept so far, in a process of its own. So what is kept has run together."""
        kept: list[str] = []
        expected = without[0]["pod_step"]
        best = self._record(subject="flags", name="none", setting="", **_judge_step(without, expected))
        for name, added in flag_sets(self._pod.hardware).items():
            flags = list({flag.partition("=")[0]: flag for flag in kept + added}.values())
            try:
                replies = self._pod.run(request(operations.try_step), self.variables(sizes, flags))
                result = _judge_step(replies.values(), expected)
            except WorkError as death:
                result = _failed("died", death.with_hint)
            trial = self._record(subject="flags", name=name, setting=" ".join(flags), **result)
            if trial.outcome == "passed" and _seconds(trial) <= _WORTH_A_FLAG * _seconds(best):
                trial.is_kept, best, kept = True, trial, flags
        best.is_kept = True
        return kept

    def _keep_fastest(self, kernel: str) -> KernelSizes:
        passed = [each for each in self.trials if (each.subject, each.outcome) == (kernel, "passed")]
        if not passed:
            raise WorkError(
                f"No size of the Pallas {kernel.replace('_', ' ')} kernel passed.",
                hint=f"Train with --set model.{kernel}=reference.",
            )
        fastest = min(passed, key=_seconds)
        fastest.is_kept = True
        return parse_sizes(fastest.setting, None)

    def _record(self, printed: str = "", **fields: Any) -> Trial:
        """What a worker printed is shown, and not stored."""
        self.trials.append(trial := Trial(**fields))
        outcome = f"{1000 * _seconds(trial):.2f} ms" if trial.outcome == "passed" else trial.outcome
        self._say(f"{trial.subject.replace('_', ' ')}, {trial.name}: {outcome}. {printed}".rstrip())
        return trial


def _seconds(trial: Trial) -> float:
    return trial.seconds or math.inf


def _describe(kernel: str, sizes: KernelSizes) -> str:
    if kernel == "attention":
        return f"blocks of {sizes.attention_block}, {'fused' if sizes.fuses_backward else 'split'}"
    return f"blocks within {sizes.matmul_mib} MiB" if sizes.matmul_mib else "released blocks"


def _failed(outcome: str, printed: str) -> dict[str, Any]:
    causes = (cause for cause, words in _CAUSES.items() if any(each in printed.lower() for each in words))
    return {"outcome": outcome, "cause": next(causes, None), "printed": printed}


def _judge_kernel(workers: list[KernelTrial]) -> dict[str, Any]:
    if refusals := [worker["refusal"] for worker in workers if "refusal" in worker]:
        return _failed("refused", refusals[0])
    errors = [error for worker in workers for error in worker["kernel_errors"].values()]
    return _checked(errors, max(worker["seconds"] for worker in workers))


def _judge_step(workers: Iterable[StepTrial], expected: TimedStep) -> dict[str, Any]:
    """Flags change how collectives run, which the self-check does not see. So the step must agree too."""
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
