"""Read a model's weights one matrix at a time, on the host.

A checkpoint is read through TensorStore directly, because Orbax restores whole arrays, and one array holds a
matrix of every layer.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorstore
from flax.traverse_util import flatten_dict

from trainer.checkpoints.checkpoint import FROZEN_HINT, SavedRun, unreadable_error
from trainer.checkpoints.integrity import checksum_of_part
from trainer.models.layers import ADAPTER
from trainer.models.stacks import is_stack
from trainer.spec.errors import WorkError, summary
from trainer.spec.recipe.origins import RUN_PREFIX
from trainer.spec.storage.checkpoint_files import FROZEN, weight_store
from trainer.weights.folder import PublishedModel
from trainer.weights.names import Path
from trainer.weights.opened import InferenceModel
from trainer.weights.published import matching_counterparts

_PARTS_OF_A_READ = 8  # Reading a chunk takes three times its size in memory.


class WeightStream(NamedTuple):
    # This yields the vectors or matrices that one of our arrays stacks, with any adapter merged.
    read: Callable[[Path], Iterator[np.ndarray]]
    fingerprint: Any  # a value that changes if the weights do


def open_stream(opened: InferenceModel) -> WeightStream:
    if not (saved := opened.saved):
        return _published_stream(opened)
    if saved.checksums is None:
        return _old_checkpoint_stream(opened, saved)
    return WeightStream(_Checkpoint(opened, saved).read, saved.checksums)


def _published_stream(opened: InferenceModel) -> WeightStream:
    published = PublishedModel(opened.model.settings, opened.storage, opened.cluster)
    tensors = published.with_rows(opened.model.vocab_size)
    counterparts = matching_counterparts(tensors, published.family, opened.model, may_lack_head=False)

    def read(path: Path) -> Iterator[np.ndarray]:
        theirs = counterparts[path]
        for name in theirs.names.values():
            stored = tensors[name].whole()
            yield theirs.imported(stored.T if theirs.is_transposed else stored)

    return WeightStream(read, published.stamps())


def _old_checkpoint_stream(opened: InferenceModel, saved: SavedRun) -> WeightStream:
    """The chunks of version 3 span all layers, so the model is loaded whole."""
    # The None keeps the digest that an earlier release gave an unfinished export.
    weights = flatten_dict(opened.load())
    return WeightStream(lambda path: _unstacked(path, np.asarray(weights[path])), [None, saved.data.lanes])


def _unstacked(path: Path, array: np.ndarray) -> Iterator[np.ndarray]:
    if not is_stack(path[0]):
        return iter([array])
    stacked_axes = 2 if array.ndim == 4 else 1  # Experts' weights have an axis for them, after the layers'.
    return iter(array.reshape(-1, *array.shape[stacked_axes:]))


class _Checkpoint:
    def __init__(self, opened: InferenceModel, saved: SavedRun) -> None:
        self._place = str(opened.model.settings.origin).removeprefix(RUN_PREFIX)
        self._checksums, self._lora, self._frozen = saved.checksums or {}, saved.recipe.lora, saved.frozen
        self._shapes = {path: leaf.shape for path, leaf in flatten_dict(opened.model.abstract).items()}
        self._context = tensorstore.Context({"data_copy_concurrency": {"limit": 4}})

    def read(self, path: Path) -> Iterator[np.ndarray]:
        adapter = (*path[:-1], path[-1] + ADAPTER)
        if not (self._lora and _checksum_name((*adapter, "a")) in self._checksums):
            yield from self._stored(path)
            return
        factors = (self._stored((*adapter, name)) for name in "ab")
        for matrix, a, b in zip(self._stored(path), *factors, strict=True):
            matrix += self._lora.scale * (a @ b)
            yield matrix

    def _stored(self, path: Path) -> Iterator[np.ndarray]:
        """Read a chunk of layers at a time. The last one is yielded only if the array's checksum matches."""
        name = _checksum_name(path)
        place, where, hint = self._place, "", None
        if name in self._frozen:
            place = f"{place.rpartition('/')[0]}/{FROZEN}"
            where, hint = f"its frozen weights in {place}: ", FROZEN_HINT
        try:
            store = weight_store(place, path)
            array: Any = tensorstore.open(store, read=True, context=self._context).result()
            if array.shape != self._shapes.get(path, array.shape):
                raise unreadable_error(self._place, f"{where}{name} has another shape", hint)
            length, total = array.shape[0], 0
            step = array.chunk_layout.read_chunk.shape[0] if is_stack(path[0]) else length
            for first in range(0, length, step):
                values = _read(array, first, min(first + step, length))
                total += checksum_of_part(values, first * math.prod(array.shape[1:]))
                if first + step >= length and total % 2**32 != self._checksums.get(name):
                    raise unreadable_error(self._place, f"{where}{name} does not match its checksum", hint)
                yield from _unstacked(path, values)
        except ValueError as error:  # TensorStore raises no other type.
            raise WorkError(
                f"The checkpoint {self._place} cannot be read: {where}{summary(error)[:200].rstrip('.')}.",
                hint="If the network failed, the same command goes on. "
                + (hint or "Otherwise export another --step to a new folder."),
            ) from None


def _checksum_name(path: Path) -> str:
    return "/".join(("weights", *path))


def _read(array: Any, first: int, end: int) -> np.ndarray:
    values = np.empty((end - first, *array.shape[1:]), np.float32)
    part = array[first:end].translate_to[0]
    edges = (
        [slice(start, min(start + width, size)) for start in range(0, size, width)]
        for size, width in zip(values.shape, array.chunk_layout.read_chunk.shape, strict=True)
    )
    chunks = list(itertools.product(*edges))
    at_once = max(len(chunks) // _PARTS_OF_A_READ, 1)
    for start in range(0, len(chunks), at_once):
        for chunk, future in [(chunk, part[chunk].read()) for chunk in chunks[start : start + at_once]]:
            values[chunk] = future.result()
    return values
