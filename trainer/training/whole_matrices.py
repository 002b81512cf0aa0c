"""Give each matrix to one device, for a function that cannot work on a shard, and reshard the results.

Left to itself, XLA would repeat such work on many devices, or communicate within each of its products. Here
an all-to-all gives each matrix to one device. The costliest go first, each to the device with the least work
so far: longest-processing-time scheduling. Two matrices that cost 4 and four that cost 1, on three devices:

>>> everyone = np.arange(3)[None]
>>> groups = [MatrixGroup(2, 4, everyone), MatrixGroup(4, 1, everyone)]
>>> [assignment.tolist() for assignment in assign_matrices(groups, devices=3)]
[[[0], [1], [-1]], [[-1, -1, -1, -1], [-1, -1, -1, -1], [0, 1, 2, 3]]]
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from trainer.sharding import Axes, mesh_axes, per_device

Names = tuple[str, ...]  # names of mesh axes


class MatrixGroup(NamedTuple):
    """A group of matrices with the same shape and sharding."""

    matrices: int  # how many matrices a device has shards of
    cost: int  # the cost of one matrix
    holders: np.ndarray  # Each row lists devices that have shards of the same matrices.


def assign_matrices(groups: Sequence[MatrixGroup], devices: int) -> list[np.ndarray]:
    """Return for each group the matrices that each device takes, as [devices, slots] padded with -1."""
    loads = np.zeros(devices)
    assignments = [[list[int]() for _ in range(devices)] for _ in groups]
    for group, by_device in sorted(zip(groups, assignments, strict=True), key=lambda pair: -pair[0].cost):
        for matrix in range(group.matrices):
            for holders in group.holders:
                device = holders[loads[holders].argmin()]
                loads[device] += group.cost
                by_device[device].append(matrix)
    return [np.array(list(itertools.zip_longest(*by_device, fillvalue=-1))).T for by_device in assignments]


class _Layout(NamedTuple):
    """The unsharded shape of a stack's matrices, and the mesh axes that split each dimension."""

    shape: tuple[int, int]
    stack_axes: Names
    row_axes: Names
    column_axes: Names

    @property
    def transposed(self) -> "_Layout":
        return _Layout(self.shape[::-1], self.stack_axes, self.column_axes, self.row_axes)

    @property
    def matrix_axes(self) -> Names:
        return self.row_axes + self.column_axes

    @property
    def replica_axes(self) -> Names:
        return tuple(name for name in mesh_axes("devices") if name not in self.stack_axes + self.matrix_axes)

    def devices(self) -> np.ndarray:
        """Return the device numbers as [parts of the stack, replicas, shards of a matrix]."""
        names, groups = mesh_axes("devices"), (self.stack_axes, self.replica_axes, self.matrix_axes)
        numbers = np.arange(_size(names)).reshape([_size((name,)) for name in names])
        order = [names.index(name) for group in groups for name in group]
        return numbers.transpose(order).reshape([_size(group) for group in groups])


def map_whole_matrices(
    function: Callable[[Array], Array], cost: Callable[[int, int], int], stacks: list[Array], axes: list[Axes]
) -> list[Array]:
    """Apply `function` to every matrix. Each of `stacks` is [..., rows, columns], with the logical `axes`.

    `function` takes and gives [matrices, rows, columns], and must commute with transposing them.
    """
    original = [_layout(stack.shape, logical) for stack, logical in zip(stacks, axes, strict=True)]
    # Transposing lets `down` share a group with `gate` and `up`.
    layouts = [min(layout, layout.transposed) for layout in original]
    members = {layout: [i for i, other in enumerate(layouts) if other == layout] for layout in layouts}

    def oriented(index: int, shard: Array) -> Array:
        return shard if layouts[index] == original[index] else shard.mT

    def on_device(*shards: Array) -> tuple[Array, ...]:
        flat = [oriented(i, shard.reshape(-1, *shard.shape[-2:])) for i, shard in enumerate(shards)]
        groups = {layout: jnp.concatenate([flat[i] for i in indices]) for layout, indices in members.items()}
        results: dict[int, Array] = {}
        for indices, group in zip(members.values(), _map_groups(function, cost, groups), strict=True):
            parts = jnp.split(group, np.cumsum([len(flat[i]) for i in indices[:-1]], dtype=int))
            results |= dict(zip(indices, parts, strict=True))
        return tuple(oriented(i, results[i]).reshape(shard.shape) for i, shard in enumerate(shards))

    return list(per_device(on_device, axes, axes)(*stacks)) if stacks else []


