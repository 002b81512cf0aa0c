"""The pool of processes on which `data prepare` and `data check` read."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, process
from typing import Any

from trainer.runtime.buckets import configure_buckets
from trainer.spec.errors import WorkError

CONTEXT = multiprocessing.get_context("spawn")

_function: Callable[..., Any]  # set in each process of a pool


@contextlib.contextmanager
def process_pool(
    jobs: int | None, calls: int, make_function: Callable[[], Callable[..., Any]]
) -> Iterator[Callable[..., Future[Any]]]:
    """Yield a `submit` for calls to the function that each process builds once with `make_function`.

    By default there is one process for each core. Calls that are still running on exit are killed, since
    waiting could take hours.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ProcessPoolExecutor(
        max(min(jobs or cores, calls), 1), CONTEXT, functools.partial(_start, make_function)
    )
    try:
        yield functools.partial(pool.submit, _call)
    except process.BrokenProcessPool:
        raise WorkError(
            "A process that reads the data died.",
            hint="If it ran out of memory, run this again with fewer --jobs.",
        ) from None
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        pool.shutdown(cancel_futures=True)


def _start(make_function: Callable[[], Callable[..., Any]]) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    configure_buckets()
    _function = make_function()


def _call(*arguments: Any) -> Any:
    return _function(*arguments)


def end_with_parent() -> None:
    """Exit when the parent process does, since a parent that is killed cannot end its children."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
