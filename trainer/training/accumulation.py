"""Split a step's batch into microbatches, and sum what is computed from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from trainer.models.adapters import Weights
from trainer.sharding import constrain, devices_along, per_replica
from trainer.tasks.objective import Batch, Totals


def microbatches(batch: Batch, count: int) -> Batch:
    """Split the batch into strided microbatches, so that no row has to move to another device."""
    return {
        name: constrain(rows.reshape(-1, count, rows.shape[-1]).swapaxes(0, 1), None, "batch", None)
        for name, rows in batch.items()
    }


def accumulate(compute: Callable[[Batch], Any], batch: Batch, count: int) -> Any:
    if count == 1:
        return compute(batch)
    parts = microbatches(batch, count)
    shapes = jax.eval_shape(compute, {name: rows[0] for name, rows in parts.items()})
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.lax.scan(
        lambda total, rows: (jax.tree.map(jnp.add, total, compute(rows)), None), zeros, parts
    )[0]


def summed_gradients(
    gradients_of: Callable[[Batch], tuple[Weights, Totals]],
    batch: Batch,
    count: int,
    shardings: Any,
    dtype: Any,
) -> tuple[Weights, Totals]:
    """Accumulate gradients in float32. Replicas, and so slices, exchange them only once, in `dtype`."""

    def sharded_gradients(rows: Batch) -> tuple[Weights, Totals]:
        gradients, totals = gradients_of(rows)
        return jax.lax.with_sharding_constraint(gradients, shardings), totals

    replicas = devices_along("replicas")
    if count == 1 or replicas == 1:
        return accumulate(sharded_gradients, batch, count)
    by_replica = {name: rows.reshape(replicas, -1, rows.shape[-1]) for name, rows in batch.items()}
    gradients, totals = per_replica(lambda rows: accumulate(sharded_gradients, rows, count), by_replica)

    def summed(parts: Array, sharding: NamedSharding) -> Array:
        # `sum` would widen the parts to float32 before they travel.
        total = jax.lax.reduce_sum(parts.astype(dtype), (0,))
        return jax.lax.with_sharding_constraint(total, sharding).astype(parts.dtype)

    return jax.tree.map(summed, gradients, shardings), jax.tree.map(lambda parts: parts.sum(axis=0), totals)
