"""The device mesh, and the table that maps logical axes to mesh axes.

`constrain` and the functions after it need `jax.set_mesh`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from trainer.spec.parallelism.mesh import AXES, ROW_AXES, WEIGHT_AXES

Axes = tuple[str | None, ...]

_MESH_AXES: dict[str, tuple[str, ...]] = {
    "batch": ROW_AXES,
    "length": ("context",),
    "devices": AXES,
    "embed": WEIGHT_AXES,  # only for weights: an activation's width is never split
    "experts": ("expert",),
    "expert_embed": ("fsdp", "context"),
    "ffn": ("tensor",),
    "heads": ("tensor",),
    "vocab": ("tensor",),
    "layers": (),
}
_WEIGHT_AXIS_NAMES = ("embed", "heads", "ffn", "vocab", "experts", "expert_embed")


def count_slices(devices: Sequence[Any]) -> int:
    # GPUs have a slice index too, which only says which host they are in.
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def build_mesh(sizes: dict[str, int], devices: Sequence[Any]) -> Mesh:
    """Lay out the devices so that only the data axis crosses the slow network between slices."""
    shape, slices = [sizes.get(axis, 1) for axis in AXES], count_slices(devices)
    if slices == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        within, between = [shape[0] // slices, *shape[1:]], [slices] + [1] * len(shape[1:])
        grid = mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def check_weight_axes(axes: Axes, shape: tuple[int, ...]) -> None:
    if isinstance(axes, str) or len(axes) != len(shape):
        raise ValueError(f"the shape {shape} needs a tuple of {len(shape)} logical axes, not {axes!r}")
    if unknown := [axis for axis in axes if axis and axis not in _WEIGHT_AXIS_NAMES]:
        raise ValueError(
            f"{unknown[0]!r} is no logical axis of a weight. Use {', '.join(_WEIGHT_AXIS_NAMES)} or None"
        )
    names = [name for axis in axes if axis for name in _MESH_AXES[axis]]
    if len(set(names)) < len(names):
        raise ValueError(f"two of the axes {axes} are split over the same devices. Make one of them None")


def spec_of(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_MESH_AXES[axis] or None if axis else None for axis in axes))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's sharding. `axes` names a logical axis, or None, for each dimension."""
    return jax.lax.with_sharding_constraint(array, spec_of(*axes))


def mesh_axes(axis: str) -> tuple[str, ...]:
    """Return the mesh axes that split this logical axis over more than one device."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return tuple(name for name in _MESH_AXES[axis] if sizes[name] > 1)


def devices_along(axis: str) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in _MESH_AXES[axis])


def per_device(function: Callable[..., Any], inputs: list[Axes], outputs: Axes | list[Axes]) -> Any:
    """Wrap `function` in `shard_map`, with its inputs and outputs described by logical axes."""
    out = tuple(spec_of(*axes) for axes in outputs) if isinstance(outputs, list) else spec_of(*outputs)
    # Pallas cannot tell the checker along which axes its results vary.
    return jax.shard_map(
        function, in_specs=tuple(spec_of(*axes) for axes in inputs), out_specs=out, check_vma=False
    )


def gather_along(axis: str, shard: jax.Array, dimension: int) -> jax.Array:
    """All-gather a dimension that this logical axis splits. Call it inside `per_device`."""
    names = mesh_axes(axis)
    if not names:
        return shard
    if jax.process_count() == 1 or jax.default_backend() != "cpu":
        return jax.lax.all_gather(shard, names, axis=dimension, tiled=True)
    # A gather's gradient is a reduce-scatter, for which Gloo permanently shrinks its socket buffer. Later
    # transfers among CPU workers then wait 40 ms per 64 KiB. Summing zero-padded shards avoids that.
    size = shard.shape[dimension]
    zeros = jnp.zeros_like(shard).repeat(devices_along(axis), dimension)
    start = size * jax.lax.axis_index(names)
    return jax.lax.psum(jax.lax.dynamic_update_slice_in_dim(zeros, shard, start, dimension), names)
