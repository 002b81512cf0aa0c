"""`python -m trainer.operations [FILES_ROOT]`: do one of the operations in `trainer.spec.operations`.

The operations of `plan` and `data` are here, since each only sets up the process and calls other code.
"""

import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Iterable
from typing import Any

from trainer.spec import operations
from trainer.spec.errors import UserError
from trainer.spec.open_files import allow_many_files
from trainer.spec.operations import MODEL_OPERATIONS, REQUEST_VARIABLE, Context, Report, Settings, implements

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At the default of 700, most collections only rescan JAX's objects.
_DATA_OPERATIONS = ("preview", "check_data", "prepare")
_MODULES = {
    __name__: ("compile_step", "own_sizes", "vocabulary_size", *_DATA_OPERATIONS),
    "trainer.operations.bench": ("bench", "try_kernels", "try_step"),
    "trainer.operations.launch_checks": ("check_launch", "newest_checkpoint", "add_pin", "remove_pin"),
    "trainer.operations.models": MODEL_OPERATIONS,
}


@implements(operations.compile_step)
def compile_step(
    context: Context, work: Settings, libtpu_flags: str | None, seconds: float, max_bytes: int | None
) -> Report:
    from trainer.planning.offline import enforce_limits, keep_offline

    def give_up(error: UserError) -> None:
        _send_error(context, error)
        os._exit(0)

    enforce_limits(seconds, max_bytes, give_up)
    keep_offline()
    os.environ["LIBTPU_INIT_ARGS"] = libtpu_flags or ""
    from trainer.planning import compiling
    from trainer.spec.estimates.workload import Workload

    examine = compiling.partition_step if libtpu_flags is None else compiling.compile_step
    return examine(Workload.from_json(work), context.files_root)


@implements(operations.own_sizes)
def own_sizes(context: Context, recipe: Settings, vocab_size: int) -> dict[str, float]:
    from trainer.data.sources.storage import Storage
    from trainer.planning.compiling import measure
    from trainer.spec.estimates.workload import StepWork
    from trainer.spec.recipe.schema import Recipe

    return measure(StepWork(Recipe.model_validate(recipe), vocab_size), Storage(context.files_root))._asdict()


@implements(operations.vocabulary_size)
def vocabulary_size(context: Context, tokenizer: str) -> int:
    from trainer.data.sources.storage import Storage
    from trainer.data.tokenization.tokenizer import load_tokenizer

    return load_tokenizer(tokenizer, Storage(context.files_root)).vocab_size


@implements(operations.preview)
def preview(context: Context, recipe: Settings, hosts: int, steps: int, max_rows: int | None) -> Report:
    from trainer.operations.data import preview
    from trainer.spec.recipe.schema import Recipe

    return _relay(context, preview(Recipe.model_validate(recipe), context.files_root, hosts, steps, max_rows))


@implements(operations.check_data)
def check_data(context: Context, recipe: Settings, reads_all: bool, jobs: int | None) -> Report:
    from trainer.operations.data import check
    from trainer.spec.recipe.schema import Recipe

    return _relay(context, check(Recipe.model_validate(recipe), context.files_root, reads_all, jobs))


@implements(operations.prepare)
def prepare(
    context: Context,
    source: Settings,
    out: str,
    tokenizer: str | None,
    seed: int,
    shard_bytes: int,
    jobs: int | None,
) -> Report:
    from trainer.data.convert.conversion import Conversion, convert
    from trainer.spec.recipe.source import Source

    parsed, root = Source.model_validate(source), context.files_root
    return _relay(context, convert(Conversion(parsed, out, tokenizer, seed, shard_bytes, jobs, root)))


def _relay(context: Context, messages: Iterable[Any]) -> Report:
    """Send a generator's messages, and return the summary that it ends with."""
    for message in messages:
        if "summary" not in message:
            context.send(message)
    return message["summary"]


def _send_error(context: Context, error: UserError) -> None:
    context.send({"error": {"message": error.message, "hint": error.hint, "exit_status": error.exit_status}})


def _perform(context: Context, operation: str, arguments: dict[str, Any]) -> Any:
    if operation in (*MODEL_OPERATIONS, *_DATA_OPERATIONS):
        from trainer.runtime.buckets import configure_buckets

        configure_buckets(for_orbax=operation in MODEL_OPERATIONS)
    module = next(module for module, names in _MODULES.items() if operation in names)
    return getattr(importlib.import_module(module), operation)(context, **arguments)


def main() -> None:
    """An error is sent as a message, so the exit status is 0 after one."""
    # Send whatever the user's code prints to stderr, so that it does not mix with the messages.
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    allow_many_files()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    request = os.environ.pop(REQUEST_VARIABLE, None) or sys.stdin.buffer.readline()
    operation, arguments, variables, platform, devices = json.loads(request)
    os.environ.update(variables)
    files_root = sys.argv[1] if len(sys.argv) > 1 else None
    context = Context(lambda message: print(json.dumps(message), file=out), files_root, platform, devices)
    try:
        context.send({"summary": _perform(context, operation, arguments)})
    except UserError as error:
        _send_error(context, error)
    except (KeyboardInterrupt, BrokenPipeError):
        os._exit(130)
    if operation == "check_launch":  # A reader's thread may still be waiting for the network.
        os._exit(0)


if __name__ == "__main__":
    main()
