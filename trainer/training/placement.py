"""Work out which lanes a host must read, and assemble their rows into one global array.

A host finds its rows from its devices' shards, and never from its process index. On a TPU, the order of the
processes need not match that of the mesh.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from trainer.data.stream.batch import HostBatch
from trainer.spec.recipe.step import StepSpec


def lanes_for(row_slices: Iterable[slice], batch_size: int, lanes: int) -> list[int]:
    """Return the lanes that fill these rows. A host's rows may be anywhere in the batch, and be shared."""
    rows_per_lane = batch_size // lanes
    return sorted({row // rows_per_lane for rows in row_slices for row in range(batch_size)[rows]})


class BatchPlacement:
    def __init__(self, recipe: StepSpec, sharding: Sharding) -> None:
        batch_size = recipe.train.batch_size
        self._sharding, self._shape = sharding, (batch_size, recipe.input_length)
        indices = sharding.addressable_devices_indices_map(self._shape).values()
        self.lanes = lanes_for((index[0] for index in indices if index), batch_size, recipe.lanes)
        held_rows = np.arange(batch_size).reshape(recipe.lanes, -1)[self.lanes].ravel()
        self._host_row = np.searchsorted(held_rows, np.arange(batch_size))

    def host_row(self, row: int) -> int:
        """Map a row of the global batch to its index in this host's batch."""
        return int(self._host_row[row])

    def place(self, batch: HostBatch) -> dict[str, jax.Array]:
        return {name: self._place(rows) for name, rows in batch.fields.items()}

    def _place(self, rows: np.ndarray) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            return rows[self._host_row[index[0] if index else slice(None)]]

        return jax.make_array_from_callback(self._shape, self._sharding, shard)


def place_votes(votes: Sequence[bool], sharding: Sharding) -> jax.Array:
    """Build the global array of votes, in which each of this host's devices has this host's votes."""
    row = np.array([votes])
    return jax.make_array_from_callback((sharding.num_devices, len(votes)), sharding, lambda _: row)
