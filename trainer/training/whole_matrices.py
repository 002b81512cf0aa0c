"""Deal whole matrices out to devices, for a function that cannot work on a shard, and bring the results back.

Left to itself, XLA would repeat such work on many devices, or communicate within each of its products. Here
an all-to-all gives each matrix to one device. The costliest go first, each to the device with the least work
so far: longest-processing-time scheduling. Two matrices that cost 4 and four that cost 1, on three devices:

>>> everyone = np.arange(3)[None]
>>> [hands.tolist() for hands in deal([Pile(2, 4, everyone), Pile(4, 1, everyone)], devices=3)]
[[[0], [1], [-1]], [[-1, -1, -1, -1], [-1, -1, -1, -1], [0, 1, 2, 3]]]
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from trainer.sharding import Axes, mesh_axes, per_device

Names = tuple[str, ...]  # of mesh axes


class Pile(NamedTuple):
    """Matrices of one shape and sharding."""

    matrices: int  # of which a device has a shard
    cost: int  # of each
    holders: np.ndarray  # Each row is the devices that have shards of the same matrices.


def deal(piles: Sequence[Pile], devices: int) -> list[np.ndarray]:
    """For each pile, [devices, most]: the matrices that each device takes, filled up with -1."""
    loads, hands = np.zeros(devices), [[list[int]() for _ in range(devices)] for _ in piles]
    for pile, of_pile in sorted(zip(piles, hands, strict=True), key=lambda pair: -pair[0].cost):
        for matrix in range(pile.matrices):
            for holders in pile.holders:
                device = holders[loads[holders].argmin()]
                loads[device] += pile.cost
                of_pile[device].append(matrix)
    return [np.array([hand + [-1] * (max(map(len, each)) - len(hand)) for hand in each]) for each in hands]


class _Layout(NamedTuple):
    """Of a stack of matrices: their whole shape, and the mesh axes that split each dimension."""

    shape: tuple[int, int]
    of_stack: Names
    of_rows: Names
    of_columns: Names

    @property
    def transposed(self) -> "_Layout":
        return _Layout(self.shape[::-1], self.of_stack, self.of_columns, self.of_rows)

    @property
    def traders(self) -> Names:
        return self.of_rows + self.of_columns

    @property
    def replicas(self) -> Names:
        return tuple(name for name in mesh_axes("devices") if name not in self.of_stack + self.traders)

    def devices(self) -> np.ndarray:
        """Their numbers, as [parts of the stack, replicas, traders]."""
        names, groups = mesh_axes("devices"), (self.of_stack, self.replicas, self.traders)
        numbers = np.arange(_size(names)).reshape([_size((name,)) for name in names])
        order = [names.index(name) for group in groups for name in group]
        return numbers.transpose(order).reshape([_size(group) for group in groups])


def map_whole_matrices(
    function: Callable[[Array], Array], cost: Callable[[int, int], int], stacks: list[Array], axes: list[Axes]
) -> list[Array]:
    """Each of `stacks` is [..., rows, columns], with those logical axes.

    `function` takes and gives [matrices, rows, columns], and must commute with transposing them.
    """
    own = [_layout(stack.shape, of_stack) for stack, of_stack in zip(stacks, axes, strict=True)]
    layouts = [min(layout, layout.transposed) for layout in own]  # so that `down` joins `gate` and `up`
    members = {layout: [i for i, its in enumerate(layouts) if its == layout] for layout in layouts}

    def turned(index: int, shard: Array) -> Array:
        return shard if layouts[index] == own[index] else shard.mT

    def on_device(*shards: Array) -> tuple[Array, ...]:
        flat = [turned(i, shard.reshape(-1, *shard.shape[-2:])) for i, shard in enumerate(shards)]
        piles = {layout: jnp.concatenate([flat[i] for i in indices]) for layout, indices in members.items()}
        results: dict[int, Array] = {}
        for indices, pile in zip(members.values(), _map_piles(function, cost, piles), strict=True):
            parts = jnp.split(pile, np.cumsum([len(flat[i]) for i in indices[:-1]], dtype=int))
            results |= dict(zip(indices, parts, strict=True))
        return tuple(turned(i, results[i]).reshape(shard.shape) for i, shard in enumerate(shards))

    return list(per_device(on_device, axes, axes)(*stacks)) if stacks else []


def _map_piles(
    function: Callable[[Array], Array], cost: Callable[[int, int], int], piles: dict[_Layout, Array]
) -> list[Array]:
    if not (names := mesh_axes("devices")):
        return list(map(function, piles.values()))
    described = [
        Pile(len(shards), cost(*layout.shape), layout.devices().reshape(_size(layout.of_stack), -1))
        for layout, shards in piles.items()
    ]
    hands = dict(zip(piles, deal(described, _size(names)), strict=True))
    whole = [_collect(shards, layout, hands[layout]) for layout, shards in piles.items()]

    def on_first(counts: list[int]) -> Callable[[list[Array]], list[Array]]:
        return lambda held: [
            each.at[:count].set(function(each[:count])) if count else each
            for each, count in zip(held, counts, strict=True)
        ]

    # Devices run one program, which so has a branch for each kind of hand. None computes on padding.
    counts = np.stack([(each >= 0).sum(axis=1) for each in hands.values()], axis=1)
    kinds, kind_of = np.unique(counts, axis=0, return_inverse=True)
    own_kind = jnp.asarray(kind_of.ravel(), jnp.int32)[_index(names)]
    results = jax.lax.switch(own_kind, list(map(on_first, kinds.tolist())), whole)
    return [_scatter(each, layout, hands[layout]) for layout, each in zip(piles, results, strict=True)]


def _collect(shards: Array, layout: _Layout, hands: np.ndarray) -> Array:
    """From a shard of every matrix to the whole of this device's own."""
    wanted = jnp.asarray(hands[layout.devices()], jnp.int32)[_index(layout.of_stack), _index(layout.replicas)]
    parts = _swap(shards[wanted], layout.traders)  # [traders, most, rows, columns]
    grid = parts.reshape(_size(layout.of_rows), _size(layout.of_columns), *parts.shape[1:])
    return grid.transpose(2, 0, 3, 1, 4).reshape(-1, *layout.shape)


def _scatter(whole: Array, layout: _Layout, hands: np.ndarray) -> Array:
    down, across = _size(layout.of_rows), _size(layout.of_columns)
    shard = layout.shape[0] // down, layout.shape[1] // across
    grid = whole.reshape(-1, down, shard[0], across, shard[1]).transpose(1, 3, 0, 2, 4)
    parts: Any = _swap(grid.reshape(down * across, -1, *shard), layout.traders)
    if layout.replicas:
        parts = jax.lax.all_gather(parts, layout.replicas)
    slots = hands[layout.devices()].reshape(_size(layout.of_stack), -1)
    places = slots.argsort(axis=1)[:, -1 - slots.max() :]  # of each matrix; the padding sorts first
    return parts.reshape(-1, *shard)[jnp.asarray(places, jnp.int32)[_index(layout.of_stack)]]


def _layout(shape: tuple[int, ...], axes: Axes) -> _Layout:
    *of_stack, of_rows, of_columns = (mesh_axes(axis) if axis else () for axis in axes)
    return _Layout((shape[-2], shape[-1]), sum(of_stack, ()), of_rows, of_columns)


def _swap(parts: Array, names: Names) -> Array:
    return jax.lax.all_to_all(parts, names, 0, 0) if names else parts


def _size(names: Names) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in names)


def _index(names: Names) -> Array | int:
    return jax.lax.axis_index(names) if names else 0
