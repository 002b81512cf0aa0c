"""The mesh, and the one table from logical axes to its axes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

Axes = tuple[str | None, ...]

_MESH_AXES: dict[str, str | tuple[str, ...] | None] = {
    "batch": ("data", "fsdp"),
    "devices": ("data", "fsdp", "tensor"),
    "embed": "fsdp",  # of weights; an activation's width is never split
    "ffn": "tensor",
    "heads": "tensor",
    "layers": None,
    "vocab": "tensor",
}


def build_mesh(shape: dict[str, int], devices: Sequence[Any]) -> Mesh:
    grid = mesh_utils.create_device_mesh(tuple(shape.values()), devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(shape))


def spec_of(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(None if axis is None else _MESH_AXES[axis] for axis in axes))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's layout under `jax.set_mesh`. With no mesh there is nothing to pin."""
    if jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.lax.with_sharding_constraint(array, spec_of(*axes))
