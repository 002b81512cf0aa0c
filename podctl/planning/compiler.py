"""Ask the trainer about a recipe's compiled step, vocabulary and user code, and cache the answers."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from podctl import shipped
from podctl.deploy.bundle import user_code_files
from podctl.deploy.operations import InstallError, run_operation
from podctl.deploy.progress import OperationProgress
from podctl.deploy.vocabulary import remember_vocabulary
from podctl.home import home, write_private
from podctl.notices import notify
from podctl.planning.report import CompileResult, Plan
from podctl.pods.pod import Pod
from trainer.spec import operations
from trainer.spec.errors import UserError, WorkError
from trainer.spec.estimates.workload import OwnSizes, Workload
from trainer.spec.operations import OperationDied, Settings, request
from trainer.spec.package import source_digest
from trainer.spec.parallelism.mesh import describe_mesh
from trainer.spec.recipe.loader import ResolvedRecipe
from trainer.spec.recipe.parts import NamedFiles


@dataclass(frozen=True)
class Compiler:
    pod: Pod | None  # Its first worker compiles. None means this machine.
    seconds: float
    host_bytes: int | None
    use_cache: bool
    progress: OperationProgress
    code: NamedFiles | None = None  # the user's code that is part of the step

    def compile(self, work: Workload) -> CompileResult:
        flags = os.environ.get("LIBTPU_INIT_ARGS", "")
        step = work.to_json()
        # Which Python is used decides which JAX the lock gives.
        path = _cache_file(self.code, step, flags, self.pod.name if self.pod else sys.version)
        if self.use_cache:
            with contextlib.suppress(OSError, ValueError):
                return CompileResult.model_validate(json.loads(path.read_bytes()) | {"is_cached": True})
        remat, microbatches = work.recipe.model.remat, work.recipe.train.accumulation
        self.progress.say(
            f"Compiling {work.parameters:,} parameters for a {work.accelerator.name}: "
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
            answer = run_operation(operation, self.code, self.pod, self.progress, platform="tpu")
        except OperationDied as error:
            if error.signal not in ("SIGKILL", "SIGABRT"):  # the OOM killer, and a failed allocation
                raise
            raise WorkError(
                f"The compile was killed by {error.signal}. Most likely it ran out of host memory.",
                hint="Free some, or compile on a worker with --pod, or pass --quick for an estimate.",
            ) from None
        write_private(path, json.dumps(answer).encode())
        return CompileResult.model_validate(answer)


def load_vocabulary(
    resolved: ResolvedRecipe, pod: Pod | None, progress: OperationProgress, platform: str | None
) -> int:
    """Load the tokenizer in the environment of `platform`, and remember its size."""
    name = resolved.recipe.tokenizer
    tokenizer_alone = NamedFiles(resolved.places, tokenizer=name)
    operation = request(operations.vocabulary_size, tokenizer=name)
    try:
        size = run_operation(operation, tokenizer_alone, pod, progress, platform=platform)
    except UserError as error:
        error.hint = f"{error.hint or ''} A plan needs only its size: --set model.vocab_size=N".lstrip()
        raise
    remember_vocabulary(name, size)
    return size


def compile_or_estimate(answer: Callable[[Compiler | None], Plan], compiler: Compiler) -> Plan:
    """Call `answer` with the compiler. If that cannot be installed, say why and call it with None."""
    is_here = compiler.pod is None or compiler.pod.is_local
    if is_here and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        notify("The TPU compiler runs only on x86-64 Linux, so this is an estimate. --pod compiles there.")
        return answer(None)
    try:
        return answer(compiler)
    except InstallError as error:
        cause = error.message.partition("\n")[0].rstrip(".:")
        notify(f"The TPU compiler is not available, so this is an estimate: {cause}.")
        return answer(None)


def own_sizes(
    code: NamedFiles, recipe: Settings, vocab_size: int, pod: Pod | None, progress: OperationProgress
) -> OwnSizes:
    """Trace the user's code for its arrays' sizes. Even an estimate does this, and so finds its bugs."""
    operation = request(operations.own_sizes, recipe=recipe, vocab_size=vocab_size)
    path = _cache_file(code, operation)
    with contextlib.suppress(OSError, ValueError, TypeError):
        return OwnSizes(**json.loads(path.read_bytes()))
    progress.say("Tracing your own code, for the sizes of its arrays.")
    answer = run_operation(operation, code, pod, progress)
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
