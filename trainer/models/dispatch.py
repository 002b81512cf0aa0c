"""Move tokens to the rows of a buffer and back, by index. Both ways and their gradients are gathers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.kernels.grouped_matmul import Tiles
from trainer.spec.parallelism.experts import grouped_rows


class RowMap(NamedTuple):
    """An index past the end stands for none, and gathers zeros."""

    rows: Array  # [tokens, top_k]: where each choice goes
    sources: Array  # [rows]: which choice each row holds, as token * top_k + k


def queue_up(groups: Array, count: int) -> tuple[Array, Array]:
    """Each choice's place in its group's queue, and the queues' lengths. Group `count` is none."""
    flat = groups.ravel()
    lengths = (flat == jnp.arange(count + 1)[:, None]).sum(axis=1)
    in_order = jnp.argsort(jnp.argsort(flat, stable=True), stable=False)
    return (in_order - (lengths.cumsum() - lengths)[flat]).reshape(groups.shape), lengths[:count]


def map_rows(rows: Array, is_placed: Array, size: int) -> RowMap:
    rows = jnp.where(is_placed, rows, size)
    return RowMap(rows, jnp.full(size, rows.size).at[rows.ravel()].set(jnp.arange(rows.size), mode="drop"))


def map_to_tiles(experts: Array, count: int) -> tuple[RowMap, Tiles]:
    """Rows for a grouped matmul: one expert after another, each from the start of a tile."""
    tile, size = grouped_rows(experts.size, count)
    places, loads = queue_up(experts, count)
    tiles = -(-loads // tile)
    ends = tiles.cumsum()
    row_map = map_rows(((ends - tiles) * tile)[experts] + places, experts < count, size)
    groups = (ends[:-1] <= jnp.arange(size // tile)[:, None]).sum(axis=1)
    return row_map, Tiles(groups, jnp.maximum(ends[-1], 1))


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _by_choice(buffer: Array, row_map: RowMap) -> Array:
    """[top_k, tokens, dim]. Choices come first, because a TPU pads the last two axes."""
    return _take(buffer, row_map.rows.T).astype(jnp.float32)


@jax.custom_vjp
def permute(x: Array, row_map: RowMap) -> Array:
    """[tokens, dim] -> [rows, dim]"""
    return _take(x, row_map.sources // row_map.rows.shape[1])


def _permute_backward(row_map: RowMap, d_buffer: Array) -> tuple[Any, ...]:
    return _by_choice(d_buffer, row_map).sum(axis=0).astype(d_buffer.dtype), None


permute.defvjp(lambda x, row_map: (permute(x, row_map), row_map), _permute_backward)


@jax.custom_vjp
def restore(buffer: Array, gates: Array | None, row_map: RowMap) -> Array:
    """[rows, dim] -> [tokens, dim]: the sum of each token's rows, weighted by its gates if it has any."""
    rows = _by_choice(buffer, row_map)
    return (rows if gates is None else rows * gates.T[..., None]).sum(axis=0).astype(buffer.dtype)


def _restore_and_keep(buffer: Array, gates: Array | None, row_map: RowMap) -> tuple[Array, Any]:
    return restore(buffer, gates, row_map), (None if gates is None else buffer, gates, row_map)


def _restore_backward(kept: Any, d_result: Array) -> tuple[Any, ...]:
    buffer, gates, row_map = kept
    spread = permute(d_result, row_map)
    if gates is None:
        return spread, None, None
    d_buffer = (spread * _take(gates.ravel(), row_map.sources)[:, None]).astype(buffer.dtype)
    return d_buffer, _take((spread.astype(jnp.float32) * buffer).sum(axis=1), row_map.rows), None


restore.defvjp(_restore_and_keep, _restore_backward)
