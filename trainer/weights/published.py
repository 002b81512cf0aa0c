"""Load a safetensors model onto a mesh, with each host reading only as much as it will hold.

A device's part of a matrix is mostly some columns of every stored row, which would take a request for each
row. So each device reads some whole rows, and an all-to-all then gives it its columns.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from trainer.models.abstract_model import AbstractModel
from trainer.models.adapters import Weights
from trainer.spec.errors import RequestError, first_few
from trainer.spec.families.family import Family
from trainer.spec.recipe.model import Model
from trainer.weights.folder import PublishedModel
from trainer.weights.names import HEAD, UNEMBEDDING, Counterpart, Path, counterparts, shapes_of, zero_tensors
from trainer.weights.tensors import READS_AT_ONCE
from trainer.weights.virtual import Tensor, rows_at_once

_MAX_NAMES_LISTED = 3


@dataclass
class Rounding:
    """Records whether this process has rounded a weight, to hold it in a narrower type."""

    has_happened: bool = False


def load_published(published: PublishedModel, model: AbstractModel, rounding: Rounding) -> Weights:
    """Load every weight except the adapters, and the head if the files lack one."""
    leaves, tensors = flatten_dict(model.abstract), published.with_rows(model.vocab_size)
    matches = matching_counterparts(tensors, published.family, model)
    weights = {}
    with ThreadPoolExecutor(READS_AT_ONCE) as pool:
        # An array is on the devices more than once while it is exchanged, so the largest go first.
        for path in sorted(matches, key=lambda path: -leaves[path].size):
            leaf, theirs = leaves[path], matches[path]
            typed = {name: _in_type(tensors[name], leaf.dtype, rounding) for name in theirs.names.values()}
            weights[path] = _load(leaf, theirs, typed, pool)
    return unflatten_dict(weights)


def _in_type(tensor: Tensor, dtype: Any, rounding: Rounding) -> Tensor:
    def rows(first: int, end: int) -> np.ndarray:
        values = tensor.rows(first, end)
        if dtype == np.float32 or values.dtype == dtype:
            return values
        rounded = values.astype(dtype)
        if not (rounding.has_happened or np.array_equal(rounded.astype(values.dtype), values)):
            rounding.has_happened = True
        return rounded

    return Tensor(tensor.shape, rows)


def matching_counterparts(
    tensors: Mapping[str, Tensor], family: Family, model: AbstractModel, *, may_lack_head: bool = True
) -> dict[Path, Counterpart]:
    """Match the model's weights with tensors, and raise unless the files hold exactly those tensors."""
    matches, zeros = counterparts(model, family, model.vocab_size), zero_tensors(model.settings, family)
    if may_lack_head and HEAD not in tensors:
        matches.pop(("head",), None)
    _check(tensors, shapes_of(matches) | zeros, model.settings)
    for name, shape in zeros.items():
        if all(shape) and tensors[name].whole().any():
            raise RequestError(
                f"The gated shared expert of {model.settings.origin} is not supported ({name} is not zero).",
                hint="Of this architecture, podctl reads only models like those that it exports.",
            )
    return matches


