"""Name a state's arrays, and check on the devices that they are finite, and unchanged after a restore."""

import functools
import hashlib
import json
import math
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.stages import Compiled

from trainer.runtime.compile_cache import Compile, compile_anew

_INFINITY_WITHOUT_SIGN = np.uint32(0x7F800000 << 1)  # Only NaNs are larger.
_WORDS_AT_ONCE = 1 << 16

# A state has `weights`, Optax's `optimizer`, and the weights of each frozen model under its name.
State = dict[str, Any]
Checksums = dict[str, int]  # by the array's path, such as `weights/embedding`


class Inspection(NamedTuple):
    checksums: Checksums
    is_finite: bool


@jax.jit
def inspect_arrays(leaves: list[Array]) -> Array:
    """Return each array's checksum and whether it is not finite. Widening to float32 changes neither."""
    return jnp.stack([_checksum_and_is_not_finite(leaf) for leaf in leaves])


def _checksum_and_is_not_finite(leaf: Array) -> Array:
    """Compute both in one pass over the array, since a save waits for them."""
    words = jax.lax.bitcast_convert_type(leaf if leaf.itemsize == 4 else leaf.astype("float32"), jnp.uint32)
    # Without the shift, two flipped sign bits would cancel.
    terms = (words ^ (words >> 16)) * _odd_numbers(leaf.shape)
    total, largest = jax.lax.reduce(
        (terms, words << 1),
        (np.uint32(0),) * 2,
        lambda first, second: (first[0] + second[0], jnp.maximum(first[1], second[1])),
        range(leaf.ndim),
    )
    return jnp.stack([total, (largest >= _INFINITY_WITHOUT_SIGN) & jnp.issubdtype(leaf.dtype, jnp.floating)])


def _odd_numbers(shape: tuple[int, ...]) -> Array:
    """Return 1, 3, 5, … in row-major order. Multiplying by an odd number never hides a change to a word."""
    numbers = jnp.ones(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(2 * math.prod(shape[axis + 1 :]) % 2**32)
        numbers += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return numbers


@functools.lru_cache(maxsize=4)
def _inspector(leaves: tuple[jax.ShapeDtypeStruct, ...], compile: Compile) -> Compiled:
    return compile(lambda: inspect_arrays.lower(list(leaves)), f"checksums {leaves}")


def compile_inspection(state: State, compile: Compile) -> Compiled:
    """`inspect_state` calls this. Call it beforehand, so that a save at a preemption compiles nothing."""
    leaves = jax.tree.leaves(state)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves)
    return _inspector(shapes, compile)


def inspect_state(state: State, compile: Compile = compile_anew) -> Inspection:
    """Checksum each array and check that it is finite. The sums wrap around, so any mesh gives the same.

    TensorStore checks its own indices, but would return an array with a flipped bit.
    """
    paths, leaves = zip(*jax.tree.leaves_with_path(state), strict=True)
    results = compile_inspection(state, compile)(list(leaves))
    sums, faults = jax.device_get(results.addressable_data(0)).T
    return Inspection(dict(zip(map(name_of, paths), sums.tolist(), strict=True)), not faults.any())


def array_types(state: Any) -> dict[str, str]:
    """Map each array's path to its type and shape, such as `float32[2, 32]`."""
    return {
        name_of(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in jax.tree.leaves_with_path(state)
    }


def split_state(state: State, names: Container[str]) -> tuple[State, State]:
    """Return the weights that have these names, and the rest of the state."""
    items = flatten_dict(state)  # The optimizer's state is a tuple, and so stays whole.
    named = {path: items.pop(path) for path in list(items) if "/".join(map(str, path)) in names}
    return unflatten_dict(named), unflatten_dict(items)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def checksum_of_part(values: np.ndarray, offset: int) -> int:
    """Compute on the host what these float32 values, starting at `offset`, add to their array's checksum."""
    words, total = values.reshape(-1).view(np.uint32), 0
    for first in range(0, len(words), _WORDS_AT_ONCE):
        part = words[first : first + _WORDS_AT_ONCE]
        odd = np.arange(1, 2 * len(part), 2, dtype=np.uint32) + np.uint32(2 * (offset + first) % 2**32)
        total += int(((part ^ (part >> 16)) * odd).sum(dtype=np.uint32))
    return total % 2**32


def digest(value: Any) -> str:
    """Hash `value` so that the result is the same after a round trip through JSON."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode()).hexdigest()
