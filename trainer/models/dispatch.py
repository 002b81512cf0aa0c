"""Dropless MoE dispatch and combine: a sort of the tokens by expert, kept as a `RowMap`.

Each expert's rows start on a tile of the buffer, so that a grouped matmul needs no mask. Three tokens that
choose the experts 1, 0 and 1, with tiles of 16 rows:

>>> row_map, loads = sort_by_expert(jnp.array([[1], [0], [1]]), count=2, tile=16, size=32)
>>> row_map.rows.tolist()  # where each token goes
[[16], [0], [17]]
>>> row_map.sources[jnp.array([0, 1, 16, 17])].tolist()  # and back. 3 is past the end: row 1 is padding
[1, 3, 0, 2]
>>> tiles_of(loads, tile=16, size=32).groups.tolist()  # each tile's expert
[0, 1]

With the map in both directions, `permute`, `combine` and their gradients are all gathers, and none scatters.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.kernels.grouped_matmul import Tiles


class RowMap(NamedTuple):
    """Maps the tokens' choices to buffer rows and back. An index past the end gathers zeros."""

    rows: Array  # [tokens, top_k]: where each choice goes
    sources: Array  # [rows]: which choice each row holds, as token * top_k + k


def sort_by_expert(experts: Array, count: int, tile: int, size: int) -> tuple[RowMap, Array]:
    """Map the choices to `size` rows, and count each expert's load. The expert `count` means no expert."""
    choices = experts.size
    loads = (experts.ravel() == jnp.arange(count)[:, None]).sum(axis=1)
    # Made-up choices fill each expert's last tile, so the sort puts every row straight in its place.
    fillers = _run_at(jnp.arange(min(count, choices) * (tile - 1)), (-loads % tile).cumsum())
    keys = jnp.concatenate([experts.ravel(), fillers])
    keys, order = jax.lax.sort_key_val(keys, jnp.arange(len(keys)))
    rows = jnp.argsort(order, stable=False)[:choices].reshape(experts.shape)
    sources = jnp.where(keys < count, jnp.minimum(order, choices), choices)
    return RowMap(jnp.where(experts < count, rows, size), sources[:size]), loads


def exceeds_capacity(experts: Array, count: int, capacity: int) -> Array:
    """Say which choices to drop. Every token's first choice gets a place before any second choice does."""
    row_map, loads = sort_by_expert(experts.T, count, 1, experts.size)
    return (experts < count) & (row_map.rows.T - (loads.cumsum() - loads)[experts] >= capacity)


def in_whole_tiles(loads: Array, tile: int) -> Array:
    return loads + -loads % tile


def tiles_of(loads: Array, tile: int, size: int, first_row: Array | int = 0) -> Tiles:
    """Describe `size` rows of the layout that the experts' loads give, from `first_row` on."""
    ends = in_whole_tiles(loads, tile).cumsum() - first_row
    return Tiles(_run_at(jnp.arange(0, size, tile), ends[:-1]), jnp.clip(ends[-1], tile, size) // tile)


def _run_at(positions: Array, ends: Array) -> Array:
    """Return which of the consecutive runs that stop at `ends` holds each position."""
    return (ends <= positions[:, None]).sum(axis=1)


def take_rows(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def permute_with_gates(x: Array, gates: Array, row_map: RowMap) -> tuple[Array, Array]:
    """Give each row of the buffer its token and its gate. `gates` is [tokens, top_k]."""
    return permute(x, row_map), permute(gates.ravel(), row_map._replace(rows=row_map.rows.reshape(-1, 1)))


@jax.custom_vjp
def permute(x: Array, row_map: RowMap) -> Array:
    """Copy each token to its rows of the buffer: [tokens, dim] -> [rows, dim]."""
    return take_rows(x, row_map.sources // row_map.rows.shape[1])


@jax.custom_vjp
def combine(buffer: Array, row_map: RowMap) -> Array:
    """Sum each token's rows: [rows, dim] -> [tokens, dim]."""
    # Choices come first, because a TPU pads the last two axes.
    return take_rows(buffer, row_map.rows.T).sum(axis=0, dtype=jnp.float32).astype(buffer.dtype)


permute.defvjp(
    lambda x, row_map: (permute.fun(x, row_map), row_map),
    lambda row_map, d_buffer: (combine(d_buffer, row_map), None),
)
combine.defvjp(
    lambda buffer, row_map: (combine.fun(buffer, row_map), row_map),
    lambda row_map, d_result: (permute(d_result, row_map), None),
)
