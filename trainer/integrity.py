"""Check a state on the devices: that it is finite before a save, and unchanged after a restore."""

import functools
import hashlib
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from trainer.compile_cache import Compile
from trainer.step import State

_INFINITY_WITHOUT_SIGN = np.uint32(0x7F800000 << 1)  # Only NaNs are larger.


class Inspection(NamedTuple):
    checksum: int
    weights_checksum: int
    is_finite: bool


@jax.jit
def _inspect(state: State) -> Array:
    sums = {name: sum(map(_sum_and_fault, jax.tree.leaves(tree))) for name, tree in state.items()}
    return jnp.stack([sum(sums.values()), sums["weights"]])


def _sum_and_fault(leaf: Array) -> Array:
    """In one pass, since a save waits for it."""
    words = jax.lax.bitcast_convert_type(leaf if leaf.itemsize == 4 else leaf.astype("float32"), jnp.uint32)
    total, largest = jax.lax.reduce(
        (words, words << 1),
        (np.uint32(0),) * 2,
        lambda first, second: (first[0] + second[0], jnp.maximum(first[1], second[1])),
        range(leaf.ndim),
    )
    return jnp.stack([total, (largest >= _INFINITY_WITHOUT_SIGN) & jnp.issubdtype(leaf.dtype, jnp.floating)])


@functools.lru_cache(maxsize=4)
def _inspector(structure: Any, leaves: tuple[jax.ShapeDtypeStruct, ...], compile: Compile) -> Compiled:
    return compile(_inspect.lower(structure.unflatten(leaves)))


def inspect_state(state: State, compile: Compile = Lowered.compile) -> Inspection:
    """The sum of all 32-bit words wraps around, and so is the same on every mesh.

    TensorStore checks its own indices, but would hand back an array with a flipped bit.
    """
    leaves, structure = jax.tree.flatten(state)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves)
    sums = _inspector(structure, shapes, compile)(state)
    (checksum, faults), (of_weights, _) = jax.device_get(sums.addressable_data(0))
    return Inspection(int(checksum), int(of_weights), not faults)


def digest(value: Any) -> str:
    """The same before and after `value` has been through JSON."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode()).hexdigest()
