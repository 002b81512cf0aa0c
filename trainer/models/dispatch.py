"""Dropless MoE dispatch and combine: a counting sort of the tokens by expert, kept as a `RowMap`.

Each expert's rows start on a tile of the buffer, so that a grouped matmul needs no mask. Three tokens that
choose the experts 1, 0 and 1, with tiles of 16 rows:

>>> row_map, tiles = map_to_tiles(jnp.array([[1], [0], [1]]), count=2)
>>> row_map.rows.tolist()  # where each token goes
[[16], [0], [17]]
>>> row_map.sources[jnp.array([0, 1, 16, 17])].tolist()  # and back. 3 is past the end: row 1 is padding
[1, 3, 0, 2]
>>> tiles.groups.tolist()  # each tile's expert
[0, 1]

With the map in both directions, `permute`, `combine` and their gradients are all gathers, and none scatters.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.kernels.grouped_matmul import Tiles
from trainer.spec.parallelism.experts import grouped_rows


class RowMap(NamedTuple):
    """Maps the tokens' choices to buffer rows and back. An index past the end gathers zeros."""

    rows: Array  # [tokens, top_k]: where each choice goes
    sources: Array  # [rows]: which choice each row holds, as token * top_k + k


def positions_in_groups(groups: Array, count: int) -> tuple[Array, Array]:
    """Return each choice's position within its group, and the groups' sizes. Group `count` means no group."""
    flat = groups.ravel()
    lengths = (flat == jnp.arange(count + 1)[:, None]).sum(axis=1)
    in_order = jnp.argsort(jnp.argsort(flat, stable=True), stable=False)
    return (in_order - (lengths.cumsum() - lengths)[flat]).reshape(groups.shape), lengths[:count]


def map_rows(rows: Array, is_placed: Array, size: int) -> RowMap:
    rows = jnp.where(is_placed, rows, size)
    return RowMap(rows, jnp.full(size, rows.size).at[rows.ravel()].set(jnp.arange(rows.size), mode="drop"))


def map_to_tiles(experts: Array, count: int) -> tuple[RowMap, Tiles]:
    """Lay out the rows for a grouped matmul, one expert after another, each from the start of a tile."""
    tile, size = grouped_rows(experts.size, count)
    places, loads = positions_in_groups(experts, count)
    tiles = -(-loads // tile)
    ends = tiles.cumsum()
    row_map = map_rows(((ends - tiles) * tile)[experts] + places, experts < count, size)
    groups = (ends[:-1] <= jnp.arange(size // tile)[:, None]).sum(axis=1)
    return row_map, Tiles(groups, jnp.maximum(ends[-1], 1))


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _by_choice(buffer: Array, row_map: RowMap) -> Array:
    """Gather [top_k, tokens, dim]. Choices come first, because a TPU pads the last two axes."""
    return _take(buffer, row_map.rows.T).astype(jnp.float32)


@jax.custom_vjp
def permute(x: Array, row_map: RowMap) -> Array:
    """Copy each token to its rows of the buffer: [tokens, dim] -> [rows, dim]."""
    return _take(x, row_map.sources // row_map.rows.shape[1])


def _permute_backward(row_map: RowMap, d_buffer: Array) -> tuple[Any, ...]:
    return _by_choice(d_buffer, row_map).sum(axis=0).astype(d_buffer.dtype), None


permute.defvjp(lambda x, row_map: (permute(x, row_map), row_map), _permute_backward)


@jax.custom_vjp
def combine(buffer: Array, gates: Array | None, row_map: RowMap) -> Array:
    """Sum each token's rows, weighted by its gates if there are any: [rows, dim] -> [tokens, dim]."""
    rows = _by_choice(buffer, row_map)
    return (rows if gates is None else rows * gates.T[..., None]).sum(axis=0).astype(buffer.dtype)


def _combine_forward(buffer: Array, gates: Array | None, row_map: RowMap) -> tuple[Array, Any]:
    return combine(buffer, gates, row_map), (None if gates is None else buffer, gates, row_map)


def _combine_backward(residuals: Any, d_result: Array) -> tuple[Any, ...]:
    buffer, gates, row_map = residuals
    spread = permute(d_result, row_map)
    if gates is None:
        return spread, None, None
    d_buffer = (spread * _take(gates.ravel(), row_map.sources)[:, None]).astype(buffer.dtype)
    return d_buffer, _take((spread.astype(jnp.float32) * buffer).sum(axis=1), row_map.rows), None


combine.defvjp(_combine_forward, _combine_backward)
