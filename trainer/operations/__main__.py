"""`python -m trainer.operations [STAGED_ROOT]`: the trainer's side of podctl's commands.

One JSON request comes on standard input. JSON Lines go to standard output, the last of them a `summary`
or an `error`. Both ends always come from the same release.
"""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any

from trainer.planning.limits import enforce_limits
from trainer.spec.errors import UserError
from trainer.spec.open_files import allow_many_files
from trainer.spec.recipe.data import Source
from trainer.spec.recipe.origins import MODEL_TOOLS
from trainer.spec.recipe.schema import Recipe

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At the usual 700, most of them only go through JAX's own objects.


def _plan(work: Any, libtpu_flags: str, staged_root: str | None, **_: Any) -> dict[str, Any]:
    from trainer.planning.topology import keep_offline

    keep_offline()
    os.environ["LIBTPU_INIT_ARGS"] = libtpu_flags
    from trainer.planning.compiling import compile_step
    from trainer.spec.estimates.workload import Workload

    return compile_step(Workload.from_json(work), staged_root)


def _own_sizes(recipe: Any, vocab_size: int, staged_root: str | None) -> dict[str, Any]:
    from trainer.data.sources.storage import Storage
    from trainer.planning.own_sizes import measure
    from trainer.spec.estimates.workload import StepWork

    return measure(StepWork(Recipe.model_validate(recipe), vocab_size), Storage(staged_root))._asdict()


def _vocabulary(tokenizer: str, staged_root: str | None) -> int:
    from trainer.data.sources.storage import Storage
    from trainer.data.tokenization.tokenizer import load_tokenizer

    return load_tokenizer(tokenizer, Storage(staged_root)).vocab_size


def _answer(send: Callable[[dict[str, Any]], None], tool: str, **arguments: Any) -> Iterable[dict[str, Any]]:
    if tool == "plan":
        return [{"summary": _plan(**arguments)}]
    if tool == "own_sizes":
        return [{"summary": _own_sizes(**arguments)}]
    if tool == "vocabulary":
        return [{"summary": {"size": _vocabulary(**arguments)}}]
    if tool == "bench":
        from trainer.operations.bench import bench

        return [{"summary": bench(arguments["platform"], arguments["devices"], send)}]
    if tool == "try_kernels":
        from trainer.operations.tune import try_kernels

        return try_kernels(arguments["platform"], arguments["devices"], arguments["candidates"])
    if tool == "try_step":
        from trainer.operations.tune import try_step

        return [{"summary": try_step(arguments["platform"], arguments["devices"])}]
    from trainer.runtime.buckets import configure_buckets

    if tool in MODEL_TOOLS:
        configure_buckets(for_orbax=True)
        from trainer.operations.models import use_model

        return [{"summary": use_model(tool, send, **arguments)}]
    configure_buckets()
    if tool == "preview":
        from trainer.operations.preview import preview

        return preview(Recipe.model_validate(arguments.pop("recipe")), **arguments)
    if tool == "check":
        from trainer.operations.data import check

        return check(Recipe.model_validate(arguments.pop("recipe")), **arguments)
    from trainer.data.convert.conversion import Conversion, convert

    return convert(Conversion(Source.model_validate(arguments.pop("source")), **arguments))


def main() -> int:
    # What a transform prints must not get among the messages.
    messages = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    allow_many_files()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    request = json.loads(sys.stdin.buffer.readline())
    os.environ.update(request.pop("variables") | request.pop("on_trial", {}))
    request["staged_root"] = sys.argv[1] if sys.argv[1:] else None

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=messages)

    def print_error(error: UserError) -> int:
        failure = {"message": error.message, "hint": error.hint, "exit_status": error.exit_status}
        send({"error": failure})
        return error.exit_status

    if limits := request.pop("limits", None):
        enforce_limits(**limits, give_up=lambda error: os._exit(print_error(error)))
    try:
        for message in _answer(send, **request):
            send(message)
    except UserError as error:
        return print_error(error)
    except (KeyboardInterrupt, BrokenPipeError):
        os._exit(130)
    return 0


if __name__ == "__main__":
    sys.exit(main())
