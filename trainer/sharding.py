"""The device mesh, and the table that maps logical axes to mesh axes.

`constrain` and the functions after it need `jax.set_mesh`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, PartitionSpec

from trainer.device_grid import device_grid
from trainer.runtime.cpu_schedule import is_rescheduled, order_collectives
from trainer.spec.parallelism.mesh import AXES, ROW_AXES, WEIGHT_AXES

Axes = tuple[str | None, ...]

_MESH_AXES: dict[str, tuple[str, ...]] = {
    "batch": ROW_AXES,
    "length": ("context",),
    "sequence": ("context", "tensor"),  # the length of the residual stream
    "replicas": ("data",),
    "devices": AXES,
    "embed": WEIGHT_AXES,  # only for weights: an activation's width is never split
    "experts": ("expert",),
    "expert_embed": ("fsdp", "context"),
    "ffn": ("tensor",),
    "heads": ("tensor",),
    "vocab": ("tensor",),
    "layers": (),
}
_WITHIN_REPLICA = {
    axis: tuple(name for name in names if name != "data") for axis, names in _MESH_AXES.items()
}
_table = ContextVar("table", default=_MESH_AXES)
_WEIGHT_AXIS_NAMES = ("embed", "heads", "ffn", "vocab", "experts", "expert_embed")


def count_slices(devices: Sequence[Any]) -> int:
    # GPUs have a slice index too, which only says which host they are in.
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def build_mesh(sizes: dict[str, int], devices: Sequence[Any]) -> Mesh:
    if devices[0].platform == "cpu" and len(devices) > 1:
        order_collectives()
    grid = device_grid([sizes.get(axis, 1) for axis in AXES], devices, count_slices(devices))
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
    return PartitionSpec(*(_table.get()[axis] or None if axis else None for axis in axes))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Pin an activation's sharding. `axes` names a logical axis, or None, for each dimension."""
    return jax.lax.with_sharding_constraint(array, spec_of(*axes))


def mesh_axes(axis: str) -> tuple[str, ...]:
    """Return the mesh axes that split this logical axis over more than one device."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return tuple(name for name in _table.get()[axis] if sizes[name] > 1)


def devices_along(axis: str) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in mesh_axes(axis))


def first_along(axis: str, size: int) -> jax.Array | int:
    """Return where this device's shard of `size` entries starts. Call it inside `per_device`."""
    return size * jax.lax.axis_index(names) if (names := mesh_axes(axis)) else 0


def per_replica(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Map `function` over a first axis that the data axis splits. No collective within it spans replicas."""
    token = _table.set(_WITHIN_REPLICA)
    try:
        return jax.vmap(function, spmd_axis_name="data")(inputs)
    finally:
        _table.reset(token)


def per_device(function: Callable[..., Any], inputs: list[Any], outputs: Axes | list[Axes]) -> Any:
    """Wrap `function` in `shard_map`. Logical axes describe its results and its inputs, which may nest."""
    if jax.sharding.get_abstract_mesh().size == 1:  # Its gradient would still all-reduce, which is a copy.
        return function
    in_specs = jax.tree.map(lambda axes: spec_of(*axes), inputs, is_leaf=lambda node: isinstance(node, tuple))
    out = tuple(spec_of(*axes) for axes in outputs) if isinstance(outputs, list) else spec_of(*outputs)
    # Pallas cannot tell the checker along which axes its results vary.
    return jax.shard_map(function, in_specs=tuple(in_specs), out_specs=out, check_vma=False)


def gather_along(axis: str, shard: jax.Array, dimension: int) -> jax.Array:
    """All-gather a dimension that this logical axis splits. Call it inside `per_device`."""
    return _gather(shard, names, dimension) if (names := mesh_axes(axis)) else shard


def gather_weight(shard: jax.Array, axes: Axes) -> jax.Array:
    """Undo FSDP inside `per_device`. The gradient is then reduce-scattered, where XLA would all-reduce it."""
    return gather_along("embed", shard, axes.index("embed")) if "embed" in axes else shard


def scatter_along(axis: str, partial: jax.Array, dimension: int) -> jax.Array:
    """Reduce-scatter a dimension over this logical axis. Call it inside `per_device`."""
    return _scatter(partial, names, dimension) if (names := mesh_axes(axis)) else partial


def after(earlier: jax.Array, array: jax.Array) -> jax.Array:
    """Return `array`, but on CPUs only once `earlier` is known. `earlier` is finite, and broadcasts to it.

    `runtime/cpu_schedule.py` says why loops need this. The runtime ignores optimization barriers, but it must
    compute a product with zero. That orders the gradients too.
    """
    if not is_rescheduled(jax.sharding.get_abstract_mesh()):
        return array
    return array + (0 * earlier).astype(array.dtype)


def stream_axes(time: int) -> Axes:
    """Return the axes of a residual stream of this length. The tensor axis splits it too, if it can."""
    return "batch", "length" if time % devices_along("sequence") else "sequence", None


def gather_stream(x: jax.Array, axes: Axes) -> jax.Array:
    """Give each device of the tensor axis all of its tokens. `axes` are those of the stream `x`."""
    return gather_along("heads", x, 1) if "sequence" in axes else x


def sum_to_stream(partial: jax.Array, axes: Axes) -> jax.Array:
    """Sum the tensor axis's partial results, and split the sum as a stream with these axes."""
    if "sequence" in axes:
        return scatter_along("heads", partial, 1)
    return jax.lax.psum(partial, mesh_axes("heads"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(shard: jax.Array, names: tuple[str, ...], dimension: int) -> jax.Array:
    return jax.lax.all_gather(shard, names, axis=dimension, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _scatter(partial: jax.Array, names: tuple[str, ...], dimension: int) -> jax.Array:
    if jax.process_count() == 1 or jax.default_backend() != "cpu":
        return jax.lax.psum_scatter(partial, names, scatter_dimension=dimension, tiled=True)
    # For a reduce-scatter, Gloo permanently shrinks its socket buffer. Later transfers among CPU workers
    # then wait 40 ms per 64 KiB.
    size = partial.shape[dimension] // jax.lax.axis_size(names)
    total = jax.lax.psum(partial, names)
    return jax.lax.dynamic_slice_in_dim(total, size * jax.lax.axis_index(names), size, dimension)


_gather.defvjp(
    lambda *arguments: (_gather.fun(*arguments), None),
    lambda names, dimension, _, d_whole: (_scatter(d_whole, names, dimension),),
)
_scatter.defvjp(
    lambda *arguments: (_scatter.fun(*arguments), None),
    lambda names, dimension, _, d_shard: (_gather(d_shard, names, dimension),),
)
