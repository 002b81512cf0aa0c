"""Ask the trainer about a recipe's step, vocabulary and user code, and cache the answers."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from podctl import shipped
from podctl.deploy.bundle import user_code_files
from podctl.deploy.hardware import Hardware
from podctl.deploy.operations import InstallError, run_operation
from podctl.deploy.progress import OperationProgress
from podctl.deploy.tuning import flags_for_plan
from podctl.deploy.vocabulary import remember_vocabulary
from podctl.home import home, write_private
from podctl.notices import notify
from podctl.planning.report import CompileResult, Plan
from podctl.pods.pod import Pod
from trainer.spec import operations
from trainer.spec.errors import UserError, WorkError
from trainer.spec.estimates.workload import OwnSizes, Workload
from trainer.spec.kernel_sizes import SIZES_VARIABLE
from trainer.spec.operations import OperationDied, Reply, Request, Settings, request
from trainer.spec.package import source_digest
from trainer.spec.parallelism.mesh import describe_mesh
from trainer.spec.recipe.loader import ResolvedRecipe
from trainer.spec.recipe.parts import NamedFiles


@dataclass(frozen=True)
class Site:
    """Where an operation runs, and in which environment."""

    pod: Pod | None  # None means this machine.
    platform: str | None = None
    may_install: bool = True

    def run(self, operation: Request[Reply], named: NamedFiles | None, progress: OperationProgress) -> Reply:
        return run_operation(
            operation, named, self.pod, progress, platform=self.platform, may_install=self.may_install
        )


@dataclass(frozen=True)
class Compiler:
    """Compiles a step with the TPU compiler, or without it only partitions the step."""

    pod: Pod | None  # Its first worker compiles. None means this machine.
    seconds: float
    host_bytes: int | None
    use_cache: bool
    progress: OperationProgress
    has_libtpu: bool
    may_install: bool
    code: NamedFiles | None = None  # the user's code that is part of the step

    @property
    def site(self) -> Site:
        """A pod is given no environment just to partition a step, since this machine can do that too."""
        if self.has_libtpu:
            return Site(self.pod, "tpu")
        return Site(self.pod, may_install=self.may_install and not self.pod)

    def compile(self, work: Workload) -> CompileResult:
        """Compile with a launch's XLA flags. Like a run, drop podctl's if libtpu ends its process."""
        if not self.has_libtpu:
            return self._compile(work, None)
        if flags := flags_for_plan(Hardware("tpu", work.devices, work.accelerator, work.slices)):
            try:
                return self._compile(work, " ".join(flags))
            except OperationDied as error:
                self.progress.say(f"{error.message} Trying again without podctl's XLA flags.")
        return self._compile(work, os.environ.get("LIBTPU_INIT_ARGS", ""))

    def _compile(self, work: Workload, flags: str | None) -> CompileResult:
        step = work.to_json()
        # Which Python is used decides which JAX the lock gives.
        place = self.pod.name if self.pod else sys.version
        path = _cache_file(self.code, step, flags, os.environ.get(SIZES_VARIABLE), place)
        if self.use_cache:
            with contextlib.suppress(OSError, ValueError):
                return CompileResult.model_validate(json.loads(path.read_bytes()) | {"is_cached": True})
        remat, microbatches = work.recipe.model.remat, work.recipe.train.accumulation
        action = "Compiling" if self.has_libtpu else "Partitioning"
        self.progress.say(
            f"{action} {work.parameters:,} parameters for a {work.accelerator.name}: "
            f"{describe_mesh(work.mesh)}; remat {remat}; accumulation {microbatches}."
        )
        operation = request(
            operations.compile_step,
            work=step,
            libtpu_flags=flags,
            seconds=self.seconds,
            max_bytes=self.host_bytes,
        )
        try:
            answer = self.site.run(operation, self.code, self.progress)
        except OperationDied as error:
            if error.signal not in ("SIGKILL", "SIGABRT"):  # the OOM killer, and a failed allocation
                raise
            raise WorkError(
                f"The compile was killed by {error.signal}. Most likely it ran out of host memory.",
                hint="Free some, or compile on a worker with --pod, or pass --quick for an estimate.",
            ) from None
        write_private(path, json.dumps(answer).encode())
        return CompileResult.model_validate(answer)


def load_vocabulary(resolved: ResolvedRecipe, site: Site, progress: OperationProgress) -> int:
    """Load the tokenizer, and remember its size."""
    name = resolved.recipe.tokenizer
    tokenizer_alone = NamedFiles(resolved.places, tokenizer=name)
    operation = request(operations.vocabulary_size, tokenizer=name)
    try:
        size = site.run(operation, tokenizer_alone, progress)
    except UserError as error:
        error.hint = f"{error.hint or ''} A plan needs only its size: --set model.vocab_size=N".lstrip()
        raise
    remember_vocabulary(name, size)
    return size


def best_available(answer: Callable[[Compiler | None], Plan], compiler: Compiler) -> Plan:
    """Call `answer` with the compiler. If that is not available, say why and take the next best way."""
    is_here = compiler.pod is None or compiler.pod.is_local
    try:
        if compiler.has_libtpu and is_here and (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise InstallError("it runs only on x86-64 Linux, such as a worker that --pod names")
        return answer(compiler)
    except InstallError as error:
        cause = error.message.partition("\n")[0].rstrip(".:")
        if compiler.has_libtpu:
            notify(f"The TPU compiler is not available, so JAX alone partitions the step: {cause}.")
            return best_available(answer, replace(compiler, has_libtpu=False))
        if compiler.pod:
            notify(f"The step is partitioned on this machine: {cause}.")
            return best_available(answer, replace(compiler, pod=None))
        hint = "" if compiler.may_install else f" {error.hint}"
        notify(f"The step cannot be partitioned, so this is an estimate: {cause}.{hint}")
        return answer(None)


def own_sizes(
    code: NamedFiles, recipe: Settings, vocab_size: int, site: Site, progress: OperationProgress
) -> OwnSizes:
    """Trace the user's code for its arrays' sizes. Even an estimate does this, and so finds its bugs."""
    operation = request(operations.own_sizes, recipe=recipe, vocab_size=vocab_size)
    path = _cache_file(code, operation)
    with contextlib.suppress(OSError, ValueError, TypeError):
        return OwnSizes(**json.loads(path.read_bytes()))
    progress.say("Tracing your own code, for the sizes of its arrays.")
    answer = site.run(operation, code, progress)
    write_private(path, json.dumps(answer).encode())
    return OwnSizes(**answer)


def _cache_file(code: NamedFiles | None, *question: object) -> Path:
    """Return where an answer is cached. The key also covers the trainer's source and the user's `code`."""
    code_key = code and [source_digest(*map(Path, user_code_files(code))), code.requirements]
    key = json.dumps([question, _digest_of_trainer(), code_key])
    return home() / "plans" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@functools.cache
def _digest_of_trainer() -> str:
    return source_digest(shipped.LOCK, shipped.LIBTPU_PINS)