def _map_groups(
    function: Callable[[Array], Array], cost: Callable[[int, int], int], groups: dict[_Layout, Array]
) -> list[Array]:
    if not (names := mesh_axes("devices")):
        return list(map(function, groups.values()))
    costs = [
        MatrixGroup(len(shards), cost(*layout.shape), layout.devices().reshape(_size(layout.stack_axes), -1))
        for layout, shards in groups.items()
    ]
    assignment = dict(zip(groups, assign_matrices(costs, _size(names)), strict=True))
    whole = [_collect(shards, layout, assignment[layout]) for layout, shards in groups.items()]

    def branch_for(counts: list[int]) -> Callable[[list[Array]], list[Array]]:
        return lambda held: [
            matrices.at[:count].set(function(matrices[:count])) if count else matrices
            for matrices, count in zip(held, counts, strict=True)
        ]

    # All devices run one program. To skip the padding, each picks a branch by how many matrices it got.
    counts = np.stack([(slots >= 0).sum(axis=1) for slots in assignment.values()], axis=1)
    distinct_counts, branch_of_device = np.unique(counts, axis=0, return_inverse=True)
    branch_index = jnp.asarray(branch_of_device.ravel(), jnp.int32)[_index(names)]
    results = jax.lax.switch(branch_index, list(map(branch_for, distinct_counts.tolist())), whole)
    return [_scatter(part, layout, assignment[layout]) for layout, part in zip(groups, results, strict=True)]


def _collect(shards: Array, layout: _Layout, assignment: np.ndarray) -> Array:
    """Exchange this device's shard of every matrix for the whole matrices that it was assigned."""
    slots = jnp.asarray(assignment[layout.devices()], jnp.int32)
    indices = slots[_index(layout.stack_axes), _index(layout.replica_axes)]
    parts = _all_to_all(shards[indices], layout.matrix_axes)  # [shards, slots, rows, columns]
    grid = parts.reshape(_size(layout.row_axes), _size(layout.column_axes), *parts.shape[1:])
    return grid.transpose(2, 0, 3, 1, 4).reshape(-1, *layout.shape)


def _scatter(whole: Array, layout: _Layout, assignment: np.ndarray) -> Array:
    down, across = _size(layout.row_axes), _size(layout.column_axes)
    shard = layout.shape[0] // down, layout.shape[1] // across
    grid = whole.reshape(-1, down, shard[0], across, shard[1]).transpose(1, 3, 0, 2, 4)
    parts: Any = _all_to_all(grid.reshape(down * across, -1, *shard), layout.matrix_axes)
    if layout.replica_axes:
        parts = jax.lax.all_gather(parts, layout.replica_axes)
    slots = assignment[layout.devices()].reshape(_size(layout.stack_axes), -1)
    places = slots.argsort(axis=1)[:, -1 - slots.max() :]  # each matrix's slot; the padding sorts first
    return parts.reshape(-1, *shard)[jnp.asarray(places, jnp.int32)[_index(layout.stack_axes)]]


def _layout(shape: tuple[int, ...], axes: Axes) -> _Layout:
    *stack_axes, row_axes, column_axes = (mesh_axes(axis) if axis else () for axis in axes)
    return _Layout((shape[-2], shape[-1]), sum(stack_axes, ()), row_axes, column_axes)


def _all_to_all(parts: Array, names: Names) -> Array:
    return jax.lax.all_to_all(parts, names, 0, 0) if names else parts


def _size(names: Names) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in names)


def _index(names: Names) -> Array | int:
    return jax.lax.axis_index(names) if names else 0
