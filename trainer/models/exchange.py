"""Send each token to the devices that hold its experts, and bring the results back, inside `per_device`.

An all-to-all has a fixed size, and one that is large enough for any routing would multiply memory and traffic
by the number of devices. So a round carries a little more than an even share, and further rounds follow
for as long as any device has tokens left.

`ragged_all_to_all` would need no rounds, but it does not run on CPUs, so it could not be tested.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.models.dispatch import combine, map_rows, permute, positions_in_groups
from trainer.models.routing import Choices
from trainer.sharding import devices_along, mesh_axes
from trainer.spec.parallelism.experts import Exchange

PRODUCT = "product"  # the name under which remat can save a product with the experts' weights

# It takes tokens, their experts among this device's, their gates or None, and this device's weights.
Compute = Callable[[Array, Array, Array | None, Any], Array]


def exchange(compute: Compute, x: Array, choices: Choices, weights: Any, held: int, sizes: Exchange) -> Array:
    """Apply the experts to `x`, which is [tokens, dim]. Each device holds `held` experts."""
    devices, names = devices_along("experts"), mesh_axes("experts")
    places, lengths = positions_in_groups(choices.experts // held, devices)

    def all_to_all(buffer: Array) -> Array:
        by_device = buffer.reshape(devices, sizes.rows, *buffer.shape[1:])
        return jax.lax.all_to_all(by_device, names, 0, 0).reshape(buffer.shape)

    def one_round(number: Array, routes: Any, x: Array, gates: Array, weights: Any) -> Array:
        experts, places = routes
        device, place = experts // held, places - number * sizes.rows
        goes_now = (device < devices) & (place >= 0) & (place < sizes.rows)
        row_map = map_rows(device * sizes.rows + place, goes_now, devices * sizes.rows)
        row_experts = (experts % held).ravel().at[row_map.sources].get(mode="fill", fill_value=held)
        results = compute(all_to_all(permute(x, row_map)), all_to_all(row_experts)[:, None], None, weights)
        return combine(checkpoint_name(all_to_all(results), PRODUCT), gates, row_map)

    routes, inputs = (choices.experts, places), (x, choices.gates, weights)
    if not sizes.may_overflow:
        return one_round(jnp.int32(0), routes, *inputs)
    rounds = jax.lax.pmax(-(-lengths.max() // sizes.rows), names)
    return _sum_of_rounds(one_round, rounds, routes, inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_rounds(one_round: Any, rounds: Array, routes: Any, inputs: Any) -> Array:
    """JAX cannot differentiate a loop of unknown length, so the backward pass repeats the later rounds."""
    return _sum_forward_with_residuals(one_round, rounds, routes, inputs)[0]


def _sum_forward_with_residuals(one_round: Any, rounds: Array, routes: Any, inputs: Any) -> tuple[Array, Any]:
    first, pull_back = jax.vjp(functools.partial(one_round, jnp.int32(0), routes), *inputs)
    total = jax.lax.fori_loop(1, rounds, lambda n, total: total + one_round(n, routes, *inputs), first)
    return total, (rounds, routes, inputs, pull_back)


def _sum_backward(one_round: Any, residuals: Any, d_total: Array) -> tuple[Any, ...]:
    rounds, routes, inputs, pull_back = residuals

    def add_round(number: Array, gradients: Any) -> Any:
        more = jax.vjp(functools.partial(one_round, number, routes), *inputs)[1](d_total)
        return jax.tree.map(jnp.add, gradients, more)

    return None, None, jax.lax.fori_loop(1, rounds, add_round, pull_back(d_total))


_sum_of_rounds.defvjp(_sum_forward_with_residuals, _sum_backward)
