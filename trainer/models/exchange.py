"""Send tokens to the devices that hold their experts, and bring the results back, inside `per_device`.

Each device sorts its tokens by expert, and learns every other device's loads. So it knows where its
tokens belong on their receiver: experts follow one another, each from the start of a tile, and within an
expert the senders do. One ragged all-to-all puts them there, and nothing is sorted again.

A buffer for any routing would multiply memory by the number of devices. So the buffer holds a little more
than an even share, and is a window on that layout. If a device gets more, further rounds move the window on.
They send and multiply only the rows that are left.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from trainer.kernels.grouped_matmul import Tiles
from trainer.models.dispatch import (
    RowMap,
    combine,
    in_whole_tiles,
    permute,
    permute_with_gates,
    take_rows,
    tiles_of,
)
from trainer.models.transport import Arrays, Slices, Transport
from trainer.sharding import after
from trainer.spec.parallelism.experts import ExpertBuffer

# It takes the buffer's tokens and their gates, this device's weights, and the buffer's tiles.
Compute = Callable[[Arrays, Any, Tiles], Array]
Inputs = tuple[Array, Array]  # the tokens, [tokens, dim], and their gates, [tokens, top_k]


def dispatched(arrays: Any) -> Any:
    """Name what remat must keep so that the backward pass neither routes nor sends the tokens again."""
    return jax.tree.map(lambda array: checkpoint_name(array, "dispatched"), arrays)


class _Round(NamedTuple):
    outward: Slices
    homeward: Slices
    tiles: Tiles


@dataclass(frozen=True)
class Exchange:
    compute: Compute
    buffer: ExpertBuffer
    transport: Transport
    names: tuple[str, ...]  # the mesh axes that split the experts

    def __call__(self, inputs: Inputs, row_map: RowMap, loads: Array, weights: Any) -> Array:
        """Return the experts' result, [tokens, dim]. `row_map` and `loads` come from a sort without tiles."""
        return _exchange(self, inputs, row_map, dispatched(jax.lax.all_gather(loads, self.names)), weights)

    def plan_round(self, loads: Array, number: Array | int) -> _Round:
        """`loads` is [senders, experts], as are the tables here."""
        devices, device = len(loads), jax.lax.axis_index(self.names)
        tile, size = self.buffer.tile, self.buffer.rows
        totals = loads.sum(axis=0).reshape(devices, -1)
        targets = _starts(in_whole_tiles(totals, tile), 1).ravel() + _starts(loads, 0) - number * size
        skipped = jnp.maximum(-targets, 0)
        sizes = jnp.maximum(jnp.minimum(loads, size - targets) - skipped, 0)
        # An empty slice gets an offset that is in bounds.
        origins, targets = (jnp.where(sizes, first + skipped, 0) for first in (_starts(loads, 1), targets))

        def received(table: Array) -> Array:
            return table.reshape(devices, devices, -1)[:, device].ravel()

        return _Round(
            Slices(origins[device], sizes[device], targets[device], received(sizes)),
            Slices(received(targets), received(sizes), received(origins), sizes[device]),
            tiles_of(totals[device], tile, size, number * size),
        )

    def send(self, rows: Arrays, plan: _Round) -> Arrays:
        empty = tuple(jnp.zeros((self.buffer.rows, *array.shape[1:]), array.dtype) for array in rows)
        return self.transport(rows, empty, plan.outward, self.names)

    def bring_back(self, buffers: Arrays, rows: Arrays, plan: _Round) -> Arrays:
        return self.transport(buffers, rows, plan.homeward, self.names)

    def further_rounds(self, loads: Array, one_round: Callable[[_Round, Any], Any], carried: Any) -> Any:
        if not self.buffer.may_overflow:
            return carried
        totals = loads.sum(axis=0).reshape(len(loads), -1)
        rounds = -(-in_whole_tiles(totals, self.buffer.tile).sum(axis=1).max() // self.buffer.rows)
        return jax.lax.fori_loop(
            1, rounds, lambda number, carried: one_round(self.plan_round(loads, number), carried), carried
        )


def _starts(sizes: Array, axis: int) -> Array:
    return sizes.cumsum(axis) - sizes


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _exchange(exchange: Exchange, inputs: Inputs, row_map: RowMap, loads: Array, weights: Any) -> Array:
    """JAX cannot differentiate a loop of unknown length, so the backward pass repeats the further rounds."""
    rows, plan = permute_with_gates(*inputs, row_map), exchange.plan_round(loads, 0)
    first = exchange.compute(exchange.send(rows, plan), weights, plan.tiles)
    return combine(_all_results(exchange, first, plan, rows, loads, weights), row_map)


def _all_results(
    exchange: Exchange, first: Array, plan: _Round, rows: Arrays, loads: Array, weights: Any
) -> Array:
    """Bring back the first round's results, and add those of any further rounds."""

    def one_round(plan: _Round, results: Arrays) -> Arrays:
        buffer = exchange.compute(exchange.send(rows, plan), weights, plan.tiles)
        return exchange.bring_back((buffer,), results, plan)

    results = exchange.bring_back((first,), (jnp.zeros_like(rows[0]),), plan)
    return exchange.further_rounds(loads, one_round, results)[0]


def _send_and_linearize(exchange: Exchange, plan: _Round, rows: Arrays, trained: Any, frozen: Any) -> Any:
    def compute(buffers: Arrays, trained: Any) -> Array:
        return exchange.compute(buffers, trained or frozen, plan.tiles)

    buffers = dispatched(exchange.send(rows, plan))
    results, pull_back = jax.vjp(compute, buffers, trained)
    return results, (pull_back, buffers[-1][0])


def _forward(exchange: Exchange, *primals: Any) -> tuple[Array, Any]:
    (x, gates), row_map, loads, weights = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    # Frozen weights stay out of the gradients that the backward loop carries.
    is_trained = any(weight.perturbed for weight in jax.tree.leaves(primals[-1]))
    trained, frozen = (weights, None) if is_trained else (None, weights)
    rows, plan = permute_with_gates(x, gates, row_map), exchange.plan_round(loads, 0)
    first, linearized = _send_and_linearize(exchange, plan, rows, trained, frozen)
    result = combine(_all_results(exchange, first, plan, rows, loads, weights), row_map)
    return result, (linearized, (x, gates), row_map, loads, trained, frozen)


def _backward(exchange: Exchange, residuals: Any, d_result: Array) -> tuple[Any, ...]:
    first_linearized, (x, gates), row_map, loads, trained, frozen = residuals
    d_results = permute(d_result, row_map)

    def gradients(plan: _Round, linearized: Any, d_rows: Arrays) -> tuple[Arrays, Any]:
        pull_back, first_gate = linearized  # The gradients are sent after any tokens that are sent again.
        outward = plan.outward._replace(send_sizes=after(first_gate, plan.outward.send_sizes))
        d_buffers, d_trained = pull_back(*exchange.send((d_results,), plan._replace(outward=outward)))
        return exchange.bring_back(d_buffers, d_rows, plan), d_trained

    def one_round(plan: _Round, carried: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        rows = permute_with_gates(x, gates, row_map)
        _, linearized = _send_and_linearize(exchange, plan, rows, trained, frozen)
        d_rows, d_trained = gradients(plan, linearized, carried[0])
        return d_rows, jax.tree.map(jnp.add, carried[1], d_trained)

    zeros = jnp.zeros_like(d_results), jnp.zeros(len(d_results), gates.dtype)
    first = gradients(exchange.plan_round(loads, 0), first_linearized, zeros)
    (d_rows, d_gates), d_trained = exchange.further_rounds(loads, one_round, first)
    return (combine(d_rows, row_map), take_rows(d_gates, row_map.rows)), None, None, d_trained


_exchange.defvjp(_forward, _backward, symbolic_zeros=True)