def _check(tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], settings: Model) -> None:
    problems = {
        "lacks": [name for name in shapes if name not in tensors],
        "has no place for": sorted(tensors.keys() - shapes.keys() - {UNEMBEDDING}),
        "has other shapes for": [
            f"{name} ({list(tensors[name].shape)}, not {list(shape)})"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    shortened = {what: [f"{name:.120}" for name in names] for what, names in problems.items() if names}
    if faults := [f"it {what} {first_few(names, _MAX_NAMES_LISTED)}" for what, names in shortened.items()]:
        base = f" and its base {settings.base}" if settings.base not in (None, settings.origin) else ""
        raise RequestError(
            f"The tensors of {settings.origin}{base} do not match its config: {'; '.join(faults)}.",
            hint="Check that the files are complete, and all of one model.",
        )


def _load(leaf: Any, theirs: Counterpart, tensors: Mapping[str, Tensor], pool: ThreadPoolExecutor) -> Array:
    if leaf.ndim - len(theirs.stack) == 1:
        vectors = pool.map(lambda name: tensors[name].whole(), theirs.names.values())
        whole = np.array(list(vectors), np.float32).reshape(leaf.shape)
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)
    exchange = RowExchange(leaf, theirs)
    return jax.block_until_ready(exchange.run(_read_shards(exchange, theirs, tensors, pool)))


class RowExchange:
    """Deals a matrix's stored rows out to the devices as `rows`, which `run` turns into the weight `leaf`."""

    def __init__(self, leaf: Any, theirs: Counterpart) -> None:
        mesh = leaf.sharding.mesh
        *stack_axes, first, second = (_names(axes) for axes in leaf.sharding.spec)
        row_axes, column_axes = (second, first) if theirs.is_transposed else (first, second)
        # The devices of a group need the same stored rows, and different columns of them.
        groups, group_size = (
            math.prod(mesh.shape[name] for name in axes) for axes in (row_axes, column_axes)
        )
        group_rows = leaf.shape[-1 if theirs.is_transposed else -2] // groups
        self._group_size, self._group_rows, self._length = group_size, group_rows, theirs.shape[0]
        self.share = -(-group_rows // group_size)
        shape = (*theirs.stack, groups * group_size * self.share, theirs.shape[1])
        spec = PartitionSpec(*(axes or None for axes in (*stack_axes, row_axes + column_axes, ())))
        self.rows = jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

        def exchange(rows: Array) -> Array:
            if group_size > 1:
                rows = jax.lax.all_to_all(rows, column_axes, rows.ndim - 1, rows.ndim - 2, tiled=True)
            return rows[..., :group_rows, :].mT if theirs.is_transposed else rows[..., :group_rows, :]

        sharded = jax.shard_map(
            exchange, mesh=mesh, in_specs=spec, out_specs=leaf.sharding.spec, check_vma=False
        )
        self.run = jax.jit(lambda rows: theirs.imported(sharded(rows)), out_shardings=leaf.sharding)

    def stored_rows(self, block: int) -> range:
        start = block // self._group_size * self._group_rows
        first = start + block % self._group_size * self.share
        return range(first, min(first + self.share, start + self._group_rows, self._length))


def _read_shards(
    exchange: RowExchange, theirs: Counterpart, tensors: Mapping[str, Tensor], pool: ThreadPoolExecutor
) -> Array:
    shape, sharding = exchange.rows.shape, exchange.rows.sharding

    def key_of(index: Any) -> tuple[tuple[range, ...], int]:
        *stack, rows, _ = (range(size)[part] for size, part in zip(shape, index, strict=True))
        return tuple(stack), rows.start // exchange.share

    keys = set(map(key_of, sharding.addressable_devices_indices_map(shape).values()))
    shards = {key: np.zeros(sharding.shard_shape(shape), exchange.rows.dtype) for key in keys}

    def fill(place: tuple[int, ...]) -> None:
        targets = []
        for (stack, block), shard in shards.items():
            if all(at in along for at, along in zip(place, stack, strict=True)):
                index = tuple(at - along.start for at, along in zip(place, stack, strict=True))
                targets.append((exchange.stored_rows(block), shard[index]))
        for first, end in _requests([rows for rows, _ in targets], rows_at_once(shape[-1])):
            values = tensors[theirs.names[place]].rows(first, end)
            for rows, target in targets:
                if (low := max(first, rows.start)) < (high := min(end, rows.stop)):
                    target[low - rows.start : high - rows.start] = values[low - first : high - first]

    list(pool.map(fill, theirs.names))
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[key_of(index)])


def _requests(ranges: list[range], max_rows: int) -> Iterator[tuple[int, int]]:
    """Join adjacent ranges of rows, since the Hub limits the number of requests."""
    joined: list[list[int]] = []
    for rows in sorted(filter(None, ranges), key=lambda rows: rows.start):
        if joined and joined[-1][1] == rows.start:
            joined[-1][1] = rows.stop
        else:
            joined.append([rows.start, rows.stop])
    for first, end in joined:
        yield from itertools.pairwise([*range(first, end, max_rows), end])


def _names(axes: Any) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())
