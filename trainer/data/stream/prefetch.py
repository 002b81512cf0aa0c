"""Read ahead of the step: in Grain's worker processes, or on one of its threads."""

import functools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from trainer.data.processes import end_with_parent
from trainer.data.stream.batch import HostBatch, Positions, join_batches
from trainer.data.stream.pipeline import Pipeline
from trainer.runtime.buckets import configure_buckets
from trainer.runtime.heartbeat import enable_stack_dumps
from trainer.spec.errors import WorkError

_BATCHES_AHEAD = 4


class Prefetcher:
    """Iterates over a host's training batches. Each of `workers` processes reads consecutive lanes."""

    def __init__(
        self, pipeline: Pipeline, lanes: Sequence[int], positions: Positions | None, workers: int
    ) -> None:
        if not workers:
            batches = _Iterator(pipeline.training_batches(lanes, positions))
            self._iterators = [grain.experimental.ThreadPrefetchDatasetIterator(batches, _BATCHES_AHEAD)]
            return
        # The trainer exits without Python's clean-up, which the resource tracker then does with a warning.
        quiet = "ignore:resource_tracker:UserWarning"
        os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), quiet]))
        options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=_BATCHES_AHEAD)
        self._iterators = []
        for group in np.array_split(lanes, min(workers, len(lanes))):
            dataset = _Dataset(functools.partial(_open, pipeline.portable(), group.tolist(), positions))
            self._iterators.append(iter(dataset.mp_prefetch(options, worker_init_fn=_become_worker)))
        for iterator in self._iterators:
            iterator.start_prefetch()

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> HostBatch:
        try:
            batches = [next(iterator).batch for iterator in self._iterators]
        except RuntimeError as error:
            if "terminated unexpectedly" not in str(error):
                raise
            raise WorkError(
                f"A process that reads the data died: {str(error).partition('. ')[0]}.",
                hint="If it ran out of memory, lower data.workers or data.shuffle_window.",
            ) from None
        return join_batches(batches)

    def close(self) -> None:
        while self._iterators:  # Drop each one too, since its `__del__` fails during Python's shutdown.
            self._iterators.pop().close()


class _Opaque:
    """Hides a batch from Grain, which would move its arrays to shared memory that leaks after a kill."""

    def __init__(self, batch: HostBatch) -> None:
        self.batch = batch


class _Iterator(grain.DatasetIterator):
    """This iterator has no state, since each batch carries the positions that follow it."""

    def __init__(self, batches: Iterator[HostBatch]) -> None:
        super().__init__()
        self._batches = batches

    def __next__(self) -> _Opaque:
        return _Opaque(next(self._batches))

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError


class _Dataset(grain.IterDataset):
    def __init__(self, open_batches: Callable[[], Iterator[HostBatch]]) -> None:
        super().__init__()
        self._open_batches = open_batches

    def __iter__(self) -> _Iterator:
        return _Iterator(self._open_batches())


def _open(
    reopen: Callable[[], Pipeline], lanes: list[int], positions: Positions | None
) -> Iterator[HostBatch]:
    yield from reopen().training_batches(lanes, positions)


def _become_worker(index: int, count: int) -> None:
    # Opening the TPU from a second process hangs, and a transform may well import JAX.
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    configure_buckets()
    # A signal to the whole group asks the trainer to save, for which it needs its input a little longer.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()
    enable_stack_dumps()
