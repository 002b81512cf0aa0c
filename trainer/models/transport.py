"""Two ways to move slices of rows between devices, both with the semantics of `lax.ragged_all_to_all`.

Each takes arrays to send and arrays to write into, and returns the latter with what has arrived. Call them
inside `per_device`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer.models.dispatch import take_rows
from trainer.spec.accelerators import family_of
from trainer.spec.recipe.model import Model

Arrays = tuple[Array, ...]  # These have the same number of rows, and travel together.

_UNTESTED_FAMILIES = ("v2", "v3")  # JAX's own tests of `ragged_all_to_all` skip these as unsupported.
_LATER_PASSES_IN_A_SHARE = 4


class Slices(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`. Each lists equally many slices for every device in turn."""

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array  # where the sent slices land on their receivers
    recv_sizes: Array


Transport = Callable[[Arrays, Arrays, Slices, tuple[str, ...]], Arrays]


def choose_transport(model: Model) -> Transport:
    """Choose by the devices of the current mesh."""
    family = family_of(jax.sharding.get_abstract_mesh().abstract_device.device_kind)
    is_ragged = model.exchange == "auto" and family and family.name not in _UNTESTED_FAMILIES
    return ragged if is_ragged else padded


def ragged(operands: Arrays, outputs: Arrays, slices: Slices, names: tuple[str, ...]) -> Arrays:
    pairs = zip(operands, outputs, strict=True)
    return tuple(jax.lax.ragged_all_to_all(*pair, *slices, axis_name=names) for pair in pairs)


def padded(operands: Arrays, outputs: Arrays, slices: Slices, names: tuple[str, ...]) -> Arrays:
    """Join the slices for each device into a queue, and send the queues in all-to-alls of a fixed size.

    One that was large enough for any slices would multiply memory and traffic by the number of devices. So
    the first pass carries an even share, and smaller ones follow for as long as any queue has rows left.
    """
    devices, output_rows = jax.lax.axis_size(names), len(outputs[0])
    starts, sent, targets, received = (array.reshape(devices, -1) for array in slices)
    longest = jnp.broadcast_to(sent.sum(axis=1).max(), (devices, 1))
    announced = jax.lax.all_to_all(jnp.hstack([targets, longest]), names, 0, 0)
    targets, longest = announced[:, :-1], announced[:, -1].max()

    # Each row of the output that a slice covers has a sender, and a place in that sender's queue.
    depths = jnp.arange(output_rows)[:, None, None] - targets
    covers = (depths >= 0) & (depths < received)
    senders = (covers * jnp.arange(devices)[:, None]).sum(axis=(1, 2))
    places = (covers * (depths + received.cumsum(axis=1) - received + 1)).sum(axis=(1, 2)) - 1

    def one_pass(first: Array | int, width: int, outputs: Arrays) -> Arrays:
        depths = first + jnp.arange(width)[:, None] - (sent.cumsum(axis=1) - sent)[:, None]
        rows = (((depths >= 0) & (depths < sent[:, None])) * (starts[:, None] + depths)).sum(axis=2)
        arrives = (places >= first) & (places < first + width)

        def carry(operand: Array, output: Array) -> Array:
            arrived = jax.lax.all_to_all(take_rows(operand, rows.ravel()), names, 0, 0, tiled=True)
            update = take_rows(arrived, senders * width + places - first)
            return jnp.where(arrives.reshape(-1, *[1] * (output.ndim - 1)), update, output)

        return tuple(map(carry, operands, outputs))

    share = -(-min(len(operands[0]), output_rows) // devices)
    width = -(-share // _LATER_PASSES_IN_A_SHARE)
    return jax.lax.fori_loop(
        0,
        -((share - longest) // width),
        lambda number, outputs: one_pass(share + number * width, width, outputs),
        one_pass(0, share, outputs),
    )
